//! An all-to-all of unequal parts on the host or the proxy thread. The members all-gather their
//! counts. On one node each then copies its parts from the others' sources, and otherwise they use
//! the rendezvous protocol.

use symheap_device::abi::{Call, Rows};

use super::alltoallv::check_total;
use super::host::HostCall;
use super::rendezvous::{self, Half};
use super::schedule::staggered;
use super::{Alltoallv, Counts};
use crate::{Result, ensure};

/// # Safety
/// `call` is checked. Its operands are accessible by the call's path, and on one node its source is
/// symmetric.
pub unsafe fn run(host: &mut HostCall, call: &Alltoallv) -> Result<()> {
    let ((members, rank), size) = (host.team(), call.size);
    let mut own = vec![0u64; members];
    match call.counts {
        Counts::Host { send, .. } => own = send.iter().map(|&count| count as u64).collect(),
        // SAFETY: both lists have a count for each member, and the copy is complete before `own` is used.
        Counts::Device { send, .. } => unsafe {
            let counts = Rows::contiguous(own.as_mut_ptr() as usize, send, 8 * members);
            host.path.copy_to_host(counts).and(host.path.finish())?
        },
    }
    own.push(host.pe.symmetric_offset(call.src));
    host.sync()?;
    let all = host.exchange.all_gather(Call::Alltoallv, &own)?;
    let count = |from: usize, to: usize| all[from][to] as usize;
    let sent: Vec<_> = (0..members).map(|to| count(rank, to)).collect();
    let received: Vec<_> = (0..members).map(|from| count(from, rank)).collect();
    let checked = check(host, call, &sent, &received);
    host.exchange.agree(Call::Alltoallv, checked)?;

    let (sources, places) = (starts(&sent), starts(&received));
    // SAFETY: every member has checked its counts against its buffers. Peers' sources are read only
    // while all members are in the call, and the copy from `received` is complete before it is dropped.
    unsafe {
        if let Counts::Device { recv, .. } = call.counts {
            let counts = Rows::contiguous(recv, received.as_ptr() as usize, 8 * members);
            host.path.copy_from_host(counts).and(host.path.finish())?;
        }
        if host.channel.nodes() > 1 {
            let send =
                |to| Some(Half::contiguous(call.src + sources[to] * size, sent[to] * size, to));
            let recv = |from| {
                Some(Half::contiguous(call.dst + places[from] * size, received[from] * size, from))
            };
            return rendezvous::with_each(host, 1, send, recv);
        }
        for from in staggered(members, rank).filter(|&from| received[from] > 0) {
            let skipped: usize = (0..rank).map(|to| count(from, to)).sum();
            let part = host.reach(from, all[from][members])? + skipped * size;
            host.path.copy(call.dst + places[from] * size, part, received[from] * size)?;
        }
    }
    host.sync()
}

/// Returns where each part begins, if parts of these `counts` are packed.
fn starts(counts: &[usize]) -> Vec<usize> {
    counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect()
}

/// Checks the counts that this member has `sent` and `received`.
fn check(host: &HostCall, call: &Alltoallv, sent: &[usize], received: &[usize]) -> Result<()> {
    if let Counts::Host { recv, .. } = call.counts {
        for ((pe, given), expected) in host.channel.members.pes().iter().zip(received).zip(recv) {
            ensure!(
                given == expected,
                Invalid,
                "PE {pe} sends {given} elements where this PE expects {expected}"
            );
        }
    }
    check_total(sent, "send", "source", call.len)?;
    check_total(received, "receive", "destination", call.room)
}
