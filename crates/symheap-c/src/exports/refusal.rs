//! Reports the errors that only Python can detect to a collective's other members.

use std::ffi::c_void;

use symheap_abi::{ByteSlice, SPACE_INVALID, Space, TEAM_INVALID, Team};
use symheap_core::Result;
use symheap_core::ops::Via;
use symheap_core::team::TeamState;
use symheap_device::abi::Call;

use crate::invalid;
use crate::site::Site;
use crate::state::runtime::Runtime;

impl Runtime {
    /// Checks a call's handles. Either may be the `_INVALID` constant.
    fn check_handles(&self, team: Team, space: Space) -> Result<()> {
        self.try_team(team)?;
        if space == SPACE_INVALID { Ok(()) } else { self.space_team(space).map(drop) }
    }

    /// Returns the members of a refused collective. It fails if this PE is not one of them.
    ///
    /// If the handle is not valid, the world team is used. The members of any other team then wait
    /// in vain, which is reported as a deadlock and never gives a wrong result.
    fn members_to_tell(&self, team: Team, space: Space) -> Result<&TeamState> {
        let space = if team == TEAM_INVALID { space } else { SPACE_INVALID };
        match self.check_handles(team, space) {
            Ok(()) => self.allocating_team(team, space).map(|team| &**team),
            Err(_) => Ok(&self.pe.teams.world),
        }
    }
}

/// Fails for a team or a space that was destroyed, or never was one. It is not collective.
pub extern "C" fn check_handles(site: &Site, team: Team, space: Space) {
    site.run_untraced(|runtime| runtime.check_handles(team, space))
}

/// Takes the place of the site's collective, whose arguments were rejected for the reason `why`.
/// With `SHMEM_TEAM_INVALID` its members are the PEs that have `space`.
///
/// # Safety
/// `stream`, if given, is a CUDA stream.
pub unsafe extern "C" fn refuse(
    site: &Site,
    team: Team,
    space: Space,
    why: ByteSlice,
    stream: Option<&*mut c_void>,
) {
    site.run(|runtime| {
        let (pe, team) = (&runtime.pe, runtime.members_to_tell(team, space)?);
        let (call, error) = (site.call(), invalid(why.string()));
        match stream {
            None => Err(pe.refuse(Via::Host(&team.channel), call, error)),
            // Using the stream would open the GPU.
            Some(_) if pe.gpu_if_open().is_none() => {
                Err(pe.refuse_on_stream(team, None, call, error))
            }
            // SAFETY: `stream` is a CUDA stream, as this function requires.
            Some(&stream) => unsafe {
                runtime.collective_on_stream(site, team, stream, |via| {
                    Err(pe.refuse(via, call, error))
                })
            },
        }
    })
}

/// The first step of an array's allocation. It fails on all members unless they have one `dtype`.
pub extern "C" fn agree_on_dtype(site: &Site, team: Team, space: Space, dtype: &[u8; 16]) {
    site.run(|runtime| {
        let team = runtime.allocating_team(team, space)?;
        let mut exchange = team.channel.enter();
        let words: Vec<_> = dtype.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        let all = exchange.compare(Call::Alloc, &words)?.unwrap_or_default();
        let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let [first, other] = [0, other].map(|rank| {
            let name = all[rank].iter().flat_map(|word| word.to_ne_bytes());
            let name: String = name.take_while(|&byte| byte != 0).map(char::from).collect();
            format!("PE {} asks for {name}", team.members().pes()[rank])
        });
        Err(invalid(format!("a symmetric array has one dtype, but {first} and {other}")))
    })
}
