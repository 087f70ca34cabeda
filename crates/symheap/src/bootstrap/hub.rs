//! The hub of a job on several machines: a thread on the first, with a connection to each.
//!
//! It passes on addresses and failures, finds machines that are lost, and judges long waits. No data
//! goes through it.

use std::time::{Duration, Instant};

use super::delegate::{BEAT, Hearing, lost};
use super::message::{Hello, Message};
use super::wire::{self, Wire};
use crate::job::{Card, Failure, Progress};
use crate::members::PeSet;
use crate::settings::Patience;
use crate::watch::{Group, Judge, Snapshot, Verdict, render};

/// How long a report waits for a machine's part.
const ANSWER: Duration = Duration::from_secs(2);

pub struct Machine {
    /// `None` once it has gone.
    wire: Option<Wire>,
    hello: Hello,
    pes: PeSet,
    hearing: Hearing,
    cards: Option<Vec<u64>>,
    progress: Progress,
    longest: (u64, usize),
    snapshot: Option<Snapshot>,
    groups: Option<Vec<Group>>,
    /// How it went, after all had left the job. That matters only if some join again.
    loss: Option<Failure>,
}

impl Machine {
    pub fn new(wire: Wire, hello: Hello, pes: PeSet) -> Self {
        let (cards, progress, longest, snapshot, groups, loss) = Default::default();
        let hearing = Hearing::new(hello.is_launcher);
        Self {
            wire: Some(wire),
            hello,
            pes,
            hearing,
            cards,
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
                Ok(Some(Message::Cards(cards))) => self.cards = Some(cards),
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

/// What the machines have been asked for.
enum Inquiry {
    /// Nothing, since then.
    Rest(Instant),
    Snapshots,
    Reports(Verdict, Instant),
}

struct Hub {
    machines: Vec<Machine>,
    judge: Judge,
    inquiry: Inquiry,
    released: u32,
    beaten: Instant,
    warned: Option<Instant>,
}

/// Returns when the job has failed, or all machines have gone.
pub fn run(machines: Vec<Machine>, patience: Patience) {
    let (judge, now) = (Judge::new(patience), Instant::now());
    let mut hub = Hub {
        machines,
        judge,
        inquiry: Inquiry::Rest(now),
        released: 0,
        beaten: now,
        warned: None,
    };
    while hub.machines.iter().any(|machine| machine.wire.is_some()) {
        wire::wait(
            hub.machines.iter().flat_map(|machine| &machine.wire).map(Wire::readiness),
            BEAT,
        );
        if let Err(failure) = hub.step() {
            hub.tell_all(&Message::Failed(failure));
            // Closing a connection with something unread would lose what it has yet to deliver.
            let began = Instant::now();
            while began.elapsed() < ANSWER
                && hub.machines.iter().any(|machine| machine.wire.is_some())
            {
                hub.machines.iter_mut().for_each(|machine| _ = machine.listen());
                std::thread::sleep(Duration::from_millis(5));
            }
            return;
        }
    }
}

impl Hub {
    /// The first machine last, since this thread may end with its process once that has heard.
    fn tell_all(&mut self, message: &Message) {
        self.machines
            .iter_mut()
            .rev()
            .flat_map(|machine| &mut machine.wire)
            .for_each(|wire| wire.send(message));
    }

    fn step(&mut self) -> Result<(), Failure> {
        self.machines.iter_mut().try_for_each(Machine::listen)?;
        if self.machines.iter().all(|machine| machine.cards.is_some()) {
            let mut cards = Vec::new();
            for machine in &mut self.machines {
                let own = machine.cards.take().unwrap_or_default();
                cards.extend(machine.pes.iter().zip(own.as_chunks::<{ Card::WORDS }>().0.to_vec()));
            }
            cards.sort_by_key(|&(pe, _)| pe);
            self.tell_all(&Message::Cards(cards.into_iter().flat_map(|(_, card)| card).collect()));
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
