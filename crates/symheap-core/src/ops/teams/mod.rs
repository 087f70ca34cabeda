//! Creating teams: by splitting, by their members alone, and for active sets.

mod active;
mod create;
mod split;
