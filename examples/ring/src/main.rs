mod kernels;

fn main() -> symheap::Result<()> {
    symheap::run(4, |ctx| {
        let (inbox, message) = (ctx.alloc(3)?, ctx.alloc_from(&[ctx.my_pe(); 3])?);
        let arrived = ctx.alloc(1)?;
        let ring = ctx.load(kernels::ring)?;
        ring.launch_collective(symheap::Launch::new(1, 32), (&inbox, &message, arrived.at(0)))?;
        println!("PE {} got {:?}", ctx.my_pe(), inbox.to_vec()?);
        Ok(())
    })?;
    Ok(())
}
