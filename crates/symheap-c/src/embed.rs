//! What the Python module needs beyond C's calls, and the table by which it finds them all.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use symheap::UniqueId;
use symheap::internal::{Failure, Fill, Heap, INTERRUPT, Pe, Rendezvous, Request, choose_gpu};

use crate::abi::{Core, Held, Id, Locate, Shape, Site, Space, Team};
use crate::runtime::Runtime;
use crate::{
    collective, context, exit, invalid, lock, memory, nvshmem, origin, setup, space, stream, team,
    transfer, wait, word,
};

#[unsafe(no_mangle)]
extern "C" fn symheap_core() -> &'static Core {
    const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");
    static CORE: Core = Core {
        // SAFETY: the first byte of a constant.
        version: unsafe { &*VERSION.as_ptr().cast() },
        release,
        embed,
        new_id,
        is_spread,
        ready: nvshmem::symheap_ready,
        init_status: nvshmem::symheap_init_status,
        is_running,
        finalize: setup::symheap_finalize,
        abort,
        await_kernels,
        open_gpu,
        count_gpus,
        synchronize,
        share_of_gpu: nvshmem::symheap_share_of_gpu,
        agree_launch: nvshmem::symheap_agree_launch,
        hold,
        buffer_register_symmetric_at_preferred_address:
            nvshmem::symheap_buffer_register_symmetric_at_preferred_address,
        buffer_unregister_symmetric: nvshmem::symheap_buffer_unregister_symmetric,
        is_symmetric,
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
        team_destroy: team::symheap_team_destroy,
        team_create_ctx: context::symheap_team_create_ctx,
        ctx_destroy: context::symheap_ctx_destroy,
        p: transfer::symheap_p,
        g: transfer::symheap_g,
        put: transfer::symheap_put,
        get: transfer::symheap_get,
        strided: transfer::symheap_strided,
        put_signal: transfer::symheap_put_signal,
        signal: word::symheap_signal,
        atomic: word::symheap_atomic,
        watch: wait::symheap_watch,
        watch_many: wait::symheap_watch_many,
        signal_fetch: wait::symheap_signal_fetch,
        set_lock: word::symheap_set_lock,
        test_lock: word::symheap_test_lock,
        clear_lock: word::symheap_clear_lock,
        fence: context::symheap_fence,
        quiet: context::symheap_quiet,
        on_team: collective::symheap_on_team,
        p_on_stream: stream::symheap_p_on_stream,
        transfer_on_stream: stream::symheap_transfer_on_stream,
        strided_on_stream: stream::symheap_strided_on_stream,
        watch_on_stream: stream::symheap_watch_on_stream,
        quiet_on_stream: stream::symheap_quiet_on_stream,
        on_stream: collective::symheap_on_stream,
    };
    &CORE
}

/// Joins a job, and returns the PE's number. `machines` is 0 if it is not known. Waits give up when `is_interrupted` says so.
extern "C" fn embed(
    site: &Site,
    id: Option<&Id>,
    &[pe, pes, machines]: &[c_int; 3],
    is_interrupted: extern "C" fn() -> bool,
    locate: Locate,
) -> c_int {
    origin::PYTHON.get_or_init(|| locate);
    INTERRUPT.get_or_init(|| is_interrupted);
    let knowing =
        |found: Rendezvous| if machines == 0 { found } else { found.knowing(machines > 1) };
    let find = |id: &Id| {
        Rendezvous::new(&UniqueId::from_bytes(id)?, pe as isize, pes as isize).map(knowing)
    };
    let rendezvous = id.map(find).transpose();
    match rendezvous.and_then(|rendezvous| setup::init(site, 0, rendezvous.as_ref())) {
        Ok(_) => team::symheap_team_my_pe(site, team::WORLD),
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

extern "C" fn is_spread(site: &Site) -> bool {
    site.run_unseen(|runtime| Ok(runtime.pe.job.is_spread()))
}

extern "C" fn is_running(_: &Site) -> bool {
    Runtime::get().is_some()
}

/// Ends the job with `status`, and leaves it to the caller to end its process.
unsafe extern "C" fn abort(_: &Site, why: *const u8, len: usize, status: c_int, on_purpose: bool) {
    // SAFETY: the caller's text.
    let message = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(why, len) }).into();
    if let Some(Runtime { pe, .. }) = Runtime::get() {
        pe.job.abort(Failure { pe: pe.me, message, status, on_purpose });
    }
}

extern "C" fn await_kernels(_: &Site) {
    if Runtime::get().is_some_and(|runtime| runtime.pe.job.failure().is_some()) {
        exit::await_kernels();
    }
}

/// Opens the GPU, which is `wanted` unless that is negative. Returns its number, or -1 if it is emulated.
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

extern "C" fn count_gpus(site: &Site) -> usize {
    symheap::device_count().map_err(|error| site.fail(error)).unwrap_or(0)
}

/// Waits for `stream`, or for the whole GPU.
unsafe extern "C" fn synchronize(site: &Site, stream: Option<&*mut c_void>) {
    site.run(|runtime| match stream {
        // SAFETY: the program's stream.
        Some(&stream) => unsafe {
            runtime.on_stream(stream, |_, queue| runtime.pe.wait_for(queue))
        },
        None => runtime.pe.wait_for_gpu(),
    });
}

extern "C" fn is_symmetric(site: &Site, at: usize, bytes: usize) -> bool {
    site.run_unseen(|runtime| Ok(runtime.find(at, bytes).is_some()))
}

/// The blocks that the program has dropped. Its streams may still be using them.
pub type Dropped = Mutex<Vec<(Arc<Heap>, usize)>>;

/// Fields are dropped in this order.
struct Hold {
    heap: Arc<Heap>,
    at: usize,
    dropped: Arc<Dropped>,
    _pe: Arc<Pe>,
}

/// Collective over `team`, or over that of `space` if it is `SHMEM_TEAM_INVALID`. Allocates a block
/// that is freed once all members have released it.
extern "C" fn hold(site: &Site, team: Team, space: Space, shape: &Shape, zeroed: bool) -> Held {
    site.run(|runtime @ Runtime { pe, dropped, .. }| {
        let team = match team {
            team::INVALID => runtime.space_team(space)?.map_or_else(|| pe.device_team(), Ok)?,
            team => runtime.team(team)?,
        };
        let done = std::mem::take(&mut *lock(dropped));
        if !done.is_empty() {
            pe.wait_for_gpu()?;
            done.into_iter().for_each(|(heap, at)| heap.retire(at));
        }
        let (heap, &Shape { count, size, align }) =
            (runtime.heap(team, space)?.into_owned(), shape);
        let fill = if zeroed { Fill::Zeros } else { Fill::Nothing };
        // SAFETY: nothing is copied.
        let block = unsafe { pe.allocate(team, &heap, Request { count, size, align }, fill) }?;
        let (at, on_device) = (block.addresses.start, heap.on_device);
        let hold = Hold { heap, at, dropped: Arc::clone(dropped), _pe: Arc::clone(pe) };
        Ok(Held { at, hold: Box::into_raw(Box::new(hold)) as usize, on_device })
    })
}

unsafe extern "C" fn release(hold: usize) {
    // SAFETY: `hold` made it, and it comes back once.
    let hold = unsafe { Box::from_raw(hold as *mut Hold) };
    lock(&hold.dropped).push((Arc::clone(&hold.heap), hold.at));
}
