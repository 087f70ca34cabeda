//! Completing all of a PE's work ahead of a collective step.

use symheap_device::abi::Call;

use crate::Result;
use crate::pe::Pe;
use crate::team::Exchange;

impl Pe {
    /// Completes this PE's transfers and streams, and then waits for the other members.
    pub fn settle(&self, exchange: &mut Exchange, call: Call) -> Result<()> {
        exchange.agree(call, self.complete_all())
    }

    /// Completes this PE's transfers and streams, ahead of a step that tells the others so.
    #[inline]
    pub(crate) fn complete_all(&self) -> Result<()> {
        self.complete()?;
        self.gpu_if_open().map_or(Ok(()), |_| self.synchronize())
    }
}
