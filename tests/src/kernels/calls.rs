//! Transfers and collectives, with many cases in each launch.

use symheap::device::{
    Atomic, BitOp, Cmp, Group, Number, Op, Operator, Pe, Pod, Scope, Signal, Slot, Team, View,
    Zeroable, bf16, f16, kernel, thread, warp,
};

use super::lag;

pub const SCOPES: [Scope; 4] = [Scope::Thread, Scope::Warp, Scope::Block, Scope::Grid];

macro_rules! calls {
    ($($call:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Call { $($call),* }

        pub const CALLS: [Call; 14] = [$(Call::$call),*];
    };
}

calls! {
    Put PutNbi PutSignal PutSignalNbi Iput Get GetNbi Iget
    Broadcast Fcollect Alltoall Alltoallv Reduce ReduceScatter
}

/// One call on a freshly filled region, which is then logged whole.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Case {
    pub call: usize,
    /// The operator, the root, or for a transfer the distance in ranks to its target.
    pub choice: usize,
    /// In elements: the start and the length of each side in the region.
    pub dst: [usize; 2],
    pub src: [usize; 2],
    /// The destination's and the source's stride, and the count.
    pub strided: [usize; 3],
    /// In units of 16 bytes: the region's size, and its start in the pool and in the log.
    pub units: usize,
    pub pool: usize,
    pub log: usize,
}

// SAFETY: all fields are integers, for which zero is valid.
unsafe impl Zeroable for Case {}
// SAFETY: the struct is `repr(C)`, and has only integer fields and no padding.
unsafe impl Pod for Case {}

/// The offset, out of `len`, of what `sender` sends to `receiver` in an `alltoallv`.
pub fn uneven_offset(
    len: usize,
    round: usize,
    sender: usize,
    receiver: usize,
    members: usize,
) -> usize {
    (0..receiver).map(|to| (round * 7 + sender * 13 + to * 5) % (len / members + 1)).sum()
}

#[derive(Clone, Copy)]
struct Job {
    pe: Pe,
    team: Team,
    /// All threads of the launch.
    crew: Group,
    signal: Slot<Atomic<u64>>,
    offsets: View<usize>,
}

/// Keeps `call` from being inlined, since the assembler's time is superlinear in a function's size.
#[inline(never)]
fn apart(call: impl FnOnce()) {
    call();
}

#[inline(always)]
fn copy(crew: Group, dst: View<u8>, src: View<u8>) {
    for i in (crew.rank()..src.len() / 16).step_by(crew.size()) {
        dst.set_vector::<16>(i, src.get_vector(i));
    }
}

/// The destination and the source.
#[inline(always)]
fn sides<T: Pod>(work: View<u8>, case: Case) -> [View<T>; 2] {
    let side = |[start, len]: [usize; 2]| work.cast::<T>().slice(start..start + len);
    [side(case.dst), side(case.src)]
}

#[inline(always)]
fn move_data<T: Pod>(job: Job, group: Group, case: Case, round: usize, work: View<u8>) {
    let Job { pe, team, signal, offsets, .. } = job;
    let ([dst, src], call, members) = (sides::<T>(work, case), CALLS[case.call], team.n_pes());
    let peer =
        team.translate_pe((team.my_pe() + case.choice) % members, pe.world()).unwrap_or(usize::MAX);
    let [dst_stride, src_stride, count] = case.strided;
    match call {
        Call::Put => apart(|| group.put(dst, src, peer)),
        Call::PutNbi => apart(|| group.put_nbi(dst, src, peer)),
        Call::PutSignal => apart(|| group.put_signal(dst, src, signal, Signal::Set(1), peer)),
        Call::PutSignalNbi => {
            apart(|| group.put_signal_nbi(dst, src, signal, Signal::Add(1), peer))
        }
        Call::Iput => apart(|| group.iput(dst, src, dst_stride, src_stride, count, peer)),
        Call::Get => apart(|| group.get(dst, src, peer)),
        Call::GetNbi => apart(|| group.get_nbi(dst, src, peer)),
        Call::Iget => apart(|| group.iget(dst, src, dst_stride, src_stride, count, peer)),
        Call::Broadcast => apart(|| group.broadcast(team, dst, src, case.choice)),
        Call::Fcollect => apart(|| group.fcollect(team, dst, src)),
        Call::Alltoall => apart(|| group.alltoall(team, dst, src)),
        Call::Alltoallv => {
            let (sent, received) = (offsets.row(0, members + 1), offsets.row(1, members + 1));
            for to in (group.rank()..=members).step_by(group.size()) {
                sent.set(to, uneven_offset(src.len(), round, team.my_pe(), to, members));
            }
            apart(|| group.alltoallv(team, dst, received, src, sent));
            let part = |from| {
                [1, 0].map(|end| uneven_offset(src.len(), round, from, team.my_pe() + end, members))
            };
            let from = group.rank() % members;
            assert!(
                received.get(0) == 0
                    && received.get(from + 1) - received.get(from) == part(from)[0] - part(from)[1]
            );
        }
        Call::Reduce | Call::ReduceScatter => unreachable!(),
    }
}

/// `reduce` makes the reductions, which not every type supports. The other calls depend only on an
/// element's size and alignment, so types with the same `Bits` share their code.
#[inline(always)]
fn run<T: Pod, Bits: Pod>(
    job: Job,
    scope: Scope,
    cases: View<Case>,
    [work, pool, log]: [View<u8>; 3],
    reduce: impl Fn(Group, Case, View<T>, View<T>),
) {
    let Job { pe, team, crew, signal, .. } = job;
    let (group, members) = (pe.group(scope), team.n_pes());
    for round in (0..cases.len()).filter(|_| team.is_member()) {
        let case = cases.get(round);
        let (call, bytes) = (CALLS[case.call], 16 * case.units);
        // One PE is late into the call, or late to read its result.
        let dawdle = |phase| {
            if round % 16 == phase && round / 16 % members == team.my_pe() && crew.rank() == 0 {
                lag(20);
            }
            crew.join();
        };
        dawdle(3);
        copy(crew, work, pool.slice(16 * case.pool..).slice(..bytes));
        let is_transfer = case.call < Call::Broadcast as usize;
        if is_transfer {
            crew.sync(team);
        } else if scope != Scope::Block {
            crew.join();
        }

        let acts = match scope {
            Scope::Thread => thread::rank() == round % thread::block_size(),
            Scope::Warp => warp::rank() == round % thread::block_size().div_ceil(warp::SIZE),
            _ => true,
        };
        if acts {
            if matches!(call, Call::Reduce | Call::ReduceScatter) {
                let [dst, src] = sides(work, case);
                reduce(group, case, dst, src);
            } else {
                move_data::<Bits>(job, group, case, round, work);
            }
            if matches!(call, Call::PutSignal | Call::PutSignalNbi) {
                // Only the signal tells the receiver that the data has arrived.
                if group.rank() == 0 {
                    pe.signal_wait_until(signal, Cmp::Eq, 1);
                    pe.signal_op(signal, Signal::Set(0), pe.my_pe());
                }
                group.quiet();
            } else if is_transfer {
                group.barrier(team);
            }
        }
        dawdle(11);
        copy(crew, log.slice(16 * case.log..), work.slice(..bytes));
    }
}

#[inline(always)]
fn reduce_with<T: Number>(
    group: Group,
    team: Team,
    case: Case,
    dst: View<T>,
    src: View<T>,
    op: impl Operator<T>,
) {
    if case.call == Call::Reduce as usize {
        apart(|| group.reduce(team, dst, src, op));
    } else {
        apart(|| group.reducescatter(team, dst, src, op));
    }
}

#[inline(always)]
fn reduce_only<T: Number>(
    group: Group,
    team: Team,
    _: Case,
    dst: View<T>,
    src: View<T>,
    op: impl Operator<T>,
) {
    group.reduce(team, dst, src, op);
}

/// Only the type-dependent instructions, for a kernel that is inspected and assembled but not run.
#[inline(always)]
fn excerpt<T: Pod>(
    pe: Pe,
    case: Case,
    work: View<u8>,
    reduce: impl Fn(Group, Case, View<T>, View<T>),
) {
    let [dst, src] = sides(work, case);
    if case.call == Call::Reduce as usize {
        reduce(pe.block(), case, dst, src);
    } else {
        pe.block().put(dst, src, case.choice);
    }
}

const OPS: [Op; 4] = [Op::Sum, Op::Prod, Op::Min, Op::Max];
const BIT_OPS: [BitOp; 3] = [BitOp::And, BitOp::Or, BitOp::Xor];

macro_rules! kernels {
    (if $is_whole:expr, $($name:ident: $ty:ty as $bits:ty => $kind:ident,)*) => {$(
        #[kernel(max_threads = 1024)]
        pub fn $name(
            pe: Pe,
            team: Team,
            scope: usize,
            cases: View<Case>,
            work: View<u8>,
            pool: View<u8>,
            log: View<u8>,
            signal: Slot<Atomic<u64>>,
            offsets: View<usize>,
        ) {
            if const { $is_whole } {
                let job = Job { pe, team, crew: pe.grid(), signal, offsets };
                let reduce = kernels!(@$kind reduce_with team);
                run::<$ty, $bits>(job, SCOPES[scope], cases, [work, pool, log], reduce);
            } else {
                excerpt::<$ty>(pe, cases.get(0), work, kernels!(@$kind reduce_only team));
            }
        }
    )*};
    (@plain $how:ident $team:ident) => { |_, _, _, _| unreachable!() };
    (@float $how:ident $team:ident) => {
        |group, case: Case, dst, src| $how(group, $team, case, dst, src, OPS[case.choice])
    };
    (@integer $how:ident $team:ident) => {
        |group, case: Case, dst, src| match case.choice.checked_sub(OPS.len()) {
            None => $how(group, $team, case, dst, src, OPS[case.choice]),
            Some(choice) => $how(group, $team, case, dst, src, BIT_OPS[choice]),
        }
    };
}

kernels! {
    if true,
    calls_i16: i16 as u16 => integer,
}

// In full, each kernel takes a minute to compile, so `build.rs` asks for that only if there is a GPU.
kernels! {
    if cfg!(any(not(target_arch = "nvptx64"), all_kernels)),
    calls_u8: u8 as u8 => integer,
    calls_i8: i8 as u8 => integer,
    calls_u16: u16 as u16 => integer,
    calls_u32: u32 as u32 => integer,
    calls_i32: i32 as u32 => integer,
    calls_u64: u64 as u64 => integer,
    calls_i64: i64 as u64 => integer,
    calls_f16: f16 as u16 => float,
    calls_bf16: bf16 as u16 => float,
    calls_f32: f32 as u32 => float,
    calls_f64: f64 as u64 => float,
    calls_rgb: [u8; 3] as [u8; 3] => plain,
    calls_u128: u128 as u128 => plain,
}
