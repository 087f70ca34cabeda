//! Registering the program's own GPU allocations as symmetric buffers.

use symheap_device::abi::Call;

use crate::base::Bytes;
use crate::heap::{Block, GRANULE};
use crate::pe::Pe;
use crate::{Error, ErrorKind, Result, ensure};

impl Pe {
    /// Collective over the PEs that have a GPU. Maps each PE's allocation of `bytes` at `from` into
    /// the device heap, at `wanted` if that is free, and returns the symmetric address.
    pub fn borrow(&self, from: usize, bytes: usize, wanted: usize) -> Result<usize> {
        let team = self.device_team()?;
        let heap = &self.link(team, Call::Borrow)?.heap;
        let mut exchange = team.channel.enter();
        let ready = self.complete_all().and_then(|()| {
            ensure!(
                bytes > 0 && bytes.is_multiple_of(GRANULE),
                Invalid,
                "a registered buffer's size is a multiple of {}, and {bytes} is not",
                Bytes(GRANULE as u128)
            );
            Ok(())
        });
        exchange.agree(Call::Borrow, ready)?;
        let at = heap.borrow(&mut exchange, from, bytes, wanted)?;
        self.publish_allocation_table().map(|()| at)
    }

    /// Collective over the PEs that have a GPU. Unmaps the `bytes` at `at` that
    /// [`borrow`](Self::borrow) returned.
    pub fn give_back(&self, at: usize, bytes: usize) -> Result<()> {
        let team = self.device_team()?;
        let heap = &self.link(team, Call::Return)?.heap;
        let is_borrowed = |block: Block| block.is_borrowed() && block.addresses == (at..at + bytes);
        let found = heap.block_at(at).is_some_and(is_borrowed).then_some(()).ok_or_else(|| {
            let message = format!("no buffer of {bytes} bytes was made symmetric at {at:#x}");
            Error::new(ErrorKind::Invalid, message)
        });
        team.channel.enter().agree(Call::Return, found)?;
        self.free(team, heap, at)
    }
}
