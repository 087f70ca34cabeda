fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (data, values) = (ctx.alloc::<u32>(1)?, [0u32]);
    ctx.get(&values, &data, 0) // error: is not a destination
}
