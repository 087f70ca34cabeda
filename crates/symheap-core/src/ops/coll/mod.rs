//! Collectives on data, from the host and on streams.
//!
//! `operation` describes each collective, and the table in `select` picks one of these algorithms:
//!
//! | algorithm | nodes | how the data moves |
//! |---|---|---|
//! | `one_shot` | any | inside the messages of a single step |
//! | `linear` | one | straight between the members' buffers |
//! | `two_shot` | one | each member reduces a slice from all, and writes it to all |
//! | `pairwise` | several | by a put or a get between each pair of members |
//! | `rendezvous` | several | by messages between pairs of members, from and to any memory |
//! | `bruck` | several | by an all-gather among the node leaders |
//! | `rabenseifner` | several | by a reduce-scatter and an all-gather among the node leaders |
//!
//! On a stream, a small call between nodes is `eager`, and a large one goes by `rail`.
//! An `alltoallv` has the one algorithm `uneven`, and `message` has the matched send and receive.
//!
//! A step is one exchange of messages on the team's channel, which is also a barrier.

mod alltoallv;
mod bruck;
mod eager;
mod hierarchy;
mod host;
mod linear;
mod message;
mod one_shot;
mod operation;
mod pairwise;
mod proxy;
mod rabenseifner;
mod rail;
mod refusal;
mod rendezvous;
mod schedule;
mod select;
mod stream;
mod stream_proxy;
mod two_shot;
mod uneven;

pub use alltoallv::{Alltoallv, Counts};
use host::HostCall;
pub use message::Message;
pub use operation::{Collective, Pattern};
pub(crate) use proxy::{damaged, for_kernel};
use select::{Algorithm, Situation, select};
use stream::StreamCall;
pub(crate) use stream_proxy::StreamWorker;
use symheap_device::abi::Call;

use super::CopyPath;
use crate::Result;
use crate::gpu::Queue;
use crate::job::trace::Flow;
use crate::pe::Pe;
use crate::team::{Channel, TeamState};

/// Where a collective runs.
#[derive(Clone, Copy)]
pub enum Via<'a> {
    /// On the calling threads, which synchronise through this channel.
    Host(&'a Channel),
    /// On a stream of each member of this team.
    Stream(&'a TeamState, &'a dyn Queue),
}

impl<'a> Via<'a> {
    /// The channel of the team, which knows the members and the caller's rank.
    #[inline]
    pub fn channel(self) -> &'a Channel {
        match self {
            Self::Host(channel) => channel,
            Self::Stream(team, _) => &team.channel,
        }
    }
}

impl Pe {
    /// Waits for the other members. With `quiet`, it first completes this PE's transfers.
    #[inline]
    pub fn barrier(&self, via: Via, quiet: bool) -> Result<()> {
        match via {
            Via::Host(channel) => {
                // The CPU's stores need no full fence: posting our message releases them, and a peer
                // continues only after it has seen that message.
                if quiet {
                    self.complete()?;
                }
                channel.enter().barrier(Call::Barrier)
            }
            Via::Stream(team, queue) => {
                // The proxy's barrier of a multi-node team includes a quiet.
                if quiet && team.channel.nodes() == 1 {
                    self.quiet_on_stream(queue)?;
                }
                StreamCall { pe: self, team, queue, signature: Call::Barrier.into() }.step()
            }
        }
    }

    /// Runs a collective, or queues it on a stream. If one member's arguments are wrong, the call
    /// [fails on all](Self::refuse).
    ///
    /// # Safety
    /// The call's pattern is checked. Both buffers are resolved and aligned, and their
    /// [extents](Collective::extents_on) stay mapped until the collective has ended.
    #[inline]
    pub(crate) unsafe fn collective(&self, via: Via, call: &Collective) -> Result<()> {
        // SAFETY: both have the requirements of this function.
        unsafe {
            match via {
                Via::Host(channel) => self.collective_on_host(channel, call),
                Via::Stream(team, queue) => self.collective_on_stream(team, queue, call),
            }
        }
    }

    #[inline]
    fn count_sent(&self, channel: &Channel, call: &Collective) {
        if self.tracer.is_some() {
            let members = channel.members.pes().iter().enumerate();
            for (_, &pe) in members.filter(|&(taker, _)| call.pattern.sends(channel.rank, taker)) {
                self.count(Flow::Sent, pe, call.bytes());
            }
        }
    }

    /// # Safety
    /// As for [`collective`](Self::collective).
    unsafe fn collective_on_stream(
        &self,
        team: &TeamState,
        queue: &dyn Queue,
        call: &Collective,
    ) -> Result<()> {
        let channel = &team.channel;
        let overlaps = (call.check_for_stream())
            .and_then(|()| call.check(channel.members.size(), channel.rank, false))
            .map_err(|error| self.refuse_on_stream(team, Some(queue), call.call(), error))?;
        self.count_sent(channel, call);
        let stream = StreamCall { pe: self, team, queue, signature: call.signature(0) };
        // SAFETY: the call is checked, and its buffers stay mapped, as this function requires.
        unsafe {
            match channel.nodes() {
                1 => stream.spaced_collective(call, [None; 2], overlaps),
                _ => stream_proxy::queue_collective(&stream, call),
            }
        }
    }

    /// # Safety
    /// As for [`collective`](Self::collective).
    #[inline]
    unsafe fn collective_on_host(&self, channel: &Channel, call: &Collective) -> Result<()> {
        let (members, rank) = (channel.members.size(), channel.rank);
        let is_on_gpu = |at, is_symmetric| is_symmetric && self.is_device(at);
        let on_gpu = !call.is_empty()
            && (is_on_gpu(call.dst, call.is_symmetric[0])
                || is_on_gpu(call.src, call.is_symmetric[1]));
        let algorithm =
            select(call, Situation { members, nodes: channel.nodes(), on_gpu, is_symmetric: true });
        let checked = call.check(members, rank, algorithm == Algorithm::OneShot);
        if checked.is_ok() {
            self.count_sent(channel, call);
        }
        let signature =
            |overlaps| call.signature(call.buffers(overlaps, |at| self.symmetric_offset(at)));
        let mut exchange = channel.enter();
        let ready = checked.and_then(|overlaps| Ok((overlaps, CopyPath::new(self, on_gpu)?)));
        let (overlaps, path) = ready.map_err(|error| exchange.refuse(call.call(), &error))?;
        let (signature, is_constant) = (signature(overlaps), call.is_constant);
        if algorithm == Algorithm::OneShot {
            // SAFETY: the call is checked, its buffers are mapped, and `select` chose this algorithm.
            return unsafe { one_shot::run(&mut exchange, call, signature) };
        }
        let mut host = HostCall { pe: self, channel, path, exchange, signature, is_constant };
        [call.dst, call.src]
            .into_iter()
            .try_for_each(|at| self.globals.map_for(at, channel.local().pes()))
            // SAFETY: the call is checked, its buffers are mapped, and `select` chose this algorithm.
            .and_then(|()| unsafe { algorithm.run(&mut host, call, overlaps) })
            .map_err(|error| host.fail(error))
    }
}
