fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let mut data = ctx.alloc_in::<u32, symheap::Host>(1)?;
    ctx.world().with_local(&mut data, |values| ctx.p(data.at(0), values[0], 0))? // error: also borrowed as mutable
}
