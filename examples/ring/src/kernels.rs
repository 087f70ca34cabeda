use symheap::device::{Atomic, Cmp, Pe, Signal, Slot, View, kernel};

#[kernel]
pub fn ring(pe: Pe, inbox: View<usize>, message: View<usize>, arrived: Slot<Atomic<u64>>) {
    let next = (pe.my_pe() + 1) % pe.n_pes();
    pe.block().put_signal(inbox, message, arrived, Signal::Set(1), next);
    pe.signal_wait_until(arrived, Cmp::Eq, 1);
}
