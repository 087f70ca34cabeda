//! Tests of everything above the [`Transport`](super::Transport) trait, on one thread, over an
//! implementation of it in memory.

mod calls;
mod in_memory;
mod protocol;
mod wire;
