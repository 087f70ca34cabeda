//! Teams: ordered sets of PEs with collective state of their own.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use symheap_core::pe::Pe;
use symheap_core::team::TeamState;

use crate::{Collectives, Result, Stream};

/// An ordered set of PEs that this PE is in. It has the [`Collectives`], and a kernel can take it.
///
/// This PE's handle is released when its last clone or context is dropped. That does not wait for
/// the other members.
#[derive(Clone)]
pub struct Team(Collectives<'static>);

impl Deref for Team {
    type Target = Collectives<'static>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Team {
    /// The team in `symheap-core`, for calls that this crate does not wrap.
    #[doc(hidden)]
    pub fn as_core(&self) -> &TeamState {
        &self.state
    }

    pub(crate) fn new(pe: &Arc<Pe>, state: &Arc<TeamState>) -> Self {
        Self(Collectives { state: Arc::clone(state), pe: Arc::clone(pe), stream: None })
    }

    pub(crate) fn world(pe: &Arc<Pe>) -> Self {
        Self::new(pe, &pe.teams.world)
    }

    /// This PE's number in the team: `shmem_team_my_pe`.
    pub fn my_pe(&self) -> usize {
        self.state.channel.rank
    }

    /// The number of PEs in the team: `shmem_team_n_pes`.
    pub fn n_pes(&self) -> usize {
        self.state.members().size()
    }

    /// Translates this team's PE `pe` to its number in `other`, if it is a member of both:
    /// `shmem_team_translate_pe`.
    pub fn translate_pe(&self, pe: usize, other: &Team) -> Option<usize> {
        self.state.members().translate(pe, other.state.members())
    }

    /// Returns the team's collectives in the order of `stream`: the `_on_stream` calls. They return
    /// at once, and a CUDA graph can capture them. Every member must have a GPU, and use one stream
    /// at a time.
    ///
    /// The first such call blocks until the other members make it, unless the members have used
    /// their GPUs together before.
    pub fn on<'s>(&self, stream: &'s Stream) -> Collectives<'s> {
        Collectives { stream: Some(stream), ..self.0.clone() }
    }

    /// Collective. Creates a team of the `size` members `start`, `start + stride` and so on, and
    /// returns `None` on the other PEs: `shmem_team_split_strided`. It waits for this PE's streams.
    #[track_caller]
    pub fn split_strided(&self, start: usize, stride: isize, size: usize) -> Result<Option<Team>> {
        let request = [start as isize, stride, size as isize];
        let team = self.pe.call("split_strided", || self.pe.split_strided(&self.state, request))?;
        Ok(team.map(|team| Self::new(&self.pe, &team)))
    }

    /// Collective. Lays the team out in rows of `width`, and returns this PE's row and column:
    /// `shmem_team_split_2d`. It waits for this PE's streams.
    #[track_caller]
    pub fn split_2d(&self, width: usize) -> Result<(Team, Team)> {
        let width = width.min(self.n_pes()) as isize;
        let lines = self.pe.call("split_2d", || self.pe.split_2d(&self.state, width))?;
        Ok(lines.map(|team| Self::new(&self.pe, &team)).into())
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pes = self.state.members().pes();
        f.debug_struct("Team").field("pes", &pes).field("my_pe", &self.my_pe()).finish()
    }
}
