//! The doctor's view of each pair of PEs: their reach, whether it works, and its bandwidth.

use std::collections::BTreeSet;
use std::time::Instant;

use symheap::{Atomic, Context, Launch, Predefined, ProgramResult, Reach};
use symheap_core::base::settings::Settings;

use super::report::{found, gather, matrix, missing, passed};
use crate::bench::buffers::pattern;
use crate::kernels;

/// Collective. Prints the matrix of reach, and what would give a faster path.
pub fn show_reach(ctx: &Context) -> ProgramResult<()> {
    let (reach, gpu) = (ctx.reach()?, ctx.gpu()?);
    let place = gpu.ordinal.map_or("emulated".into(), |ordinal| format!("GPU {ordinal}"));
    let places = gather(ctx, &place)?;
    let networks = gather(ctx, ctx.as_core().network().unwrap_or_default())?;
    if ctx.my_pe() == 0 {
        for (pe, network) in networks.iter().enumerate().filter(|(_, network)| !network.is_empty())
        {
            found(&format!("network of PE {pe}"), network);
        }
        let places = places.iter().enumerate().map(|(pe, place)| format!("PE {pe}: {place}"));
        found("placement", places.collect::<Vec<_>>().join(", "));
        found("reach", "from the GPU of each row to that of each column");
    }
    matrix(ctx, |pe| reach[pe].map_or("none".into(), |reach| reach.to_string()))?;
    let is_lowered_to = |level| -> ProgramResult<bool> {
        let answer = if Settings::from_env()?.reach == level { "yes" } else { "" };
        Ok(gather(ctx, answer)?.iter().any(|answer| !answer.is_empty()))
    };
    for (level, what, cost) in [
        (Reach::Mapped, "peer atomics", "between mapped PEs, each atomic takes microseconds"),
        (Reach::Staged, "peer access", "between staged PEs, data passes through host memory"),
    ] {
        let fix = if is_lowered_to(level)? { "unset SYMHEAP_REACH" } else { fix_for(ctx, level)? };
        let fixes = gather(ctx, if reach.contains(&Some(level)) { fix } else { "" })?;
        if ctx.my_pe() == 0 {
            let fixes: BTreeSet<_> = fixes.iter().filter(|fix| !fix.is_empty()).collect();
            fixes.into_iter().for_each(|fix| missing(what, cost, fix));
        }
    }
    Ok(())
}

/// What would raise this PE's reach to some peer above `level`, where the machine sets the limit.
fn fix_for(ctx: &Context, level: Reach) -> ProgramResult<&'static str> {
    let node = ctx.predefined(Predefined::Node).map_or(1, |node| node.n_pes());
    Ok(match level {
        Reach::Staged if symheap::device_count()? == 1 && node > 1 => {
            "give each process access to all of the job's GPUs on its node: \
             srun --gres-flags=allow-task-sharing"
        }
        Reach::Staged => {
            "pick GPUs with peer access, which `nvidia-smi topo -p2p r` shows, with CUDA_VISIBLE_DEVICES"
        }
        _ => {
            "pick GPUs that NVLink joins, which `nvidia-smi topo -m` shows, with CUDA_VISIBLE_DEVICES"
        }
    })
}

/// Collective. Has a kernel of each PE put to each other, signal it, get from it and update its word.
pub fn try_each(ctx: &Context) -> ProgramResult<()> {
    const LEN: usize = 256;
    let (me, pes) = (ctx.my_pe(), ctx.n_pes());
    let src = ctx.alloc_from(&Vec::from_iter((0..LEN).map(|i| pattern(me, i))))?;
    let [put, got] = [ctx.alloc::<f32>(pes * LEN)?, ctx.alloc(pes * LEN)?];
    let (words, kernel) = (ctx.alloc::<Atomic<u64>>(pes)?, ctx.load(kernels::visit_all)?);
    kernel.launch(Launch::new(1, 32), (&put, &got, &src, &words))?;
    ctx.barrier_all()?;
    let (put, got, words) = (put.to_vec()?, got.to_vec()?, words.to_vec()?);
    for pe in 0..pes {
        let is_right = |all: &[f32]| (0..LEN).all(|i| all[pe * LEN + i] == pattern(pe, i));
        let checks = [
            (is_right(&put), "put from"),
            (is_right(&got), "get from"),
            (words[pe] == 3, "signal or atomic from"),
        ];
        if let Some((_, what)) = checks.iter().find(|(is_right, _)| !is_right) {
            let cure = "if peer access is faulty here, export SYMHEAP_REACH=staged";
            return Err(format!("the {what} PE {pe} was wrong; {cure}").into());
        }
    }
    let pairs = pes * (pes - 1) / 2;
    passed(
        ctx,
        "pairs",
        format!("puts, gets, signals and atomics were right, both ways, in {pairs} of {pairs}"),
    )
}

/// Collective. Prints the bandwidth of a put on a stream from each PE to each other, one at a time.
pub fn time_each(ctx: &Context, is_quick: bool) -> ProgramResult<()> {
    let (bytes, puts) = if is_quick { (1 << 20, 1) } else { (64 << 20, 4) };
    let ([dst, src], stream) = ([ctx.alloc::<u8>(bytes)?, ctx.alloc(bytes)?], ctx.stream()?);
    let mut rates = vec![0.0; ctx.n_pes()];
    let time = |peer, puts| {
        let began = Instant::now();
        (0..puts).try_for_each(|_| stream.put(&dst, &src, peer))?;
        stream.synchronize().map(|()| began.elapsed().as_secs_f64())
    };
    for sender in 0..ctx.n_pes() {
        for peer in (0..ctx.n_pes()).filter(|&peer| sender == ctx.my_pe() && peer != sender) {
            time(peer, 1)?;
            rates[peer] = (puts * bytes) as f64 / time(peer, puts)? / 1e9;
        }
        ctx.barrier_all()?;
    }
    passed(
        ctx,
        "bandwidth",
        format!("GB/s of a put of {} MiB from each row to each column", bytes >> 20),
    )?;
    matrix(ctx, |pe| format!("{:.2}", rates[pe]))
}
