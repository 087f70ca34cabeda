//! The memory that a heap starts with.

use std::ops::Range;

use super::{Backing, GRANULE};
use crate::error::{Bytes, ensure};
use crate::{Error, Result};

/// Gets the `bytes` that the environment guarantees of a heap at `offsets`.
pub fn reserve(
    backing: &dyn Backing,
    offsets: &Range<usize>,
    bytes: usize,
    sharers: usize,
    name: &str,
) -> Result<()> {
    let acquire = || {
        ensure!(
            bytes <= offsets.len(),
            OutOfMemory,
            "a PE's heap ends at {}",
            Bytes(offsets.len() as u128)
        );
        backing.acquire((offsets.start + bytes).next_multiple_of(GRANULE), sharers)
    };
    acquire().map_err(|cause| {
        let variable = if name == "host" {
            "SHMEM_SYMMETRIC_SIZE"
        } else {
            "SHMEM_DEVICE_SYMMETRIC_SIZE or SHMEM_SYMMETRIC_SIZE"
        };
        let message = format!(
            "the {name} heap cannot start with {} (see {variable}): {}",
            Bytes(bytes as u128),
            cause.message()
        );
        Error::new(cause.kind(), message)
    })
}
