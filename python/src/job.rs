//! Starting and ending, and the PE's GPU.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::abi::{Bootstrap, Id, Text};
use crate::array::BLOCKS;
use crate::call::{
    BLOCKED, Call, IS_ENDING, IS_FORKED, IS_MULTI_NODE, PE, invoke, is_interrupted, locate,
};
use crate::stream::Stream;

/// Joins the job that this process was started in.
#[pyfunction]
fn start(py: Python) -> PyResult<()> {
    join(py, &Bootstrap::Launcher)
}

/// Joins the job that has `id`. `machines` is 0 if that is not known.
#[pyfunction]
fn start_by_id(py: Python, id: &[u8], pe: c_int, pes: c_int, machines: c_int) -> PyResult<()> {
    let refuse = |_| Call::new(py, "init").invalid("`unique_id` is not one that symheap made");
    join(py, &Bootstrap::Id { id: id.try_into().map_err(refuse)?, pe, pes, machines })
}

/// Joins over TCP. The environment has the numbers that are negative, and the texts that are empty.
#[pyfunction]
fn start_over_tcp(
    py: Python,
    nodes: c_int,
    node_id: c_int,
    pes_per_node: c_int,
    server: &str,
    secret: &[u8],
) -> PyResult<()> {
    let (server, secret) = (Text::new(server), Text::new(secret));
    join(py, &Bootstrap::Tcp { nodes, node_id, pes_per_node, server, secret })
}

fn join(py: Python, bootstrap: &Bootstrap) -> PyResult<()> {
    let call = Call::new(py, "init");
    /// The unique id of the latest job that had one.
    static LAST_ID: Mutex<Option<Id>> = Mutex::new(None);
    let last_id = || LAST_ID.lock().expect("its holders do not panic");
    let id = if let Bootstrap::Id { id, .. } = bootstrap { Some(**id) } else { None };
    // A job with a new id has new host memory. Any other way joins the last job again.
    let is_new = id.is_some() && id != *last_id();
    if !is_new && BLOCKS.load(Relaxed) > 0 && !is_initialized(py)? {
        py.import("gc")?.call_method0("collect")?;
        if let alive @ 1.. = BLOCKS.load(Relaxed) {
            return Err(call.invalid(format!(
                "{alive} arrays of the last job are alive, where the new heaps would be: delete them and their views first"
            )));
        }
    }
    PE.store(invoke!(call.slow(), embed(bootstrap, is_interrupted, locate))?, Relaxed);
    if is_new {
        *last_id() = id;
    }
    IS_MULTI_NODE.store(invoke!(call.quick(), is_multi_node())?, Relaxed);
    Ok(())
}

/// Collective. Lets kernels run, if all PEs have chosen their GPU.
#[pyfunction]
fn ready(py: Python) -> PyResult<()> {
    let call = Call::new(py, "init");
    invoke!(call.slow(), ready())
}

/// Collective. Waits for all PEs and their GPUs, and leaves the job. Arrays keep their values.
#[pyfunction]
fn finalize(py: Python) -> PyResult<()> {
    let call = Call::new(py, "finalize");
    if !is_initialized(py)? {
        return Ok(());
    }
    wait_for_gpu(py, "finalize", None)?;
    if BLOCKED.load(Relaxed) > 0 {
        return Err(
            call.invalid("another thread is in a call, or this one is and runs a signal handler")
        );
    }
    IS_ENDING.store(true, Relaxed);
    let ended = invoke!(call.slow(), finalize());
    IS_ENDING.store(false, Relaxed);
    ended
}

/// Whether this process is in a job.
#[pyfunction]
pub fn is_initialized(py: Python) -> PyResult<bool> {
    let call = Call::new(py, "is_initialized");
    Ok(!IS_FORKED.load(Relaxed) && invoke!(call.quick(), is_running())?)
}

#[pyfunction]
fn init_status(py: Python) -> PyResult<c_int> {
    let call = Call::new(py, "init_status");
    invoke!(call.quick(), init_status())
}

/// A name for a new job. One process makes it, and passes it to the `init` of all.
#[pyfunction]
fn unique_id(py: Python) -> PyResult<Bound<PyBytes>> {
    let (call, mut id) = (Call::new(py, "unique_id"), [0; size_of::<Id>()]);
    invoke!(call.quick(), new_id(&mut id)).map(|()| PyBytes::new(py, &id))
}

/// Ends the job, if there is one.
#[pyfunction]
fn abort(py: Python, why: &str, status: c_int, on_purpose: bool) -> PyResult<()> {
    let call = Call::new(py, "abort");
    match is_initialized(py)? {
        true => invoke!(call.quick(), abort(Text::new(why), status, on_purpose)),
        false => Ok(()),
    }
}

/// If the job has failed, waits until its kernels have left.
#[pyfunction]
fn await_kernels(py: Python) -> PyResult<()> {
    let call = Call::new(py, "exit");
    if is_initialized(py)? { invoke!(call.slow(), await_kernels()) } else { Ok(()) }
}

#[pyfunction]
fn note_fork() {
    IS_FORKED.store(PE.load(Relaxed) >= 0, Relaxed);
}

/// Opens this PE's GPU, which is `wanted` if that is given. Returns its number, unless it is emulated.
#[pyfunction]
fn open_gpu(py: Python, wanted: Option<u16>) -> PyResult<Option<c_int>> {
    let call = Call::new(py, "device");
    if call.gpu()?.is_none() {
        call.may_open_gpu()?;
    }
    Ok(Some(invoke!(call.slow(), open_gpu(wanted.map_or(-1, c_int::from)))?)
        .filter(|&gpu| gpu >= 0))
}

/// The number of GPUs that symheap can use.
#[pyfunction]
fn device_count(py: Python) -> PyResult<usize> {
    let call = Call::new(py, "device_count");
    invoke!(call.slow(), count_gpus())
}

/// Waits for `stream`, or for all work on this PE's GPU. It raises if a kernel has ended the job.
#[pyfunction]
#[pyo3(signature = (stream = None))]
fn synchronize(py: Python, stream: Option<Stream>) -> PyResult<()> {
    wait_for_gpu(py, "synchronize", stream)
}

/// The same as a part of the call `name`.
pub fn wait_for_gpu(py: Python, name: &str, stream: Option<Stream>) -> PyResult<()> {
    let mut call = Call::new(py, name);
    call.is_binding = false;
    call.order(None, false)?;
    invoke!(call.slow(), synchronize(stream.map(Stream::raw).as_ref()))
}

/// This PE's part of the `blocks` that its GPU holds at once.
#[pyfunction]
fn share_of_gpu(py: Python, blocks: c_int) -> PyResult<c_int> {
    let call = Call::new(py, "max_collective_blocks");
    invoke!(call.collective(), share_of_gpu(blocks))
}

/// Collective. Raises on all PEs unless each one's `blocks` are from 1 to its `most`.
#[pyfunction]
fn agree_launch(py: Python, blocks: usize, most: c_int) -> PyResult<()> {
    let call = Call::new(py, "collective_launch");
    invoke!(call.collective(), agree_launch(blocks, most, 0)).map(drop)
}

crate::functions!(
    start start_by_id start_over_tcp ready finalize is_initialized init_status unique_id abort
    await_kernels note_fork open_gpu device_count synchronize share_of_gpu agree_launch
);
