//! The queues of one PE.

use std::sync::{Arc, Mutex, OnceLock};

use symheap_device::abi::MAX_STREAMS;

use crate::gpu::{Backend, Queue};
use crate::{Result, ensure, lock};

/// A PE's queues. The queue of a dropped stream is kept for the next one, because destroying and
/// creating queues could put two on the same connection to the GPU.
pub struct Streams {
    /// The queue of the default stream.
    pub main: Arc<dyn Queue>,
    /// The streams numbered 1 and up.
    others: Mutex<Vec<Entry>>,
    /// The queue for transfers that must not wait for kernels.
    transfers: Mutex<Option<Arc<dyn Queue>>>,
    /// The queue for additions from other nodes, whose launch may wait for a free multiprocessor.
    pub(super) additions: OnceLock<Arc<dyn Queue>>,
}

enum Entry {
    InUse(Arc<dyn Queue>),
    Spare(Arc<dyn Queue>),
    Vacant,
}

impl Streams {
    pub(super) fn new(gpu: &dyn Backend) -> Result<Self> {
        Ok(Self {
            main: gpu.create_queue()?,
            others: Mutex::default(),
            transfers: Mutex::default(),
            additions: OnceLock::new(),
        })
    }

    /// The queue of the default stream.
    #[inline]
    pub fn main(&self) -> &dyn Queue {
        &*self.main
    }

    /// The queues that may hold kernels.
    pub fn all(&self) -> Vec<Arc<dyn Queue>> {
        let others = lock(&self.others);
        let others = others.iter().filter_map(|entry| match entry {
            Entry::InUse(queue) | Entry::Spare(queue) => Some(queue),
            Entry::Vacant => None,
        });
        [&self.main].into_iter().chain(others).cloned().collect()
    }

    /// The queue for transfers that must not wait for kernels. It is created on first use.
    pub fn transfers(&self, gpu: &dyn Backend) -> Result<Arc<dyn Queue>> {
        let mut transfers = lock(&self.transfers);
        let queue = transfers.take().map_or_else(|| gpu.create_queue(), Ok)?;
        Ok(Arc::clone(transfers.insert(queue)))
    }

    /// The queue for additions from other nodes, if the GPU had one to spare.
    pub(crate) fn additions(&self) -> Option<&dyn Queue> {
        self.additions.get().map(|queue| &**queue)
    }

    /// Returns the number and the queue for a new stream: a spare one if `reuse` allows, or else
    /// one from `create`.
    pub fn take(
        &self,
        reuse: bool,
        create: impl FnOnce() -> Result<Arc<dyn Queue>>,
    ) -> Result<(usize, Arc<dyn Queue>)> {
        let mut others = lock(&self.others);
        let spare = others.iter().enumerate().find_map(|(i, entry)| match entry {
            Entry::Spare(queue) if reuse => Some((i, Arc::clone(queue))),
            _ => None,
        });
        let (i, queue) = match spare {
            Some(spare) => spare,
            None => {
                let i = others
                    .iter()
                    .position(|entry| matches!(entry, Entry::Vacant))
                    .unwrap_or(others.len());
                ensure!(
                    i + 1 < MAX_STREAMS,
                    Limit,
                    "too many streams: a PE can have {MAX_STREAMS}"
                );
                (i, create()?)
            }
        };
        if i == others.len() {
            others.push(Entry::Vacant);
        }
        others[i] = Entry::InUse(Arc::clone(&queue));
        Ok((i + 1, queue))
    }

    /// Ends the use of stream `number`, whose queue is kept unless it was `adopted`.
    pub fn give_up(&self, number: usize, queue: &Arc<dyn Queue>, adopted: bool) {
        lock(&self.others)[number - 1] =
            if adopted { Entry::Vacant } else { Entry::Spare(Arc::clone(queue)) };
    }
}
