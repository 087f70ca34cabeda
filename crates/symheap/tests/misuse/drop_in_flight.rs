fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (data, values) = (ctx.alloc::<u32>(1)?, vec![1]);
    ctx.scope(|scope| {
        scope.put(&data, &values, 0)?;
        drop(data);
        drop(values);
        Ok(())
    })
}
