//! The size of the PEs' segments. It is smaller where address space or the size of a file is limited,
//! as under `ulimit`, Valgrind or ThreadSanitizer.

use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

use super::mapping::file_bytes;
use super::{HOST_WINDOW, Job, Mapping, WINDOW_BYTES};
use crate::base::Bytes;
use crate::{Result, ensure};

/// Room for the largest GPUs.
const LARGEST: usize = 512 << 30;
const SMALLEST: usize = 64 << 20;

impl Job {
    /// Sets the segments' size, unless another process of the node has.
    pub(crate) fn size_segments(&self) -> Result<()> {
        let shared = &self.header().shift;
        if shared.load(Relaxed) == 0 {
            let _ = shared.compare_exchange(0, self.largest_segment()?.ilog2(), Relaxed, Relaxed);
        }
        self.shift.store(shared.load(Relaxed), Relaxed);
        Ok(())
    }

    fn largest_segment(&self) -> Result<usize> {
        // The fullest node decides, so that all nodes get the same size under the same limits.
        let mut counts = vec![0; self.pes()];
        (0..self.pes()).for_each(|pe| counts[self.node_of(pe)] += 1);
        let pes = counts.into_iter().max().unwrap_or(1);
        let in_file = file_bytes(self.file()).saturating_sub(HOST_WINDOW);
        let limit = getrlimit(Resource::As).current.map(|bytes| bytes as usize);
        let (needed, space) = (pes * SMALLEST, limit.unwrap_or(usize::MAX));
        let [needs, in_all] = [needed, needed + HOST_WINDOW].map(|bytes| Bytes(bytes as u128));
        ensure!(
            in_file >= needed,
            Limit,
            "{pes} PEs need a sparse file of {in_all}, which `ulimit -f` does not allow"
        );
        ensure!(
            space > needed,
            Limit,
            "{pes} PEs need {needs} of address space, which `ulimit -v` does not allow"
        );

        // Half of the address space stays for the program, or for the device window.
        let window = WINDOW_BYTES.min(in_file).min(space / 2);
        let mut segment = 1 << (window / pes).clamp(SMALLEST, LARGEST).ilog2();
        let fits = |segment: usize| {
            let reserve = || Mapping::inaccessible(pes * segment, Self::alignment_of(segment));
            reserve().is_ok_and(|_first| limit.is_some() || reserve().is_ok())
        };
        while segment > SMALLEST && !fits(segment) {
            segment /= 2;
        }
        Ok(segment)
    }

    /// The alignment of segments of this size.
    pub(super) fn alignment_of(segment: usize) -> usize {
        segment.min(symheap_device::abi::SEGMENT_ALIGN)
    }

    /// Fails if the segments are too small for a GPU's control block, or for its buffers between nodes.
    pub(crate) fn check_room_for_gpu(&self) -> Result<()> {
        let (has, needs) =
            (1 << self.segment_shift(), if self.is_multi_node() { 64 << 30 } else { 4 << 30 });
        let [shown, needed] = [has, needs].map(Bytes);
        ensure!(
            has >= needs,
            Limit,
            "a GPU needs {needed} of address space for each PE, and `ulimit -v`, `ulimit -f` or a sanitizer leaves {shown}"
        );
        Ok(())
    }
}
