//! Creating teams: by splitting, and for active sets.

mod active;
mod split;
