//! A process's way to the PEs on other machines.
//!
//! A thread that waits makes the progress itself. Otherwise a thread of ours does, so transfers go on
//! while the program computes.

mod calls;
mod mail;
pub mod ofi;
mod port;
mod serve;
mod wire;

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub use calls::Pending;
use ofi::Endpoint;
use port::Port;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
pub use wire::RemoteAddr;

use crate::hang::{Role, spawn};
use crate::job::{Job, Needs, NicAddress, State as PeState, Wait, Window};
use crate::pe::Pe;
use crate::{Error, Result, ensure, lock};

/// A heap is registered in pieces of this size, as peers first need them.
pub const REGION: usize = 32 << 20;
/// How long our thread stays away while the program's own make the progress.
const NAP: Duration = Duration::from_millis(1);
/// How long it polls after the last message before it sleeps.
const ALERT: Duration = Duration::from_micros(100);
/// How long a failure of the network waits for word of its cause, such as a PE that was killed.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(3);

pub struct Net {
    job: Arc<Job>,
    /// Those of this process.
    pes: Range<usize>,
    state: Mutex<State>,
    /// Whether a thread of the program has made progress since our thread last looked.
    attended: AtomicBool,
    /// Whether our thread sleeps until a message comes or the bell rings.
    asleep: AtomicBool,
    bell: OwnedFd,
    max_bytes: usize,
    pub reaches_gpus: bool,
    /// The provider and the domain.
    pub name: String,
}

/// Fields are dropped in this order: regions first, then their memory.
struct State {
    port: Port,
    station: Station,
}

/// What serving takes.
#[derive(Default)]
struct Station {
    window: Option<Arc<Window>>,
    /// A range of it that was found open for an earlier record of the same message.
    open: Range<usize>,
    owners: HashMap<usize, Weak<Pe>>,
    mail: mail::Mail,
    for_gpus: Option<mpsc::Sender<serve::Deferred>>,
    /// Messages that have gone that way, and are not served yet.
    deferred: usize,
}

impl Net {
    /// Collective over the job's processes. `pes` are this one's.
    pub fn open(job: &Arc<Job>, pes: Range<usize>, wants_hmem: bool) -> Result<Arc<Self>> {
        let (cluster, me) = (job.cluster(), pes.start);
        let endpoint =
            Role::Transport.adopt(|| Endpoint::open(cluster.address(), job.pes(), wants_hmem))?;
        ensure!(
            endpoint.max_bytes >= wire::MESSAGE,
            Unavailable,
            "the messages of libfabric's provider {} are too short",
            endpoint.provider
        );
        let nic_address =
            NicAddress::new(me, endpoint.name()?, &endpoint.provider, job.is_checked());
        let net = Arc::new(Self {
            job: Arc::clone(job),
            pes: pes.clone(),
            attended: false.into(),
            asleep: false.into(),
            bell: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(Error::system("make an event"))?,
            max_bytes: endpoint.max_bytes,
            reaches_gpus: endpoint.reaches_gpus,
            name: format!("{} on {}", endpoint.provider, endpoint.domain_name),
            state: Mutex::new(State {
                port: Port::new(Arc::clone(job), endpoint, me),
                station: Station::default(),
            }),
        });
        pes.for_each(|pe| cluster.set_nic_address(pe, &nic_address));
        let describe =
            || Ok(Wait::new(Needs::Outside, "waits for the PEs of all machines to initialise"));
        job.wait(me, || Ok(cluster.has_all_nic_addresses().then_some(())), describe)?;
        for pe in 0..job.pes() {
            let theirs = cluster.nic_address(pe);
            if theirs.is_blank() {
                return Err(job.abort(job.desertion(pe, me, "init")));
            }
            let [ours, other] = [&nic_address, &theirs].map(NicAddress::provider);
            ensure!(
                ours == other,
                Unavailable,
                "it has libfabric's provider {ours}, and PE {pe} has {other}: set FI_PROVIDER"
            );
            job.check_if(theirs.is_checked());
        }
        job.attach(&net);
        let weak = Arc::downgrade(&net);
        let main = move || while weak.upgrade().is_some_and(|net| net.keep_watch()) {};
        spawn("symheap network", Role::Helper, main).map(|_| net)
    }

    /// Serves the heaps in `window` from now on. No peer is using the earlier ones.
    pub fn serve_from(&self, window: &Arc<Window>) {
        let mut state = lock(&self.state);
        state.port.forget_regions();
        state.station.window = Some(Arc::clone(window));
    }

    /// Serves this PE's device heap too.
    pub fn serve_for(&self, pe: &Arc<Pe>) {
        lock(&self.state).station.owners.insert(pe.me, Arc::downgrade(pe));
    }

    /// Ends all registrations, whose pages may be about to change. All PEs do, with no transfer under way.
    pub fn forget_regions(&self) {
        lock(&self.state).port.forget_regions();
    }

    /// The same for the registrations that overlap the `bytes` at `start`, which no transfer is using.
    pub fn forget_regions_in(&self, start: RemoteAddr, bytes: usize) {
        let regions = start.region().0..start.0 + bytes;
        lock(&self.state).port.forget_regions_in(start.pe(), regions);
    }

    /// Makes progress for a thread of the program, which says whether it is about to do so again.
    pub fn attend(self: &Arc<Self>, stays: bool) {
        if stays {
            self.attended.store(true, Relaxed);
        }
        self.progress(true);
    }

    /// Says whether anything has happened. Unless it `sends` what is queued, it only answers.
    fn progress(self: &Arc<Self>, sends: bool) -> bool {
        let Ok(mut state) = self.state.try_lock() else { return false };
        let (State { port, station }, mut served) = (&mut *state, Ok(()));
        let is_active = !self.job.has_failed()
            && port.poll(|port, from, body| {
                if served.is_ok() {
                    served = self.serve(port, station, from, body);
                }
            });
        if sends || is_active {
            port.push();
        }
        drop(state);
        served
            .err()
            .into_iter()
            .for_each(|error| _ = self.job.abort_for(&error.on(self.pes.start)));
        is_active
    }

    /// Sends what is queued, or has our thread do so when the provider can take it.
    fn push(&self, mut state: MutexGuard<State>) {
        if !state.port.push() {
            self.ring();
        }
    }

    /// Has our thread send what is queued within a [`NAP`], unless the program does.
    pub fn send_later(&self) {
        self.attended.store(true, Relaxed);
        self.ring();
    }

    fn ring(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// One round of our thread. Says whether there is to be another.
    fn keep_watch(self: &Arc<Self>) -> bool {
        if self.attended.swap(false, Relaxed) {
            thread::sleep(NAP);
            self.progress(true);
        } else if self.progress(true) {
            let mut since = Instant::now();
            while since.elapsed() < ALERT && !self.attended.load(Relaxed) {
                match self.progress(false) {
                    true => since = Instant::now(),
                    false => thread::yield_now(),
                }
            }
        } else {
            self.sleep();
        }
        // Queueing for the lock would make a thread that polls wake this one.
        let Ok(mut state) = self.state.try_lock() else { return !self.job.has_failed() };
        let overdue = state.port.trouble.take_if(|(since, _)| since.elapsed() > BENEFIT_OF_DOUBT);
        drop(state);
        // Connections break when a job has ended well, too.
        let joined = self.pes.clone().find(|&pe| self.job.state(pe) == PeState::Joined);
        overdue
            .zip(joined)
            .into_iter()
            .for_each(|((_, error), pe)| _ = self.job.abort_for(&error.on(pe)));
        !self.job.has_failed()
    }

    fn sleep(&self) {
        let mut state = lock(&self.state);
        let is_busy = !state.port.push() || !state.port.tickets.is_empty();
        let file = state.port.endpoint.quiescent();
        self.asleep.store(true, SeqCst);
        drop(state);
        // SAFETY: the file is the queue's, which is closed when `self` is dropped.
        let file = file.map(|file| unsafe { BorrowedFd::borrow_raw(file) });
        let mut files: Vec<_> = [self.bell.as_fd()]
            .into_iter()
            .chain(file)
            .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN))
            .collect();
        // A provider may have to be polled to connect, or to get on with a transfer.
        let tv_nsec = if file.is_none() {
            50_000
        } else if is_busy {
            1_000_000
        } else {
            10_000_000
        };
        let _ = rustix::event::poll(&mut files, Some(&Timespec { tv_sec: 0, tv_nsec }));
        if !self.asleep.swap(false, SeqCst) || !files[0].revents().is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }
}
