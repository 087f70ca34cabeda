//! Allocation by teams and pools, and repeated initialisation.

use fastrand::Rng;
use symheap::{Context, ErrorKind, Host, Op, ProgramResult, Space, Sym, Team};

use crate::checks::{assert_error, sample};

pub fn run<S: Space>(ctx: &Context) -> ProgramResult<()> {
    overlapping_teams::<S>(ctx)?;
    resized::<S>(ctx)?;
    pools::<S>(ctx)?;
    lent(ctx)
}

/// Every member fills its neighbour's instance of each buffer. Blocks that overlap, or that have
/// different offsets on two PEs, would corrupt the contents.
fn overlapping_teams<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (pes, mut random) = (ctx.n_pes(), Rng::with_seed(7));
    let shapes = [
        (0, 1, pes),
        (0, 2, pes.div_ceil(2)),
        (pes - 1, -1, pes.div_ceil(2)),
        (0, 1, pes.div_ceil(2)),
        (pes / 2, 1, 1),
    ];
    let teams = shapes.map(|(start, stride, size)| ctx.world().split_strided(start, stride, size));
    let teams = teams.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut live: Vec<Option<(Sym<u32, S>, u32)>> = Vec::new();
    let check = |(buffer, mark): (Sym<u32, S>, u32)| {
        buffer.to_vec().map(|values| assert!(values.iter().all(|&value| value == mark)))
    };
    for mark in 1..=120 / sample() as u32 {
        if live.len() > 3 && random.u8(..5) < 2 {
            live.swap_remove(random.usize(..live.len())).map(check).transpose()?;
            continue;
        }
        let limit = 1 << random.u32(..21);
        let (len, align) = (random.usize(..limit), 1 << random.u32(..14));
        let fill = |team: &Team| -> symheap::Result<_> {
            let buffer = team.alloc_aligned::<u32, S>(align, len)?;
            assert!((buffer.as_ptr() as usize).is_multiple_of(align));
            team.create_ctx().put(&buffer, &vec![mark; len], (team.my_pe() + 1) % team.n_pes())?;
            team.barrier().map(|()| (buffer, mark))
        };
        live.push(teams[random.usize(..teams.len())].as_ref().map(fill).transpose()?);
    }
    live.into_iter().flatten().try_for_each(check)?;

    if let Some(alone) = teams[4].as_ref().filter(|_| pes > 1) {
        let own = alone.alloc_in::<u8, S>(1)?;
        assert_error(
            ctx.p(own.at(0), 1, 0),
            ErrorKind::Invalid,
            &["PE 0 is not in the team that allocated"],
        );
    }
    assert_error(ctx.world().alloc_aligned::<u8, S>(3, 1), ErrorKind::Invalid, &["power of two"]);
    // All the memory is free again.
    ctx.trim()?;
    let first = ctx.alloc_in::<u8, S>(40 << 20)?.as_ptr();
    assert_eq!(first, ctx.alloc_in::<u8, S>(40 << 20)?.as_ptr());
    Ok(())
}

fn resized<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (world, me) = (ctx.world(), ctx.my_pe());
    let mut buffer = world.alloc_from::<_, S>(&[me, 1, 2])?;
    world.realloc(&mut buffer, 500)?;
    assert_eq!(buffer.to_vec()?, [vec![me, 1, 2], vec![0; 497]].concat());
    assert_error(world.realloc(&mut buffer, 1 << 50), ErrorKind::OutOfMemory, &["cannot grow"]);
    world.realloc(&mut buffer, 2)?;
    assert_eq!(buffer.to_vec()?, [me, 1]);
    Ok(())
}

fn pools<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let mut places = Vec::new();
    for _ in 0..3 {
        let pool = ctx.create_pool::<S>(4 << 20)?;
        let data = pool.alloc::<u32>(3 << 18)?;
        assert_error(pool.alloc::<u8>(2 << 20), ErrorKind::OutOfMemory, &["ends at 4.0 MiB"]);
        data.slice(..1).copy_from(&[2])?;
        pool.team().reduce(&data, &data, Op::Sum)?;
        assert_eq!(data.slice(..2).to_vec()?, [2 * ctx.n_pes() as u32, 0]);
        places.push(data.as_ptr());
    }
    assert_eq!(places[1], places[2]);
    assert_error(ctx.create_pool::<S>(400 << 30), ErrorKind::OutOfMemory, &["400.0 GiB"]);
    assert_error(ctx.create_pool_on_numa_node(900, 1), ErrorKind::System, &["NUMA node 900"]);
    if std::path::Path::new("/sys/devices/system/node/node0").exists() {
        // A container may forbid NUMA system calls.
        match ctx.create_pool_on_numa_node(0, 1) {
            Ok(pool) => {
                let data = pool.alloc::<usize>(1)?;
                ctx.p(data.at(0), 6, (ctx.my_pe() + 1) % ctx.n_pes())?;
                ctx.barrier_all()?;
                assert_eq!(data.to_vec()?, [6]);
            }
            refused => assert_error(refused, ErrorKind::System, &["NUMA node 0", "not permitted"]),
        }
    }
    Ok(())
}

fn lent(ctx: &Context) -> ProgramResult<()> {
    let (next, mut data) = ((ctx.my_pe() + 1) % ctx.n_pes(), ctx.alloc_in::<usize, Host>(2)?);
    ctx.p(data.at(0), next, next)?;
    ctx.world().with_local(&mut data, |values| values[1] = values[0] + 10)?;
    assert_eq!(ctx.g(data.at(1), next)?, next + 10);
    Ok(())
}

/// Creates many contexts in turn. Some buffers outlive their context.
pub fn again(pes: usize) -> symheap::Result<()> {
    let mut kept = Vec::new();
    for round in 0..200 {
        kept.extend(symheap::run(pes, |ctx| {
            is_fresh(ctx, round)?;
            let buffer = (round < 2).then(|| ctx.alloc_from(&[round])).transpose()?;
            assert!(
                buffer.as_ref().is_none_or(|buffer| ctx.g(buffer.at(0), 0).ok() == Some(round))
            );
            Ok(buffer)
        })?);
    }
    kept.iter()
        .flatten()
        .for_each(|buffer| assert_error(buffer.to_vec(), ErrorKind::Invalid, &["finalised"]));
    Ok(())
}

/// Checks that no state is left over from an earlier context of this process.
fn is_fresh(ctx: &Context, round: usize) -> ProgramResult<()> {
    let team = ctx.world().split_strided(0, 1, ctx.n_pes())?.expect("all are in it");
    let data = team.alloc_from::<_, Host>(&[round + ctx.my_pe()])?;
    (0..round % 3).try_for_each(|_| team.sync())?;
    team.reduce(&data, &data, Op::Max)?;
    assert_eq!(data.to_vec()?, [round + ctx.n_pes() - 1]);
    Ok(())
}
