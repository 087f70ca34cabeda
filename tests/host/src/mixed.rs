//! A job of five PEs, of which three have a GPU. Those three do not form a strided team.

use symheap::{Builder, Context, Device, ErrorKind, Host, Launch, Op, Predefined, ProgramResult};

use crate::checks::assert_error;
use crate::cluster::{self, node_of};
use crate::{collectives, kernels, together};

const WITH_GPU: [usize; 3] = [0, 1, 3];

pub fn main(name: &str, pes: usize) -> symheap::Result<()> {
    let builder = Builder::new().choose_gpu(|place| {
        let before = (0..place.pe).filter(|&pe| node_of(pe) == node_of(place.pe));
        assert_eq!(place.node_pe, before.count());
        WITH_GPU.contains(&place.pe).then_some(0)
    });
    builder.run(pes, |ctx| if name == "mixed" { run(ctx) } else { fault(ctx, name) }).map(drop)
}

fn run(ctx: &Context) -> ProgramResult<()> {
    let (me, on_host) = (ctx.my_pe(), ctx.alloc_in::<u32, Host>(1)?);
    let members = |which| {
        let team = ctx.predefined(which)?;
        (0..team.n_pes())
            .map(|rank| team.translate_pe(rank, ctx.world()))
            .collect::<Option<Vec<_>>>()
    };
    let gpus = WITH_GPU.contains(&me).then(|| WITH_GPU.to_vec());
    let here = |pes: &[usize]| -> Vec<_> {
        pes.iter().copied().filter(|&pe| node_of(pe) == node_of(me)).collect()
    };
    assert_eq!(members(Predefined::Gpu), gpus);
    assert_eq!(
        [Predefined::GpuShared, Predefined::GpuAtomic].map(members),
        [(); 2].map(|()| gpus.as_deref().map(here))
    );
    cluster::layout(ctx)?;
    let caps = ctx.capabilities::<Device>();
    assert_eq!(
        (caps.rma, caps.world_access, ctx.capabilities::<Host>().world_access),
        (gpus.is_some(), false, true)
    );

    if let Some(team) = ctx.space_team::<Device>() {
        // On the emulator, every PE has its own GPU.
        let (same, leaders) = if ctx.gpu()?.is_emulated() {
            (vec![me], gpus.clone())
        } else {
            let is_first = |&pe: &usize| {
                WITH_GPU.iter().find(|&&first| node_of(first) == node_of(pe)) == Some(&pe)
            };
            (
                here(&WITH_GPU),
                is_first(&me).then(|| WITH_GPU.into_iter().filter(is_first).collect()),
            )
        };
        assert_eq!(
            (members(Predefined::SameGpu), members(Predefined::GpuLeaders)),
            (Some(same), leaders)
        );
        let (names, log) = (ctx.alloc(3)?, ctx.alloc(2)?);
        ctx.load(kernels::roll_call)?
            .launch_collective(Launch::new(1, 1), (&team, &names, &log))?;
        assert_eq!((names.to_vec()?, log.to_vec()?), (vec![0, 1, 3], vec![me, team.my_pe()]));
        for len in [3, 700, 9000] {
            let (data, go) = (ctx.alloc_from(&vec![me as u32; len])?, ctx.alloc(1)?);
            go.copy_from(&[1])?;
            ctx.load(kernels::sum_later)?
                .launch_collective(Launch::new(1, 64), (&team, &data, go.at(0)))?;
            assert_eq!(data.to_vec()?, vec![4; len]);
        }
        ctx.load(kernels::reach)?.launch(Launch::new(1, 1), (&on_host, 4))?;
        assert_error(ctx.p(names.at(0), 1, 2), ErrorKind::Invalid, &["PE 2 is not in the team"]);
        collectives::on_team(ctx, &team)?;
        together::contexts(ctx)?;
        together::one_word::<Device>(ctx, &team)?;
    } else {
        assert_error(
            ctx.alloc::<u8>(1),
            ErrorKind::Unavailable,
            &[&format!("PE {me}: it has no GPU")],
        );
        assert_eq!((members(Predefined::SameGpu), members(Predefined::GpuLeaders)), (None, None));
    }
    assert_error(ctx.world().alloc_in::<u8, Device>(1), ErrorKind::Unavailable, &["no GPU"]);
    together::one_word::<Host>(ctx, ctx.world())?;
    ctx.world().reduce(&on_host, &on_host, Op::Sum)?;
    assert_eq!(on_host.to_vec()?, [77]);
    Ok(ctx.trim().map(drop)?)
}

/// PE 1's kernel ends the job.
fn fault(ctx: &Context, name: &str) -> ProgramResult<()> {
    if let Some(team) = ctx.space_team::<Device>() {
        let (words, names, one) = (ctx.alloc(1)?, ctx.alloc(2)?, Launch::new(1, 1));
        let (reach, pass_on, on_team) =
            (ctx.load(kernels::reach)?, ctx.load(kernels::pass_on)?, team.create_ctx());
        match name {
            _ if ctx.my_pe() != 1 => {}
            "no_gpu" => reach.launch(one, (&words, 2))?,
            "world" => reach.launch(one, (&words, usize::MAX))?,
            "context" => pass_on.launch(one, (&on_team, &on_team, &names, [5, 0]))?,
            _ => pass_on.launch(one, (&on_team, &on_team, &names, [0, 5]))?,
        }
    }
    Ok(ctx.barrier_all()?)
}
