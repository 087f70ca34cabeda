//! A stress test of stream collectives and messages on any buffers, against the sequential model.
//!
//! Calls are queued in batches, on several streams and teams at once, while one PE lags.

use std::time::Duration;

use fastrand::Rng;
use symheap::{
    Average, BitOp, Context, Device, ErrorKind, Foreign, Op, Predefined, ProgramResult, Reduction,
    Stream, Sym, Team, View, bf16, f16,
};

use crate::checks::{assert_error, sample};
use crate::model::{AVERAGE, Call, Case};
use crate::values::{Value, pool};

/// The bytes of the largest buffer.
const MOST: usize = 300 << 10;
/// The elements around each buffer that must not change, and the most by which one is shifted.
const GUARD: usize = 16;
const BATCH: usize = 8;

pub fn run(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, world) = (ctx.my_pe(), ctx.n_pes(), ctx.world());
    let split = |first: usize| world.split_strided(first, 2, (pes - first).div_ceil(2));
    let halves = (0..pes.min(2)).map(split).collect::<Result<Vec<_>, _>>()?;
    let (half, second) = (halves[me % 2].as_ref().expect("a member"), ctx.create_stream()?);
    let lanes = [(world, ctx.stream()?), (world, &second), (half, &ctx.create_stream()?)];
    let (common, own) = (Rng::with_seed(pes as u64), Rng::with_seed(1000 + me as u64));
    let mut stress = Stress { ctx, lanes, half, common, own };
    stress.run::<f32, _>(&[(Op::Sum, 0), (Op::Sum, 0), (Op::Min, 2)], 8)?;
    stress.run::<u8, _>(&[(Op::Sum, 0), (Op::Max, 3)], 6)?;
    stress.run::<bf16, _>(&[(Op::Sum, 0), (Op::Prod, 1)], 4)?;
    stress.run::<f16, _>(&[(Average, AVERAGE)], 3)?;
    stress.run::<f64, _>(&[(Average, AVERAGE)], 3)?;
    stress.run::<i64, _>(&[(BitOp::And, 4), (BitOp::Xor, 6)], 3)?;
    odd_elements(ctx)?;
    messages_keep_their_order(ctx, &second)?;
    wrong_messages(ctx)
}

struct Stress<'a> {
    ctx: &'a Context,
    lanes: [(&'a Team, &'a Stream); 3],
    half: &'a Team,
    /// All PEs draw the same numbers from this, so that they make the same calls.
    common: Rng,
    own: Rng,
}

/// A buffer with its guards, and how the calls are given it.
enum Memory<'a, T: Value> {
    Symmetric(View<'a, T>),
    /// Device memory that the call knows by its address only.
    Foreign(View<'a, T>),
    /// The process's own memory, which only an emulated GPU can access.
    Private(Vec<T>),
}

/// The memory of an operand, and what it must hold after the call.
struct Operand<'a, T: Value> {
    memory: Memory<'a, T>,
    expected: Vec<T>,
}

impl<'a, T: Value> Memory<'a, T> {
    fn read(&self) -> symheap::Result<Vec<T>> {
        match self {
            Self::Symmetric(view) | Self::Foreign(view) => view.to_vec(),
            Self::Private(values) => Ok(values.clone()),
        }
    }

    /// Returns the `len` elements from `at` on as a view, or else as foreign memory.
    fn part(&mut self, at: usize, len: usize) -> Result<View<'a, T>, Foreign<T>> {
        let first = match self {
            Self::Symmetric(view) => return Ok(view.slice(at..at + len)),
            Self::Foreign(view) => view.as_ptr(),
            Self::Private(values) => values.as_mut_ptr(),
        };
        // SAFETY: the elements are in this memory, which is neither read nor dropped before the
        // streams have finished.
        Err(unsafe { Foreign::new(first.add(at), len) })
    }
}

/// A call whose buffers are ready. In place it has one operand.
struct Prepared<'a, T: Value, O> {
    case: Case,
    op: O,
    lane: usize,
    operands: Vec<Operand<'a, T>>,
    offsets: [usize; 2],
    list: View<'a, u64>,
}

impl Stress<'_> {
    fn run<T: Value + From<u8>, O: Reduction<T> + Copy>(
        &mut self,
        ops: &[(O, usize)],
        batches: usize,
    ) -> ProgramResult<()> {
        let (ctx, pes) = (self.ctx, self.ctx.n_pes());
        let slot = MOST / size_of::<T>() + 3 * GUARD;
        // Large reductions between nodes are not in rank order, so there the results must be exact.
        let is_alone = ctx.predefined(Predefined::Node).is_some_and(|node| node.n_pes() == pes);
        let values = |rank| match is_alone {
            true => pool::<T>(rank, 2 * slot),
            false => pool::<u8>(rank, 2 * slot).into_iter().map(|byte| T::from(byte % 7)).collect(),
        };
        let pools: Vec<_> = (0..pes).map(values).collect();
        // Only half of the world has the second arena.
        let arenas =
            [ctx.world(), self.half].map(|team| team.alloc_in::<T, Device>(2 * BATCH * slot));
        let (arenas, lists) =
            (arenas.into_iter().collect::<Result<Vec<_>, _>>()?, ctx.alloc(BATCH * 2 * pes)?);
        for batch in 0..batches.div_ceil(sample()) {
            let prepare = |index: usize| {
                let slots = |side, arena: usize| arenas[arena].slice((2 * index + side) * slot..);
                self.prepare(ops, &pools, slots, lists.slice(index * 2 * pes..))
            };
            let mut calls = (0..BATCH).map(prepare).collect::<ProgramResult<Vec<_>>>()?;
            for (index, call) in calls.iter_mut().enumerate() {
                if ctx.my_pe() == batch % pes && index % 4 == 1 {
                    std::thread::sleep(Duration::from_millis(10));
                }
                self.queue(call)?;
            }
            ctx.synchronize()?;
            calls.iter().try_for_each(|call| self.check(call))?;
        }
        Ok(())
    }

    /// Draws a call, and fills its buffers. `slots` gives the room for an operand in an arena.
    fn prepare<'a, T: Value, O: Copy>(
        &mut self,
        ops: &[(O, usize)],
        pools: &[Vec<T>],
        slots: impl Fn(usize, usize) -> View<'a, T>,
        list: View<'a, u64>,
    ) -> ProgramResult<Prepared<'a, T, O>> {
        let Self { ctx, lanes, common, own, .. } = self;
        let (lane, (op, number)) = (common.usize(..lanes.len()), ops[common.usize(..ops.len())]);
        let (members, rank) = (lanes[lane].0.n_pes(), lanes[lane].0.my_pe());
        let call = Call::draw(common, members, number, true);
        let bytes = [0, 40, 2000, 2000, 20_000, 20_000, MOST, MOST][common.usize(..8)];
        let unit = Case { call, count: 3, op: number, members };
        let widest = (0..members).flat_map(|k| unit.lens(k)).fold(3, usize::max) / 3;
        let case = Case { count: common.usize(..=bytes) / size_of::<T>() / widest, ..unit };
        let (lens, fresh) = (case.lens(rank), common.usize(..pools[0].len() / 2));
        let sources: Vec<_> = (0..members).map(|k| &pools[k][fresh..][..case.lens(k)[1]]).collect();

        // All members have the same symmetric buffers, or all symmetric ones, or any.
        let (mode, shift, form) = (common.u8(..4), common.usize(..GUARD), common.u8(..8));
        let mut offsets =
            [(); 2].map(|()| GUARD + if mode == 0 { shift } else { own.usize(..GUARD) });
        let shared = case.in_place(rank, form == 0).filter(|_| form < 2);
        let ends = [0, 1].map(|side| offsets[side] + lens[side] + GUARD);
        let mut contents = ends.map(|end| pools[0][..end].to_vec()).to_vec();
        if let Some(inner) = shared {
            contents = vec![pools[0][..offsets[0] + lens[0].max(lens[1]) + GUARD].to_vec()];
            offsets = inner.map(|inner| offsets[0] + inner);
        }
        contents.last_mut().expect("one or two")[offsets[1]..][..lens[1]]
            .copy_from_slice(sources[rank]);
        let mut operands = Vec::new();
        for (side, expected) in contents.into_iter().enumerate() {
            let kind = if mode < 2 { 0 } else { own.u8(..4) };
            let view = slots(side, usize::from(kind == 1)).slice(..expected.len());
            view.copy_from(&expected)?;
            let memory = match kind {
                0 | 1 => Memory::Symmetric(view),
                2 if ctx.gpu()?.is_emulated() => Memory::Private(expected.clone()),
                _ => Memory::Foreign(view),
            };
            operands.push(Operand { memory, expected });
        }
        case.model(&mut operands[0].expected[offsets[0]..][..lens[0]], &sources, rank);
        let list = list.slice(..2 * members);
        list.copy_from(&case.list(rank, false))?;
        Ok(Prepared { case, op, lane, operands, offsets, list })
    }

    fn queue<T: Value, O: Reduction<T> + Copy>(
        &self,
        call: &mut Prepared<T, O>,
    ) -> symheap::Result<()> {
        let Prepared { case, op, lane, offsets, list, .. } = *call;
        let (team, stream) = self.lanes[lane];
        let (on, rank, last) = (team.on(stream), team.my_pe(), call.operands.len() - 1);
        let [dst, src] = [0, 1].map(|side| {
            call.operands[side.min(last)].memory.part(offsets[side], case.lens(rank)[side])
        });
        match (dst, src) {
            (Ok(dst), Ok(src)) => case.make(&on, rank, (dst, src), op, list),
            (Ok(dst), Err(src)) => case.make(&on, rank, (dst, src), op, list),
            (Err(dst), Ok(src)) => case.make(&on, rank, (dst, src), op, list),
            (Err(dst), Err(src)) => case.make(&on, rank, (dst, src), op, list),
        }
    }

    fn check<T: Value, O>(&self, call: &Prepared<T, O>) -> ProgramResult<()> {
        let Prepared { case, lane, offsets, list, .. } = *call;
        let (rank, in_place) = (self.lanes[lane].0.my_pe(), call.operands.len() == 1);
        for (Operand { memory, expected }, side) in call.operands.iter().zip(["dst", "src"]) {
            let got = memory.read()?;
            if let Some(i) = case.first_wrong(&got, expected, in_place.then_some(offsets)) {
                panic!(
                    "{case:?} of {}, rank {rank}, offsets {offsets:?}, in place {in_place}: {side}[{i}] is {:?}, not {:?}",
                    std::any::type_name::<T>(),
                    got[i],
                    expected[i]
                );
            }
        }
        assert_eq!(list.to_vec()?, case.list(rank, true), "{case:?}");
        Ok(())
    }
}

/// Elements whose size is no power of two, and empty buffers on the members that need none.
fn odd_elements(ctx: &Context) -> ProgramResult<()> {
    let (me, pes, world) = (ctx.my_pe(), ctx.n_pes(), ctx.world().on(ctx.stream()?));
    let values = |pe: usize| pool::<[u8; 3]>(pe, 1001);
    let (own, all): (Sym<_>, Sym<_>) = (ctx.alloc_from(&values(me))?, ctx.alloc(1001 * pes)?);
    let roots = all.slice(..if me == pes - 1 { all.len() } else { 0 });
    world.gather(roots, &own, pes - 1)?;
    assert_eq!(roots.to_vec()?, (0..pes).flat_map(values).collect::<Vec<_>>()[..roots.len()]);
    own.copy_from(&[[0; 3]; 1001])?;
    world.scatter(&own, roots, pes - 1)?;
    assert_eq!(own.to_vec()?, values(me));
    Ok(())
}

/// PE 0 sends the last PE messages from two streams, and the others go on meanwhile.
fn messages_keep_their_order(ctx: &Context, second: &Stream) -> ProgramResult<()> {
    let (me, last, streams) = (ctx.my_pe(), ctx.n_pes() - 1, [ctx.stream()?, second]);
    let numbers = |pe: usize| (0..3000).map(|i| i + 5000 * pe).collect::<Vec<_>>();
    let data = ctx.alloc_from(&numbers(me))?;
    for (index, bounds) in
        [0, 1, 1, 8, 2000, 2001, 3000].windows(2).enumerate().filter(|_| last > 0)
    {
        let part = data.slice(bounds[0]..bounds[1]);
        if me == 0 {
            ctx.world().on(streams[index % 2]).send(part, last)?;
        } else if me == last {
            ctx.world().on(streams[index / 3]).recv(part, 0)?;
        }
    }
    assert_eq!(data.to_vec()?, numbers(if me == last { 0 } else { me }));
    Ok(ctx.barrier_all()?)
}

/// A wrong message is the caller's own error, and the team remains usable.
fn wrong_messages(ctx: &Context) -> ProgramResult<()> {
    let (me, data, world) =
        (ctx.my_pe(), ctx.alloc_from(&[1u32; 4])?, ctx.world().on(ctx.stream()?));
    if me == 0 {
        let refused = |result, words| assert_error(result, ErrorKind::Invalid, &[words]);
        refused(ctx.world().send(&data, 0), "needs a stream");
        refused(world.recv(&data, ctx.n_pes()), "out of range for a team");
        refused(world.send(&data, me), "must be one sendrecv");
        refused(
            world.sendrecv(data.slice(..1), me, data.slice(2..), me),
            "sends itself 8 bytes, and expects 4",
        );
        refused(world.sendrecv(data.slice(..2), me, data.slice(1..3), me), "overlap");
    }
    world.reduce(&data, &data, Op::Sum)?;
    assert_eq!(data.to_vec()?, [ctx.n_pes() as u32; 4]);
    Ok(())
}

/// Makes a mistake that only the GPUs can see, so that the job fails.
pub fn mistake(ctx: &Context, name: &str) -> ProgramResult<()> {
    let (me, world) = (ctx.my_pe(), ctx.world().on(ctx.stream()?));
    let (dst, src) = (ctx.alloc::<u32>(10)?, ctx.alloc::<u32>(10)?);
    let uneven = |counts: [u64; 2]| {
        let (send, recv) = (ctx.alloc_from(&counts)?, ctx.alloc(2)?);
        world.alltoallv_device(&dst, &recv, &src, &send)
    };
    match name {
        "sizes" if me == 0 => world.send(src.slice(..5), 1),
        "sizes" => world.recv(dst.slice(..6), 0),
        "roots" => world.broadcast(&dst, &src, me),
        "lengths" => world.fcollect(dst.slice(..2 + 2 * me), src.slice(..1 + me)),
        "room" => uneven([0, 6]),
        "len" => uneven([[5, 6], [0, 0]][me]),
        _ => world.alltoallv(&dst, &[1 + me, 1], &src, &[1, 1]),
    }?;
    Ok(ctx.synchronize().and_then(|()| ctx.barrier_all())?)
}
