//! A member that rejects its arguments still takes part in the collective. Otherwise its next call
//! would pair with the one that the other members are in, and all would get a wrong result.

use symheap_device::abi::Call;

use super::{StreamCall, Via};
use crate::Error;
use crate::gpu::Queue;
use crate::pe::Pe;
use crate::team::TeamState;

impl Pe {
    /// Takes the place of this member's `call`, and makes it fail on the other members too. Returns the
    /// error to report, which is that of the first member that refuses.
    #[cold]
    pub fn refuse(&self, via: Via, call: Call, error: Error) -> Error {
        match via {
            Via::Host(channel) => channel.enter().refuse(call, &error),
            Via::Stream(team, queue) => self.refuse_on_stream(team, Some(queue), call, error),
        }
    }

    /// Refuses a stream collective. `queue` is `None` if the stream itself is the invalid argument.
    ///
    /// The other members' calls may have returned already. So this queues a step that matches only
    /// their refusals: if all members refuse, nothing happens, and otherwise the job ends.
    #[cold]
    pub fn refuse_on_stream(
        &self,
        team: &TeamState,
        queue: Option<&dyn Queue>,
        call: Call,
        error: Error,
    ) -> Error {
        match self.linked(team) {
            Ok(Some(gpu)) => {
                let (queue, signature) = (queue.unwrap_or(gpu.main_queue()), Call::Refused.into());
                StreamCall { pe: self, team, queue, signature }.step().err().unwrap_or(error)
            }
            // The team's first stream collective begins with a step on the host.
            Ok(None) => team.channel.enter().refuse(call, &error),
            // A member has no GPU, so the call fails on each of them.
            Err(_) => error,
        }
    }
}
