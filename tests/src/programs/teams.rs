//! Splitting teams, their queries in kernels, and their state.

use symheap::{Context, ErrorKind, Launch, ProgramResult, Reach, Team};

use super::{assert_error, parity, sample};
use crate::kernels::basics::{self as kernels, NONE};

pub fn run(ctx: &Context) -> ProgramResult<()> {
    wrap_clears_packets(ctx)?;
    every_strided_split(ctx)?;
    rows_and_columns(ctx)?;
    made_by_members(ctx)?;
    refusals(ctx)
}

/// When the epoch wraps, old packets must be cleared, or they would be mistaken for current ones.
fn wrap_clears_packets(ctx: &Context) -> ProgramResult<()> {
    let (team, data, log) =
        (ctx.world().split_strided(0, 1, ctx.n_pes())?, ctx.alloc(100)?, ctx.alloc(2)?);
    parity::load(ctx, kernels::outlive_packets)?
        .launch_collective(Launch::new(1, 1), (team.as_ref(), &data, &log))?;
    // A team whose proxies run its collectives sends no packets.
    let is_proxied = ctx.reach()?.iter().any(|&reach| reach < Some(Reach::Mapped));
    let senders = if is_proxied { 0 } else { ctx.n_pes() };
    assert_eq!(log.to_vec()?, [2 * 2 * 100 * senders, 0]);
    Ok(())
}

/// Checks the host's and a kernel's view of `team`, whose members should be `pes`.
fn check(ctx: &Context, team: Option<&Team>, pes: &[usize]) -> ProgramResult<()> {
    let (me, all, log) = (ctx.my_pe(), ctx.n_pes(), ctx.alloc(10 + 2 * ctx.n_pes())?);
    let kernel = parity::load(ctx, kernels::queries)?;
    parity::publish(ctx, &[team])?;
    kernel.launch(Launch::new(1, 1), (team, &log))?;
    let rank = pes.iter().position(|&pe| pe == me);
    let pes = if rank.is_some() { pes } else { &[] };
    let mut expected =
        vec![me, all, me, all, rank.is_some().into(), rank.unwrap_or(0), pes.len(), 0];
    expected.extend((0..=all).map(|rank| pes.get(rank).copied().unwrap_or(NONE)));
    expected
        .extend((0..=all).map(|pe| pes.iter().position(|&member| member == pe).unwrap_or(NONE)));
    assert_eq!(log.to_vec()?, expected);
    assert_eq!(team.map(|team| (team.my_pe(), team.n_pes())), rank.map(|rank| (rank, pes.len())));
    Ok(team.map_or(Ok(()), |team| team.sync())?)
}

fn every_strided_split(ctx: &Context) -> ProgramResult<()> {
    let all = ctx.n_pes() as isize;
    let splits = (0..all).flat_map(|start| {
        (-3..=3).flat_map(move |stride| (1..=all).map(move |size| (start, stride, size)))
    });
    for (start, stride, size) in splits.step_by(sample()) {
        let pes: Vec<_> = (0..size).map(|rank| start + rank * stride).collect();
        let split = ctx.world().split_strided(start as usize, stride, size as usize);
        if stride == 0 && size > 1 || !pes.iter().all(|pe| (0..all).contains(pe)) {
            assert_error(
                split,
                ErrorKind::Invalid,
                &[&format!("start {start}, stride {stride} and size {size}")],
            );
            continue;
        }
        let (team, pes) = (split?, pes.iter().map(|&pe| pe as usize).collect::<Vec<_>>());
        check(ctx, team.as_ref(), &pes)?;
        // A split of the split: every other member, backwards.
        let inner = team
            .as_ref()
            .map(|team| team.split_strided(pes.len() - 1, -2, pes.len().div_ceil(2)))
            .transpose()?;
        check(
            ctx,
            inner.flatten().as_ref(),
            &pes.iter().rev().step_by(2).copied().collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

/// Two blocks use two teams at once, and each width reuses the state of the teams before it.
fn rows_and_columns(ctx: &Context) -> ProgramResult<()> {
    let (me, all) = (ctx.my_pe(), ctx.n_pes());
    for width in 1..=all + 1 {
        let (row, column) = ctx.world().split_2d(width)?;
        let lines = [
            (0..all).filter(|pe| pe / width == me / width).collect::<Vec<_>>(),
            (0..all).filter(|pe| pe % width == me % width).collect(),
        ];
        check(ctx, Some(&row), &lines[0])?;
        check(ctx, Some(&column), &lines[1])?;

        // A team starts 16 steps before its epoch wraps.
        let (rounds, data) =
            (if sample() == 1 { 20 } else { 2 }, ctx.alloc_from(&[(me + width) as u64; 2])?);
        parity::publish(ctx, &[Some(&row), Some(&column)])?;
        parity::load(ctx, kernels::two_teams)?
            .launch_collective(Launch::new(2, 40), (&row, &column, &data, rounds))?;
        let total = |line: &Vec<usize>| {
            line.iter()
                .map(|pe| (pe + width) as u64)
                .sum::<u64>()
                .wrapping_mul((line.len() as u64).wrapping_pow(rounds - 1))
        };
        assert_eq!(data.to_vec()?, lines.each_ref().map(total));
    }
    Ok(())
}

/// Overlapping teams in orders that no stride gives. The other PEs make no call for them.
fn made_by_members(ctx: &Context) -> ProgramResult<()> {
    let (me, all, mut random) = (ctx.my_pe(), ctx.n_pes(), fastrand::Rng::with_seed(1));
    let lists = Vec::from_iter((0..4).map(|_| {
        let mut pes = Vec::from_iter(0..all);
        random.shuffle(&mut pes);
        pes.split_off(random.usize(..all))
    }));
    let create = |pes: &Vec<usize>| pes.contains(&me).then(|| ctx.create_team(pes)).transpose();
    for (team, pes) in lists.iter().map(create).collect::<Result<Vec<_>, _>>()?.iter().zip(&lists) {
        check(ctx, team.as_ref(), pes)?;
    }
    assert_error(ctx.create_team(&[me, all]), ErrorKind::Invalid, &["out of range"]);
    assert_error(ctx.create_team(&[me, me]), ErrorKind::Invalid, &["repeat a PE"]);
    assert_error(ctx.create_team(&[]), ErrorKind::Invalid, &["not among"]);
    if all > 1 && me < 2 {
        assert_error(ctx.create_team(&[me, 1 - me]), ErrorKind::Invalid, &["different orders"]);
    }
    Ok(())
}

fn refusals(ctx: &Context) -> ProgramResult<()> {
    let (world, all) = (ctx.world(), ctx.n_pes());
    assert_error(world.split_2d(0), ErrorKind::Invalid, &["width 0"]);
    assert_error(
        world.split_strided(0, isize::MAX, usize::MAX),
        ErrorKind::Invalid,
        &["do not name"],
    );
    if all > 1 {
        assert_error(
            world.split_strided(0, 1, 1 + ctx.my_pe() % 2),
            ErrorKind::Invalid,
            &["PE 0 and PE 1", "different arguments"],
        );
    }
    if all > 1 {
        // One call makes both rails.
        let (rail, size) = (ctx.my_pe() % 2, (all + 1 - ctx.my_pe() % 2) / 2);
        let members: Vec<_> = (rail..all).step_by(2).collect();
        check(ctx, world.split_strided(rail, 2, size)?.as_ref(), &members)?;
    }
    let mut teams =
        (0..1008).map(|_| world.split_strided(0, 1, all)).collect::<Result<Vec<_>, _>>()?;
    assert_error(world.split_strided(0, 1, all), ErrorKind::Limit, &["too many teams", "1008"]);
    check(ctx, teams[1007].as_ref(), &(0..all).collect::<Vec<_>>())?;
    teams.swap_remove(20);
    check(ctx, world.split_strided(0, 1, all)?.as_ref(), &(0..all).collect::<Vec<_>>())
}
