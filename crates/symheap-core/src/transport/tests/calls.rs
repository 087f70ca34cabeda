//! Whole calls from PE 0 to the memory of PE 1, over a network that reverses the order of messages.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use symheap_device::abi::{AmoOp, DataType};

use super::in_memory::Fabric;
use crate::job::Job;
use crate::job::progress::Progress;
use crate::transport::wire::MAX_DATA;
use crate::transport::{
    Action, Export, Handler, Local, Net, Pending, RemoteAddr, Request, Respond, Response,
};
use crate::{Result, lock};

const HEAP: usize = 4 << 20;

/// A heap that begins at offset 0. Its only atomic operation is a swap.
#[derive(Clone)]
struct Heap(Arc<Mutex<Vec<u8>>>);

// SAFETY: responses name parts of the vector, which is never resized and which `self` keeps.
unsafe impl Handler for Heap {
    fn serve(&self, request: &Request, _: &mut Range<usize>, respond: Respond) -> Result<()> {
        let (mut heap, start) = (lock(&self.0), request.address.region());
        let export = Export { start, at: heap.as_mut_ptr() as usize, bytes: HEAP, gpu: None };
        let target = &mut heap[request.address.offset()..][..request.action.extent()[0]];
        match request.action {
            Action::Put(data) => target.copy_from_slice(data),
            Action::Get(bytes) => respond(Response::Data(target.as_ptr() as usize, bytes)),
            Action::Amo(_, _, [value, _]) => {
                respond(Response::Old(bytemuck::pod_read_unaligned(target)));
                target.copy_from_slice(&value.to_ne_bytes());
            }
            Action::Key => respond(Response::Export(export)),
        }
        Ok(())
    }
}

/// Two processes, which both make progress whenever the test waits.
struct Cluster {
    fabric: Fabric,
    nets: [Arc<Net>; 2],
    /// The heaps of PE 0 and of PE 1.
    own: Heap,
    heap: Heap,
    polls: AtomicUsize,
}

impl Progress for Cluster {
    fn progress(self: Arc<Self>, keeps_polling: bool) {
        assert!(self.polls.fetch_add(1, Relaxed) < 5000, "the call does not finish");
        self.fabric.state().deliver_reversed();
        self.nets.iter().for_each(|net| Arc::clone(net).progress(keeps_polling));
    }
}

impl Cluster {
    fn new() -> Arc<Self> {
        Self::on(Fabric::default())
    }

    fn on(fabric: Fabric) -> Arc<Self> {
        let job = Arc::new(Job::create(2).unwrap());
        let nets = [0, 1].map(|pe| Net::new(&job, pe..pe + 1, fabric.endpoint(pe)).unwrap());
        let [own, heap] = [0, 1].map(|_| Heap(Arc::new(Mutex::new(vec![0; HEAP]))));
        nets[0].set_host_handler(Box::new(own.clone()));
        nets[1].set_host_handler(Box::new(heap.clone()));
        let cluster = Arc::new(Self { fabric, nets, own, heap, polls: 0.into() });
        job.set_progress(Arc::<Self>::downgrade(&cluster));
        cluster
    }

    /// Starts a transfer of `bytes` between the start of PE 0's heap and `offset`.
    fn start(&self, is_put: bool, offset: usize, bytes: usize) -> Pending {
        let (at, in_heap) =
            (lock(&self.own.0).as_mut_ptr() as usize, Some(RemoteAddr::new(0, false, 0)));
        let (remote, local) = (RemoteAddr::new(1, false, offset), Local { at, bytes, in_heap });
        // SAFETY: the net's handler keeps the heap.
        unsafe { self.nets[0].transfer(0, is_put, remote, local) }.unwrap()
    }

    /// Transfers `local` to or from `offset` through PE 0's heap, and waits until that is free.
    fn transfer(&self, is_put: bool, offset: usize, local: &mut [u8]) {
        lock(&self.own.0)[..local.len()].copy_from_slice(local);
        self.nets[0].complete(0, self.start(is_put, offset, local.len())).unwrap();
        local.copy_from_slice(&lock(&self.own.0)[..local.len()]);
    }

    /// Puts `len` bytes and gets them back, and returns the number of RMA operations that this took.
    fn round_trip(&self, len: usize) -> usize {
        let before = self.fabric.state().rma_operations;
        let (mut data, mut back) =
            (Vec::from_iter((0..len).map(|i| (i % 251 + 1) as u8)), vec![0; len]);
        lock(&self.heap.0).fill(0);
        self.transfer(true, 3, &mut data);
        self.nets[0].quiet(0).unwrap();
        assert!(lock(&self.heap.0)[2..len + 4] == [&[0], &data[..], &[0]].concat());
        self.transfer(false, 3, &mut back);
        assert!(back == data);
        self.fabric.state().rma_operations - before
    }
}

#[test]
fn transfers_use_rma_from_16_kib_in_pieces_that_the_transport_takes() {
    let cluster = Cluster::new();
    let operations =
        [1, (16 << 10) - 1, 16 << 10, (2 << 20) + 1].map(|len| cluster.round_trip(len));
    assert_eq!(operations, [0, 0, 2, 6]);
}

#[test]
fn a_target_that_cannot_register_gets_messages() {
    let cluster = Cluster::new();
    cluster.fabric.state().refuses_exports = true;
    assert_eq!(cluster.round_trip(3 * MAX_DATA + 5), 0);
}

#[test]
fn a_source_that_is_not_registered_goes_in_messages() {
    let (cluster, data) = (Cluster::new(), vec![7; 1 << 16]);
    let local = Local { at: data.as_ptr() as usize, bytes: data.len(), in_heap: None };
    // SAFETY: the data outlives the quiet below.
    unsafe { cluster.nets[0].transfer(0, true, RemoteAddr::new(1, false, 0), local) }.unwrap();
    cluster.nets[0].quiet(0).unwrap();
    assert!(lock(&cluster.heap.0).starts_with(&data) && cluster.fabric.state().rma_operations == 0);
}

#[test]
fn records_fit_a_transport_whose_messages_are_short() {
    let fabric = Fabric::default();
    fabric.state().message_bytes = Some(8 << 10);
    fabric.state().refuses_exports = true;
    let cluster = Cluster::on(fabric);
    assert_eq!([7935, 7936, 7937, 100_000].map(|len| cluster.round_trip(len)), [0; 4]);
}

#[test]
fn slices_of_a_heap_share_its_registration() {
    let cluster = Cluster::new();
    lock(&cluster.own.0).fill(9);
    let (net, start) = (&cluster.nets[0], lock(&cluster.own.0).as_ptr() as usize);
    let put = |offset| {
        let in_heap = Some(RemoteAddr::new(0, false, offset));
        let local = Local { at: start + offset, bytes: 16 << 10, in_heap };
        // SAFETY: the net's handler keeps the heap.
        unsafe { net.transfer(0, true, RemoteAddr::new(1, false, offset), local) }.unwrap();
    };
    put(0);
    let registrations = cluster.fabric.state().last_key;
    (0..HEAP).step_by(16 << 10).for_each(put);
    assert_eq!(cluster.fabric.state().last_key, registrations);
    net.quiet(0).unwrap();
    assert!(lock(&cluster.heap.0).iter().all(|&byte| byte == 9));
}

#[test]
fn a_region_is_registered_once_until_it_is_forgotten() {
    let cluster = Cluster::new();
    let exports = || cluster.fabric.state().regions.values().filter(|r| r.len() == HEAP).count();
    assert_eq!((cluster.round_trip(1 << 16), exports()), (2, 2));
    let byte = RemoteAddr::new(1, false, 4096);
    cluster.nets.iter().for_each(|net| net.forget_regions(byte..byte.plus(1)));
    assert_eq!(exports(), 1);
    assert_eq!((cluster.round_trip(1 << 16), exports()), (2, 2));
}

#[test]
fn rma_does_not_overtake_an_earlier_record() {
    let cluster = Cluster::new();
    // This caches the key, whose request would otherwise flush the record.
    cluster.round_trip(1 << 16);
    cluster.transfer(true, 0, &mut [1; 8]);
    cluster.transfer(true, 0, &mut vec![2; 1 << 16]);
    cluster.nets[0].quiet(0).unwrap();
    assert_eq!(lock(&cluster.heap.0)[..8], [2; 8]);
}

#[test]
fn rma_waits_for_a_record_elsewhere_only_after_a_fence() {
    for is_fenced in [false, true] {
        let cluster = Cluster::new();
        cluster.round_trip(1 << 16);
        cluster.transfer(true, 1 << 20, &mut [1; 8]);
        if is_fenced {
            cluster.nets[0].fence(0).unwrap();
        }
        cluster.start(true, 0, 1 << 16);
        assert_eq!(lock(&cluster.heap.0)[1 << 20], is_fenced.into());
    }
}

#[test]
fn a_signal_leaves_at_once_and_is_served_after_all_earlier_writes() {
    let fabric = Fabric::default();
    fabric.state().has_immediate_data = true;
    let cluster = Cluster::on(fabric);
    cluster.transfer(false, 0, &mut vec![0; 1 << 16]);
    let (net, polls) = (&cluster.nets[0], cluster.polls.load(Relaxed));
    let pending = [0, 1].map(|k| cluster.start(true, k << 16, 1 << 16));
    net.order_after(0, pending[1]).and_then(|()| net.fence(0)).unwrap();
    let (word, old) = (RemoteAddr::new(1, false, 1 << 20), std::ptr::null_mut());
    // SAFETY: there is no result.
    unsafe { net.update(0, (DataType::U64, AmoOp::Set), word, [1, 0], old) }.unwrap();
    assert_eq!(cluster.polls.load(Relaxed), polls, "nothing has waited");
    let signal = || {
        (0..3).for_each(|_| Arc::clone(&cluster).progress(true));
        lock(&cluster.heap.0)[1 << 20]
    };
    for _ in pending {
        assert_eq!(signal(), 0);
        assert!(cluster.fabric.state().deliver_immediate());
    }
    assert_eq!(signal(), 1);
}

#[test]
fn quiet_asks_only_a_peer_that_has_pending_writes() {
    let cluster = Cluster::new();
    cluster.transfer(true, 0, &mut [1; 8]);
    assert_eq!(lock(&cluster.heap.0)[0], 0);
    cluster.nets[0].quiet(0).unwrap();
    assert_eq!(lock(&cluster.heap.0)[0], 1);
    let polls = cluster.polls.load(Relaxed);
    cluster.nets[0].quiet(0).unwrap();
    assert_eq!((cluster.polls.load(Relaxed), cluster.fabric.state().in_transit.len()), (polls, 0));
}

#[test]
fn atomics_are_served_in_order_and_answer_their_own_tickets() {
    let (cluster, mut olds) = (Cluster::new(), [u64::MAX; 5]);
    let (net, word) = (&cluster.nets[0], RemoteAddr::new(1, false, 8));
    for (value, old) in (1..).zip(&mut olds) {
        // SAFETY: `olds` outlives the quiet below.
        unsafe { net.update(0, (DataType::U64, AmoOp::Set), word, [value, 0], old) }.unwrap();
        // Each goes in a message of its own.
        net.complete(0, 0).unwrap();
    }
    net.quiet(0).unwrap();
    assert_eq!(olds, [0, 1, 2, 3, 4]);
}

#[test]
fn two_sided_messages_are_reassembled_from_their_fragments() {
    let cluster = Cluster::new();
    for len in [0, 1, MAX_DATA, MAX_DATA + 1, 3 * MAX_DATA] {
        let message: Vec<_> = (0..len).map(|i| (i % 251) as u8).collect();
        cluster.nets[0].send_tagged((0, 7), 1, &message);
        (0..3).for_each(|_| Arc::clone(&cluster).progress(true));
        assert!(cluster.nets[1].take_tagged((1, 7), 0) == Some(message));
    }
}
