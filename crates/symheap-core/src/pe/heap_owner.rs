//! What a PE does when one of its heaps releases memory.

use std::sync::Arc;
use std::time::Duration;

use super::Pe;
use crate::hang::{Role, spawn};
use crate::heap::{Extent, GRANULE, Heap, Owner};
use crate::transport::{REGION, RemoteAddr};

impl Owner for Pe {
    fn registration_unit(&self, heap: &Heap) -> usize {
        let registers = self.net.as_ref().is_some_and(|net| net.reaches_gpus || !heap.on_device);
        if registers { REGION } else { GRANULE }
    }

    fn detach(&self, heap: &Heap, (pe, offsets): &Extent) {
        if !heap.on_device {
            self.unexpose([*pe], &(heap.segment + offsets.start..heap.segment + offsets.end));
        }
        if let Some(net) = &self.net {
            net.forget_regions_in(
                RemoteAddr::new(*pe, heap.on_device, offsets.start),
                offsets.len(),
            );
        }
    }

    fn gpu_falls_idle(&self) -> bool {
        const MOMENT: Duration = Duration::from_millis(250);
        let Some(gpu) = self.gpu_if_open() else { return true };
        let (backend, (done, outcome)) = (Arc::clone(&gpu.backend), std::sync::mpsc::channel());
        spawn("symheap waiter", Role::Helper, move || _ = done.send(backend.finish_all())).is_ok()
            && matches!(outcome.recv_timeout(MOMENT), Ok(Ok(())))
    }
}
