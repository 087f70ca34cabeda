//! What the library's own kernel does for host calls on GPU memory, and for stream-ordered calls.

use crate::abi::{self, Call, Fault};
use crate::arch::{self, Fence, Global, Relaxed, Streamed, Update};
use crate::collective::{Digest, Members, Round};
use crate::copy::One;
use crate::element::{Code, Kind, Number};
use crate::fault::{self, require};
use crate::{Cmp, Group, Param, Pe, Scope, Team, thread};

coded! {
    /// Where the results of a [`Task::Fold`] go.
    Spread {
        /// The total, to every member.
        All,
        /// The total, to this PE.
        Own,
        /// To each member, the total up to and with its own value.
        Inclusive,
        /// To each member, the total before its own value.
        Exclusive,
    }
}

/// One launch. Addresses are this PE's symmetric ones.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub enum Task {
    /// One thread does an atomic, after all that came before it. Unless `answer` is 0 the old
    /// value goes there.
    Atomic { kind: Kind, op: Update, at: usize, pe: usize, operands: [u64; 2], answer: usize },
    /// One thread waits for a word of 4 or 8 bytes.
    Wait { kind: Kind, cmp: Cmp, at: usize, value: u64 },
    /// One warp meets the team's other members. It leaves `share` for a [`Task::Collect`] unless
    /// that is `usize::MAX`.
    Meet { team: Team, call: Call, digest: usize, share: usize },
    /// A grid combines `bytes` at `src` of all members, in their order.
    Fold {
        team: Team,
        kind: Kind,
        code: Code,
        spread: Spread,
        dst: usize,
        src: usize,
        bytes: usize,
    },
    /// A grid copies `count` rows of `bytes`, a step apart on each side. These may be any addresses.
    Copy { dst: usize, src: usize, bytes: usize, count: usize, steps: [isize; 2] },
    /// A grid lines up the members' shares from `src` in the `room` bytes at `dst`.
    Collect { team: Team, dst: usize, room: usize, src: usize },
}

// SAFETY: `repr(C)`, of integers.
unsafe impl Param for Task {}

impl Task {
    /// # Safety
    /// The ranges are mapped on the PEs that the task names, and aligned for their kind.
    #[inline(always)]
    pub unsafe fn run(self, pe: Pe) {
        let (rank, size) = (thread::grid_rank() as u32, thread::grid_size() as u32);
        // It never joins, so its blocks need not be resident together.
        let grid = Group { pe, scope: Scope::Grid, rank, size };
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Atomic { kind, op, at, pe: target, operands: [a, b], answer } => {
                    arch::fence(Fence::Sequential);
                    let old = crate::for_kind!(kind, |T| {
                        if const { size_of::<T>() == 1 } {
                            return;
                        }
                        pe.update(op, true, at, [T::from_word(a), T::from_word(b)], target)
                            .to_word()
                    });
                    if answer != 0 {
                        arch::write::<Relaxed, u64, u64>(answer, old);
                    }
                }
                Self::Wait { kind, cmp, at, value } => fault::spin(pe.handle, || match kind {
                    Kind::I32 => cmp.check(at, value as i32).map(drop),
                    Kind::U32 => cmp.check(at, value as u32).map(drop),
                    Kind::I64 => cmp.check(at, value as i64).map(drop),
                    _ => cmp.check(at, value).map(drop),
                }),
                Self::Meet { team, call, digest, share } => {
                    if rank == 0 && share != usize::MAX {
                        arch::write::<Relaxed, usize, usize>(share_of(pe, team), share);
                    }
                    Round::open(pe.warp(), team, Digest::of(call).with(digest)).meet();
                }
                Self::Fold { team, kind, code, spread, dst, src, bytes } => {
                    let fold = Fold { grid, members: Members::of(team, pe.handle), code, spread };
                    crate::for_kind!(kind, |T| match const { size_of::<T>() } {
                        1 => fold.range::<T, 4, u32>(dst, src, bytes),
                        2 => fold.range::<T, 4, u64>(dst, src, bytes),
                        4 => fold.range::<T, 4, arch::Bits>(dst, src, bytes),
                        _ => fold.range::<T, 2, arch::Bits>(dst, src, bytes),
                    })
                }
                Self::Copy { dst, src, bytes, count: 1, .. } => {
                    grid.copy::<u8, Streamed>(One::<Global>::TARGET, dst, src, bytes);
                }
                // The rows are single elements.
                Self::Copy { dst, src, bytes, count, steps } => {
                    grid.share_runs(count, 1, 1, |row, _| {
                        let [to, from] = steps.map(|step| step.wrapping_mul(row as isize) as usize);
                        for i in 0..bytes {
                            let byte = arch::read::<Streamed, u8, u8>(src.wrapping_add(from) + i);
                            arch::write::<Global, u8, u8>(dst.wrapping_add(to) + i, byte);
                        }
                    })
                }
                Self::Collect { team, dst, room, src } => {
                    let (members, mut filled) = (Members::of(team, pe.handle), 0);
                    for member in 0..members.count {
                        let share = members.on(member, share_of(pe, team));
                        let bytes = arch::read::<Relaxed, usize, usize>(share);
                        require(filled + bytes <= room, Fault::Range, filled + bytes, room);
                        let (to, from) = (dst + filled, members.on(member, src));
                        grid.copy::<u8, Streamed>(One::<Global>::TARGET, to, from, bytes);
                        filled += bytes;
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn share_of(pe: Pe, team: Team) -> usize {
    pe.handle.control() + team.state as usize + abi::TEAM_SHARE
}

#[derive(Clone, Copy)]
struct Fold {
    grid: Group,
    members: Members,
    code: Code,
    spread: Spread,
}

impl Fold {
    /// Folds in vectors of `N`, which are one `U`, as far as the addresses allow.
    ///
    /// # Safety
    /// As for [`Task::run`].
    #[inline(always)]
    unsafe fn range<T: Number, const N: usize, U>(self, dst: usize, src: usize, bytes: usize) {
        let width = size_of::<U>();
        let body = if (dst | src).is_multiple_of(width) { bytes - bytes % width } else { 0 };
        // SAFETY: the caller's contract.
        unsafe {
            self.units::<T, N, U>(dst, src, body);
            self.units::<T, 1, T>(dst + body, src + body, bytes - body);
        }
    }

    /// # Safety
    /// As for [`range`](Self::range), and all is aligned for `U`.
    #[inline(always)]
    unsafe fn units<T: Number, const N: usize, U>(self, dst: usize, src: usize, bytes: usize) {
        let Self { grid, members, code, spread } = self;
        // SAFETY: the caller's contract. One thread has an offset on all members, so the source
        // may be the destination.
        grid.share_runs(bytes, size_of::<U>() as u32, 1, |offset, _| unsafe {
            let (dst, src) = (dst + offset, src + offset);
            let (mut total, mut narrow) = ([T::identity(code); N], [T::zeroed(); N]);
            for member in 0..members.count {
                let values = arch::read::<Streamed, [T; N], U>(members.on(member, src));
                let before = narrow;
                for k in 0..N {
                    total[k] = T::combine(code, total[k], values[k].widen());
                    narrow[k] = T::narrow(total[k]);
                }
                if matches!(spread, Spread::Inclusive | Spread::Exclusive) {
                    let prefix = if spread == Spread::Inclusive { narrow } else { before };
                    arch::write::<Global, _, U>(members.on(member, dst), prefix);
                }
            }
            match spread {
                Spread::All => (0..members.count).for_each(|member| {
                    arch::write::<Global, _, U>(members.on(member, dst), narrow)
                }),
                Spread::Own => arch::write::<Global, _, U>(dst, narrow),
                _ => {}
            }
        });
    }
}
