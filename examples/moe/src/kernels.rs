//! Dispatch sends each token to the PEs that own its experts, and combine brings back the weighted
//! sum of their results.
//!
//! Each PE owns a range of experts. Its inbox has a row for each token that chose one of them,
//! sorted by expert and then by sender, with no gaps.

use symheap::device::{Atomic, Number, Pe, Span, View, bf16, kernel, math, thread, warp};

pub const BLOCK: usize = 128;
/// The experts that each token is sent to.
pub const TOP: usize = 8;
/// Values in one 16-byte access. The hidden size is a multiple of this.
pub const LANES: usize = 8;

/// A stand-in for an expert's neural network.
pub fn apply_expert(expert: usize, x: bf16) -> bf16 {
    bf16::narrow(math::fma(
        x.widen(),
        0.5 + (expert % 61) as f32 / 32.0,
        (expert % 7) as f32 / 16.0,
    ))
}

/// `choices` has `TOP` experts for each token, and `rows` gets the inbox row of each choice.
/// `ends` gets the row where each expert's tokens end. The other arrays are for counting.
#[kernel(max_threads = 128, min_blocks = 8)]
pub fn dispatch(
    pe: Pe,
    inbox: View<bf16>,
    tokens: View<bf16>,
    choices: View<u32>,
    rows: View<u32>,
    ends: View<u32>,
    tally: View<Atomic<u32>>,
    counts: View<u32>,
    starts: View<u32>,
    hidden: usize,
) {
    let (me, experts) = (pe.my_pe(), tally.len());
    let owned = experts.div_ceil(pe.n_pes()) as u32;
    for i in (thread::grid_rank()..choices.len()).step_by(thread::grid_size()) {
        rows.set(i, pe.atomic_fetch_inc(tally.at(choices.get(i) as usize), me));
    }
    pe.grid().join();

    if thread::block_rank() == 0 {
        let ours = || (thread::rank()..experts).step_by(BLOCK);
        ours().for_each(|expert| {
            counts.set(me * experts + expert, pe.atomic_swap(tally.at(expert), 0, me))
        });
        pe.block().fcollect(pe.world(), counts, counts.row(me, experts));
        let sent = |expert: usize, pes: usize| {
            (0..pes).map(|pe| counts.get(pe * experts + expert)).sum::<u32>()
        };
        ours().for_each(|expert| starts.set(expert, sent(expert, pe.n_pes())));
        thread::sync_block();
        ours().for_each(|expert| {
            ends.set(
                expert,
                (expert - expert % owned as usize..=expert).map(|e| starts.get(e)).sum(),
            )
        });
        thread::sync_block();
        ours().for_each(|expert| {
            starts.set(expert, ends.get(expert) - starts.get(expert) + sent(expert, me))
        });
    }
    pe.grid().join();

    // Neighbouring warps send one token, so it is read from memory once.
    for i in
        (thread::grid_rank() / warp::SIZE..choices.len()).step_by(thread::grid_size() / warp::SIZE)
    {
        let expert = choices.get(i);
        let row = starts.get(expert as usize) + rows.get(i);
        pe.warp().put_nbi(
            inbox.row(row as usize, hidden),
            tokens.row(i / TOP, hidden),
            (expert / owned) as usize,
        );
        if warp::lane() == 0 {
            rows.set(i, row);
        }
    }
    pe.grid().barrier_all();
}

/// Runs this PE's experts on its inbox, in place.
#[kernel(max_threads = 128)]
pub fn run_experts(pe: Pe, inbox: View<bf16>, ends: View<u32>, hidden: usize) {
    let owned = ends.len().div_ceil(pe.n_pes());
    let mut row = thread::block_rank();
    for expert in (pe.my_pe() * owned..ends.len()).take(owned) {
        while row < ends.get(expert) as usize {
            let values = inbox.row(row, hidden);
            for i in (thread::rank()..hidden / LANES).step_by(BLOCK) {
                values
                    .set_vector::<LANES>(i, values.get_vector(i).map(|x| apply_expert(expert, x)));
            }
            row += thread::blocks();
        }
    }
}

/// Each block reads a token's results straight from the experts' inboxes, and sums them in `f32`.
#[kernel(max_threads = 128, min_blocks = 5)]
pub fn combine(
    pe: Pe,
    output: View<bf16>,
    inbox: View<bf16>,
    choices: View<u32>,
    rows: View<u32>,
    weights: View<f32>,
    experts: usize,
    hidden: usize,
) {
    let owned = experts.div_ceil(pe.n_pes()) as u32;
    sum_results(pe, output, weights, hidden, |token| {
        let (choices, rows) = (choices.get_vector::<TOP>(token), rows.get_vector::<TOP>(token));
        core::array::from_fn(|k| {
            pe.ptr(inbox.row(rows[k] as usize, hidden), (choices[k] / owned) as usize)
        })
    });
}

/// The combine of a multi-node job: a block first fetches the results into its rows of `fetched`.
#[kernel(max_threads = 128, min_blocks = 4)]
pub fn combine_across(
    pe: Pe,
    output: View<bf16>,
    inbox: View<bf16>,
    fetched: View<bf16>,
    choices: View<u32>,
    rows: View<u32>,
    weights: View<f32>,
    experts: usize,
    hidden: usize,
) {
    let owned = experts.div_ceil(pe.n_pes()) as u32;
    let spare = |k: usize| fetched.row(thread::block_rank() * TOP + k, hidden);
    sum_results(pe, output, weights, hidden, |token| {
        for k in 0..TOP {
            let (row, expert) = (rows.get(token * TOP + k), choices.get(token * TOP + k));
            pe.block().get(spare(k), inbox.row(row as usize, hidden), (expert / owned) as usize);
        }
        core::array::from_fn(|k| pe.ptr(spare(k), pe.my_pe()))
    });
}

/// Has each block take tokens in turn, and write the weighted sum of the rows that `results` gives.
#[inline(always)]
fn sum_results(
    pe: Pe,
    output: View<bf16>,
    weights: View<f32>,
    hidden: usize,
    results: impl Fn(usize) -> [Option<Span<bf16>>; TOP],
) {
    pe.grid().barrier_all();
    for token in (thread::block_rank()..weights.len() / TOP).step_by(thread::blocks()) {
        let weights = weights.get_vector::<TOP>(token);
        let results = results(token).map(|row| match row {
            // This check spares the loop below its alignment checks, and all but one bounds check.
            Some(row) if row.as_ptr().addr().is_multiple_of(16) => row.slice(..hidden),
            _ => panic!("a row is out of reach, or not aligned"),
        });
        for i in (thread::rank()..hidden / LANES).step_by(BLOCK) {
            let loaded: [[bf16; LANES]; TOP] = core::array::from_fn(|k| results[k].get_vector(i));
            let sum = |lane: usize| {
                (0..TOP).fold(0.0, |sum, k| math::fma(weights[k], loaded[k][lane].widen(), sum))
            };
            output
                .row(token, hidden)
                .set_vector::<LANES>(i, core::array::from_fn(|lane| bf16::narrow(sum(lane))));
        }
    }
    // After this the inboxes may be used again.
    pe.grid().barrier_all();
}
