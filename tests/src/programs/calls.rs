//! Transfers and collectives of every type, operator and scope, against a sequential model.
//!
//! Each case refills one region with new values, with no barrier around a collective. The whole
//! region is compared, so all that lies around the destination serves as guard bytes.

use fastrand::Rng;
use symheap::device::{self, Atomic, Dim3, KernelFn, Slot, View, bf16, f16};
use symheap::{Context, Kernel, Launch, ProgramResult, Sym, Team};

use super::values::{Value, pool};
use super::{parity, sample};
use crate::kernels::calls::{self as kernels, CALLS, Call, Case, SCOPES, uneven_offset};

pub type Params =
    (device::Team, usize, View<Case>, View<u8>, View<u8>, View<u8>, Slot<Atomic<u64>>, View<usize>);

/// The most bytes that one PE receives, from all members together, as flagged packets.
const PACKET_LIMIT: usize = 32 << 10;
/// A multiple of 16 and of every element's size.
const GRAIN: usize = 48;
const POOL_BYTES: usize = GRAIN << 13;

pub fn run(ctx: &Context) -> ProgramResult<()> {
    if cfg!(not(all_kernels)) && !ctx.gpu()?.is_emulated() {
        return Err("the suite was built with no GPU: build it with SUITE_ALL_KERNELS=1".into());
    }
    let pes = ctx.n_pes();
    // The subteam is in reverse order, and has gaps if there are at least 4 PEs.
    let subteam = if pes < 4 {
        ctx.world().split_strided(pes - 1, -1, pes.min(2))?
    } else {
        ctx.world().split_strided(pes - 1, -2, pes.div_ceil(2) - 1)?
    };
    TYPES.iter().try_for_each(|(kernel, check)| check(ctx, *kernel, subteam.as_ref()))
}

type Check = fn(&Context, KernelFn<Params>, Option<&Team>) -> ProgramResult<()>;

pub const TYPES: [(KernelFn<Params>, Check); 14] = [
    (kernels::calls_u8, check::<u8>),
    (kernels::calls_i8, check::<i8>),
    (kernels::calls_u16, check::<u16>),
    (kernels::calls_i16, check::<i16>),
    (kernels::calls_u32, check::<u32>),
    (kernels::calls_i32, check::<i32>),
    (kernels::calls_u64, check::<u64>),
    (kernels::calls_i64, check::<i64>),
    (kernels::calls_f16, check::<f16>),
    (kernels::calls_bf16, check::<bf16>),
    (kernels::calls_f32, check::<f32>),
    (kernels::calls_f64, check::<f64>),
    (kernels::calls_rgb, check::<[u8; 3]>),
    (kernels::calls_u128, check::<u128>),
];

fn check<T: Value>(
    ctx: &Context,
    kernel: KernelFn<Params>,
    subteam: Option<&Team>,
) -> ProgramResult<()> {
    let pools: Vec<Vec<T>> =
        (0..ctx.n_pes()).map(|pe| pool(pe, 2 * POOL_BYTES / size_of::<T>())).collect();
    let pool = ctx.alloc_from(bytemuck::cast_slice(&pools[ctx.my_pe()]))?;
    let tester = Tester { ctx, kernel: parity::load(ctx, kernel)?, pools, pool };
    let (world, subteam_size) = (
        Some(ctx.world()),
        if ctx.n_pes() < 4 { ctx.n_pes().min(2) } else { ctx.n_pes().div_ceil(2) - 1 },
    );
    // These cover full and partial warps, and multi-dimensional blocks that are not whole warps.
    let shapes: [(usize, Dim3); 4] =
        [(1, 2.into()), (1, (5, 1, 7).into()), (1, (3, 6, 2).into()), (3, 5.into())];
    for (scope, (blocks, threads)) in shapes.into_iter().enumerate() {
        let mut plan = Plan::<T>::new(ctx.n_pes(), scope as u64);
        plan.short_lengths();
        plan.around_changes_of_algorithm();
        tester.launch(world, scope, Launch::new(blocks, threads), &plan)?;

        let mut plan = Plan::<T>::new(subteam_size, 10 + scope as u64);
        plan.scattered(300);
        tester.launch(subteam, scope, Launch::new(blocks, threads), &plan)?;
    }

    // Members use different kinds of group, and the smallest and largest blocks.
    let mut plan = Plan::<T>::new(ctx.n_pes(), 20);
    plan.scattered(200);
    let scope = (ctx.my_pe() + size_of::<T>()) % SCOPES.len();
    tester.launch(world, scope, Launch::new(shapes[scope].0, shapes[scope].1), &plan)?;
    plan.cases.truncate(60);
    tester.launch(
        world,
        2,
        Launch::new(1, if ctx.my_pe() == 0 { (8, 16, 8) } else { (1, 1, 1) }),
        &plan,
    )
}

/// A list of cases. All PEs generate the same list.
struct Plan<T> {
    cases: Vec<Case>,
    members: usize,
    random: Rng,
    logged: usize,
    element: std::marker::PhantomData<T>,
}

/// Where the source lies.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// Separate from the destination, and this many elements past a multiple of 16 bytes.
    Apart(usize),
    /// At the destination's start.
    Same,
    /// In place, with the shorter buffer as the caller's own part of the longer one.
    Own,
}

/// A placeholder in a case for the offset of the caller's own part.
const OWN: usize = usize::MAX;

impl<T: Value> Plan<T> {
    /// The different alignments that an element can have within 16 bytes.
    const ALIGNMENTS: usize = 16 / align_of::<T>();

    fn new(members: usize, seed: u64) -> Self {
        Self {
            cases: Vec::new(),
            members,
            random: Rng::with_seed(seed),
            logged: 0,
            element: std::marker::PhantomData,
        }
    }

    fn calls() -> impl Iterator<Item = Call> + Clone {
        CALLS
            .into_iter()
            .filter(|call| T::OPERATORS > 0 || !matches!(call, Call::Reduce | Call::ReduceScatter))
    }

    fn any_source(&mut self, shift: usize) -> Source {
        [
            Source::Same,
            Source::Own,
            Source::Apart(shift),
            Source::Apart(self.random.usize(..Self::ALIGNMENTS)),
        ][self.random.usize(..6).min(3)]
    }

    /// Adds every length up to 67 at every alignment. Calls that are aliases of each other alternate.
    fn short_lengths(&mut self) {
        for (len, shift) in
            (0..=67).flat_map(|len| (0..Self::ALIGNMENTS).map(move |shift| (len, shift)))
        {
            let put = CALLS[self.random.usize(..4)];
            let get = [Call::Get, Call::GetNbi][self.random.usize(..2)];
            let rare = [Call::Iput, Call::Iget, Call::Alltoallv][self.random.usize(..3)];
            for call in Self::calls().filter(|&call| {
                [put, get, rare].contains(&call)
                    || call as usize >= Call::Broadcast as usize && call != Call::Alltoallv
            }) {
                let source = self.any_source(shift);
                self.add(call, len, shift, source);
            }
        }
    }

    fn around_changes_of_algorithm(&mut self) {
        let packets = PACKET_LIMIT / self.members / 8 * 8 / size_of::<T>();
        // These are the limits of the one-packet-per-lane path, for a warp and the small block, and
        // of the two-hop path.
        let lanes = 32 / size_of::<T>();
        let least_relayed = (PACKET_LIMIT / 2).div_ceil(self.members).div_ceil(size_of::<T>());
        let most_relayed =
            (PACKET_LIMIT / 2 / size_of::<T>()) >> usize::from(!self.members.is_power_of_two());
        for call in Self::calls() {
            let beyond = packets + 1 + self.random.usize(..67);
            for (len, source) in [
                (lanes, 0),
                (lanes + 1, 0),
                (packets, 0),
                (packets, 1),
                (packets + 1, 0),
                (beyond, 1),
                (beyond, 2),
                (beyond, 3),
                (2 * beyond + 5, 1),
            ] {
                let shift = self.random.usize(..Self::ALIGNMENTS);
                let askew = Source::Apart(self.random.usize(..Self::ALIGNMENTS));
                self.add(
                    call,
                    len,
                    shift,
                    [Source::Apart(shift), Source::Same, Source::Own, askew][source],
                );
            }
        }
        for call in Self::calls().filter(|call| matches!(call, Call::Reduce | Call::Broadcast)) {
            for len in [least_relayed - 1, least_relayed, most_relayed, most_relayed + 1] {
                let shift = self.random.usize(..Self::ALIGNMENTS);
                let source = self.any_source(shift);
                self.add(call, len, shift, source);
            }
        }
        // Cover every operator on the path for large sizes, which the cases above reach only by chance.
        for (op, call) in
            (0..T::OPERATORS).flat_map(|op| [(op, Call::Reduce), (op, Call::ReduceScatter)])
        {
            let before = self.cases.len();
            let small = if call == Call::Reduce { packets.max(most_relayed) } else { packets };
            self.add(
                call,
                small + 9 + op,
                1 % Self::ALIGNMENTS,
                Source::Apart(1 % Self::ALIGNMENTS),
            );
            self.cases[before..].iter_mut().for_each(|case| case.choice = op);
        }
    }

    fn scattered(&mut self, count: usize) {
        for _ in 0..count {
            let call = Self::calls()
                .nth(self.random.usize(..Self::calls().count()))
                .expect("the number is in range");
            let most = match self.random.usize(..12) {
                0 => 2 * PACKET_LIMIT / self.members / size_of::<T>(),
                // This is around the limit of the one-packet-per-lane path in the largest block.
                1 => 1100 / size_of::<T>(),
                _ => 40,
            };
            let (len, shift) = (self.random.usize(..most), self.random.usize(..Self::ALIGNMENTS));
            let source = self.any_source(shift);
            self.add(call, len, shift, source);
        }
    }

    /// Adds `call` on parts of `len` elements, with the destination misaligned by `shift` elements.
    fn add(&mut self, call: Call, len: usize, shift: usize, source: Source) {
        if self.random.usize(..sample()) != 0 {
            return;
        }
        let (all, strides) =
            (len * self.members, [self.random.usize(1..3), self.random.usize(1..3)]);
        let reach = |stride: usize| (len * stride + 1).saturating_sub(stride);
        let (dst_len, src_len) = match call {
            Call::Iput | Call::Iget => (reach(strides[0]), reach(strides[1])),
            Call::Fcollect => (all, len),
            Call::Alltoall | Call::Alltoallv => (all, all),
            Call::ReduceScatter => (len, all),
            _ => (len, len),
        };
        let grain = GRAIN / size_of::<T>();
        let start = grain + shift;
        let after = (start + dst_len + 1).next_multiple_of(grain);
        let in_place = call as usize >= Call::Broadcast as usize && call != Call::Alltoallv;
        let (dst, src) = match (source, call) {
            (Source::Apart(shift), _) => (start, after + shift),
            _ if !in_place => (start, after + shift),
            (Source::Own, Call::Fcollect) => (start, OWN),
            (Source::Own, Call::ReduceScatter) => (OWN, start),
            _ => (start, start),
        };
        let end =
            [(dst, dst_len), (src, src_len)].map(|(at, len)| if at == OWN { 0 } else { at + len });
        let units = (end[0].max(end[1]) + 1).next_multiple_of(grain) * size_of::<T>() / 16;
        let choices = if matches!(call, Call::Reduce | Call::ReduceScatter) {
            T::OPERATORS
        } else {
            self.members
        };
        self.cases.push(Case {
            call: call as usize,
            choice: self.random.usize(..choices),
            dst: [dst, dst_len],
            src: [src, src_len],
            strided: [strides[0], strides[1], len],
            units,
            pool: self.random.usize(..POOL_BYTES / GRAIN) * GRAIN / 16,
            log: self.logged,
        });
        self.logged += units;
    }
}

/// Resolves the [`OWN`] placeholders of `case` for the member `rank`.
fn for_rank(mut case: Case, rank: usize) -> Case {
    match (case.dst, case.src) {
        ([OWN, len], [start, _]) => case.dst[0] = start + rank * len,
        ([start, _], [OWN, len]) => case.src[0] = start + rank * len,
        _ => {}
    }
    case
}

struct Tester<'a, T> {
    ctx: &'a Context,
    kernel: Kernel<Params>,
    pools: Vec<Vec<T>>,
    pool: Sym<u8>,
}

impl<T: Value> Tester<'_, T> {
    fn launch(
        &self,
        team: Option<&Team>,
        scope: usize,
        launch: Launch<'_>,
        plan: &Plan<T>,
    ) -> ProgramResult<()> {
        let (ctx, rank) = (self.ctx, team.map_or(0, Team::my_pe));
        let cases = ctx
            .alloc_from(&plan.cases.iter().map(|&case| for_rank(case, rank)).collect::<Vec<_>>())?;
        let (work, log) = (ctx.alloc(POOL_BYTES)?, ctx.alloc::<u8>(16 * plan.logged)?);
        let (signal, offsets) = (ctx.alloc(1)?, ctx.alloc(2 * plan.members + 2)?);
        parity::publish(ctx, &[team])?;
        self.kernel.launch_collective(
            launch,
            (team, scope, &cases, &work, &self.pool, &log, signal.at(0), &offsets),
        )?;
        let Some(team) = team else { return Ok(()) };

        let mut got = vec![T::zeroed(); log.len() / size_of::<T>()];
        log.copy_to(bytemuck::cast_slice_mut(&mut got))?;
        let world_pe =
            |rank| team.translate_pe(rank, ctx.world()).expect("a member is in the world");
        let pools: Vec<_> = (0..plan.members).map(|rank| &self.pools[world_pe(rank)][..]).collect();
        for (round, &case) in plan.cases.iter().enumerate() {
            let got = &got[16 * case.log / size_of::<T>()..][..16 * case.units / size_of::<T>()];
            let (expected, call) = (model(case, round, rank, &pools, got), CALLS[case.call]);
            let alike = if matches!(call, Call::Reduce | Call::ReduceScatter) {
                T::is_like
            } else {
                T::is_same
            };
            if bytemuck::cast_slice::<T, u8>(got) != bytemuck::cast_slice::<T, u8>(&expected)
                && let Some(i) = (0..got.len()).find(|&i| !alike(got[i], expected[i]))
            {
                let (kernel, scope, members) = (&self.kernel, SCOPES[scope], plan.members);
                panic!(
                    "{kernel:?}, {call:?} at {scope:?} scope on {members}, round \
                         {round}: element {i} is {:?}, not {:?}, in {case:?}",
                    got[i], expected[i]
                );
            }
        }
        Ok(())
    }
}

/// The expected region of member `me` after the case. Unspecified parts are copied from `got`.
fn model<T: Value>(case: Case, round: usize, me: usize, pools: &[&[T]], got: &[T]) -> Vec<T> {
    let members = pools.len();
    let region = |rank: usize| &pools[rank][16 * case.pool / size_of::<T>()..][..got.len()];
    let src = |rank: usize| &region(rank)[for_rank(case, rank).src[0]..][..case.src[1]];
    let [dst_stride, src_stride, len] = case.strided;
    let (ahead, behind) =
        ((me + case.choice) % members, (me + members - case.choice % members) % members);
    let reduced = |from: usize| {
        (from..from + len)
            .map(|i| T::reduce(case.choice, (0..members).map(|rank| src(rank)[i])))
            .collect()
    };
    let gathered = |part: &dyn Fn(usize) -> std::ops::Range<usize>| {
        (0..members).flat_map(|rank| src(rank)[part(rank)].to_vec()).collect()
    };

    let (mut result, dst, call) =
        (region(me).to_vec(), for_rank(case, me).dst[0], CALLS[case.call]);
    let values: Vec<T> = match call {
        Call::Put | Call::PutNbi | Call::PutSignal | Call::PutSignalNbi => src(behind).to_vec(),
        Call::Get | Call::GetNbi => src(ahead).to_vec(),
        Call::Iput | Call::Iget => {
            let from = src(if call == Call::Iput { behind } else { ahead });
            (0..len).for_each(|i| result[dst + i * dst_stride] = from[i * src_stride]);
            vec![]
        }
        Call::Broadcast => src(case.choice).to_vec(),
        Call::Fcollect => gathered(&|_| 0..len),
        Call::Alltoall => gathered(&|_| me * len..(me + 1) * len),
        Call::Alltoallv => {
            let offset = |rank, to| uneven_offset(case.src[1], round, rank, to, members);
            gathered(&|rank| offset(rank, me)..offset(rank, me + 1))
        }
        Call::Reduce => reduced(0),
        Call::ReduceScatter => {
            if dst == case.src[0] {
                result[dst..][..case.src[1]].copy_from_slice(&got[dst..][..case.src[1]]);
            }
            reduced(me * len)
        }
    };
    result[dst..][..values.len()].copy_from_slice(&values);
    result
}
