//! The programs by which the bulk protocol runs a plan: the direct and the staged algorithm.
//!
//! | the plan | direct | staged |
//! |---|---|---|
//! | an exchange | senders push; the root of a gather pulls | senders push to the owners' staging, who copy it out |
//! | one whose owners all get the same part | senders push to all | senders copy it to their own staging, and owners pull it |
//! | a reduction | owners pull and reduce | senders push to the owners' staging, who reduce it |
//! | its relay | owners push the result to all | owners keep the result in their staging, and receivers pull it |

use symheap_device::abi::{Addresses, Column, Ending, Memory, Program, Ranks, Schedule, Stage};

use super::plan::{Plan, Shape};

const NO_ENTRY: u32 = u32::MAX;
const NO_ADDRESSES: Addresses = Addresses {
    base: 0,
    step: 0,
    own: 0,
    own_entry: NO_ENTRY,
    entries: 0,
    ranks: Ranks::NONE,
    first_part: 0,
    slot: 0,
    memory: Memory::Local,
    offsets: Column::Unused,
};
const NO_STAGE: Stage = Stage {
    from: NO_ADDRESSES,
    to: NO_ADDRESSES,
    bytes: 0,
    total: usize::MAX,
    sizes: Column::Unused,
    skipped: NO_ENTRY,
    reduces: false,
    are_passing: [false; 2],
};

/// A program of `stages`, of which this member may lack some. A chunk needs `slots` of staging.
fn program(stages: &[Option<Stage>], slots: u32, ending: Ending) -> Program {
    let (depth, chunk) = (stages.len() as u32, Program::MAX_CHUNK);
    Program {
        schedule: Schedule { depth, slots, chunk, slot_bytes: 0, ending },
        stages: std::array::from_fn(|i| stages.get(i).copied().flatten().unwrap_or(NO_STAGE)),
    }
}

/// Sets the chunk of a program whose blocks each handle up to `span` bytes of a part, and have `room`
/// for staging. A slot has `margin` bytes more than a chunk.
pub fn fit(program: Program, span: usize, room: usize, margin: usize) -> Program {
    let slots = program.schedule.slots as usize;
    // A single chunk needs no second set of slots.
    let is_single = span.saturating_add(margin).saturating_mul(slots) <= room;
    let chunk = match room.checked_div(2 * slots) {
        None => return program,
        Some(_) if is_single => span,
        Some(slot) => (slot - margin) & if slot >= 8192 { !4095 } else { !15 },
    };
    let (chunk, slot_bytes) = (chunk as u32, (chunk + margin) as u32);
    Program { schedule: Schedule { chunk, slot_bytes, ..program.schedule }, ..program }
}

/// Lets the users' data of a long call leave the cache first, so that staged data can stay there.
pub fn spare_the_cache(mut program: Program) -> Program {
    for stage in program.stages.iter_mut().filter(|_| program.schedule.slots != 0) {
        stage.are_passing = [stage.from, stage.to].map(|list| list.memory == Memory::Local);
    }
    program
}

impl Plan {
    /// A part for each of `ranks`. The list begins after this member's own.
    fn list(&self, memory: Memory, base: usize, step: usize, ranks: Ranks) -> Addresses {
        let first_part = self.index(ranks).map_or(self.rank, |own| own + 1) % ranks.count;
        Addresses { base, step, entries: ranks.count, ranks, first_part, memory, ..NO_ADDRESSES }
    }

    /// A single address in a buffer of this member.
    fn one(&self, at: usize) -> Addresses {
        self.list(Memory::Local, at, 0, Ranks::only(self.rank))
    }

    /// The same `slot` in the staging buffer of each of `ranks`, from byte `skew`.
    fn at_peers(&self, ranks: Ranks, slot: u32, skew: usize) -> Addresses {
        Addresses { slot, ..self.list(Memory::PeerStaging, skew, 0, ranks) }
    }

    /// A slot for each of `ranks` in this member's staging buffer, from `slot` and byte `skew`.
    fn at_home(&self, ranks: Ranks, slot: u32, skew: usize) -> Addresses {
        Addresses { slot, ..self.list(Memory::LocalStaging, skew, 1, ranks) }
    }

    fn src_parts(&self) -> Addresses {
        self.list(Memory::Local, self.src, self.src_step, self.owners)
    }

    fn dst_parts(&self) -> Addresses {
        self.list(Memory::Local, self.dst, self.dst_step, self.givers())
    }

    /// This member's own part of its source.
    fn own_src(&self) -> usize {
        self.src + self.index(self.owners).unwrap_or(0) as usize * self.src_step
    }

    /// The place of this member's own part in its destination.
    fn own_dst(&self) -> usize {
        self.dst + self.index(self.givers()).unwrap_or(0) as usize * self.dst_step
    }

    /// A copy of each part.
    fn copy(&self, from: Addresses, to: Addresses) -> Stage {
        Stage { from, to, bytes: self.bytes, total: self.total, ..NO_STAGE }
    }

    /// This member's reduction, if it is an owner. The sources are in rank order, and so are the
    /// targets of a scan.
    fn reduce(&self, from: Addresses, to: Addresses) -> Option<Stage> {
        let is_scan = self.reduction.is_scan();
        self.index(self.owners).map(|owner| Stage {
            from: Addresses { first_part: 0, ..from },
            to: Addresses { first_part: if is_scan { 0 } else { to.first_part }, ..to },
            bytes: self.len(owner),
            reduces: from.entries > 1 || is_scan,
            ..NO_STAGE
        })
    }

    /// `stage` if this member is among `ranks`.
    fn on(&self, ranks: Ranks, stage: Stage) -> Option<Stage> {
        self.index(ranks).map(|_| stage)
    }

    fn is_gather(&self) -> bool {
        self.shape == Shape::Exchange && self.owners.count < self.senders.count
    }

    /// Whether the direct program accesses the peers' destinations, and their sources.
    pub fn reaches(&self) -> [bool; 2] {
        match self.shape {
            Shape::Exchange => [!self.is_gather(), self.is_gather()],
            Shape::Combine => [false, true],
            Shape::Relay => [self.receivers.count == self.members, true],
        }
    }

    /// The program for members whose buffers are symmetric, as far as it [`reaches`](Self::reaches).
    pub fn direct(&self) -> Program {
        let sources = self.list(Memory::Peer, self.own_src(), 0, self.senders);
        let targets = self.list(Memory::Peer, self.own_dst(), 0, self.receivers);
        match (self.shape, self.reaches()) {
            (Shape::Exchange, [true, _]) => {
                let from = if self.src_step == 0 { self.one(self.src) } else { self.src_parts() };
                program(&[self.on(self.senders, self.copy(from, targets))], 0, Ending::FencedStep)
            }
            (Shape::Exchange, _) => program(
                &[self.on(self.owners, self.copy(sources, self.dst_parts()))],
                0,
                Ending::Step,
            ),
            (Shape::Combine, _) => {
                program(&[self.reduce(sources, self.one(self.dst))], 0, Ending::Step)
            }
            (Shape::Relay, [true, _]) => {
                program(&[self.reduce(sources, targets)], 0, Ending::FencedStep)
            }
            // Only the root knows its destination.
            (Shape::Relay, _) => {
                let reduce = self.reduce(sources, self.at_home(Ranks::only(self.rank), 0, 0));
                let place = self.copy(self.at_peers(self.owners, 0, 0), self.dst_parts());
                program(&[reduce, self.on(self.receivers, place)], 1, Ending::Step)
            }
        }
    }

    /// The program that accesses no peer's buffer. Staged data that comes from a source, and that goes
    /// to a destination, begins `skews` bytes into its slot.
    pub fn staged(&self, [dst_skew, src_skew]: [usize; 2]) -> Program {
        let (Self { senders, owners, receivers, .. }, me) = (*self, Ranks::only(self.rank));
        let sender = self.index(senders).unwrap_or(0);
        // This member's own part is the last of a list, and skips the staging where it can.
        let last = |ranks: Ranks, skips: bool| {
            if skips && self.index(ranks).is_some() { ranks.count - 1 } else { NO_ENTRY }
        };
        let keeps_own = self.own_dst() % 16 == dst_skew && self.index(receivers).is_some();
        let keep = |slot| Addresses {
            own: self.own_dst(),
            own_entry: 1,
            entries: 1 + u32::from(keeps_own),
            ..self.at_home(me, slot, dst_skew)
        };
        let pull = |slot, skips| {
            let copy = self.copy(self.at_peers(self.givers(), slot, dst_skew), self.dst_parts());
            self.on(receivers, Stage { skipped: last(self.givers(), skips), ..copy })
        };
        match self.shape {
            Shape::Exchange if self.src_step == 0 && owners.count > 1 => {
                let send = self.copy(self.one(self.src), keep(0));
                program(&[self.on(senders, send), pull(0, keeps_own)], 1, Ending::Step)
            }
            Shape::Exchange => {
                let skips = self.gaps == [0; 2];
                let to = Addresses {
                    own: self.own_dst(),
                    own_entry: last(owners, skips),
                    ..self.at_peers(owners, sender, dst_skew)
                };
                let place = Stage {
                    skipped: last(senders, skips),
                    ..self.copy(self.at_home(senders, 0, dst_skew), self.dst_parts())
                };
                let stages =
                    [self.on(senders, self.copy(self.src_parts(), to)), self.on(owners, place)];
                program(&stages, senders.count, Ending::Nothing)
            }
            Shape::Relay if senders.count == 1 => {
                let send = self
                    .on(senders, self.copy(self.src_parts(), self.at_peers(owners, 0, dst_skew)));
                let own = Some(self.copy(self.src_parts(), self.dst_parts()))
                    .filter(|_| self.dst != self.src);
                program(&[send, if send.is_some() { own } else { pull(0, false) }], 1, Ending::Step)
            }
            _ => {
                let reads_own = self.own_src() % 16 == src_skew;
                let send = self.copy(self.src_parts(), self.at_peers(owners, sender, src_skew));
                let send = Some(Stage { skipped: last(owners, reads_own), ..send });
                let own_entry = if reads_own { self.rank } else { NO_ENTRY };
                let from = Addresses {
                    own: self.own_src(),
                    own_entry,
                    ..self.at_home(senders, 0, src_skew)
                };
                let (slot, owner) = (senders.count, self.index(owners).unwrap_or(0));
                if self.shape == Shape::Combine {
                    program(&[send, self.reduce(from, self.one(self.dst))], slot, Ending::Nothing)
                } else if self.reduction.is_scan() {
                    let reduce =
                        self.reduce(from, self.at_peers(receivers, slot + owner, dst_skew));
                    let place = self.copy(self.at_home(owners, slot, dst_skew), self.dst_parts());
                    program(&[send, reduce, Some(place)], slot + owners.count, Ending::Nothing)
                } else {
                    program(
                        &[send, self.reduce(from, keep(slot)), pull(slot, keeps_own)],
                        slot + 1,
                        Ending::Step,
                    )
                }
            }
        }
    }

    /// The direct and the staged program of an exchange whose lengths the members tell each other on
    /// the GPU. Unless the source `is_packed`, all owners get all of it. This PE's segment begins at
    /// `segment`.
    pub fn unequal(&self, is_packed: bool, segment: usize) -> [Program; 2] {
        let Self { senders, owners, .. } = *self;
        let [sizes, offsets] =
            if is_packed { [Column::SendBytes, Column::SendOffset] } else { [Column::Unused; 2] };
        let send = |from, to| self.on(senders, Stage { sizes, ..self.copy(from, to) });
        let place = |from| {
            let to = Addresses { offsets: Column::RecvOffset, ..self.dst_parts() };
            self.on(owners, Stage { sizes: Column::RecvBytes, ..self.copy(from, to) })
        };
        let parts = Addresses { offsets, ..self.src_parts() };
        let places = Addresses {
            offsets: Column::PeerOffset,
            ..self.list(Memory::Peer, segment, 0, owners)
        };
        let staged = if is_packed || owners.count == 1 {
            let to = self.at_peers(owners, self.index(senders).unwrap_or(0), 0);
            program(
                &[send(parts, to), place(self.at_home(senders, 0, 0))],
                senders.count,
                Ending::Nothing,
            )
        } else {
            let keep = send(self.one(self.src), self.at_home(Ranks::only(self.rank), 0, 0));
            program(&[keep, place(self.at_peers(senders, 0, 0))], 1, Ending::Step)
        };
        [program(&[send(parts, places)], 0, Ending::FencedStep), staged]
    }

    /// The program of a reduction that this member's host has synchronised with the others.
    pub fn between_steps(&self) -> Program {
        let sources = self.list(Memory::Peer, self.src, 0, self.senders);
        program(
            &[self.reduce(sources, self.list(Memory::Peer, self.dst, 0, self.receivers))],
            0,
            Ending::Nothing,
        )
    }
}
