//! Shadow memory: the latest accesses to each 8 bytes, and what the flags among them release.

use symheap_device::abi::emulated::{Instruction, Scope};

use super::Detector;
use super::clock::{Agent, Time};
use super::flag::Flag;
use super::lock::Lock;
use super::log::Position;
use super::sites::Site;

/// The bytes that a [`Cell`] describes.
pub const GRAIN: usize = 8;
/// The bytes that a [`Page`] describes.
pub const PAGE: usize = 4096;
const WAYS: usize = 8;
/// With this many sets, the shadow describes up to 64 MiB.
const SETS: usize = 2048;

/// An access to some bytes of a cell. All zeros is none.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Record {
    pub time: Time,
    pub agent: Agent,
    /// The line of the instruction.
    pub line: Site,
    /// The program's call that it belongs to.
    pub call: Site,
    /// A bit for each byte.
    pub mask: u8,
    pub instruction: Instruction,
    pub scope: Scope,
}

impl Record {
    pub const NONE: Self = Self {
        time: 0,
        agent: Agent(0),
        line: 0,
        call: 0,
        mask: 0,
        instruction: Instruction::Load,
        scope: Scope::Weak,
    };

    /// Whether each has a scope that includes the other's thread, which PTX calls morally strong.
    pub fn is_strong_with(&self, other: &Self) -> bool {
        self.agent.reaches(self.scope.min(other.scope), other.agent)
    }
}

/// The address of each cell of the `bytes` at `at`, with the mask of those bytes.
pub fn cells(at: usize, bytes: usize) -> impl Iterator<Item = (usize, u8)> {
    (at / GRAIN..(at + bytes).div_ceil(GRAIN)).map(move |cell| {
        let start = cell * GRAIN;
        let (first, end) = (at.max(start) - start, (at + bytes - start).min(GRAIN));
        (start, ((1u16 << end) - (1 << first)) as u8)
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cell([Record; 4]);

impl Cell {
    pub const EMPTY: Self = Self([Record::NONE; _]);

    /// Records `new`, and returns an earlier access that races with it. `precedes` says whether
    /// an access is ordered before it.
    #[inline]
    pub fn add(&mut self, new: Record, precedes: impl Fn(&Record) -> bool) -> Option<Record> {
        let (writes, mut race) = (new.instruction.writes(), None);
        for old in self.0.iter_mut().filter(|old| old.mask & new.mask != 0) {
            let (old_writes, is_strong) = (old.instruction.writes(), old.is_strong_with(&new));
            // A write that a strong read has seen precedes all that follows the read.
            let is_seen = is_strong && old_writes && new.instruction != Instruction::Store;
            if is_seen {
                old.mask &= !new.mask;
            } else if precedes(old) {
                // Whatever would race with the old access then races with the new one.
                if (writes || !old_writes) && new.scope <= old.scope {
                    old.mask &= !new.mask;
                }
            } else if (writes || old_writes) && !is_strong {
                race = Some(*old);
            }
        }
        // The records of writes, and of threads far from this one, are the likeliest to show a race.
        let worth =
            |old: &Record| (old.instruction.writes(), (old.agent.0 ^ new.agent.0).checked_ilog2());
        let vacant = self.0.iter().position(|old| old.mask == 0);
        self.0[vacant
            .or_else(|| (0..self.0.len()).min_by_key(|&i| worth(&self.0[i])))
            .unwrap_or(0)] = new;
        race
    }
}

/// The shadow of one page.
pub struct Page<'a> {
    pub head: &'a mut Head,
    body: &'a mut Body,
}

#[repr(C)]
pub struct Head {
    /// The page's number plus one, or 0 if the way is unused.
    tag: usize,
    /// What a strong read of any of its words can acquire: the clocks of the copies that wrote here.
    pub copied: Position,
    /// Whether any flag is set. Until then their memory stays untouched.
    has_flags: bool,
}

#[repr(C)]
struct Body {
    cells: [Cell; PAGE / GRAIN],
    /// For each cell, the flags that begin in its two halves.
    flags: [[Flag; 2]; PAGE / GRAIN],
}

impl Page<'_> {
    pub fn cell(&mut self, at: usize) -> &mut Cell {
        &mut self.body.cells[at % PAGE / GRAIN]
    }

    /// The flags that overlap the bytes `mask` of the cell at `at`.
    pub fn flags(&self, at: usize, mask: u8) -> impl Iterator<Item = &Flag> {
        let flags = if self.head.has_flags { &self.body.flags[at % PAGE / GRAIN][..] } else { &[] };
        flags.iter().filter(move |flag| flag.writer.mask & mask != 0)
    }

    pub fn flags_mut(&mut self, at: usize) -> &mut [Flag; 2] {
        self.head.has_flags = true;
        &mut self.body.flags[at % PAGE / GRAIN]
    }
}

#[repr(C)]
struct Set {
    /// The ways that it has filled, including those that it has reused.
    filled: usize,
    /// When it last evicted a page that released something.
    lost: Time,
    heads: [Head; WAYS],
    bodies: [Body; WAYS],
}

/// A set-associative cache of pages, by their offset in the windows.
#[repr(C)]
pub struct Shadow([Lock<Set>; SETS]);

impl Detector {
    #[inline]
    pub(super) fn set_of(at: usize) -> usize {
        (at / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SETS.ilog2())
    }

    /// Calls `work` with the locked shadow of the page of offset `at`. If there is none, it is made only
    /// if `creates`. Returns `None` if there is no page, or if the job has failed.
    #[inline]
    pub(super) fn with_page<R>(
        &self,
        at: usize,
        creates: bool,
        work: impl FnOnce(Page) -> R,
    ) -> Option<R> {
        let tag = at / PAGE + 1;
        self.tables().shadow.0[Self::set_of(at)].with(&self.job, |set| {
            let found = set.heads.iter().position(|head| head.tag == tag);
            let way = found.or_else(|| creates.then(|| self.fill(set, tag)))?;
            Some(work(Page { head: &mut set.heads[way], body: &mut set.bodies[way] }))
        })?
    }

    #[cold]
    fn fill(&self, set: &mut Set, tag: usize) -> usize {
        let way = set.filled % WAYS;
        let (head, body) = (&mut set.heads[way], &mut set.bodies[way]);
        if head.tag != 0 {
            body.cells.fill(Cell::EMPTY);
        }
        if head.has_flags {
            body.flags.fill([Flag::NONE; 2]);
        }
        if head.has_flags || head.copied != 0 {
            // No clock is published at this position, so it reads as one that covers all before it.
            set.lost = self.tables().log.advance(1);
        }
        *head = Head { tag, copied: set.lost, has_flags: false };
        set.filled += 1;
        way
    }
}
