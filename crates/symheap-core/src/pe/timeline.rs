//! A GPU's part of a trace: when its streams ran symheap's launches, and the bytes that its kernels
//! moved.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use symheap_device::abi::{self, MAX_PES};

use super::DeviceState;
use crate::base::system::now;
use crate::gpu::{Queue, QueueEvent};
use crate::job::trace::{Flow, Tracer};
use crate::{Result, lock};

/// Finished launches are collected whenever this many more are pending.
const MOST_PENDING: usize = 256;

pub struct Timeline {
    tracer: Arc<Tracer>,
    state: Mutex<State>,
}

struct State {
    origin: Origin,
    /// The identity of each queue, in the order of first use.
    queues: Vec<usize>,
    pending: Vec<Launch>,
}

/// One instant on both the GPU's clock and the host's. A GPU reports the time between two events as
/// an `f32`, which after an hour has a resolution of a quarter of a millisecond. So the origin
/// moves forward as the job runs.
struct Origin(Box<dyn QueueEvent>, u64);

impl Origin {
    /// Within this distance, an `f32` is finer than the GPU's clock.
    const REACH: Duration = Duration::from_millis(250);

    /// The host's time of `event`, which has passed. An event of another stream may precede the
    /// origin.
    fn time_of(&mut self, event: Box<dyn QueueEvent>) -> Option<u64> {
        let (after, before) = (event.since(&*self.0).ok()??, self.0.since(&*event).ok()??);
        let time = (self.1 + after.as_nanos() as u64).saturating_sub(before.as_nanos() as u64);
        if after.max(before) > Self::REACH {
            *self = Self(event, time);
        }
        Some(time)
    }
}

/// A launch's stream number, its name, and its start and end events.
type Launch = (u32, String, [Box<dyn QueueEvent>; 2]);

fn identity(queue: &dyn Queue) -> usize {
    queue.raw().map_or(std::ptr::from_ref(queue).addr(), |raw| raw.addr())
}

impl Timeline {
    /// Starts a timeline. The queue `main` is idle.
    pub fn new(tracer: &Arc<Tracer>, main: &dyn Queue) -> Result<Self> {
        let event = main.record_event()?;
        main.finish()?;
        let (origin, queues) = (Origin(event, now()), vec![identity(main)]);
        let state = Mutex::new(State { origin, queues, pending: Vec::new() });
        Ok(Self { tracer: Arc::clone(tracer), state })
    }

    /// Moves finished launches to the trace. One whose time cannot be read is dropped without an
    /// error.
    pub fn collect(&self) {
        let State { origin, pending, .. } = &mut *lock(&self.state);
        for (stream, name, [start, end]) in std::mem::take(pending) {
            match end.since(&*start) {
                Ok(Some(taken)) => {
                    if let Some(began) = origin.time_of(start) {
                        self.tracer.record(stream, &name, [began, began + taken.as_nanos() as u64]);
                    }
                }
                Ok(None) => pending.push((stream, name, [start, end])),
                Err(_) => {}
            }
        }
    }
}

impl DeviceState {
    /// Calls `launch`, which queues work. In a traced job, the work is timed and recorded under
    /// `name`.
    #[inline]
    pub fn timed(
        &self,
        queue: &dyn Queue,
        name: impl FnOnce() -> String,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Captured work runs later, in a graph, where it cannot be timed.
        let Some(timeline) =
            self.timeline.as_ref().filter(|_| matches!(queue.is_capturing(), Ok(false)))
        else {
            return launch();
        };
        let start = queue.record_event()?;
        launch()?;
        let (events, mut state) = ([start, queue.record_event()?], lock(&timeline.state));
        let known = state.queues.iter().position(|&known| known == identity(queue));
        let stream = known.unwrap_or_else(|| {
            state.queues.push(identity(queue));
            state.queues.len() - 1
        });
        state.pending.push((stream as u32, name(), events));
        let is_full = state.pending.len() % MOST_PENDING == 0;
        drop(state);
        if is_full {
            timeline.collect();
        }
        Ok(())
    }

    /// Completes this GPU's part of the trace. Its streams are idle, and `local_pes` gives the PE
    /// of each local rank.
    pub(crate) fn finish_trace(&self, local_pes: &[usize]) -> Result<()> {
        let Some(timeline) = &self.timeline else { return Ok(()) };
        timeline.collect();
        let (mut counts, queue) = ([[0u64; MAX_PES]; 2], self.streams.main());
        // SAFETY: the control block has these counters, and the copy is waited for.
        unsafe {
            queue.copy(
                counts.as_mut_ptr() as usize,
                self.heap.segment + abi::TRAFFIC,
                size_of_val(&counts),
            )
        }?;
        queue.finish()?;
        for (flow, counts) in [Flow::Sent, Flow::Fetched].into_iter().zip(counts) {
            local_pes
                .iter()
                .zip(counts)
                .for_each(|(&pe, bytes)| timeline.tracer.count_aside(flow, pe, bytes));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::own;

    /// Nanoseconds, whose differences are rounded as the driver's are.
    struct Rounded(u64);

    impl QueueEvent for Rounded {
        fn since(&self, earlier: &dyn QueueEvent) -> Result<Option<Duration>> {
            let milliseconds = (self.0.saturating_sub(own::<Self>(earlier).0) as f64 / 1e6) as f32;
            Ok(Some(Duration::from_secs_f64(f64::from(milliseconds) / 1e3)))
        }
    }

    #[test]
    fn launches_stay_apart_after_a_day() {
        const DAY: u64 = 86_400_000_000_000;
        let mut origin = Origin(Box::new(Rounded(0)), 7);
        let first = origin.time_of(Box::new(Rounded(DAY))).unwrap();
        assert!(first.abs_diff(DAY) < 10_000_000);
        for later in [3_000, -5_000, 200_000_000, 400_001_000, 400_002_000] {
            let time = origin.time_of(Box::new(Rounded(DAY.strict_add_signed(later)))).unwrap();
            assert!(time.abs_diff(first.strict_add_signed(later)) < 50, "{later}");
        }
    }
}
