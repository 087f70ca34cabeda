fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (data, values) = (ctx.alloc::<u32>(1)?, vec![1]);
    ctx.scope(|scope| {
        scope.put(&data, &values, 0)?; // error: does not live long enough
        drop(data); // error: cannot move out of `data`
        drop(values); // error: cannot move out of `values`
        Ok(())
    })
}
