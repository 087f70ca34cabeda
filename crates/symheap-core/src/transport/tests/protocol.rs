//! Batching, sequencing, windows and acknowledgements, between two processes.

use std::sync::Arc;

use super::in_memory::Fabric;
use crate::job::{Job, NicAddress};
use crate::transport::protocol::Protocol;
use crate::transport::wire::{self, Header, MAX_DATA, MAX_MESSAGE, Opcode, Record};

/// The processes of PEs 0 and 1.
struct Pair {
    fabric: Fabric,
    sides: [Protocol; 2],
    /// The payloads that each side has served.
    served: [Vec<Vec<u8>>; 2],
}

impl Pair {
    /// The job's number of `pes` sets the window.
    fn new(pes: usize) -> Self {
        let (job, fabric) = (Arc::new(Job::create(pes).unwrap()), Fabric::default());
        let sides = [0, 1].map(|pe| {
            let endpoint = fabric.endpoint(pe);
            job.cluster()
                .set_nic_address(pe, &NicAddress::new(pe, endpoint.name().unwrap(), "", false));
            Protocol::new(Arc::clone(&job), endpoint, pe)
        });
        Self { fabric, sides, served: Default::default() }
    }

    /// Queues a put of `data` from side `from` to the other.
    fn put(&mut self, from: usize, data: &[u8]) {
        let (record, data) =
            (Record::for_pe(Opcode::Put, 1 - from), (data.as_ptr() as usize, data.len()));
        // SAFETY: `data` is a slice, and the tests keep it within `MAX_DATA`.
        unsafe { self.sides[from].append(record, &[], data, true) };
    }

    /// Has side 0 make a message of each of `count` numbers, and send those that fit the window.
    fn put_messages(&mut self, count: u8) -> Vec<Vec<u8>> {
        let bytes = self.sides[0].message_bytes - wire::OVERHEAD;
        let payloads: Vec<_> = (0..count).map(|number| vec![number; bytes]).collect();
        payloads.iter().for_each(|payload| self.put(0, payload));
        payloads
    }

    /// Has `side` serve what has arrived, and send what it can.
    fn poll(&mut self, side: usize) {
        let served = &mut self.served[side];
        while self.sides[side].poll(|protocol, from, body| {
            served.extend(wire::records(body).map(|(_, payload)| payload.to_vec()));
            protocol.mark_served(from);
        }) {}
        self.sides[side].push();
    }

    /// Delivers the messages in transit, the latest first, and polls both sides.
    fn step(&mut self) -> usize {
        let delivered = self.fabric.state().deliver_reversed();
        (0..2).for_each(|side| self.poll(side));
        delivered
    }

    /// The sequence number, the acknowledgement and the number of records of each message in transit.
    fn in_transit(&self) -> Vec<(u32, u32, usize)> {
        let describe = |(_, message): &(usize, Vec<u8>)| {
            let mut body = &message[..];
            let header: Header = wire::take(&mut body).unwrap();
            (header.sequence, header.served, wire::records(body).count())
        };
        self.fabric.state().in_transit.iter().map(describe).collect()
    }
}

#[test]
fn payloads_of_any_length_arrive_intact() {
    let mut pair = Pair::new(2);
    let lengths = (0..=17).chain([MAX_DATA - 1, MAX_DATA]);
    let payloads: Vec<Vec<u8>> =
        lengths.map(|len| (0..len).map(|i| (i + len) as u8).collect()).collect();
    payloads.iter().for_each(|payload| pair.put(0, payload));
    let fits = |(_, message): &(_, Vec<u8>)| message.len() <= MAX_MESSAGE && message.len() % 8 == 0;
    assert!(pair.fabric.state().in_transit.iter().all(fits));
    while pair.step() > 0 {}
    assert!(pair.served[1] == payloads);
}

#[test]
fn small_records_wait_for_a_push_or_a_full_batch() {
    let mut pair = Pair::new(2);
    (0..3).for_each(|_| pair.put(0, &[0; 8]));
    assert_eq!(pair.in_transit(), []);
    assert!(pair.sides[0].push());
    assert_eq!(pair.in_transit(), [(0, 0, 3)]);
    // The header and each record take 24 bytes, so 681 records fill 16 KiB.
    (0..700).for_each(|_| pair.put(0, &[0; 8]));
    assert_eq!(pair.in_transit(), [(0, 0, 3), (1, 0, 681)]);
}

#[test]
fn large_records_continue_in_a_long_message() {
    let mut pair = Pair::new(2);
    (0..64).for_each(|_| pair.put(0, &[0; 7168]));
    assert!(pair.sides[0].push());
    assert_eq!(pair.in_transit(), [(0, 0, 2), (1, 0, 62)]);
}

#[test]
fn early_messages_wait_for_the_gap_to_close() {
    let mut pair = Pair::new(2);
    let payloads = pair.put_messages(4);
    let (to, second) = pair.fabric.state().in_transit.remove(1);
    pair.step();
    assert!(pair.served[1] == payloads[..1]);
    pair.fabric.state().deliver(to, second);
    pair.step();
    assert!(pair.served[1] == payloads);
}

#[test]
fn the_window_shrinks_as_the_job_grows() {
    for (pes, window) in [(2, 64), (16, 32), (64, 8), (128, 4), (256, 2)] {
        let mut pair = Pair::new(pes);
        let payloads = pair.put_messages(70);
        assert_eq!(pair.in_transit().len(), window, "{pes} PEs");
        while pair.step() > 0 {
            assert!(
                pair.in_transit().iter().filter(|(.., records)| *records > 0).count() <= window
            );
        }
        assert!(pair.served[1] == payloads, "{pes} PEs");
    }
}

#[test]
fn a_bare_acknowledgement_comes_at_half_the_window_and_takes_no_number() {
    let mut pair = Pair::new(64);
    pair.put_messages(3);
    pair.step();
    assert_eq!(pair.in_transit(), []);
    pair.put_messages(1);
    pair.step();
    assert_eq!(pair.in_transit(), [(0, 4, 0)]);
    assert!(pair.sides[0].peer(1).has_pending_writes());
    pair.step();
    assert!(!pair.sides[0].peer(1).has_pending_writes());
    pair.put(1, &[1]);
    pair.sides[1].push();
    assert_eq!(pair.in_transit(), [(0, 4, 1)]);
}

#[test]
fn a_message_that_has_arrived_is_not_acknowledged_until_it_is_served() {
    let mut pair = Pair::new(256);
    pair.put_messages(3);
    pair.fabric.state().deliver_reversed();
    while pair.sides[1].poll(|_, _, _| {}) {}
    pair.put(1, &[1]);
    pair.sides[1].push();
    assert_eq!(pair.in_transit(), [(0, 0, 1)]);
    pair.step();
    assert_eq!(pair.in_transit(), [], "the third message is still outside the window");
}

#[test]
fn an_overtaken_acknowledgement_is_ignored() {
    let mut pair = Pair::new(256);
    pair.put(1, &[1]);
    pair.sides[1].push();
    let (to, stale) = pair.fabric.state().in_transit.remove(0);
    pair.put_messages(2);
    while pair.step() > 0 {}
    pair.fabric.state().deliver(to, stale);
    pair.step();
    assert_eq!(pair.served[0], [[1]]);
    assert!(!pair.sides[0].peer(1).has_pending_writes());
}

#[test]
fn sequence_numbers_wrap_around() {
    let mut pair = Pair::new(64);
    (0..2).for_each(|side| pair.sides[side].peer(1 - side).start_at(u32::MAX - 4));
    let payloads = pair.put_messages(16);
    assert!(pair.sides[0].peer(1).has_pending_writes());
    while pair.step() > 0 {}
    assert!(pair.served[1] == payloads);
    assert!(!pair.sides[0].peer(1).has_pending_writes());
}

#[test]
fn a_busy_transport_loses_and_repeats_nothing() {
    let (mut pair, mut random) = (Pair::new(64), fastrand::Rng::with_seed(1));
    let mut sent: [Vec<Vec<u8>>; 2] = Default::default();
    for number in 0..2000 {
        pair.fabric.state().is_busy = random.u8(..3) == 0;
        let (from, len) = (random.usize(..2), [1, 100, 20_000][random.usize(..3)]);
        sent[from].push(vec![number as u8; len]);
        pair.put(from, &sent[from][sent[from].len() - 1]);
        if random.u8(..8) == 0 {
            random.shuffle(&mut pair.fabric.state().in_transit);
            pair.step();
        }
    }
    pair.fabric.state().is_busy = false;
    pair.step();
    while pair.step() > 0 {}
    assert!(pair.served[0] == sent[1] && pair.served[1] == sent[0]);
}

#[test]
fn messages_of_other_jobs_are_dropped() {
    let mut pair = Pair::new(2);
    pair.put(0, &[7]);
    pair.sides[0].push();
    let (to, good) = pair.fabric.state().in_transit.remove(0);
    // The header begins with the token and the sending PE.
    let [wrong_token, wrong_sender] = [0, 9].map(|byte| {
        let mut message = good.clone();
        message[byte] ^= 1;
        message
    });
    for message in [wrong_token, wrong_sender, good[..10].to_vec()] {
        pair.fabric.state().deliver(to, message);
    }
    pair.step();
    assert!(pair.served[1].is_empty());
    pair.fabric.state().deliver(to, good);
    pair.step();
    assert_eq!(pair.served[1], [[7]]);
}

#[test]
fn a_failed_send_names_its_peer() {
    for len in [1, 1000] {
        let mut pair = Pair::new(2);
        pair.fabric.state().is_broken = true;
        pair.put(0, &vec![0; len]);
        pair.sides[0].push();
        let (_, error) = pair.sides[0].error.take().unwrap();
        assert!(error.message().contains("reach PE 1"), "{error}");
    }
}
