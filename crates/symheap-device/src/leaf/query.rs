//! Who the PE is, its teams, and how it ends the job.

use super::one_sided::Program;
use super::{locate, team, this};
use crate::abi::{self, Fault, Handle};
use crate::fault::{self, require};
use crate::membership::{is_outsider, require_member};
use crate::observe::Traffic;
use crate::{Ctx, Route, arch};

leaves! {
    fn handle() -> Handle {
        arch::module_handle()
    }

    /// -1 if this PE is not in the team.
    fn team_my_pe(handle: Handle, which: i32) -> i32 {
        let team = team(handle, which);
        if which == 0 || team.is_member() { team.my_pe() as i32 } else { -1 }
    }

    fn team_n_pes(handle: Handle, which: i32) -> i32 {
        let team = team(handle, which);
        if which == 0 || team.is_member() { team.n_pes() as i32 } else { -1 }
    }

    fn team_translate_pe(handle: Handle, from: i32, pe: i32, to: i32) -> i32 {
        let rank = team(handle, from).translate_pe(pe as usize, team(handle, to));
        rank.map_or(-1, |rank| rank as i32)
    }

    /// The world's number for PE `pe` of C's context, whose high half is its team's handle.
    fn context_pe(handle: Handle, context: u64, pe: i32) -> i32 {
        let team = team(handle, (context >> 32) as i32);
        require(context != 0 && team.is_member(), Fault::NoSuchContext, 0, 0);
        Ctx::new(team).world_number(handle, pe as usize) as i32
    }

    /// 0 if loads and stores do not reach it.
    fn ptr(handle: Handle, at: usize, pe: i32) -> usize {
        let (at, is_symmetric) = locate(handle, at);
        match handle.look_up(at, pe as usize) {
            _ if is_outsider(handle, at, pe as usize) => 0,
            Some(entry) if is_symmetric && entry & abi::IS_REMOTE == 0 => handle.on((entry as u8).into(), at),
            _ => 0,
        }
    }

    /// The same, but it fails where that gives 0.
    fn peer(handle: Handle, at: usize, pe: i32) -> usize {
        let peer = Program::new::<u8>(1, []).peer(handle, at, pe as usize, Traffic::NONE);
        require(!peer.is_remote, Fault::OtherMachine, pe as usize, 0);
        require_member(handle, at, pe as usize);
        peer.at
    }

    fn global_exit(handle: Handle, status: i32) {
        this(handle).global_exit(status)
    }

    /// A check of a front end, which fails as [`report`] does.
    fn check(holds: u32, fault: u32, a: usize, b: usize, low: u64, high: u64) {
        if holds == 0 {
            core::hint::cold_path();
            fault::report_leaf(fault, [a, b], [low, high])
        }
    }

    /// Where each leaf goes when it fails. `low` and `high` spell its name.
    fn report(fault: u32, a: usize, b: usize, low: u64, high: u64) {
        fault::report_leaf(fault, [a, b], [low, high])
    }
}
