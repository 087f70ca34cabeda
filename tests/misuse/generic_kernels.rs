use symheap::device::{Number, Pe, View, kernel};

#[kernel]
fn unlisted<T: Number>(_: Pe, _: View<T>) {} // error: list the values of `T` to compile

#[kernel(T = [f32], U = [u8])] // error: the kernel has no parameter `U`
fn misnamed<T: Number>(_: Pe, _: View<T>) {}

#[kernel(T = [f32], N = [4])]
fn listed<T: Number, const N: usize>(_: Pe, _: View<T>) {}

fn main() {
    listed::<f32, 4>();
    listed::<f64, 4>(); // error: the kernel `listed<f64, 4>` is not among those that are compiled
}
