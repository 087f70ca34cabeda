//! Joining and leaving a job, and the PE's GPU.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use symheap_abi::{Bootstrap, ByteSlice, Id};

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

/// Joins the job that has the unique id `id`. `nodes` is 0 if their number is not known.
#[pyfunction]
fn start_by_id(py: Python, id: &[u8], pe: c_int, pes: c_int, nodes: c_int) -> PyResult<()> {
    let refuse = |_| Call::new(py, "init").invalid("`unique_id` is not one that symheap made");
    join(py, &Bootstrap::Id { id: id.try_into().map_err(refuse)?, pe, pes, nodes })
}

/// Joins over TCP. Negative numbers and empty strings are taken from the environment.
#[pyfunction]
fn start_over_tcp(
    py: Python,
    nodes: c_int,
    node_id: c_int,
    pes_per_node: c_int,
    server: &str,
    secret: &[u8],
) -> PyResult<()> {
    let (server, secret) = (ByteSlice::new(server), ByteSlice::new(secret));
    join(py, &Bootstrap::Tcp { numbers: [nodes, node_id, pes_per_node], server, secret })
}

fn join(py: Python, bootstrap: &Bootstrap) -> PyResult<()> {
    let call = Call::new(py, "init");
    /// The unique id of the latest job that had one.
    static LAST_ID: Mutex<Option<Id>> = Mutex::new(None);
    let last_id = || LAST_ID.lock().expect("its holders do not panic");
    let id = if let Bootstrap::Id { id, .. } = bootstrap { Some(**id) } else { None };
    // A new id gives new host memory. Every other method reuses the previous job's memory file.
    let is_new = id.is_some() && id != *last_id();
    if !is_new && BLOCKS.load(Relaxed) > 0 && !is_initialized(py)? {
        py.import("gc")?.call_method0("collect")?;
        if let alive @ 1.. = BLOCKS.load(Relaxed) {
            return Err(call.invalid(format!(
                "{alive} arrays of the last job are alive, where the new heaps would be: delete them and their views first"
            )));
        }
    }
    PE.store(invoke!(call.without_gil(), embed(bootstrap, is_interrupted, locate))?, Relaxed);
    if is_new {
        *last_id() = id;
    }
    IS_MULTI_NODE.store(invoke!(call.with_gil(), is_multi_node())?, Relaxed);
    Ok(())
}

/// Collective. Connects the PEs' GPUs so that kernels can run, if every PE has chosen one.
#[pyfunction]
fn ready(py: Python) -> PyResult<()> {
    invoke!((py, "init").without_gil(), ready())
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
    let ended = invoke!(call.without_gil(), finalize());
    IS_ENDING.store(false, Relaxed);
    ended
}

/// Whether this process is in a job.
#[pyfunction]
pub fn is_initialized(py: Python) -> PyResult<bool> {
    let call = Call::new(py, "is_initialized");
    Ok(!IS_FORKED.load(Relaxed) && invoke!(call.with_gil(), is_running())?)
}

#[pyfunction]
fn init_status(py: Python) -> PyResult<c_int> {
    invoke!((py, "init_status").with_gil(), init_status())
}

/// Creates the unique id of a new job. One process calls this, and all pass the id to `init`.
#[pyfunction]
fn unique_id(py: Python) -> PyResult<Bound<PyBytes>> {
    let (call, mut id) = (Call::new(py, "unique_id"), [0; size_of::<Id>()]);
    invoke!(call.with_gil(), new_id(&mut id)).map(|()| PyBytes::new(py, &id))
}

/// Ends the job, if there is one.
#[pyfunction]
fn abort(py: Python, why: &str, status: c_int, on_purpose: bool) -> PyResult<()> {
    let call = Call::new(py, "abort");
    match is_initialized(py)? {
        true => invoke!(call.with_gil(), abort(ByteSlice::new(why), status, on_purpose)),
        false => Ok(()),
    }
}

/// Ends the job with a report of its waits, under the headline `why`.
#[pyfunction]
fn time_out(py: Python, why: &str) -> PyResult<()> {
    invoke!((py, "time_out").without_gil(), time_out(ByteSlice::new(why)))
}

/// For how many seconds a stream-ordered call of this PE has been waiting. It raises if the job has failed.
#[pyfunction]
fn longest_stream_wait(py: Python) -> PyResult<f64> {
    invoke!((py, "longest_stream_wait").with_gil(), longest_stream_wait())
}

/// If the job has failed, waits until its kernels have exited.
#[pyfunction]
fn await_kernels(py: Python) -> PyResult<()> {
    let call = Call::new(py, "exit");
    if is_initialized(py)? { invoke!(call.without_gil(), await_kernels()) } else { Ok(()) }
}

#[pyfunction]
fn note_fork() {
    IS_FORKED.store(PE.load(Relaxed) >= 0, Relaxed);
}

/// Opens this PE's GPU, which is `wanted` if given. Returns its number, or None if it is emulated.
#[pyfunction]
fn open_gpu(py: Python, wanted: Option<u16>) -> PyResult<Option<c_int>> {
    let call = Call::new(py, "device");
    if call.gpu()?.is_none() {
        call.may_open_gpu()?;
    }
    Ok(Some(invoke!(call.without_gil(), open_gpu(wanted.map_or(-1, c_int::from)))?)
        .filter(|&gpu| gpu >= 0))
}

/// The number of GPUs that symheap can use.
#[pyfunction]
fn device_count(py: Python) -> PyResult<usize> {
    invoke!((py, "device_count").without_gil(), count_gpus())
}

/// Waits for `stream`, or for all work on this PE's GPU. It raises if a kernel has ended the job.
#[pyfunction]
#[pyo3(signature = (stream = None))]
fn synchronize(py: Python, stream: Option<Stream>) -> PyResult<()> {
    wait_for_gpu(py, "synchronize", stream)
}

/// Waits for `stream`, or for the whole GPU, on behalf of the call `name`.
pub fn wait_for_gpu(py: Python, name: &str, stream: Option<Stream>) -> PyResult<()> {
    let mut call = Call::new(py, name);
    call.has_waiting_peers = false;
    call.order(None, false)?;
    invoke!(call.without_gil(), synchronize(stream.map(Stream::raw).as_ref()))
}

/// Returns this PE's share of the `blocks` that can be resident on its GPU at once.
#[pyfunction]
fn share_of_gpu(py: Python, blocks: c_int) -> PyResult<c_int> {
    invoke!((py, "max_collective_blocks").collective(), share_of_gpu(blocks))
}

/// Collective. Raises on all PEs unless every PE's `blocks` is between 1 and its `most`.
#[pyfunction]
fn agree_launch(py: Python, blocks: usize, most: c_int) -> PyResult<()> {
    invoke!((py, "collective_launch").collective(), agree_launch(blocks, most, 0)).map(drop)
}

crate::functions!(
    start start_by_id start_over_tcp ready finalize is_initialized init_status unique_id abort
    time_out longest_stream_wait await_kernels note_fork open_gpu device_count synchronize share_of_gpu agree_launch
);
