//! The steps of host collectives: each member posts a message, and waits for all the others'.
//!
//! As in kernels, no member gets more than one step ahead, so each needs only two message buffers.
//! A message names its call and arguments, which detects members that disagree.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use symheap_device::abi::{Call, MAX_TEAMS};

use super::InterNodeExchange;
use super::tree::Likeness;
use crate::base::members::{Members, PeSet};
use crate::base::{Signature, host_copy, mix};
use crate::hang::{name_pes, name_team};
use crate::job::{Failure, Job, Needs, State, Wait, caller};
use crate::transport::Net;
use crate::{Error, ErrorKind, Result, lock};

/// Bytes that one message carries. The first 32 share the header's cache line.
pub const PAYLOAD: usize = 992;

pub(crate) const ARGUMENTS: usize = 3;
pub(crate) const WORDS: usize = ARGUMENTS + PAYLOAD / 8;

/// A header holds the step number in its high half. Below that come the call at this bit, the
/// flags, and the payload's length.
pub(crate) const CALL_SHIFT: u32 = 24;
const REFUSED: u64 = 1 << 23;
/// Flags a message that holds only words, with no signature. Its length then counts words.
pub(crate) const BARE: u64 = 1 << 22;

#[repr(C, align(128))]
pub(crate) struct Message {
    pub(crate) header: AtomicU64,
    /// A [`Signature`]'s arguments followed by the payload, or only words if the message is
    /// [`BARE`].
    pub(crate) words: [AtomicU64; WORDS],
}

/// One member's message buffers, in memory that its node shares. All zeros is an unused mailbox.
#[repr(C)]
pub struct Mailbox {
    /// Free for the use of the code that allocates mailboxes.
    pub label: AtomicU64,
    /// One word of the channel's [combining tree](super::tree).
    pub(super) tree: AtomicU32,
    pub(crate) messages: [Message; 2],
}

const _: () = assert!(size_of::<Mailbox>() == crate::job::segment::MAILBOX_BYTES);

impl Mailbox {
    pub(crate) fn unused() -> Self {
        // SAFETY: a mailbox consists of atomic integers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }

    /// Forgets an earlier channel's messages. Nobody may be reading them.
    pub fn clear(&self) {
        self.tree.store(0, Ordering::Relaxed);
        self.messages.iter().for_each(|message_of| message_of.header.store(0, Ordering::Relaxed));
    }
}

/// What a channel belongs to.
#[derive(Clone, Copy)]
pub enum Owner {
    /// A team, by its number. The channels for its kernels and its streams add `MAX_TEAMS` and
    /// twice that.
    Team(usize),
    /// An active set, by its key.
    ActiveSet(u64),
    /// The PEs that are creating a team alone, by the key of their set.
    NewTeam(u64),
}

impl Owner {
    /// The tag of its channel's messages between nodes.
    pub(crate) fn tag(self) -> u64 {
        match self {
            Self::Team(state) => state as u64,
            Self::ActiveSet(key) | Self::NewTeam(key) => key,
        }
    }

    /// Its name in messages, given its `members`.
    pub(crate) fn name(self, members: &PeSet) -> String {
        match self {
            Self::Team(state) => name_team(state % MAX_TEAMS, members),
            Self::ActiveSet(_) => format!("the active set ({})", name_pes(members)),
            Self::NewTeam(_) => format!("the new team ({})", name_pes(members)),
        }
    }
}

/// What a team's message between nodes is for, if it is not part of a step.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// A receiver's request for the next piece of a rendezvous.
    Request = 1,
    /// That piece.
    Piece,
    /// The news that a buffer may be written.
    Free,
    /// Data, or the news that it has been written.
    Data,
    /// The signature of a stream collective.
    Signature,
}

/// One member's view of the members' mailboxes.
pub struct Channel {
    pub(crate) job: Arc<Job>,
    /// The members, by rank.
    pub members: Members,
    /// This PE's rank.
    pub rank: usize,
    pub(crate) owner: Owner,
    /// All members of the team. In the intra-node channel of a multi-node team, `members` has only
    /// this node's.
    pub(crate) whole: Members,
    pub(crate) mailboxes: Box<[AtomicUsize]>,
    step: Mutex<u32>,
    /// The thread that has locked `step`, or 0.
    holder: AtomicUsize,
    /// Set if the members span several nodes. The mailboxes are then local copies, which this owns.
    pub(crate) inter_node: Option<Box<InterNodeExchange>>,
}

impl Channel {
    /// Opens the channel for the member `me`, continuing from the latest step in its mailbox.
    ///
    /// # Safety
    /// `mailbox` returns the address of the mailbox of each member on this node, and those stay
    /// mapped while the channel is used.
    pub(crate) unsafe fn new(
        job: &Arc<Job>,
        net: Option<&Arc<Net>>,
        members: Members,
        me: usize,
        owner: Owner,
        mailbox: impl FnMut(usize) -> Result<usize>,
    ) -> Result<Self> {
        let local: Members =
            members.pes().iter().copied().filter(|&pe| !job.is_remote(pe)).collect();
        let mailboxes = local.pes().iter().copied().map(mailbox).collect::<Result<Vec<_>>>()?;
        let of = |own: Members, mailboxes: Vec<usize>, inter_node| Self {
            job: Arc::clone(job),
            rank: own.rank_of(me).expect("it is a member"),
            members: own,
            owner,
            whole: members.clone(),
            mailboxes: mailboxes.into_iter().map(AtomicUsize::new).collect(),
            step: Mutex::new(0),
            holder: AtomicUsize::new(0),
            inter_node,
        };
        let local = of(local, mailboxes, None);
        let [even, odd] = [0, 1].map(|step| local.message_of(local.rank, step).step());
        *lock(&local.step) = if odd == even.wrapping_add(1) { odd } else { even };
        if local.members.size() == members.size() {
            return Ok(local);
        }
        let net = net.expect("a job on several nodes has a network");
        let inter_node = Box::new(InterNodeExchange::new(local, Arc::clone(net)));
        let own = &raw const *inter_node.own as usize;
        Ok(of(members.clone(), vec![own; members.size()], Some(inter_node)))
    }

    #[inline]
    pub(super) fn mailbox(&self, rank: usize) -> &Mailbox {
        // SAFETY: the mailboxes stay mapped, as `new` requires. An inter-node exchange keeps its
        // copies of a step's messages until the next step.
        unsafe { &*(self.mailboxes[rank].load(Ordering::Relaxed) as *const Mailbox) }
    }

    #[inline]
    pub(crate) fn message_of(&self, rank: usize, step: u32) -> &Message {
        &self.mailbox(rank).messages[step as usize % 2]
    }

    /// The members on this node.
    pub fn local(&self) -> &Members {
        self.inter_node.as_ref().map_or(&self.members, |inter_node| &inter_node.local.members)
    }

    /// This PE's rank among those.
    pub(crate) fn local_rank(&self) -> usize {
        self.inter_node.as_ref().map_or(self.rank, |inter_node| inter_node.local.rank)
    }

    /// The tag of the channel's messages between nodes.
    pub(crate) fn tag(&self) -> u64 {
        self.owner.tag()
    }

    /// The tag of those of one `kind`. An active set's key has bits below these that no team's tag has.
    pub(crate) fn tag_of(&self, kind: Tag) -> u64 {
        (kind as u64) << 40 | self.tag()
    }

    /// The same for those that only a call with this `signature` may receive.
    pub(crate) fn tag_for(&self, kind: Tag, signature: Signature) -> u64 {
        let [a, b, c] = signature.arguments;
        mix([signature.call as u64, a, b, c]) >> 43 << 43 | self.tag_of(kind)
    }

    /// The number of nodes that have members.
    #[inline]
    pub(crate) fn nodes(&self) -> usize {
        self.inter_node.as_ref().map_or(1, |inter_node| inter_node.nodes())
    }

    /// Describes `call` waiting for the PEs `missing`. `whom` is appended to name others that they
    /// stand for.
    pub(crate) fn wait_for(&self, call: Call, missing: PeSet, whom: &str) -> Wait {
        let name = self.owner.name(self.whole.set());
        let is_hosts = !matches!(self.owner, Owner::Team(MAX_TEAMS..));
        let text = format!("{} of {name} waits for {}{whom}", call.name(), name_pes(&missing));
        let needs = if is_hosts { Needs::All(missing) } else { Needs::Anyone };
        Wait::new(if call == Call::Init { Needs::Outside } else { needs }, text)
    }

    /// Begins a collective. If another thread is in one on this channel, this waits for it to end.
    #[inline]
    pub fn enter(&self) -> Exchange<'_> {
        // SAFETY: `pthread_self` has no precondition.
        let thread = unsafe { libc::pthread_self() } as usize;
        let channel =
            if self.holder.load(Ordering::Relaxed) == thread { self.reentered() } else { self };
        let step = lock(&channel.step);
        channel.holder.store(thread, Ordering::Relaxed);
        Exchange { channel, step, is_uniform: false }
    }

    /// Fails the job for a collective that a signal handler has started inside another, and that
    /// would wait for its own thread. Returns a detached channel, on which that call fails without
    /// touching the messages of the interrupted one.
    #[cold]
    fn reentered(&self) -> &Self {
        let message = format!(
            "a signal handler called {} while its thread was in another collective of the same \
             team; set a flag in the handler, and make the call after it has returned",
            caller::describe(true)
        );
        self.job.abort(Failure::new(self.members.pes()[self.rank], message));
        let mailbox = Box::into_raw(Box::new(Mailbox::unused())) as usize;
        Box::leak(Box::new(Self {
            job: Arc::clone(&self.job),
            members: self.members.clone(),
            whole: self.whole.clone(),
            mailboxes: self.mailboxes.iter().map(|_| mailbox.into()).collect(),
            step: Mutex::new(0),
            holder: AtomicUsize::new(0),
            inter_node: None,
            ..*self
        }))
    }
}

impl Message {
    #[inline]
    fn step(&self) -> u32 {
        (self.header.load(Ordering::Acquire) >> 32) as u32
    }

    /// Prefetches the first cache line for writing. Its readers are done with it, and the transfer
    /// overlaps our other work.
    #[inline]
    fn take_back(&self) {
        // SAFETY: a prefetch is only a hint, and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) self, options(nostack, preserves_flags))
        }
    }

    #[inline]
    fn payload(&self) -> usize {
        self.words[ARGUMENTS..].as_ptr() as usize
    }

    fn is_refused(&self) -> bool {
        self.header.load(Ordering::Relaxed) & REFUSED != 0
    }

    pub(crate) fn signature(&self) -> Signature {
        let call = Call::from_code(self.header.load(Ordering::Relaxed) as u32 >> CALL_SHIFT);
        let arguments = std::array::from_fn(|i| self.words[i].load(Ordering::Relaxed));
        Signature { call: call.expect("a member wrote the header"), arguments }
    }
}

/// Ends the job because two PEs have made different calls.
#[cold]
pub(super) fn mismatch(job: &Job, [(me, ours), (peer, theirs)]: [(usize, Signature); 2]) -> Error {
    let mut message = format!("called {ours} where PE {peer} called {theirs}");
    match caller::describe(true) {
        call if call.is_empty() => {}
        call => message += &format!(" (in {call})"),
    }
    job.abort(Failure::new(me, message))
}

/// Exclusive use of a channel for one collective.
pub struct Exchange<'a> {
    /// The channel in use.
    pub channel: &'a Channel,
    pub(crate) step: MutexGuard<'a, u32>,
    /// Whether the latest step's messages are known to have the same words and length.
    is_uniform: bool,
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        self.channel.holder.store(0, Ordering::Relaxed);
    }
}

impl<'a> Exchange<'a> {
    /// The channel's members.
    #[inline]
    pub fn members(&self) -> &'a Members {
        &self.channel.members
    }

    /// The address of the next message's payload.
    #[inline]
    pub fn outbox(&self) -> usize {
        self.channel.message_of(self.channel.rank, self.step.wrapping_add(1)).payload()
    }

    /// The address and length of the payload that member `rank` posted in the latest step. Reading
    /// our own is no faster than another's, since a reader may have taken its cache line.
    #[inline]
    pub fn inbox(&self, rank: usize) -> (usize, usize) {
        let message_of = self.channel.message_of(rank, *self.step);
        (message_of.payload(), (message_of.header.load(Ordering::Relaxed) % BARE) as usize)
    }

    /// Whether another member posted a payload in the latest step, where this one posted none.
    #[inline]
    pub fn has_any_payload(&self) -> bool {
        let mut others = (0..self.members().size()).filter(|&rank| rank != self.channel.rank);
        !self.is_uniform && others.any(|rank| self.inbox(rank).1 > 0)
    }

    /// Posts a message with `len` bytes of payload, and waits for all the others'. It fails on all
    /// members if one has refused the call.
    #[inline(always)]
    pub fn step(&mut self, signature: Signature, len: usize) -> Result<()> {
        self.post(signature.call, len as u64, &signature.arguments, true)
    }

    /// Posts `words`, and waits. If `alike`, they must be the same on all members.
    #[inline(always)]
    fn post(&mut self, call: Call, flags: u64, words: &[u64], alike: bool) -> Result<()> {
        if self.post_and_await(call, flags, words, alike)? {
            Ok(())
        } else {
            Err(self.step_error())
        }
    }

    /// Like [`post`](Self::post), but returns `false` if a member refused or had other words. A
    /// member that made another call is still an error.
    #[inline(always)]
    pub(crate) fn post_and_await(
        &mut self,
        call: Call,
        flags: u64,
        words: &[u64],
        alike: bool,
    ) -> Result<bool> {
        let channel = self.channel;
        channel.job.check()?;
        *self.step = self.step.wrapping_add(1);
        let (step, own) = (*self.step, channel.message_of(channel.rank, *self.step));
        // Nothing may come between the stores: a peer that polls would take the cache line away.
        let order = channel.job.host_order();
        if order.is_kept() {
            order.send(channel.tag(), step);
        }
        own.words.iter().zip(words).for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
        own.header
            .store(u64::from(step) << 32 | (call as u64) << CALL_SHIFT | flags, Ordering::Release);
        if let Some(inter_node) = &channel.inter_node {
            inter_node.exchange(channel, step, alike)?;
        }

        let mut all_well = flags & REFUSED == 0;
        let likeness = match channel.has_tree() {
            true => self.await_tree(call, words, alike && all_well)?,
            false => Likeness::Different,
        };
        self.is_uniform = likeness == Likeness::Same;
        let unread = if likeness == Likeness::Different { channel.members.size() } else { 0 };
        for rank in (0..unread).filter(|&rank| rank != channel.rank) {
            let message_of = channel.message_of(rank, step);
            if !channel.job.spin(|| message_of.step() == step) {
                self.await_messages(rank, call, alike && flags & REFUSED == 0)?;
            }
            let header = message_of.header.load(Ordering::Relaxed);
            if header as u32 >> CALL_SHIFT != call as u32 {
                // Fail now: waiting for the remaining members could take for ever.
                return Err(self.mismatch(rank));
            }
            let same = |(word, &value): (&AtomicU64, &u64)| word.load(Ordering::Relaxed) == value;
            all_well &=
                header & REFUSED == 0 && (!alike || message_of.words.iter().zip(words).all(same));
        }
        channel.message_of(channel.rank, step.wrapping_add(1)).take_back();
        if order.is_kept() {
            channel.job.note_messages(channel.members.pes()[channel.rank], channel.tag(), step);
        }
        Ok(all_well)
    }

    /// Arrives in the combining tree, and waits for all members to have done so.
    #[inline(never)]
    fn await_tree(&self, call: Call, words: &[u64], alike: bool) -> Result<Likeness> {
        let (channel @ Channel { job, members, rank, .. }, step) = (self.channel, *self.step);
        channel.arrive(step, words);
        job.spin(|| channel.likeness(step).is_some());
        job.wait_until_woken(
            members.pes()[*rank],
            || Ok(channel.likeness(step)),
            |limit| channel.sleep_in(step, limit),
            || self.describe_wait(call, alike),
        )
    }

    /// The message of member `rank` for the latest step, if it has posted that.
    fn posted(&self, rank: usize) -> Option<&Message> {
        Some(self.channel.message_of(rank, *self.step)).filter(|it| it.step() == *self.step)
    }

    /// Waits for the members from rank `next` on, or until one of them makes another call.
    #[cold]
    fn await_messages(&self, mut next: usize, call: Call, alike: bool) -> Result<()> {
        let Channel { job, members, rank, .. } = self.channel;
        let ready = || {
            while next < members.size() {
                match self.posted(next) {
                    Some(message_of) if message_of.signature().call == call => next += 1,
                    other => return Ok(other.map(drop)),
                }
            }
            Ok(Some(()))
        };
        job.wait(members.pes()[*rank], ready, || self.describe_wait(call, alike))
    }

    /// Describes the wait for the latest step, or fails if that cannot end well. It looks at all
    /// members, so that a slow one does not hide one that has left or disagrees.
    fn describe_wait(&self, call: Call, alike: bool) -> Result<Wait> {
        let Channel { job, members, rank, .. } = self.channel;
        let (me, ours) =
            (members.pes()[*rank], self.channel.message_of(*rank, *self.step).signature());
        let mut missing = Vec::new();
        for (rank, &pe) in members.pes().iter().enumerate() {
            // Read the state first: a PE may have posted just before it left.
            let state = job.state(pe);
            match self.posted(rank) {
                Some(message_of) => {
                    let (theirs, refuses) = (message_of.signature(), message_of.is_refused());
                    if theirs.call != call || alike && !refuses && theirs != ours {
                        return Err(self.mismatch(rank));
                    }
                }
                None if state == State::Gone || state == State::Left && call != Call::Init => {
                    return Err(job.abort(job.left_early(pe, me, call.name())));
                }
                None => missing.push(pe),
            }
        }
        Ok(self.channel.wait_for(call, missing.into_iter().collect(), ""))
    }

    /// The error of the first member that refused the latest step, or else of the first that
    /// disagreed.
    #[cold]
    fn step_error(&self) -> Error {
        let (message_of, members) =
            (|rank| self.channel.message_of(rank, *self.step), self.members());
        let refuses = |&rank: &usize| message_of(rank).is_refused();
        let Some(rank) = (0..members.size()).find(refuses) else {
            let ours = message_of(self.channel.rank).signature();
            let differs = (0..members.size()).find(|&rank| message_of(rank).signature() != ours);
            return self.mismatch(differs.expect("a member objected"));
        };
        let (at, len) = self.inbox(rank);
        let mut text = vec![0; len];
        // SAFETY: the payload has `len` bytes and stays until our next step, and `text` is as long.
        unsafe { host_copy(text.as_mut_ptr() as usize, at, len) };
        let kind = ErrorKind::ALL[message_of(rank).signature().arguments[0] as usize];
        Error::new(kind, String::from_utf8_lossy(&text)).on(members.pes()[rank])
    }

    #[cold]
    fn mismatch(&self, rank: usize) -> Error {
        let call = |rank: usize| {
            (self.members().pes()[rank], self.channel.message_of(rank, *self.step).signature())
        };
        mismatch(&self.channel.job, [self.channel.rank, rank].map(call))
    }

    /// Takes part in a [`step`](Self::step) whose arguments this member has rejected, so that the
    /// step fails with `error` on all members.
    #[cold]
    pub fn refuse(&mut self, call: Call, error: &Error) -> Error {
        let text = &error.message()[..error.message().floor_char_boundary(PAYLOAD)];
        // SAFETY: the text fits in a payload, and all members have finished reading this buffer's
        // previous message.
        unsafe { host_copy(self.outbox(), text.as_ptr() as usize, text.len()) };
        self.post(call, REFUSED | text.len() as u64, &[error.kind() as u64], false)
            .expect_err("we refused")
    }

    /// Waits for the other members.
    #[inline(always)]
    pub fn barrier(&mut self, call: impl Into<Signature>) -> Result<()> {
        self.step(call.into(), 0)
    }

    /// Returns `result` if it is `Ok` on every member. Otherwise all return the error of the lowest
    /// rank that has one.
    pub fn agree<T>(&mut self, call: Call, result: Result<T>) -> Result<T> {
        match result {
            Ok(value) => self.barrier(call).map(|()| value),
            Err(error) => Err(self.refuse(call, &error)),
        }
    }

    /// Every member's `message`, in rank order. Their lengths may differ.
    pub fn all_gather(&mut self, call: Call, message: &[u64]) -> Result<Vec<Vec<u64>>> {
        let size = self.members().size();
        Ok(self.compare(call, message)?.unwrap_or_else(|| vec![message.into(); size]))
    }

    /// Like [`all_gather`](Self::all_gather), but returns `None` without allocating if all messages
    /// are equal and fit in one step.
    pub fn compare(&mut self, call: Call, message: &[u64]) -> Result<Option<Vec<Vec<u64>>>> {
        let (channel, mut pieces, mut messages) = (self.channel, message.chunks(WORDS), Vec::new());
        loop {
            let piece = pieces.next().unwrap_or_default();
            self.post(call, BARE | piece.len() as u64, piece, false)?;
            let others = || (0..channel.members.size()).filter(|&rank| rank != channel.rank);
            let words = |rank| {
                let words = &channel.message_of(rank, *self.step).words[..self.inbox(rank).1];
                words.iter().map(|word| word.load(Ordering::Relaxed))
            };
            if messages.is_empty() {
                let is_equal = |rank| words(rank).eq(piece.iter().copied());
                if piece.len() < WORDS && (self.is_uniform || others().all(is_equal)) {
                    return Ok(None);
                }
                messages.resize(channel.members.size(), Vec::new());
                messages[channel.rank] = message.into();
            }
            // A full piece is followed by another.
            let mut complete = piece.len() < WORDS;
            for rank in others() {
                messages[rank].extend(words(rank));
                complete &= words(rank).len() < WORDS;
            }
            if complete {
                return Ok(Some(messages));
            }
        }
    }
}
