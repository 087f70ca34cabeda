//! Waits, tests and the ordering calls.

use fastrand::Rng;
use symheap::device::{Atomic, AtomicInteger, Cmp, KernelFn, View};
use symheap::{Context, Launch, ProgramResult};

use super::{parity, sample};
use crate::kernels::waits::{self as kernels, LOGGED, NONE, WORDS, comparison, wait_kind};

type Params<T> = (View<Atomic<T>>, View<T>, View<T>, View<T>, View<i32>, View<usize>);

pub fn run(ctx: &Context) -> ProgramResult<()> {
    check(ctx, kernels::waits_u32, [0, 1, 1 << 31, u32::MAX - 1, u32::MAX])?;
    check(ctx, kernels::waits_i32, [i32::MIN, -1, 0, 1, i32::MAX])?;
    check(ctx, kernels::waits_u64, [0, 1, 1 << 32, 1 << 63, u64::MAX])?;
    check(ctx, kernels::waits_i64, [i64::MIN, -1, 0, 1 << 32, i64::MAX])?;

    let (words, picks) = (ctx.alloc(WORDS)?, ctx.alloc::<u32>(WORDS)?);
    parity::load(ctx, kernels::pick_any)?.launch(Launch::new(1, 1), (&words, &picks))?;
    assert!(!picks.to_vec()?.contains(&0), "wait_until_any never came to some word");

    let (kernel, rounds) =
        (parity::load(ctx, kernels::pass_messages)?, 300usize.div_ceil(sample()) as u64);
    for (scope, (blocks, threads)) in [(1, 1), (1, 32), (1, 100), (3, 40)].into_iter().enumerate() {
        let (inbox, signals, stale) = (ctx.alloc(500)?, ctx.alloc(2)?, ctx.alloc(1)?);
        kernel.launch_collective(
            Launch::new(blocks, threads),
            (scope, &inbox, &signals, stale.at(0), rounds),
        )?;
        assert_eq!(
            (stale.to_vec()?, signals.to_vec()?),
            (vec![0], vec![rounds; 2]),
            "scope {scope}"
        );
    }
    Ok(())
}

fn holds<T: Ord>(cmp: Cmp, word: T, value: T) -> bool {
    match cmp {
        Cmp::Eq => word == value,
        Cmp::Ne => word != value,
        Cmp::Gt => word > value,
        Cmp::Le => word <= value,
        Cmp::Lt => word < value,
        Cmp::Ge => word >= value,
    }
}

/// `ladder` is ascending, and has values on both sides of the sign bit and of the word's upper half.
fn check<T: AtomicInteger>(
    ctx: &Context,
    kernel: KernelFn<Params<T>>,
    ladder: [T; 5],
) -> ProgramResult<()> {
    let (rounds, mut random) = (384usize.div_ceil(sample()), Rng::with_seed(7));
    let values: Vec<_> = (0..rounds * WORDS).map(|_| ladder[random.usize(1..4)]).collect();
    let before: Vec<_> = (0..rounds * WORDS).map(|_| ladder[random.usize(..5)]).collect();
    // Some rounds exclude every word, and some exclude none.
    let status: Vec<_> = (0..rounds * WORDS)
        .map(|i| [0, 7, -i32::from(random.bool())][(i / WORDS % 7).min(2)])
        .collect();
    let fits = |i: usize, word| {
        let (cmp, vector) = comparison(i / WORDS);
        holds(cmp, word, values[if vector { i } else { i / WORDS * WORDS }])
    };
    let settle = |i| {
        [before[i]]
            .into_iter()
            .chain(ladder)
            .find(|&word| fits(i, word))
            .expect("the ladder has both ends")
    };
    let after: Vec<_> = (0..rounds * WORDS).map(settle).collect();

    let (words, log) = (ctx.alloc(WORDS)?, ctx.alloc(2 * rounds * LOGGED)?);
    let inputs = (
        ctx.alloc_from(&before)?,
        ctx.alloc_from(&after)?,
        ctx.alloc_from(&values)?,
        ctx.alloc_from(&status)?,
    );
    parity::load(ctx, kernel)?.launch_collective(
        Launch::new(1, 33),
        (&words, &inputs.0, &inputs.1, &inputs.2, &inputs.3, &log),
    )?;

    for (round, rows) in log.to_vec()?.chunks(2 * LOGGED).enumerate() {
        let ((tested, waited), at, name) = (rows.split_at(LOGGED), round * WORDS, kernel().name());
        let taking_part: Vec<_> = (0..WORDS).filter(|i| status[at + i] == 0).collect();
        let holding: Vec<_> =
            taking_part.iter().copied().filter(|i| fits(at + i, before[at + i])).collect();
        assert_eq!(
            tested[..2],
            [fits(at, before[at]), holding == taking_part].map(usize::from),
            "{name}, round {round}"
        );
        assert!(
            holding.contains(&tested[2]) || holding.is_empty() && tested[2] == NONE,
            "{name}, round {round}"
        );
        assert_eq!(tested[4..][..tested[3]], holding, "{name}, round {round}");

        let held = |i: &usize| taking_part.contains(i) && waited[1] >> i & 1 == 1;
        let found = &waited[4..][..waited[3]];
        let right = match wait_kind(round) {
            0 => waited[0] == 1,
            1 => taking_part.iter().all(held),
            2 if taking_part.is_empty() => waited[2] == NONE,
            2 => held(&waited[2]),
            _ => {
                found.is_empty() == taking_part.is_empty()
                    && found.iter().all(held)
                    && holding.iter().all(|i| found.contains(i))
            }
        };
        assert!(
            right,
            "{name}, round {round}: the wait logged {waited:?} for the words {taking_part:?}"
        );
    }
    Ok(())
}
