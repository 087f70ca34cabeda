fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (data, mut values) = (ctx.alloc::<u32>(1)?, [0]);
    ctx.scope(|scope| {
        scope.get(&mut values, &data, 0)?;
        println!("{}", values[0]); // error: also borrowed as mutable
        Ok(())
    })
}
