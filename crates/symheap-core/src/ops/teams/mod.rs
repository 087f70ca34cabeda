//! Creating teams: by splitting, for active sets, and the predefined ones.

mod active;
mod predefined;
mod split;

pub use predefined::{Predefined, predefined_at};
