use symheap::Launch;
use symheap::device::{Pe, View, kernel};

#[kernel]
fn scale(_: Pe, _data: View<f32>, _factor: f32) {}

fn main() -> symheap::Result<()> {
    let ctx = symheap::Context::init()?;
    let (doubles, floats) = (ctx.alloc::<f64>(1)?, ctx.alloc::<f32>(1)?);
    let scale = ctx.load(scale)?;
    scale.launch(Launch::new(1, 1), (&doubles, 2.0f32))?; // error: cannot be passed for a kernel parameter
    scale.launch(Launch::new(1, 1), (&floats,)) // error: do not fit the kernel's parameters
}
