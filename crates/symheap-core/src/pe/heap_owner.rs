//! What a PE does when one of its heaps shares or releases memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Pe;
use crate::hang::{Role, spawn};
use crate::heap::{Extent, GRANULE, Heap, Owner};
use crate::transport::{Export, REGION, RemoteAddr};

impl Owner for Pe {
    /// A host heap's chunks are left until a transfer needs them, because registering touches every page.
    fn export(&self, heap: &Heap, offsets: &Range<usize>) -> Vec<u64> {
        let export = || {
            let net = self.net.as_ref().filter(|net| net.reaches_gpus && heap.on_device)?;
            let gpu = &self.gpu_if_open().filter(|gpu| gpu.backend.takes_remote_writes())?.backend;
            let (at, bytes) = (heap.segment + offsets.start, offsets.len());
            let gpu = Some((gpu.info().ordinal?, gpu.dma_buf(at..at + bytes)));
            let start = RemoteAddr::new(self.me, true, offsets.start);
            // SAFETY: the heap has the chunk detached before it releases it, and so does leaving the job.
            Some(unsafe { net.export(Export { start, at, bytes, gpu }) })
        };
        export().map(Vec::from).unwrap_or_default()
    }

    fn learn_keys(&self, keys: &[u64]) {
        self.net.iter().for_each(|net| net.learn_keys(keys));
    }

    fn registration_unit(&self, heap: &Heap) -> usize {
        if self.net.is_some() && !heap.on_device { REGION } else { GRANULE }
    }

    fn detach(&self, heap: &Heap, (pe, offsets): &Extent) {
        if !heap.on_device {
            self.unexpose([*pe], &(heap.segment + offsets.start..heap.segment + offsets.end));
        }
        let start = RemoteAddr::new(*pe, heap.on_device, offsets.start);
        self.forget_regions(start..start.plus(offsets.len()));
    }

    fn gpu_falls_idle(&self) -> bool {
        const MOMENT: Duration = Duration::from_millis(250);
        let Some(gpu) = self.gpu_if_open() else { return true };
        let (backend, (done, outcome)) = (Arc::clone(&gpu.backend), std::sync::mpsc::channel());
        spawn("symheap waiter", Role::Helper, move || _ = done.send(backend.finish_all())).is_ok()
            && matches!(outcome.recv_timeout(MOMENT), Ok(Ok(())))
    }
}
