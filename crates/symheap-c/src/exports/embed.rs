//! The function table for the Python module, and the functions that only Python needs.

use std::ffi::{c_int, c_void};

use symheap_abi::{Bootstrap, ByteSlice, FunctionTable, Id, LAYOUT, Locate, TEAM_WORLD};
use symheap_core::bootstrap::id::UniqueId;
use symheap_core::bootstrap::rendezvous::Rendezvous;
use symheap_core::bootstrap::tcp::Tcp;
use symheap_core::gpu::cuda::choose_gpu;
use symheap_core::job::{Failure, INTERRUPT};
use symheap_core::{Result, hang};

use super::{
    allocation_ref, amo, collective, context, memory, nvshmem, refusal, rma, setup, space, stream,
    team, wait,
};
use crate::site::Site;
use crate::state::runtime::Runtime;
use crate::{exit, invalid, origin};

#[unsafe(no_mangle)]
extern "C" fn symheap_core() -> &'static FunctionTable<Site> {
    const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");
    static TABLE: FunctionTable<Site> = FunctionTable {
        // SAFETY: the pointer is to the first byte of a static string.
        version: unsafe { &*VERSION.as_ptr().cast() },
        layout: LAYOUT,
        release: allocation_ref::release,
        embed,
        new_id,
        is_multi_node,
        ready: nvshmem::symheap_ready,
        init_status: nvshmem::symheap_init_status,
        is_running,
        finalize: setup::symheap_finalize,
        abort,
        time_out,
        longest_stream_wait,
        await_kernels,
        open_gpu,
        gpu_ordinal,
        count_gpus,
        synchronize,
        share_of_gpu: nvshmem::symheap_share_of_gpu,
        agree_launch: nvshmem::symheap_agree_launch,
        check_handles: refusal::check_handles,
        refuse: refusal::refuse,
        agree_on_dtype: refusal::agree_on_dtype,
        allocate_ref: allocation_ref::allocate_ref,
        allocate_copy: allocation_ref::allocate_copy,
        trim: allocation_ref::trim,
        buffer_register_symmetric_at_preferred_address:
            nvshmem::symheap_buffer_register_symmetric_at_preferred_address,
        buffer_unregister_symmetric: nvshmem::symheap_buffer_unregister_symmetric,
        is_symmetric,
        addr_accessible: memory::symheap_addr_accessible,
        team_ptr: memory::symheap_team_ptr,
        space_create: space::symheap_space_create,
        space_destroy: space::symheap_space_destroy,
        space_get_team: space::symheap_space_get_team,
        space_get_caps: space::symheap_space_get_caps,
        team_my_pe: team::symheap_team_my_pe,
        team_n_pes: team::symheap_team_n_pes,
        team_translate_pe: team::symheap_team_translate_pe,
        team_split_strided: team::symheap_team_split_strided,
        team_split_2d: team::symheap_team_split_2d,
        team_create: team::symheap_team_create,
        team_get_uniqueid: team::symheap_team_get_uniqueid,
        team_init: team::symheap_team_init,
        team_get_config: team::symheap_team_get_config,
        team_destroy: team::symheap_team_destroy,
        team_create_ctx: context::symheap_team_create_ctx,
        ctx_get_team: context::symheap_ctx_get_team,
        ctx_destroy: context::symheap_ctx_destroy,
        session: context::symheap_session,
        p: rma::symheap_p,
        g: rma::symheap_g,
        put: rma::symheap_put,
        get: rma::symheap_get,
        strided: rma::symheap_strided,
        put_signal: rma::symheap_put_signal,
        signal: amo::symheap_signal,
        atomic: amo::symheap_atomic,
        deliver: amo::symheap_deliver,
        wait: wait::symheap_wait,
        wait_many: wait::symheap_wait_many,
        signal_fetch: wait::symheap_signal_fetch,
        set_lock: amo::symheap_set_lock,
        test_lock: amo::symheap_test_lock,
        clear_lock: amo::symheap_clear_lock,
        fence: context::symheap_fence,
        quiet: context::symheap_quiet,
        pe_quiet: context::symheap_pe_quiet,
        on_team: collective::symheap_on_team,
        p_on_stream: stream::symheap_p_on_stream,
        transfer_on_stream: stream::symheap_transfer_on_stream,
        strided_on_stream: stream::symheap_strided_on_stream,
        wait_on_stream: stream::symheap_wait_on_stream,
        quiet_on_stream: stream::symheap_quiet_on_stream,
        on_stream: collective::symheap_on_stream,
        alltoallv: collective::symheap_alltoallv,
        send_recv: stream::symheap_send_recv,
    };
    &TABLE
}

fn rendezvous(bootstrap: &Bootstrap) -> Result<Option<Rendezvous>> {
    match *bootstrap {
        Bootstrap::Launcher => Ok(None),
        Bootstrap::Id { id, pe, pes, nodes } => {
            let found = Rendezvous::new(&UniqueId::from_bytes(id)?, pe as isize, pes as isize)?;
            Ok(Some(if nodes == 0 { found } else { found.knowing(nodes > 1) }))
        }
        Bootstrap::Tcp { numbers, server, secret } => {
            let mut tcp = Tcp::new();
            let setters = [Tcp::nodes, Tcp::node_id, Tcp::pes_per_node];
            for (number, set) in numbers.into_iter().zip(setters) {
                if let Ok(number) = number.try_into() {
                    tcp = set(tcp, number);
                }
            }
            if !server.bytes().is_empty() {
                tcp = tcp.server(server.string());
            }
            if !secret.bytes().is_empty() {
                tcp = tcp.secret(secret.bytes());
            }
            tcp.rendezvous().map(Some)
        }
    }
}

/// Joins a job, and returns the PE's number. A wait gives up when `is_interrupted` returns true.
extern "C" fn embed(
    site: &Site,
    bootstrap: &Bootstrap,
    is_interrupted: extern "C" fn() -> bool,
    locate: Locate,
) -> c_int {
    origin::PYTHON.get_or_init(|| locate);
    INTERRUPT.get_or_init(|| is_interrupted);
    match rendezvous(bootstrap).and_then(|found| setup::init(site, 0, found.as_ref())) {
        Ok(_) => team::symheap_team_my_pe(site, TEAM_WORLD),
        Err(error) => {
            site.fail(error);
            -1
        }
    }
}

extern "C" fn new_id(site: &Site, id: &mut Id) {
    match UniqueId::new() {
        Ok(new) => id.copy_from_slice(new.as_bytes()),
        Err(error) => site.fail(error),
    }
}

extern "C" fn is_multi_node(site: &Site) -> bool {
    site.run_untraced(|runtime| Ok(runtime.pe.job.is_multi_node()))
}

extern "C" fn is_running(_: &Site) -> bool {
    Runtime::get().is_some()
}

/// Ends the job with `status`. The caller ends its own process.
extern "C" fn abort(_: &Site, why: ByteSlice, status: c_int, on_purpose: bool) {
    if let Some(Runtime { pe, .. }) = Runtime::get() {
        pe.job.abort(Failure { pe: pe.me, message: why.string(), status, on_purpose });
    }
}

/// Ends the job with a report of its waits, under the headline `why`.
extern "C" fn time_out(_: &Site, why: ByteSlice) {
    if let Some(Runtime { pe, .. }) = Runtime::get() {
        hang::time_out(&pe.job, pe.me, &why.string());
    }
}

/// In seconds. It is an error if the job has failed.
extern "C" fn longest_stream_wait(site: &Site) -> f64 {
    site.run_untraced(|Runtime { pe, .. }| {
        pe.job.check().map(|()| hang::longest_stream_wait(&pe.job, pe.me))
    })
}

extern "C" fn await_kernels(_: &Site) {
    if Runtime::get().is_some_and(|runtime| runtime.pe.job.failure().is_some()) {
        exit::await_kernels();
    }
}

/// Opens GPU `wanted`, or the default one if that is negative. Returns the GPU's number, or -1 if
/// it is emulated.
extern "C" fn open_gpu(site: &Site, wanted: c_int) -> c_int {
    site.run(|Runtime { pe, .. }| {
        let wanted = usize::try_from(wanted).ok();
        if let Some(wanted) = wanted.filter(|_| pe.gpu_if_open().is_none()) {
            choose_gpu(wanted)?;
        }
        match (pe.gpu()?.backend.info().ordinal, wanted) {
            (Some(open), Some(wanted)) if open != wanted => {
                Err(invalid(format!("it has GPU {open} already, and cannot have GPU {wanted}")))
            }
            (open, _) => Ok(open.map_or(-1, |open| open as c_int)),
        }
    })
}

/// Returns the GPU's number, or -1 unless a real GPU is open.
extern "C" fn gpu_ordinal(_: &Site) -> c_int {
    Runtime::get().and_then(Runtime::gpu_ordinal).map_or(-1, |ordinal| ordinal as c_int)
}

extern "C" fn count_gpus(site: &Site) -> usize {
    symheap_core::gpu::device_count().map_err(|error| site.fail(error)).unwrap_or(0)
}

/// Waits for `stream`, or for the whole GPU.
///
/// # Safety
/// `stream`, if given, is a CUDA stream.
unsafe extern "C" fn synchronize(site: &Site, stream: Option<&*mut c_void>) {
    site.run(|runtime| match stream {
        // SAFETY: `stream` is a CUDA stream, as this function requires.
        Some(&stream) => unsafe {
            runtime.on_stream(stream, |_, queue| runtime.pe.wait_for(queue))
        },
        None => runtime.pe.wait_for_gpu(),
    });
}

extern "C" fn is_symmetric(site: &Site, at: usize, bytes: usize) -> bool {
    site.run_untraced(|runtime| Ok(runtime.find(at, bytes).is_some()))
}
