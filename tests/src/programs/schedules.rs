//! Jobs whose results depend on the emulator's schedule, and one whose traffic is known.

use symheap::{Atomic, Context, Host, Launch, ProgramResult};

use crate::kernels::hangs as kernels;

/// Hosts and the kernels of two streams race for tickets, in both spaces. PE 0 prints who got which.
pub fn race(ctx: &Context) -> ProgramResult<()> {
    const EACH: usize = 16;
    let (on_device, on_host) =
        (ctx.alloc::<Atomic<u64>>(1)?, ctx.alloc_in::<Atomic<u64>, Host>(1)?);
    let (log, all) = (ctx.alloc(3 * EACH)?, ctx.alloc(3 * EACH * ctx.n_pes())?);
    let (draw, stream, launch) =
        (ctx.load(kernels::draw)?, ctx.create_stream()?, Launch::new(2, 4));
    draw.launch(launch, (on_device.at(0), log.slice(..EACH)))?;
    draw.launch(launch.on(&stream), (on_host.at(0), log.slice(EACH..2 * EACH)))?;
    let own: symheap::Result<Vec<_>> =
        (0..EACH).map(|_| ctx.atomic_fetch_inc(on_host.at(0), 0)).collect();
    log.slice(2 * EACH..).copy_from(&own?)?;
    ctx.world().fcollect(&all, &log)?;
    if ctx.my_pe() == 0 {
        println!("tickets {:?}", all.to_vec()?);
    }
    Ok(())
}

/// A put and then a signal, with a fence between them or not.
pub fn pass_on(ctx: &Context, fences: bool) -> ProgramResult<()> {
    let (data, word) = (ctx.alloc_from(&[0, 7, 0, 0])?, ctx.alloc(1)?);
    ctx.load(kernels::pass_on)?
        .launch_collective(Launch::new(1, 1), (u32::from(fences), &data, word.at(0)))?;
    println!("PE {} was sent {}", ctx.my_pe(), data.to_vec()?[2]);
    Ok(())
}

/// A thread name with every kind of character that needs escaping.
pub const THREAD: &str = "a\"b\\c\n<d>";

/// Each PE sends the next one 1000 bytes from the host, 80 on a stream and 512 in a kernel. It gets
/// 256 bytes in that kernel, and 8 in each iteration of a host loop. PE 0 broadcasts 8 bytes.
pub fn traffic(ctx: &Context) -> ProgramResult<()> {
    let next = (ctx.my_pe() + 1) % ctx.n_pes();
    let (bytes, data, word) =
        (ctx.alloc_in::<u8, Host>(1000)?, ctx.alloc(128)?, ctx.alloc_in::<u64, Host>(1)?);
    let (kernel, stream) = (ctx.load(kernels::make_traffic)?, ctx.create_stream()?);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name(THREAD.into());
        thread
            .spawn_scoped(scope, || ctx.put(&bytes, &[1; 1000], next))
            .map(|thread| thread.join().expect("no panic"))
    })??;
    stream.put(data.slice(..10), data.slice(10..20), next)?;
    ctx.barrier_all()?;
    kernel.launch_collective(Launch::new(1, 64), (&data,))?;
    (0..5000).try_for_each(|_| ctx.g(word.at(0), next).map(drop))?;
    Ok(ctx.barrier_all()?)
}
