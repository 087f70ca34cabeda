//! The table of context handles. Loads and stores need no state, so a context is only its team.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use symheap_abi::{CTX_DEFAULT, CTX_INVALID, Ctx, TEAM_WORLD, Team};
use symheap_core::{Result, lock};

use crate::invalid;

const MAX_CONTEXTS: usize = 1 << 12;
const TEAM_SHIFT: u32 = 32;

/// The handles of the contexts that exist.
pub struct Contexts {
    handles: Box<[AtomicUsize]>,
    /// Counts the table entries that have been tried. Its high bits are a handle's serial number.
    cursor: Mutex<u32>,
}

impl Default for Contexts {
    fn default() -> Self {
        Self {
            handles: (0..MAX_CONTEXTS).map(|_| CTX_INVALID.into()).collect(),
            cursor: Mutex::new(0),
        }
    }
}

impl Contexts {
    pub fn insert(&self, team: Team) -> Option<Ctx> {
        let mut cursor = lock(&self.cursor);
        (0..MAX_CONTEXTS).find_map(|_| {
            *cursor = cursor.wrapping_add(1).max(MAX_CONTEXTS as u32);
            let (ctx, entry) =
                ((team as usize) << TEAM_SHIFT | *cursor as usize, self.entry(*cursor as usize));
            entry
                .compare_exchange(CTX_INVALID, ctx, Ordering::Relaxed, Ordering::Relaxed)
                .ok()
                .map(|_| ctx)
        })
    }

    #[inline]
    fn entry(&self, ctx: Ctx) -> &AtomicUsize {
        &self.handles[ctx % MAX_CONTEXTS]
    }

    pub fn remove(&self, ctx: Ctx) {
        self.entry(ctx).store(CTX_INVALID, Ordering::Relaxed);
    }

    pub fn remove_those_of(&self, team: Team) {
        for entry in &self.handles {
            if entry.load(Ordering::Relaxed) >> TEAM_SHIFT == team as usize {
                entry.store(CTX_INVALID, Ordering::Relaxed);
            }
        }
    }

    #[inline]
    pub fn team(&self, ctx: Ctx) -> Result<Team> {
        match ctx {
            CTX_DEFAULT => Ok(TEAM_WORLD),
            CTX_INVALID => Err(invalid("the context is SHMEM_CTX_INVALID")),
            _ if self.entry(ctx).load(Ordering::Relaxed) == ctx => Ok((ctx >> TEAM_SHIFT) as Team),
            _ => Err(invalid(format!("{ctx:#x} is not a context, or is one that was destroyed"))),
        }
    }
}
