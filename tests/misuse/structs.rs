use symheap::device::{Element, Pe, View, kernel};

#[derive(Clone, Copy, Element)]
struct Loose(f32); // error: `Loose` needs `#[repr(C)]`

#[derive(Clone, Copy, Element)]
#[repr(C)]
struct Padded(u8, u32); // error: `Padded` has padding: reorder its fields

#[derive(Clone, Copy, Element)]
#[repr(C)]
struct Flagged(bool); // error: `bool` is not plain data

#[derive(Clone, Copy, Element)]
enum Colour { Red } // error: `Colour` is not a struct

#[derive(Clone, Copy)]
struct Plain(f32);

fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    ctx.alloc::<Plain>(1)?; // error: `Plain` is not plain data, so a buffer cannot hold it
    let buffer = ctx.alloc::<f32>(1)?;
    ctx.world().reduce(&buffer, &[1.0f32], symheap::Op::Sum) // error: is not a symmetric buffer of `f32`
}
