//! Communication contexts: what one-sided calls are made on.

use std::fmt;

use symheap_device::Element;

use crate::{Result, Space, Team, View};
use symheap_core::ensure;
use symheap_core::ops::Word;
use symheap_core::pe::Pe;

/// A communication context: `shmem_ctx_t`. PE numbers in its calls are those of its team.
///
/// A [`Context`](crate::Context) is also the default one, of the world. Any number of threads may
/// use one at once, and a kernel can take it as an argument. Its calls do not wait for kernels.
#[derive(Clone)]
pub struct Ctx {
    team: Team,
}

/// What a [session](Ctx::session) is going to do: `shmem_ctx_session_config_t`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Session {
    /// Whether its operations may be delayed and sent together.
    pub batch: bool,
    /// The most transfers that it will make.
    pub total_ops: Option<usize>,
}

impl Team {
    /// A context whose PE numbers are this team's: `shmem_team_create_ctx`. It is not collective.
    pub fn create_ctx(&self) -> Ctx {
        Ctx { team: self.clone() }
    }
}

impl Ctx {
    /// The team that it was made from: `shmem_ctx_get_team`.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Delivers earlier puts, signals and atomics before later ones to the same PE: `shmem_fence`.
    #[track_caller]
    pub fn fence(&self) -> Result<()> {
        self.call("fence", Pe::fence)
    }

    /// Completes all transfers, signals and atomics: `shmem_quiet`.
    #[track_caller]
    pub fn quiet(&self) -> Result<()> {
        self.call("quiet", Pe::quiet)
    }

    /// Completes at least those to `pes`: `shmem_pe_quiet`.
    #[track_caller]
    pub fn pe_quiet(&self, pes: &[usize]) -> Result<()> {
        self.call("pe_quiet", |this| {
            pes.iter().try_for_each(|&pe| self.world_number(pe).map(drop))?;
            this.quiet()
        })
    }

    /// Runs `operations` as a session: `shmem_ctx_session_start` and `_stop`. The hints never
    /// change results. Small transfers to other machines are sent together with or without them.
    pub fn session<R>(&self, _hints: Session, operations: impl FnOnce(&Self) -> R) -> R {
        operations(self)
    }

    /// PE `pe`'s address of `view`, if it has the buffer and is on this machine: `shmem_ptr`.
    /// In the device space it is a pointer for this PE's kernels.
    pub fn ptr<'a, T: Element, S: Space>(
        &self,
        view: impl Into<View<'a, T, S>>,
        pe: usize,
    ) -> Option<*mut T::Value> {
        let Word { at, pe } = self.remote(view.into(), pe).ok()?;
        (!self.team.pe.job.is_remote(pe)).then(|| self.team.pe.on(pe, at) as _)
    }

    #[inline]
    #[track_caller]
    pub(super) fn call<R>(
        &self,
        name: &'static str,
        call: impl FnOnce(&Pe) -> Result<R>,
    ) -> Result<R> {
        self.team.pe.call(name, || call(&self.team.pe))
    }

    #[inline]
    pub(super) fn world_number(&self, pe: usize) -> Result<usize> {
        let pes = self.team.state.members().pes();
        let whole = if self.team.state.index == 0 { "job" } else { "context" };
        ensure!(
            pe < pes.len(),
            Invalid,
            "PE {pe} is out of range for a {whole} of {} PEs",
            pes.len()
        );
        Ok(pes[pe])
    }

    /// The start of `view` on this context's PE `pe`, if that has it.
    #[inline]
    pub(super) fn remote<T, S: Space>(&self, view: View<'_, T, S>, pe: usize) -> Result<Word> {
        view.on(&self.team.pe, self.world_number(pe)?)
    }
}

impl fmt::Debug for Ctx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ctx").field(&self.team).finish()
    }
}
