//! The clocks against a plain model, and the tables when they overflow.

use std::rc::Rc;
use std::sync::Arc;

use proptest::prelude::*;

use super::Detector;
use super::clock::{Agent, Clock, Time};
use super::log::{Clocks, WORDS};
use super::shadow::{PAGE, cells};
use crate::job::Job;

fn detector() -> Arc<Detector> {
    let job = Arc::new(Job::create(2).unwrap());
    job.size_segments().unwrap();
    job.check_if(true);
    Detector::open(&job, 0).unwrap().unwrap()
}

/// Two each of PEs, blocks, warps and lanes.
fn thread(number: usize) -> Agent {
    Agent::of_stream(number & 1, 0).thread(number >> 1 & 1, (number >> 2 & 1) * 32 + (number >> 3))
}

fn groups(agent: Agent) -> [Agent; 4] {
    [agent.stream(), agent.block(), agent.warp(), agent]
}

fn entries() -> impl Strategy<Value = Vec<(Agent, Time)>> {
    let entry = (0..16usize, 0..4usize, 1..6u64)
        .prop_map(|(i, size, time)| (groups(thread(i))[size], time));
    proptest::collection::vec(entry, 0..12)
}

proptest! {
    #[test]
    fn a_join_covers_exactly_what_its_entries_do(a in entries(), b in entries(), floor in 0..3u64) {
        let [first, second] = [&a, &b].map(|entries| Rc::new(Clock { floor, ..Clock::default() }.with(entries)));
        let both = Clock::join(&first, &second);
        for (agent, time) in (0..16).flat_map(|i| (0..6).map(move |time| (thread(i), time))) {
            let has_entry = a.iter().chain(&b).any(|entry| groups(agent).contains(&entry.0) && time < entry.1);
            prop_assert_eq!(both.covers(agent, time), has_entry || time < floor);
            let partly = Clock::join(&Rc::new(first.as_complete()), &second).completed();
            prop_assert_eq!(partly.covers(agent, time), first.covers(agent, time));
            prop_assert!(!both.as_excuse().covers(agent, time));
            prop_assert!(time < floor || both.as_excuse().excuses_read(agent, time) == has_entry);
        }
    }
}

#[test]
fn an_overwritten_clock_covers_all_before_it() {
    let detector = detector();
    let (log, [ours, other]) = (&detector.tables().log, [0, 1].map(thread));
    let (before, clock) = (log.advance(1), Clock::default().with(&[(ours, log.advance(1))]));
    let position = Clocks::new(&detector).publish(&Rc::new(clock));
    let covered =
        |time| [ours, other].map(|agent| Clocks::new(&detector).load(position).covers(agent, time));
    assert_eq!(covered(before), [true, false]);
    let after = log.advance(WORDS);
    assert_eq!([before, after].map(covered), [[true; 2], [false; 2]]);
}

#[test]
fn an_evicted_page_releases_all_before_its_eviction() {
    let detector = detector();
    let before = detector.tables().log.advance(1);
    detector.with_page(0, true, |page| page.head.copied = before);
    let is_gone = || detector.with_page(0, false, |_| ()).is_none();
    // Only the pages of its set are made, which keeps the test's memory small.
    let mut rivals = (1..1 << 20)
        .map(|page| page * PAGE)
        .filter(|&at| Detector::set_of(at) == Detector::set_of(0));
    assert!(rivals.any(|at| detector.with_page(at, true, |_| ()).is_some() && is_gone()));
    let copied = detector.with_page(0, true, |page| page.head.copied).unwrap();
    assert!(Clocks::new(&detector).load(copied).covers(thread(1), before));
}

#[test]
fn a_range_has_a_mask_in_each_of_its_cells() {
    assert_eq!(Vec::from_iter(cells(13, 13)), [(8, 0xe0), (16, 0xff), (24, 0x03)]);
    assert_eq!(Vec::from_iter(cells(18, 2)), [(16, 0x0c)]);
}
