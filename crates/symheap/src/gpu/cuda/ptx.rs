//! Fitting a kernel's PTX to the GPU.

use symheap_device::abi::Image;

use crate::{Error, ErrorKind, Result};

/// A line `a; // sm_90: b;` stands for `b` from sm_90 on.
const ALTERNATIVE: &str = "// sm_90:";

/// The PTX of `image`: as it was built, for any GPU, or with the instructions of sm_90.
pub fn of(image: &Image, sm_90: bool) -> Result<String> {
    let (ptx, _) = image.compiled.map_err(|why| {
        Error::new(
            ErrorKind::Unavailable,
            format!("the kernel `{}` was not compiled for GPUs: {why}", image.name),
        )
    })?;
    let fit = |line: &'static str| match (line.split_once(ALTERNATIVE), line.split(' ').next()) {
        (Some((old, new)), _) => {
            if sm_90 {
                new
            } else {
                old
            }
        }
        // One-way fences came with PTX 8.6.
        (_, Some(".version")) if sm_90 => ".version 8.6",
        (_, Some(".target")) if sm_90 => ".target sm_90",
        _ => line,
    };
    Ok(ptx.lines().flat_map(|line| [fit(line), "\n"]).collect())
}
