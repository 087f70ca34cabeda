//! Comparing the stream collectives of a multi-node team's nodes, without a round of its own.
//!
//! Each node's leader sends the signature of each call to the leader before it, and compares its own
//! with those that arrive, whenever they do. Data carries a [tag](Channel::tag_for) that depends on the
//! signature, so until then a member whose call differs only waits.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use symheap_device::abi::Call;

use super::channel::mismatch;
use super::{Channel, Tag};
use crate::base::Signature;
use crate::job::{Job, Needs, Wait};
use crate::transport::Net;
use crate::{Result, lock};

/// The most calls that any node may be ahead of any other. This bounds the data that waits for a late one.
const MAX_LEAD: usize = 64;

/// A PE's calls that it has not compared yet, by the tag of the team and the PE to compare them with.
#[derive(Default)]
pub struct Comparisons(Mutex<HashMap<(u64, usize), VecDeque<Signature>>>);

impl Comparisons {
    /// Begins a call on `channel`. Only a leader does anything. Its message leaves with the call's data,
    /// or when a thread next polls.
    pub fn begin(&self, net: &Net, channel: &Channel, signature: Signature) -> Result<()> {
        let Some(nodes) = channel.inter_node.as_ref().filter(|it| it.is_leader()) else {
            return Ok(());
        };
        let (job, count, tag) = (&channel.job, nodes.nodes(), channel.tag_of(Tag::Signature));
        let [me, from, to] = [0, 1, count - 1].map(|k| nodes.leader((nodes.node + k) % count));
        let has_room = || {
            let all = &mut *lock(&self.0);
            let calls = all.entry((tag, from)).or_default();
            if calls.len() >= (MAX_LEAD / count).max(1) {
                compare(job, net, (me, tag), from, calls)?;
            }
            Ok((calls.len() < (MAX_LEAD / count).max(1)).then(|| calls.push_back(signature)))
        };
        let missing = || [from].into_iter().collect();
        job.wait(me, has_room, || {
            Ok(channel.wait_for(signature.call, missing(), " on another node"))
        })?;
        let [a, b, c] = signature.arguments;
        net.queue_tagged((me, tag), to, bytemuck::bytes_of(&[signature.call as u64, a, b, c]));
        Ok(())
    }

    /// Compares the calls of PE `me` whose counterparts have arrived. A difference ends the job.
    pub fn check(&self, job: &Job, net: &Net, me: usize) -> Result<()> {
        (lock(&self.0).iter_mut())
            .try_for_each(|(&(tag, from), calls)| compare(job, net, (me, tag), from, calls))
    }

    /// Waits until all calls so far are compared. A broadcast's root, for one, has waited for nobody.
    pub fn finish(&self, job: &Job, net: &Net, me: usize) -> Result<()> {
        let is_done = || lock(&self.0).values().all(VecDeque::is_empty);
        let why = "waits for another node to make its stream collectives";
        let compared = || self.check(job, net, me).map(|()| is_done().then_some(()));
        job.wait(me, compared, || Ok(Wait::new(Needs::Anyone, why)))
    }
}

fn compare(
    job: &Job,
    net: &Net,
    (me, tag): (usize, u64),
    from: usize,
    calls: &mut VecDeque<Signature>,
) -> Result<()> {
    while let Some(&ours) = calls.front()
        && let Some(message) = net.take_tagged((me, tag), from)
    {
        let [call, a, b, c]: [u64; 4] = bytemuck::pod_read_unaligned(&message);
        let call = Call::from_code(call as u32).expect("a member wrote the signature");
        let theirs = Signature { call, arguments: [a, b, c] };
        if theirs != ours {
            return Err(mismatch(job, [(me, ours), (from, theirs)]));
        }
        calls.pop_front();
    }
    Ok(())
}
