//! A PE's teams: ordered sets of PEs with collective state of their own.

pub(crate) mod bruck;
pub(crate) mod channel;
mod comparison;
mod inter_node;
mod stream_use;
mod tree;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use channel::Tag;
pub use channel::{Channel, Exchange};
use comparison::Comparisons;
pub(crate) use inter_node::InterNodeExchange;
use stream_use::StreamUse;
use symheap_device::abi::MAX_TEAMS;

use crate::base::members::Members;
use crate::job::{Job, State, Window, segment};
use crate::lock;
use crate::team::channel::{Mailbox, Owner};
use crate::transport::Net;

/// Team numbers below this are for the predefined teams.
pub(crate) const RESERVED: usize = 16;

/// One member's state of a team.
pub struct TeamState {
    /// The channel of the team's host collectives.
    pub channel: Channel,
    /// The team's number, which selects its mailbox and its states on the GPU. It is the same on
    /// all members.
    pub index: usize,
    /// Whether it allocates in the device space.
    pub on_device: bool,
    /// Set once its members are known to have linked their GPUs, as this team or with all PEs.
    pub linked: OnceLock<Topology>,
    /// Set once the GPU has the list of its members.
    pub listed: OnceLock<()>,
    /// Set once the staging window has it.
    pub(crate) listed_in_staging: OnceLock<()>,
    /// The order of its stream-ordered calls, by the offset of their first channel. The collectives
    /// have one, and so have the sends to, and the receives from, each member.
    pub(crate) stream_orders: Mutex<BTreeMap<u32, StreamOrder>>,
    /// A serial number that is larger than that of any earlier team of any member.
    serial: u64,
    numbers: Arc<TeamTable>,
}

/// What linked PEs have agreed on about their GPUs.
#[derive(Clone, Copy)]
pub struct Topology {
    /// The most blocks that a stream-ordered call takes on each.
    pub blocks: usize,
    /// Whether they all have the same GPU.
    pub is_shared: bool,
    /// Whether two of them on this node lack peer access.
    pub is_staged: bool,
}

/// Outside graphs, the stream-ordered calls that share channels run in the order of the host's calls.
#[derive(Default)]
pub(crate) struct StreamOrder {
    /// The number of blocks that they have launched, which wraps around.
    pub blocks: u32,
    /// The id of the queue that the last one was put on.
    pub last_stream: Option<u64>,
    /// The same including captured calls, for which it is `Some(None)`.
    pub last_use: Option<Option<u64>>,
}

impl TeamState {
    /// The members, by rank.
    #[inline]
    pub fn members(&self) -> &Members {
        &self.channel.members
    }
}

impl Drop for TeamState {
    fn drop(&mut self) {
        if self.index >= RESERVED {
            let numbers = &self.numbers;
            numbers.streams.forget(self.index);
            numbers.mailbox(numbers.me, self.index).label.store(self.serial, Ordering::Release);
            lock(&numbers.uses)[self.index] =
                Use::Closing(self.channel.local().clone(), self.serial);
        }
    }
}

/// The channel on which proxy threads run the collectives of a team's kernels if it is multi-node or
/// staged, or those of a multi-node team's streams.
pub(crate) struct ProxyTeam {
    pub channel: Channel,
    pub is_in_call: AtomicBool,
}

pub(crate) enum Use {
    Free,
    Taken,
    /// This PE has destroyed the team. The listed members on this node may still read our mailbox,
    /// until their mailbox's label has reached this serial number.
    Closing(Members, u64),
}

/// Which team numbers a PE is using.
pub(crate) struct TeamTable {
    pub(crate) uses: Mutex<Vec<Use>>,
    /// Keyed by the index of the team's state on the GPU. They are kept here because kernels may
    /// outlive their team.
    proxy_teams: Mutex<BTreeMap<usize, Arc<ProxyTeam>>>,
    pub(crate) streams: StreamUse,
    pub(crate) serial: AtomicU64,
    pub(crate) window: Arc<Window>,
    job: Arc<Job>,
    net: Option<Arc<Net>>,
    me: usize,
}

impl TeamTable {
    pub(crate) fn address(&self, pe: usize, offset: usize) -> usize {
        self.job.segment_in(&self.window, pe) + offset
    }

    pub(crate) fn mailbox(&self, pe: usize, index: usize) -> &Mailbox {
        // SAFETY: `self` keeps the window mapped, and every segment has a mailbox for each team
        // number.
        unsafe { &*(self.address(pe, segment::team(index)) as *const Mailbox) }
    }

    /// Returns a bitmap of the team numbers in use, after freeing those that all members have
    /// destroyed.
    pub(crate) fn taken(&self) -> [u64; MAX_TEAMS / 64] {
        let mut taken = [0; _];
        for (index, used) in lock(&self.uses).iter_mut().enumerate() {
            if let Use::Closing(members, serial) = used
                && members.pes().iter().all(|&pe| {
                    self.mailbox(pe, index).label.load(Ordering::Acquire) >= *serial
                        || self.job.state(pe) != State::Joined
                })
            {
                *used = Use::Free;
            }
            taken[index / 64] |= u64::from(!matches!(used, Use::Free)) << (index % 64);
        }
        taken
    }

    /// Creates this PE's state of a team. Returns `None` if it is not a member.
    pub(crate) fn team(
        self: &Arc<Self>,
        members: Members,
        index: usize,
        serial: u64,
        on_device: bool,
    ) -> Option<Arc<TeamState>> {
        members.set().contains(self.me).then_some(())?;
        lock(&self.job.teams).insert((self.me, index), members.clone());
        // The world's proxy channels are used only once the GPU is open, which does this too.
        if index > 0
            && let Err(error) = self.window.open_controls(members.pes())
        {
            // The team's calls now fail before they access a mailbox.
            self.job.abort_for(&error.on(self.me));
        }
        let channel = |number| {
            let mailbox = |pe| match number {
                0 if self.job.has_many_local_pes() => Ok(self.job.world_mailbox(pe)),
                _ => Ok(self.address(pe, segment::team(number))),
            };
            // SAFETY: the team keeps `self` alive, and with it the job and the window, which hold the mailboxes.
            unsafe {
                Channel::new(
                    &self.job,
                    self.net.as_ref(),
                    members.clone(),
                    self.me,
                    Owner::Team(number),
                    mailbox,
                )
            }
            .ok()
        };
        let own = channel(index)?;
        for state in [index].into_iter().chain(own.inter_node.as_ref().map(|_| MAX_TEAMS + index)) {
            let proxy_team =
                ProxyTeam { channel: channel(MAX_TEAMS + state)?, is_in_call: false.into() };
            lock(&self.proxy_teams).insert(state, Arc::new(proxy_team));
        }
        Some(Arc::new(TeamState {
            channel: own,
            index,
            on_device,
            linked: OnceLock::new(),
            listed: OnceLock::new(),
            listed_in_staging: OnceLock::new(),
            stream_orders: Mutex::default(),
            serial,
            numbers: Arc::clone(self),
        }))
    }
}

/// All teams of a PE.
pub struct Teams {
    /// The team of all PEs.
    pub world: Arc<TeamState>,
    pub(crate) predefined: [OnceLock<Option<Arc<TeamState>>>; RESERVED],
    /// The channels of active sets and of new teams' members, by key. None is ever removed.
    pub(crate) active_sets: Mutex<BTreeMap<u64, Arc<(u64, Channel)>>>,
    /// A cache of `active_sets` that needs no lock, indexed by a hash of the key.
    pub(crate) recent_sets: [AtomicPtr<(u64, Channel)>; 64],
    pub(crate) numbers: Arc<TeamTable>,
    pub(crate) comparisons: Comparisons,
    /// The number of unique ids for teams that this PE has made.
    pub(crate) ids: AtomicU32,
}

impl Teams {
    pub(crate) fn new(
        job: &Arc<Job>,
        net: Option<Arc<Net>>,
        window: &Arc<Window>,
        me: usize,
    ) -> Self {
        let numbers = Arc::new(TeamTable {
            uses: Mutex::new((0..MAX_TEAMS).map(|_| Use::Free).collect()),
            proxy_teams: Mutex::default(),
            streams: StreamUse::default(),
            serial: 0.into(),
            window: Arc::clone(window),
            job: Arc::clone(job),
            net,
            me,
        });
        let world = numbers.team((0..job.pes()).collect(), 0, 0, false);
        Self {
            world: world.expect("a PE is in the world"),
            predefined: Default::default(),
            active_sets: Mutex::default(),
            recent_sets: [const { AtomicPtr::new(std::ptr::null_mut()) }; _],
            numbers,
            comparisons: Comparisons::default(),
            ids: 0.into(),
        }
    }

    /// One more than the highest team number that is in use or predefined.
    pub fn numbers_in_use(&self) -> usize {
        let highest = lock(&self.numbers.uses).iter().rposition(|used| !matches!(used, Use::Free));
        highest.map_or(RESERVED, |index| index + 1)
    }

    pub(crate) fn proxy_team(&self, state: usize) -> Option<Arc<ProxyTeam>> {
        lock(&self.numbers.proxy_teams).get(&state).cloned()
    }
}
