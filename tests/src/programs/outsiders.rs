//! Only a team's members have its buffers, also for kernels. Four PEs form two rows.

use symheap::{Atomic, Context, Device, ErrorKind, Host, Launch, ProgramResult, Space, Team};

use super::assert_error;
use super::faults::mark;
use crate::kernels::outsiders as kernels;

pub fn members(ctx: &Context) -> ProgramResult<()> {
    let (row, column) = ctx.world().split_2d(2)?;
    reach::<Device>(ctx, [(&row, 1), (&column, 2)])?;
    reach::<Host>(ctx, [(&row, 1), (&column, 2)])
}

/// Each team is paired with the bit in which the PE numbers of its two members differ.
fn reach<S: Space>(ctx: &Context, teams: [(&Team, usize); 2]) -> ProgramResult<()> {
    let (add, who_has) = (ctx.load(kernels::add)?, ctx.load(kernels::who_has)?);
    let store_unchecked = ctx.load(kernels::store_unchecked)?;
    let (me, one, found) = (ctx.my_pe(), Launch::new(1, 1), ctx.alloc(4)?);
    let mut kept = Vec::new();
    for (team, bit) in [teams[0], (ctx.world(), 3), teams[1], teams[1], teams[0]] {
        let (words, data) = (team.alloc_in::<Atomic<u64>, S>(1)?, team.alloc_in::<u32, S>(64)?);
        add.launch(one, (&words, 10 + me as u64, me ^ bit))?;
        ctx.barrier_all()?;
        assert_eq!(words.to_vec()?, [10 + (me ^ bit) as u64]);
        kept.push((words, data, bit));
    }
    for (_, data, bit) in &kept {
        who_has.launch(one, (data.slice(63..), &found))?;
        let has = |pe| *bit == 3 || pe == me || pe == me ^ bit;
        assert_eq!(found.to_vec()?, [0, 1, 2, 3].map(|pe| u32::from(has(pe))));
    }
    let refused = store_unchecked.launch(one, (&ctx.world().create_ctx(), &kept[0].1, me ^ 2));
    assert_error(refused, ErrorKind::Invalid, &["is not in the team that allocated", "SharedCtx"]);
    Ok(ctx.barrier_all()?)
}

/// PE 2 puts its row's buffer to PE 1.
pub fn outsider<S: Space>(ctx: &Context) -> ProgramResult<()> {
    let (put, (row, _)) = (ctx.load(kernels::put)?, ctx.world().split_2d(2)?);
    let data = row.alloc_in::<u32, S>(16)?;
    mark();
    if ctx.my_pe() == 2 {
        put.launch(Launch::new(1, 64), (&data, 1))?;
    }
    Ok(ctx.barrier_all()?)
}
