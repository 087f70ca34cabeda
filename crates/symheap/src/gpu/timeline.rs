//! A GPU's part of a trace: when its streams ran what symheap gave them, and its kernels' traffic.

use std::sync::{Arc, Mutex};

use symheap_device::abi::{self, MAX_PES};

use super::{GpuSide, Mark, Queue};
use crate::trace::{Flow, Tracer};
use crate::watch::now;
use crate::{Result, lock};

/// Launches whose times are not read yet, above which the next reads some.
const MOST_PENDING: usize = 256;

pub struct Timeline {
    tracer: Arc<Tracer>,
    /// One moment on the GPU's clock and on the host's.
    origin: (Box<dyn Mark>, u64),
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What tells the queues apart, in the order of their first use.
    queues: Vec<usize>,
    pending: Vec<Launch>,
}

/// Its stream's number, its name, and its start and end.
type Launch = (u32, String, [Box<dyn Mark>; 2]);

fn identity(queue: &dyn Queue) -> usize {
    queue.raw().map_or(std::ptr::from_ref(queue).addr(), |raw| raw.addr())
}

impl Timeline {
    /// `main` is idle.
    pub fn new(tracer: &Arc<Tracer>, main: &dyn Queue) -> Result<Self> {
        let mark = main.mark()?;
        main.finish()?;
        let state = Mutex::new(State { queues: vec![identity(main)], ..State::default() });
        Ok(Self { tracer: Arc::clone(tracer), origin: (mark, now()), state })
    }

    /// Moves the launches that have finished to the trace. One with no time is not worth an error.
    pub fn collect(&self) {
        let (pending, (origin, time)) = (&mut lock(&self.state).pending, &self.origin);
        for launch in std::mem::take(pending) {
            let (stream, name, [start, end]) = &launch;
            match (end.since(&**start), start.since(&**origin)) {
                (Ok(Some(taken)), Ok(Some(began))) => {
                    let began = time + began.as_nanos() as u64;
                    self.tracer.record(*stream, name, [began, began + taken.as_nanos() as u64]);
                }
                (Ok(_), Ok(_)) => pending.push(launch),
                _ => {}
            }
        }
    }
}

impl GpuSide {
    /// Has `launch` queue work, which a trace shows under `name`.
    #[inline]
    pub(crate) fn timed(
        &self,
        queue: &dyn Queue,
        name: impl FnOnce() -> String,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // A graph runs later, and unseen.
        let Some(timeline) =
            self.timeline.as_ref().filter(|_| matches!(queue.is_capturing(), Ok(false)))
        else {
            return launch();
        };
        let start = queue.mark()?;
        launch()?;
        let (marks, mut state) = ([start, queue.mark()?], lock(&timeline.state));
        let known = state.queues.iter().position(|&known| known == identity(queue));
        let stream = known.unwrap_or_else(|| {
            state.queues.push(identity(queue));
            state.queues.len() - 1
        });
        state.pending.push((stream as u32, name(), marks));
        let is_full = state.pending.len() % MOST_PENDING == 0;
        drop(state);
        if is_full {
            timeline.collect();
        }
        Ok(())
    }

    /// Completes this GPU's part of the trace. Its streams are idle, and `here` has each slot's PE.
    pub(crate) fn finish_trace(&self, here: &[usize]) -> Result<()> {
        let Some(timeline) = &self.timeline else { return Ok(()) };
        timeline.collect();
        let (mut counts, queue) = ([[0u64; MAX_PES]; 2], self.streams.main());
        // SAFETY: the control block has these counters, and the copy is waited for.
        unsafe {
            queue.copy(
                counts.as_mut_ptr() as usize,
                self.heap.slot + abi::TRAFFIC,
                size_of_val(&counts),
            )
        }?;
        queue.finish()?;
        for (flow, counts) in [Flow::Sent, Flow::Fetched].into_iter().zip(counts) {
            here.iter()
                .zip(counts)
                .for_each(|(&pe, bytes)| timeline.tracer.count_aside(flow, pe, bytes));
        }
        Ok(())
    }
}
