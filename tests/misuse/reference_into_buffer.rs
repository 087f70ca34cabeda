fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let data = ctx.alloc_in::<u32, symheap::Host>(1)?;
    let _first: &u32 = &data[0]; // error: cannot index
    Ok(())
}
