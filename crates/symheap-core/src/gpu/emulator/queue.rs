//! An emulated stream.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use symheap_device::abi::emulated::{Access, Effect};

use super::grid::{Grid, Scheduler};
use super::meter::Meter;
use super::races::{self, Submission};
use crate::base::{host_copy, host_zero};
use crate::gpu::{Queue, QueueEvent, WordWrite, own};
use crate::hang::{Role, spawn};
use crate::job::{Job, Needs, Wait, replay};
use crate::{Result, lock};

enum Work {
    Run(Box<Grid>, Option<Submission>),
    Call(Box<dyn FnOnce() + Send>),
}

/// An emulated stream. Its thread ends once this is dropped and the queued work is done.
pub struct Worker {
    work: mpsc::Sender<Work>,
    pending: Arc<(Mutex<usize>, Condvar)>,
    job: Arc<Job>,
    pe: usize,
    /// Its slot in the deterministic scheduler, [`replay`].
    slot: usize,
    meter: Arc<Meter>,
    /// Its state in the race detector, if that is on.
    pub races: Option<Arc<races::Stream>>,
}

impl Worker {
    /// Starts the PE's queue of this `number`.
    pub fn start(job: Arc<Job>, pe: usize, number: usize, meter: Meter) -> Result<Self> {
        let ((work, queued), slot) = (mpsc::channel(), replay::STREAMS + number);
        let (pending, meter) = (Arc::default(), Arc::new(meter));
        let worker = Self { work, pending, job: Arc::clone(&job), pe, slot, meter, races: None };
        let (pending, meter) = (Arc::clone(&worker.pending), Arc::clone(&worker.meter));
        let main = move || {
            let (mut scheduler, turns) = (Scheduler::new(Arc::clone(&job), pe), job.turns());
            turns.into_iter().for_each(|turns| turns.bind_thread(pe, slot));
            for work in queued {
                turns.into_iter().for_each(|turns| _ = turns.await_turn());
                match work {
                    Work::Run(grid, submission) => scheduler.run(*grid, &meter, submission),
                    Work::Call(call) => call(),
                }
                let mut left = lock(&pending.0);
                *left -= 1;
                if *left == 0 {
                    turns.into_iter().for_each(|turns| turns.go_idle());
                    pending.1.notify_all();
                }
            }
        };
        spawn(format!("PE {pe} stream"), Role::Stream, main).map(|_| worker)
    }

    /// Passes the turn on up to `most` times while the stream has work. Returns whether the calling
    /// thread is being scheduled.
    fn pass_while_busy(&self, most: usize) -> bool {
        (0..most).take_while(|_| *lock(&self.pending.0) > 0).all(|_| self.job.pass_turn())
    }

    pub fn launch(&self, grid: Grid) {
        self.submit(Work::Run(Box::new(grid), self.submission()));
    }

    fn submission(&self) -> Option<Submission> {
        self.races.as_ref().map(races::Stream::submit)
    }

    /// Tells the race detector that the host has waited for the work so far.
    fn note_wait(&self) {
        self.races.as_deref().inspect(|races| races.synchronize());
    }

    /// Runs `call` after all earlier work.
    fn call(&self, call: impl FnOnce() + Send + 'static) {
        if *lock(&self.pending.0) == 0 { call() } else { self.submit(Work::Call(Box::new(call))) }
    }

    /// Tells the link model, if it is measuring, of accesses that follow all earlier work.
    fn observe<const N: usize>(&self, accesses: [(Effect, usize); N], bytes: usize, is_flag: bool) {
        if self.job.links().is_some() {
            let meter = Arc::clone(&self.meter);
            let accesses = accesses.map(|(effect, at)| Access { effect, at, bytes, is_flag });
            self.call(move || meter.observe_stream(&accesses));
        }
    }

    fn submit(&self, work: Work) {
        let mut pending = lock(&self.pending.0);
        *pending += 1;
        self.job.turns().into_iter().for_each(|turns| turns.make_runnable(self.pe, self.slot));
        self.work.send(work).expect("the stream's thread outlives its sender");
    }
}

impl Queue for Worker {
    /// Sleeps briefly before it answers no, which leaves the cores to the kernels.
    fn is_idle(&self) -> Result<bool> {
        let timeout = Duration::from_millis(if self.pass_while_busy(64) { 0 } else { 5 });
        let waited =
            self.pending.1.wait_timeout_while(lock(&self.pending.0), timeout, |left| *left > 0);
        let is_idle = *waited.unwrap_or_else(PoisonError::into_inner).0 == 0;
        if is_idle {
            self.note_wait();
        }
        Ok(is_idle)
    }

    unsafe fn copy(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        self.observe([(Effect::Load, src), (Effect::Store, dst)], bytes, false);
        // SAFETY: both ranges stay mapped, and `dst` free of references, until the queue has
        // finished, as this function requires.
        let copy = move |done, len| unsafe { host_copy(dst + done, src + done, len) };
        match self.submission() {
            Some(submission) => self.call(move || submission.copy(dst, src, bytes, copy)),
            None => self.call(move || copy(0, bytes)),
        }
        Ok(())
    }

    unsafe fn zero(&self, dst: usize, bytes: usize) -> Result<()> {
        // Discarding whole pages keeps them from taking memory.
        let (page, end) = (rustix::param::page_size(), dst + bytes);
        let first = dst.next_multiple_of(page).min(end);
        let last = (end / page * page).max(first);
        // SAFETY: the range stays mapped and free of references, as this function requires. A queue
        // zeroes only device memory, which is in the job's file, where removed pages read as zeros.
        self.call(move || unsafe {
            host_zero(dst, first - dst);
            // The kernel refuses this for pages that the program has locked.
            if rustix::mm::madvise(first as _, last - first, rustix::mm::Advice::LinuxRemove)
                .is_err()
            {
                host_zero(first, last - first);
            }
            host_zero(last, end - last);
        });
        Ok(())
    }

    fn id(&self) -> Result<u64> {
        Ok(self.slot as u64)
    }

    unsafe fn wait_for_word(&self, at: usize, value: u32) -> Result<()> {
        let (job, pe, submission) = (Arc::clone(&self.job), self.pe, self.submission());
        self.submit(Work::Call(Box::new(move || {
            // SAFETY: the word stays mapped, as this function requires, and only atomics reach it.
            let word = unsafe { AtomicU32::from_ptr(at as *mut u32) };
            let ready = || Ok((word.load(Ordering::Acquire) == value).then_some(()));
            let text = "a stream waits for its team's earlier collective on another stream";
            // If the job has failed, the stream's later kernels end at once.
            let _ = job.wait(pe, ready, || Ok(Wait::new(Needs::Anyone, text)));
            submission.inspect(|submission| submission.await_word(at));
        })));
        self.observe([(Effect::Load, at)], size_of::<u32>(), true);
        Ok(())
    }

    unsafe fn write_words(&self, words: &[WordWrite]) -> Result<()> {
        for &WordWrite { at, bytes, value } in words {
            self.observe([(Effect::Store, at)], bytes, true);
            // SAFETY: the word is aligned and stays mapped, as this function requires.
            let store = move |_, _| unsafe {
                match bytes {
                    4 => AtomicU32::from_ptr(at as *mut u32).store(value as u32, Ordering::Release),
                    _ => AtomicU64::from_ptr(at as *mut u64).store(value, Ordering::Release),
                }
            };
            match self.submission() {
                Some(submission) => self.call(move || submission.copy(at, 0, bytes, store)),
                None => self.call(move || store(0, bytes)),
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.pass_while_busy(usize::MAX);
        drop(self.pending.1.wait_while(lock(&self.pending.0), |left| *left > 0));
        self.note_wait();
        Ok(())
    }

    fn record_event(&self) -> Result<Box<dyn QueueEvent>> {
        let moment = Arc::<OnceLock<_>>::default();
        let marked = Arc::clone(&moment);
        self.call(move || _ = marked.set(Instant::now()));
        Ok(Box::new(Event { moment, races: self.races.clone() }))
    }

    fn raw(&self) -> Option<*mut c_void> {
        None
    }
}

struct Event {
    moment: Arc<OnceLock<Instant>>,
    races: Option<Arc<races::Stream>>,
}

impl Event {
    /// When the stream passed it. The host that learns this has waited for the stream.
    fn passed(&self) -> Option<Instant> {
        let moment = *self.moment.get()?;
        self.races.as_deref().inspect(|races| races.synchronize());
        Some(moment)
    }
}

impl QueueEvent for Event {
    fn since(&self, earlier: &dyn QueueEvent) -> Result<Option<Duration>> {
        Ok(self.passed().zip(own::<Self>(earlier).passed()).map(|(later, earlier)| later - earlier))
    }
}
