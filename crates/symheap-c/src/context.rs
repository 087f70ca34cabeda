//! Context handles, and ordering. Loads and stores need no state, so a context is just its team.

use std::ffi::{c_int, c_long};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::runtime::Runtime;
use crate::site::Site;
use crate::team::Team;
use crate::{invalid, lock, team};
use symheap_core::{Error, Result};

pub use crate::abi::Ctx;

const INVALID: Ctx = 0;
pub const DEFAULT: Ctx = 1;
const MAX_CONTEXTS: usize = 1 << 12;
const TEAM_SHIFT: u32 = 32;

/// The handles of the contexts that exist.
pub struct Contexts {
    handles: Box<[AtomicUsize]>,
    /// Counts the places that have been tried. Its high bits are the serial.
    cursor: Mutex<u32>,
}

impl Default for Contexts {
    fn default() -> Self {
        Self { handles: (0..MAX_CONTEXTS).map(|_| INVALID.into()).collect(), cursor: Mutex::new(0) }
    }
}

impl Contexts {
    fn insert(&self, team: Team) -> Option<Ctx> {
        let mut cursor = lock(&self.cursor);
        (0..MAX_CONTEXTS).find_map(|_| {
            *cursor = cursor.wrapping_add(1).max(MAX_CONTEXTS as u32);
            let (ctx, place) =
                ((team as usize) << TEAM_SHIFT | *cursor as usize, self.place(*cursor as usize));
            place
                .compare_exchange(INVALID, ctx, Ordering::Relaxed, Ordering::Relaxed)
                .ok()
                .map(|_| ctx)
        })
    }

    #[inline]
    fn place(&self, ctx: Ctx) -> &AtomicUsize {
        &self.handles[ctx % MAX_CONTEXTS]
    }

    pub fn remove_those_of(&self, team: Team) {
        for place in &self.handles {
            if place.load(Ordering::Relaxed) >> TEAM_SHIFT == team as usize {
                place.store(INVALID, Ordering::Relaxed);
            }
        }
    }

    #[inline]
    fn team(&self, ctx: Ctx) -> Result<Team> {
        match ctx {
            DEFAULT => Ok(team::WORLD),
            INVALID => Err(invalid("the context is SHMEM_CTX_INVALID")),
            _ if self.place(ctx).load(Ordering::Relaxed) == ctx => Ok((ctx >> TEAM_SHIFT) as Team),
            _ => Err(invalid(format!("{ctx:#x} is not a context, or is one that was destroyed"))),
        }
    }
}

impl Runtime {
    /// The world's number for the context's PE `pe`.
    #[inline(always)]
    pub fn world_number(&self, ctx: Ctx, pe: c_int) -> Result<usize> {
        if ctx == DEFAULT && (pe as usize) < self.pe.job.pes() {
            Ok(pe as usize)
        } else {
            self.look_up(ctx, pe)
        }
    }

    fn look_up(&self, ctx: Ctx, pe: c_int) -> Result<usize> {
        let team = self.contexts.team(ctx)?;
        let pes = self.team(team)?.members().pes();
        pes.get(pe as usize).copied().ok_or_else(|| out_of_range(pe, team, pes.len()))
    }
}

#[cold]
fn out_of_range(pe: c_int, team: Team, pes: usize) -> Error {
    let whole = if team == team::WORLD { "job" } else { "context" };
    invalid(format!("PE {pe} is out of range for a {whole} of {pes} PEs"))
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_team_create_ctx(
    site: &Site,
    team: Team,
    _options: c_long,
    ctx: &mut Ctx,
) -> c_int {
    *ctx = site.run(|runtime| {
        Ok(runtime.try_team(team)?.and_then(|_| runtime.contexts.insert(team)).unwrap_or(INVALID))
    });
    (*ctx == INVALID).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_ctx_destroy(site: &Site, ctx: Ctx) {
    if_valid(site, ctx, |runtime| {
        if ctx == DEFAULT {
            return Err(invalid("SHMEM_CTX_DEFAULT cannot be destroyed"));
        }
        runtime.contexts.place(ctx).store(INVALID, Ordering::Relaxed);
        runtime.pe.quiet()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_ctx_get_team(site: &Site, ctx: Ctx, team: &mut Team) -> c_int {
    *team = site
        .run(|runtime| if ctx == INVALID { Ok(team::INVALID) } else { runtime.contexts.team(ctx) });
    (ctx == INVALID).into()
}

/// Makes a call that does nothing for `SHMEM_CTX_INVALID`.
#[inline(always)]
fn if_valid(site: &Site, ctx: Ctx, call: impl FnOnce(&Runtime) -> Result<()>) {
    site.run_quick(|runtime| match ctx {
        DEFAULT => call(runtime),
        INVALID => Ok(()),
        _ => runtime.contexts.team(ctx).and_then(|_| call(runtime)),
    })
}

/// Both ends of a session. Its hints never change results, and loads and stores have no use for them.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_session(site: &Site, ctx: Ctx) {
    if_valid(site, ctx, |_| Ok(()));
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_fence(site: &Site, ctx: Ctx) {
    if_valid(site, ctx, |runtime| runtime.pe.fence());
}

#[unsafe(no_mangle)]
pub extern "C" fn symheap_quiet(site: &Site, ctx: Ctx) {
    if_valid(site, ctx, |runtime| runtime.pe.quiet());
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_pe_quiet(site: &Site, ctx: Ctx, pes: *const c_int, count: usize) {
    if_valid(site, ctx, |runtime| {
        // SAFETY: the program's array has that many.
        (0..count).try_for_each(|i| runtime.world_number(ctx, unsafe { *pes.add(i) }).map(drop))?;
        if count == 0 { Ok(()) } else { runtime.pe.quiet() }
    });
}
