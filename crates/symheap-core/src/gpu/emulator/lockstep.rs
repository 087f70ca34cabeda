//! Lockstep: the lanes of a warp share one program counter, as on a GPU without independent thread
//! scheduling. A lane that is done with a wait cannot go on while a neighbour is still in it.

use std::cell::{Cell, RefCell};

use symheap_device::abi::emulated::{Divergence, Line, Pause};

/// A polling loop that lanes of a warp have entered.
struct Loop {
    line: Line,
    /// The lanes that are still polling.
    inside: usize,
    /// How often the lanes have left it together.
    exits: u64,
}

#[derive(Default)]
pub struct Warp {
    loops: RefCell<Vec<Loop>>,
    /// Whether a lane is in code that the lanes run one after another.
    is_taken: Cell<bool>,
}

impl Warp {
    /// Returns once the calling lane may pass `point`. It yields by calling `pause`.
    pub fn pass(&self, point: Divergence, pause: impl Fn(Pause)) {
        match point {
            Divergence::BeginsWait(line) => self.with_loop(line, |it| it.inside += 1),
            Divergence::EndsWait(line) => {
                let exits = self.with_loop(line, |it| {
                    it.inside -= 1;
                    it.exits
                });
                let is_over = |it: &mut Loop| {
                    it.exits += u64::from(it.exits == exits && it.inside == 0);
                    it.exits != exits
                };
                // The later lanes have yet to reach the loop.
                pause(Pause::Step);
                while !self.with_loop(line, is_over) {
                    pause(Pause::Stuck);
                }
            }
            Divergence::BeginsTurn => {
                while self.is_taken.replace(true) {
                    pause(Pause::Stuck);
                }
            }
            Divergence::EndsTurn => self.is_taken.set(false),
        }
    }

    fn with_loop<R>(&self, line: Line, work: impl FnOnce(&mut Loop) -> R) -> R {
        let mut loops = self.loops.borrow_mut();
        let i = loops.iter().position(|it| it.line == line).unwrap_or_else(|| {
            loops.push(Loop { line, inside: 0, exits: 0 });
            loops.len() - 1
        });
        work(&mut loops[i])
    }
}
