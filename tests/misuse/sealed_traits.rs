use symheap::device::{Pod, Zeroable};
use symheap::{Lasting, Sink, Space};

#[derive(Clone, Copy)]
struct Mine;

unsafe impl Zeroable for Mine {}
unsafe impl Pod for Mine {}

// A get would write through a shared reference, and a stream would outlive a borrow.
impl Sink<Mine> for &[Mine] {} // error: Writable` is not satisfied
impl Lasting<Mine> for &mut [Mine] {} // error: Mapped` is not satisfied

impl Space for Mine { // error: Sealed` is not satisfied
    const IS_DEVICE: bool = false;
}

fn main() {}
