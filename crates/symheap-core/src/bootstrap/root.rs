//! The bootstrap root of a running multi-node job: a thread on node 0, with a connection to each
//! node.
//!
//! It relays NIC addresses and failures, detects lost nodes, and runs the deadlock detector. No
//! data goes through it.

use std::time::{Duration, Instant};

use super::message::{Hello, Message};
use super::node_agent::{BEAT, Hearing, lost};
use super::wire;
use super::wire::Wire;
use crate::base::members::PeSet;
use crate::base::settings::Patience;
use crate::hang::{DeadlockDetector, Diagnosis, Group, Snapshot, render};
use crate::job::{Failure, NicAddress, Progress};

/// How long a hang report waits for a node's part.
const ANSWER: Duration = Duration::from_secs(2);

pub struct Machine {
    /// `None` once the node has disconnected.
    wire: Option<Wire>,
    hello: Hello,
    pes: PeSet,
    hearing: Hearing,
    nic_addresses: Option<Vec<u64>>,
    progress: Progress,
    longest: (u64, usize),
    snapshot: Option<Snapshot>,
    groups: Option<Vec<Group>>,
    /// How the node disconnected. After all PEs have left, that is a failure only if some join
    /// again.
    loss: Option<Failure>,
}

impl Machine {
    pub fn new(wire: Wire, hello: Hello, pes: PeSet) -> Self {
        let (nic_addresses, progress, longest, snapshot, groups, loss) = Default::default();
        let hearing = Hearing::new(hello.is_launcher);
        Self {
            wire: Some(wire),
            hello,
            pes,
            hearing,
            nic_addresses,
            progress,
            longest,
            snapshot,
            groups,
            loss,
        }
    }

    pub fn first(&self) -> usize {
        self.pes.first()
    }

    fn listen(&mut self) -> Result<(), Failure> {
        while let Some(wire) = &mut self.wire {
            match self.hearing.receive(wire) {
                Ok(None) => break,
                Ok(Some(Message::NicAddresses(nic_addresses))) => {
                    self.nic_addresses = Some(nic_addresses)
                }
                Ok(Some(Message::Beat(progress, longest))) => {
                    (self.progress, self.longest) = (progress, longest)
                }
                Ok(Some(Message::Seen(snapshot))) => self.snapshot = Some(snapshot),
                Ok(Some(Message::Told(groups))) => self.groups = Some(groups),
                Ok(Some(Message::Failed(failure))) => return Err(failure),
                Ok(Some(_)) => {}
                Err(cause) => {
                    (self.wire, self.loss) = (None, Some(lost(&self.hello.host, &self.pes, &cause)))
                }
            }
        }
        Ok(())
    }
}

/// What the root has asked the nodes for.
enum Inquiry {
    /// Nothing since this time.
    Rest(Instant),
    Snapshots,
    Reports(Diagnosis, Instant),
}

struct Root {
    machines: Vec<Machine>,
    judge: DeadlockDetector,
    inquiry: Inquiry,
    released: u32,
    beaten: Instant,
    warned: Option<Instant>,
}

/// Runs until the job has failed or all nodes have disconnected.
pub fn run(machines: Vec<Machine>, patience: Patience) {
    let (judge, now) = (DeadlockDetector::new(patience), Instant::now());
    let mut root = Root {
        machines,
        judge,
        inquiry: Inquiry::Rest(now),
        released: 0,
        beaten: now,
        warned: None,
    };
    while root.machines.iter().any(|machine| machine.wire.is_some()) {
        wire::wait(
            root.machines.iter().flat_map(|machine| &machine.wire).map(Wire::readiness),
            BEAT,
        );
        if let Err(failure) = root.step() {
            root.tell_all(&Message::Failed(failure));
            // Closing a connection with unread data would discard what it has yet to deliver.
            let began = Instant::now();
            while began.elapsed() < ANSWER
                && root.machines.iter().any(|machine| machine.wire.is_some())
            {
                root.machines.iter_mut().for_each(|machine| _ = machine.listen());
                std::thread::sleep(Duration::from_millis(5));
            }
            return;
        }
    }
}

impl Root {
    /// Sends `message` to all nodes. Node 0 comes last, since this thread may end with that node's
    /// process once it has been told.
    fn tell_all(&mut self, message: &Message) {
        self.machines
            .iter_mut()
            .rev()
            .flat_map(|machine| &mut machine.wire)
            .for_each(|wire| wire.send(message));
    }

    fn step(&mut self) -> Result<(), Failure> {
        self.machines.iter_mut().try_for_each(Machine::listen)?;
        if self.machines.iter().all(|machine| machine.nic_addresses.is_some()) {
            let mut nic_addresses = Vec::new();
            for machine in &mut self.machines {
                let own = machine.nic_addresses.take().unwrap_or_default();
                nic_addresses.extend(
                    machine.pes.iter().zip(own.as_chunks::<{ NicAddress::WORDS }>().0.to_vec()),
                );
            }
            nic_addresses.sort_by_key(|&(pe, _)| pe);
            self.tell_all(&Message::NicAddresses(
                nic_addresses.into_iter().flat_map(|(_, nic_address)| nic_address).collect(),
            ));
        }
        let progress = Progress::of_all(self.machines.iter().map(|machine| machine.progress));
        if progress.left > self.released
            || self.machines[0].hello.is_launcher && self.beaten.elapsed() > Hearing::PULSE
        {
            (self.released, self.beaten) = (progress.left.max(self.released), Instant::now());
            self.tell_all(&Message::Released(self.released));
        }
        let matters =
            |machine: &&Machine| progress.needs_all(self.released, machine.hello.is_launcher);
        match self.machines.iter().filter(matters).find_map(|machine| machine.loss.clone()) {
            Some(loss) => Err(loss),
            None => self.inquire(),
        }
    }

    fn inquire(&mut self) -> Result<(), Failure> {
        let waits = self.machines.iter().map(|machine| machine.longest);
        let (waited, pe) =
            waits.max_by_key(|&(waited, pe)| (waited, std::cmp::Reverse(pe))).unwrap_or_default();
        let verdict = match &self.inquiry {
            Inquiry::Rest(since) if since.elapsed() < BEAT => return Ok(()),
            Inquiry::Rest(_) if self.judge.suspects(waited) => {
                self.inquiry = Inquiry::Snapshots;
                self.tell_all(&Message::Look);
                return Ok(());
            }
            Inquiry::Snapshots
                if self.machines.iter().all(|machine| machine.snapshot.is_some()) =>
            {
                let snapshot = Snapshot::join(
                    self.machines.iter_mut().filter_map(|machine| machine.snapshot.take()),
                );
                self.inquiry = Inquiry::Rest(Instant::now());
                self.judge.prove(snapshot, (waited, pe))
            }
            Inquiry::Reports(verdict, since) => {
                if since.elapsed() > ANSWER
                    || self.machines.iter().all(|machine| machine.groups.is_some())
                {
                    let verdict = verdict.clone();
                    self.inquiry = Inquiry::Rest(Instant::now());
                    return verdict.pronounce(|headline| self.report(headline));
                }
                return Ok(());
            }
            _ => None,
        };
        let since_warning = self.warned.map(|warned| warned.elapsed().as_nanos() as u64);
        if let Some(verdict) =
            verdict.or_else(|| self.judge.time((waited, pe), || waited, since_warning))
        {
            self.warned = Some(Instant::now());
            self.inquiry = Inquiry::Reports(verdict, Instant::now());
            self.machines.iter_mut().for_each(|machine| machine.groups = None);
            self.tell_all(&Message::Tell);
        }
        Ok(())
    }

    fn report(&mut self, headline: &str) -> String {
        let part = |machine: &mut Machine| {
            machine.snapshot = None;
            let silent = || {
                vec![Group::of(&machine.pes, format!("no answer from host {}", machine.hello.host))]
            };
            machine.groups.take().unwrap_or_else(silent)
        };
        render(headline, self.machines.iter_mut().flat_map(part))
    }
}
