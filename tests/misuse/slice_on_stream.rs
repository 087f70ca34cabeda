fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (data, mut values) = (ctx.alloc::<u32>(1)?, [0u32]);
    ctx.stream()?.get(&mut values, &data, 0) // error: Lasting<_>` is not satisfied
}
