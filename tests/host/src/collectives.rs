//! Random collectives against a sequential model. All PEs draw the same cases.

use fastrand::Rng;
use symheap::{
    BitOp, Collectives, Complex, ComplexOp, Context, Device, ErrorKind, Host, Op, ProgramResult,
    Reduction, Space, Team, View, bf16, f16,
};

use crate::checks::{assert_error, sample};
use crate::values::{Value, pool};

const OPS: [Op; 4] = [Op::Sum, Op::Prod, Op::Min, Op::Max];
const BIT_OPS: [BitOp; 3] = [BitOp::And, BitOp::Or, BitOp::Xor];

pub fn run(ctx: &Context) -> ProgramResult<()> {
    let pes = ctx.n_pes();
    let odd_backwards = ctx.world().split_strided(pes - 1, -2, pes.div_ceil(2))?;
    [Some(ctx.world()), odd_backwards.as_ref()]
        .into_iter()
        .flatten()
        .try_for_each(|team| on_team(ctx, team))?;
    refusals(ctx)
}

pub fn on_team(ctx: &Context, team: &Team) -> ProgramResult<()> {
    let mut random = Rng::with_seed(team.n_pes() as u64);
    macro_rules! types {
        ($ops:ident: $($ty:ty),*) => {$(
            let ops = $ops.into_iter().zip(if $ops.len() == 3 { 4.. } else { 0.. }).collect::<Vec<_>>();
            cases::<$ty, Host, Host, _>(ctx, team, &mut random, &ops, 40)?;
            cases::<$ty, Device, Device, _>(ctx, team, &mut random, &ops, 12)?;
        )*};
    }
    types!(OPS: u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64);
    types!(BIT_OPS: u8, i64);
    cases::<i32, Host, Device, _>(ctx, team, &mut random, &[(Op::Sum, 0)], 20)?;
    cases::<i32, Device, Host, _>(ctx, team, &mut random, &[(Op::Max, 3)], 20)?;
    complex::<Host>(team)?;
    complex::<Device>(team)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Broadcast(usize),
    Fcollect,
    Collect,
    Alltoall,
    Alltoalls(usize, usize),
    Reduce,
    ReduceScatter,
    Inscan,
    Exscan,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    call: Call,
    count: usize,
    op: usize,
    members: usize,
}

impl Case {
    /// The number of elements that member `rank` contributes to a collect.
    fn share(self, rank: usize) -> usize {
        self.count * (rank % 3) / 2
    }

    /// The lengths of the destination and of the source.
    fn lens(self) -> [usize; 2] {
        let (one, all) = (self.count, self.count * self.members);
        match self.call {
            Call::Fcollect | Call::Collect => [all, one],
            Call::Alltoall => [all, all],
            Call::Alltoalls(to, from) => [all * to, all * from],
            Call::ReduceScatter => [one, all],
            _ => [one, one],
        }
    }

    /// Applies the call's expected effect to the `dst` of member `rank`.
    fn model<T: Value>(self, dst: &mut [T], sources: &[&[T]], rank: usize) {
        let (n, members) = (self.count, self.members);
        let reduce = |those: usize, i: usize| {
            T::reduce(self.op, sources[..those].iter().map(|source| source[i]))
        };
        let result: Vec<T> = match self.call {
            Call::Broadcast(root) => sources[root].into(),
            Call::Fcollect => sources.concat(),
            Call::Collect => {
                (0..members).flat_map(|k| &sources[k][..self.share(k)]).copied().collect()
            }
            Call::Alltoall => {
                sources.iter().flat_map(|source| &source[rank * n..][..n]).copied().collect()
            }
            Call::Alltoalls(to, from) => {
                return (0..members * n)
                    .for_each(|i| dst[i * to] = sources[i / n][(rank * n + i % n) * from]);
            }
            Call::Reduce => (0..n).map(|i| reduce(members, i)).collect(),
            Call::ReduceScatter => (0..n).map(|i| reduce(members, rank * n + i)).collect(),
            Call::Inscan => (0..n).map(|i| reduce(rank + 1, i)).collect(),
            Call::Exscan => {
                (0..n).map(|i| if rank == 0 { T::zeroed() } else { reduce(rank, i) }).collect()
            }
        };
        dst[..result.len()].copy_from_slice(&result);
    }

    fn make<T: Value, D: Space, S: Space>(
        self,
        team: &Collectives,
        rank: usize,
        dst: View<T, D>,
        src: View<T, S>,
        op: impl Reduction<T>,
    ) -> symheap::Result<()> {
        match self.call {
            Call::Broadcast(root) => team.broadcast(dst, src, root),
            Call::Fcollect => team.fcollect(dst, src),
            Call::Collect => team.collect(dst, src.slice(..self.share(rank))),
            Call::Alltoall => team.alltoall(dst, src),
            Call::Alltoalls(to, from) => team.alltoalls(dst, src, to, from, self.count),
            Call::Reduce => team.reduce(dst, src, op),
            Call::ReduceScatter => team.reducescatter(dst, src, op),
            Call::Inscan => team.inscan(dst, src, op),
            Call::Exscan => team.exscan(dst, src, op),
        }
    }
}

fn cases<T: Value, D: Space, S: Space, O: Reduction<T> + Copy>(
    ctx: &Context,
    team: &Team,
    random: &mut Rng,
    ops: &[(O, usize)],
    rounds: usize,
) -> ProgramResult<()> {
    let (members, rank, size) = (team.n_pes(), team.my_pe(), size_of::<T>());
    let room = 20_000 * members / size + 100;
    let pools: Vec<_> = (0..members).map(|member| pool::<T>(member, 2 * room)).collect();
    let (dst, src) = (team.alloc_in::<T, D>(room)?, team.alloc_in::<T, S>(room)?);
    for _ in 0..rounds.div_ceil(sample()) {
        let calls = [
            Call::Broadcast(random.usize(..members)),
            Call::Fcollect,
            Call::Collect,
            Call::Alltoall,
            Call::Alltoalls(random.usize(1..4), random.usize(1..4)),
            Call::Reduce,
            Call::Reduce,
            Call::ReduceScatter,
            Call::Inscan,
            Call::Exscan,
        ];
        let (call, (op, number)) =
            (calls[random.usize(..calls.len())], ops[random.usize(..ops.len())]);
        // The counts lie around the capacity of a sync message, and above one chunk of a large call.
        let counts = [
            0,
            random.usize(1..40),
            992 / size / members + random.usize(..2),
            992 / size + random.usize(..2) - 1,
            random.usize(..20_000) / size,
        ];
        let count = counts[random.usize(..counts.len())]
            / if matches!(call, Call::Alltoalls(..)) { 3 } else { 1 };
        let case = Case { call, count, op: number, members };
        let [to, from] = case.lens();
        let (skip, fresh, on_stream) =
            (random.usize(1..20), random.usize(..room), random.u8(..4) == 0);
        let sources: Vec<_> = pools.iter().map(|pool| &pool[fresh..][..from]).collect();
        let collectives = if on_stream { team.on(ctx.stream()?) } else { (**team).clone() };

        // In place, the shorter buffer is the first part of the longer, or this member's part.
        let in_place = random.u8(..3) == 0
            && !matches!(call, Call::Collect | Call::Alltoall | Call::Alltoalls(..));
        let inner = skip + if random.bool() && to != from { rank * count } else { 0 };
        let (dst_at, src_at) = match in_place {
            true if to >= from => (skip, inner),
            true => (inner, skip),
            false => (skip, random.usize(..20)),
        };
        let mut expected = pools[0][..room].to_vec();
        if in_place {
            expected[src_at..][..from].copy_from_slice(sources[rank]);
        }
        dst.copy_from(&expected)?;
        let target = dst.slice(dst_at..dst_at + to);
        if in_place {
            case.make(&collectives, rank, target, dst.slice(src_at..src_at + from), op)?;
        } else {
            src.slice(src_at..src_at + from).copy_from(sources[rank])?;
            case.make(&collectives, rank, target, src.slice(src_at..src_at + from), op)?;
        }
        case.model(&mut expected[dst_at..][..to], &sources, rank);
        // An in-place reducescatter may overwrite this member's part of the source.
        let scratch = if in_place && to < from {
            src_at + rank * count..src_at + (rank + 1) * count
        } else {
            0..0
        };
        let is_checked = |i: &usize| !scratch.contains(i) || (dst_at..dst_at + to).contains(i);
        let got = dst.to_vec()?;
        if let Some(i) = (0..room).filter(is_checked).find(|&i| !got[i].is_like(expected[i])) {
            let types = std::any::type_name::<(T, D, S)>();
            panic!(
                "{case:?} of {types}, in place {in_place}, on stream {on_stream}: at {i} - {dst_at} is {:?}, not {:?}",
                got[i], expected[i]
            );
        }
    }
    Ok(())
}

fn complex<S: Space>(team: &Team) -> ProgramResult<()> {
    for len in [3, 500] {
        let value =
            |rank: usize, i: usize| Complex::new((rank + i % 3) as f64, 1.0 - (i % 2) as f64);
        let data =
            team.alloc_from::<_, S>(&(0..len).map(|i| value(team.my_pe(), i)).collect::<Vec<_>>())?;
        let sums = team.alloc_in::<_, S>(len)?;
        team.inscan(&sums, &data, ComplexOp::Sum)?;
        team.reduce(&data, &data, ComplexOp::Prod)?;
        let those = |members, i| (0..members).map(move |rank| value(rank, i));
        assert_eq!(
            sums.to_vec()?,
            (0..len).map(|i| those(team.my_pe() + 1, i).sum()).collect::<Vec<Complex<_>>>()
        );
        assert_eq!(
            data.to_vec()?,
            (0..len).map(|i| those(team.n_pes(), i).product()).collect::<Vec<Complex<_>>>()
        );
    }
    Ok(())
}

/// One PE's invalid arguments fail the call on all members, and the team remains usable.
fn refusals(ctx: &Context) -> ProgramResult<()> {
    let (world, last, data) = (ctx.world(), ctx.n_pes() - 1, ctx.alloc_in::<u32, Host>(4000)?);
    let (is_last, blamed) = (ctx.my_pe() == last, format!("PE {last}: "));
    let refused = |result, words| assert_error(result, ErrorKind::Invalid, &[&blamed, words]);
    refused(
        world.reduce(data.slice(..if is_last { 5 } else { 4 }), data.slice(8..12), Op::Sum),
        "5 elements where the call needs 4",
    );
    refused(
        world.broadcast(&data, &data, if is_last { last + 1 } else { 0 }),
        "out of range for a team",
    );
    let start = usize::from(is_last);
    refused(world.reduce(data.slice(start..start + 1000), data.slice(..1000), Op::Sum), "overlap");
    for len in [2, 1000] {
        let result = world.collect(data.slice(..1), data.slice(10..10 + len));
        assert_error(result, ErrorKind::Invalid, &["and the destination has 4"]);
    }
    data.copy_from(&[1; 4000])?;
    world.reduce(&data, &data, Op::Sum)?;
    assert_eq!(data.to_vec()?, [last as u32 + 1; 4000]);
    Ok(())
}
