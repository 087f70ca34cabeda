//! A process's connection to the other nodes, and its progress thread.
//!
//! A thread of the program that waits makes the progress itself. Otherwise the progress thread does,
//! so that transfers continue while the program computes.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::dispatch::Target;
use super::interface::Properties;
use super::nic::{self, Wishes};
use super::protocol::Protocol;
use super::wire::RemoteKey;
use super::{Export, Handler, RemoteAddr, Transport, ofi, wire};
use crate::hang::{Role, spawn};
use crate::job::progress::Progress;
use crate::job::{Job, Needs, NicAddress, State as PeState, Wait};
use crate::{Error, Result, ensure, lock};

/// How long the progress thread sleeps at a time while the program's threads make the progress.
const STAND_BY: Duration = Duration::from_millis(1);
/// How long a small write may wait for others to share its message.
const BATCH_TIME: Duration = Duration::from_micros(50);
/// A write that follows the previous one within this time belongs to a burst, and is batched.
const BURST: Duration = Duration::from_micros(3);
/// How long it keeps polling after the last completion before it blocks.
const SPIN: Duration = Duration::from_micros(100);
/// How long a network error waits before it ends the job. Meanwhile the real cause, such as a PE
/// that was killed, may be reported.
const ERROR_DELAY: Duration = Duration::from_secs(3);

/// The connection to the other nodes, which all PEs of a process share.
pub struct Net {
    pub(super) job: Arc<Job>,
    /// The PEs of this process.
    pub(super) pes: Range<usize>,
    pub(super) state: Mutex<State>,
    /// The handlers of the device heaps, by PE. The staging thread finds them without that lock, which a
    /// polling thread mostly holds.
    pub(super) devices: Mutex<HashMap<usize, Weak<dyn Handler>>>,
    /// The threads that wait for the state's lock. Those that only poll stand back for them.
    contenders: AtomicUsize,
    /// Whether records are queued that the progress thread is to send after [`BATCH_TIME`].
    has_batch: AtomicBool,
    /// Whether a thread of the program has polled since the progress thread last looked.
    program_polls: AtomicBool,
    /// Whether the progress thread is blocked, until a message arrives or `wake_up` is written.
    is_asleep: AtomicBool,
    wake_up: OwnedFd,
    /// See [`Properties`].
    pub(super) max_bytes: usize,
    /// The most data in one record.
    pub(super) max_data: usize,
    pub(crate) reaches_gpus: bool,
    pub(super) registers_local: bool,
    /// Whether a peer serves our records only after the RMA writes that we started before them.
    pub(crate) orders_writes: bool,
    /// The provider, the NIC and whether that reaches GPU memory, for messages.
    pub(crate) name: String,
}

/// Fields are dropped in this order: the registrations before the handlers that keep their memory.
pub(super) struct State {
    pub protocol: Protocol,
    pub target: Target,
    /// When [`Net::send_soon`] last returned.
    last_write: Option<Instant>,
}

impl Net {
    /// Opens libfabric and starts the progress thread, for the process that has `pes`. This is
    /// collective over the job's processes.
    pub(crate) fn open(job: &Arc<Job>, pes: Range<usize>, wishes: &Wishes) -> Result<Arc<Self>> {
        let (cluster, me) = (job.cluster(), pes.start);
        let endpoint = Role::Transport.adopt(|| ofi::Endpoint::open(wishes, job.pes()))?;
        if job.local_rank(me) == 0 {
            warn_of_sockets(&endpoint.properties().provider, wishes, me);
        }
        let net = Self::new(job, pes, Box::new(endpoint))?;
        let describe =
            || Ok(Wait::new(Needs::Outside, "waits for the PEs of all nodes to initialise"));
        let ours = cluster.nic_address(me).provider();
        job.wait(me, || Ok(cluster.has_all_nic_addresses().then_some(())), describe)?;
        for pe in 0..job.pes() {
            let peer = cluster.nic_address(pe);
            if peer.is_blank() {
                return Err(job.abort(job.left_early(pe, me, "init")));
            }
            let theirs = peer.provider();
            ensure!(
                ours == theirs,
                Unavailable,
                "it has libfabric's provider {ours}, and PE {pe} has {theirs}: set FI_PROVIDER"
            );
            job.check_if(peer.is_checked());
        }
        job.set_progress(Arc::<Self>::downgrade(&net));
        let weak = Arc::downgrade(&net);
        let main = move || while weak.upgrade().is_some_and(|net| net.run_once()) {};
        spawn("symheap network", Role::Helper, main).map(|_| net)
    }

    /// Starts the protocol on `transport`, and publishes the endpoint's name for all of `pes`.
    pub(super) fn new(
        job: &Arc<Job>,
        pes: Range<usize>,
        transport: Box<dyn Transport>,
    ) -> Result<Arc<Self>> {
        let Properties { provider, nic, message_bytes, max_bytes, reaches_gpus, .. } =
            transport.properties().clone();
        let &Properties { registers_local, has_immediate_data, .. } = transport.properties();
        ensure!(
            message_bytes >= wire::MIN_MESSAGE,
            Unavailable,
            "the messages of libfabric's provider {provider} are too short"
        );
        let nic_address =
            NicAddress::new(pes.start, transport.name()?, &provider, job.is_checked());
        let wake_up = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(Error::system("make an event"))?;
        let protocol = Protocol::new(Arc::clone(job), transport, pes.start);
        let max_data = protocol.message_bytes - wire::OVERHEAD;
        let gpus = if reaches_gpus { "with" } else { "without" };
        pes.clone().for_each(|pe| job.cluster().set_nic_address(pe, &nic_address));
        Ok(Arc::new(Self {
            job: Arc::clone(job),
            pes,
            state: Mutex::new(State { protocol, target: Target::default(), last_write: None }),
            devices: Mutex::default(),
            contenders: 0.into(),
            has_batch: false.into(),
            program_polls: false.into(),
            is_asleep: false.into(),
            wake_up,
            max_bytes,
            max_data,
            reaches_gpus,
            registers_local,
            orders_writes: has_immediate_data,
            name: format!("{provider} on {nic}, {gpus} GPUDirect RDMA"),
        }))
    }

    /// Locks the state. The holder is mostly a thread that polls, so this spins before it blocks.
    #[inline]
    pub(super) fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.try_lock().unwrap_or_else(|_| {
            self.contenders.fetch_add(1, Relaxed);
            let mut taken = None;
            self.job.spin_briefly(|| {
                taken = self.state.try_lock().ok();
                taken.is_some()
            });
            let state = taken.unwrap_or_else(|| lock(&self.state));
            self.contenders.fetch_sub(1, Relaxed);
            state
        })
    }

    /// The messages and RMA operations that this process has started, and the bytes in them.
    pub(crate) fn traffic(&self) -> [u64; 2] {
        self.lock_state().protocol.traffic
    }

    /// Registers a chunk of one of our heaps, and returns the words with which peers
    /// [learn](Self::learn_keys) its key.
    ///
    /// # Safety
    /// The memory stays mapped until its region is forgotten.
    pub(crate) unsafe fn export(&self, export: Export) -> [u64; 4] {
        let Protocol { regions, transport, .. } = &mut self.lock_state().protocol;
        // SAFETY: the memory stays mapped, as this function requires.
        bytemuck::cast(unsafe { regions.export(&mut **transport, export) })
    }

    /// Keeps the keys that a peer has [exported](Self::export).
    pub(crate) fn learn_keys(&self, words: &[u64]) {
        let (mut state, (keys, _)) = (self.lock_state(), words.as_chunks::<4>());
        keys.iter()
            .for_each(|&key| state.protocol.regions.learn(bytemuck::cast::<_, RemoteKey>(key)));
    }

    /// Ends the registrations, and drops the keys, that overlap `addresses`. No transfer may be using them.
    pub(crate) fn forget_regions(&self, addresses: Range<RemoteAddr>) {
        self.lock_state().protocol.regions.forget(addresses);
    }

    /// Serves what has arrived, unless another thread holds the lock, and returns whether anything
    /// completed. It sends queued records if `flushes`, or if responses may be among them.
    fn poll(self: &Arc<Self>, flushes: bool) -> bool {
        let is_free = self.contenders.load(Relaxed) == 0;
        let Some(Ok(mut state)) = is_free.then(|| self.state.try_lock()) else { return false };
        let (State { protocol, target, .. }, mut served) = (&mut *state, Ok(()));
        let is_active = !self.job.has_failed()
            && protocol.poll(|protocol, from, body| {
                if served.is_ok() {
                    served = self.dispatch(protocol, target, from, body);
                }
            });
        if flushes || is_active {
            protocol.push();
        }
        drop(state);
        if let Err(error) = served {
            self.job.abort_for(&error.on(self.pes.start));
        }
        is_active
    }

    /// Sends the queued records. If the transport is busy, the progress thread does so later.
    pub(super) fn push(&self, mut state: MutexGuard<State>) {
        if !state.protocol.push() {
            self.wake();
        }
    }

    /// Has the progress thread send the queued records after [`BATCH_TIME`], unless the program does.
    pub(crate) fn send_later(&self) {
        if !self.has_batch.load(SeqCst) && !self.has_batch.swap(true, SeqCst) {
            self.wake();
        }
    }

    /// Sends the queued records now, or in a burst of writes [later](Self::send_later).
    pub(crate) fn send_soon(&self) {
        let (mut state, now) = (self.lock_state(), Instant::now());
        if state.last_write.replace(now).is_some_and(|last| now - last < BURST) {
            drop(state);
            return self.send_later();
        }
        let is_sent = state.protocol.push();
        state.last_write = Some(Instant::now());
        drop(state);
        if !is_sent {
            self.wake();
        }
    }

    fn wake(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            let _ = rustix::io::write(&self.wake_up, &1u64.to_ne_bytes());
        }
    }

    /// Runs one iteration of the progress thread. Returns false once the job has failed.
    fn run_once(self: &Arc<Self>) -> bool {
        if self.has_batch.load(SeqCst) {
            thread::sleep(BATCH_TIME);
            self.has_batch.store(false, SeqCst);
            self.push(self.lock_state());
            self.poll(true);
        } else if self.program_polls.swap(false, Relaxed) {
            self.block(None, STAND_BY);
            self.poll(true);
        } else if self.poll(true) {
            let mut since = Instant::now();
            while since.elapsed() < SPIN
                && !self.program_polls.load(Relaxed)
                && !self.has_batch.load(Relaxed)
            {
                match self.poll(false) {
                    true => since = Instant::now(),
                    false => thread::yield_now(),
                }
            }
        } else {
            self.sleep();
        }
        // If this thread queued for the lock, a polling thread would pay for waking it.
        let Ok(mut state) = self.state.try_lock() else { return !self.job.has_failed() };
        let overdue = state.protocol.error.take_if(|(since, _)| since.elapsed() > ERROR_DELAY);
        drop(state);
        // Connections also break when a job ends normally, so an error needs a PE that is still in it.
        let joined = self.pes.clone().find(|&pe| self.job.state(pe) == PeState::Joined);
        if let Some(((_, error), pe)) = overdue.zip(joined) {
            self.job.abort_for(&error.on(pe));
        }
        !self.job.has_failed()
    }

    /// Blocks until the transport has work, [`wake`](Self::wake) is called, or a short time is up.
    fn sleep(&self) {
        let mut state = self.lock_state();
        let is_busy = !state.protocol.push() || !state.protocol.tickets.is_empty();
        let file = state.protocol.transport.wait_fd();
        self.is_asleep.store(true, SeqCst);
        drop(state);
        // SAFETY: the transport keeps the descriptor open until it is dropped with `self`.
        let file = file.map(|file| unsafe { BorrowedFd::borrow_raw(file) });
        // A provider may have to be polled to finish connecting, or to continue a transfer.
        let microseconds = match file {
            None => 50,
            Some(_) if is_busy => 1000,
            Some(_) => 10_000,
        };
        self.block(file, Duration::from_micros(microseconds));
    }

    /// Blocks for at most `limit`, until `file` is readable or [`wake`](Self::wake) is called.
    fn block(&self, file: Option<BorrowedFd>, limit: Duration) {
        self.is_asleep.store(true, SeqCst);
        let files = [self.wake_up.as_fd()].into_iter().chain(file);
        let mut files: Vec<_> =
            files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let tv_nsec = if self.has_batch.load(SeqCst) { 0 } else { limit.subsec_nanos().into() };
        let _ = rustix::event::poll(&mut files, Some(&Timespec { tv_sec: 0, tv_nsec }));
        if !self.is_asleep.swap(false, SeqCst) || !files[0].revents().is_empty() {
            let _ = rustix::io::read(&self.wake_up, &mut [0; 8]);
        }
    }
}

/// Warns if the job falls back to TCP beside an RDMA NIC, and the user has not asked for that.
fn warn_of_sockets(provider: &str, wishes: &Wishes, me: usize) {
    let is_chosen = std::env::var_os("FI_PROVIDER").is_some() || wishes.address.is_loopback();
    let is_fallback = nic::uses_sockets(provider) && !is_chosen;
    if let Some(nic) = is_fallback.then(|| wishes.active_rdma_nic()).flatten() {
        crate::say(&format!(
            "warning: PE {me} uses TCP ({provider}), although its node has the RDMA NIC {nic}. \
             `fi_info -p verbs`, `-p efa` or `-p cxi` shows why libfabric does not offer that NIC. \
             Set FI_PROVIDER to use TCP without this warning."
        ));
    }
}

impl Progress for Net {
    fn progress(self: Arc<Self>, keeps_polling: bool) {
        if keeps_polling {
            self.program_polls.store(true, Relaxed);
        }
        self.poll(true);
    }
}
