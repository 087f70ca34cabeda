//! Unpacking a kernel's code, and fitting its PTX to the GPU.

use symheap_device::abi::Image;

use crate::{Error, ErrorKind, Result};

/// A line `a; // sm_90: b;` stands for `b` from sm_90 on.
const ALTERNATIVE: &str = "// sm_90:";

fn unpack(image: &Image, part: usize) -> Result<String> {
    let parts = image.compiled.map_err(|why| {
        let message = format!("the kernel `{}` was not compiled for GPUs: {why}", image.name);
        Error::new(ErrorKind::Unavailable, message)
    })?;
    // The built-in kernel's PTX is not compressed.
    if let Some(text) = str::from_utf8(parts[part]).ok().filter(|text| text.starts_with("//")) {
        return Ok(text.into());
    }
    let bytes = miniz_oxide::inflate::decompress_to_vec(parts[part])
        .map_err(Error::system("unpack a kernel"))?;
    String::from_utf8(bytes).map_err(Error::system("unpack a kernel"))
}

/// The PTX with the alternatives for sm_90 still in it.
pub fn portable_ptx(image: &Image) -> Result<String> {
    unpack(image, 0)
}

/// Whether the kernel's GPU code has a `println!`.
pub fn prints(image: &Image) -> bool {
    portable_ptx(image).is_ok_and(|ptx| ptx.contains("; // prints"))
}

pub(crate) fn llvm_ir(image: &Image) -> Result<String> {
    unpack(image, 1)
}

/// The PTX as it was built, for any GPU, or with the instructions of sm_90.
pub fn ptx(image: &Image, sm_90: bool) -> Result<String> {
    Ok(portable_ptx(image)?.lines().flat_map(|line| [fit(line, sm_90), "\n"]).collect())
}

/// The image to give the driver: NUL-terminated PTX, or a cubin as it is.
pub fn loadable(image: &Image, sm_90: bool) -> Result<Vec<u8>> {
    match image.compiled {
        Ok([cubin, _]) if cubin.starts_with(b"\x7fELF") => Ok(cubin.into()),
        _ => Ok((ptx(image, sm_90)? + "\0").into()),
    }
}

fn fit(line: &str, sm_90: bool) -> &str {
    match (line.split_once(ALTERNATIVE), line.split(' ').next()) {
        (Some((_, new)), _) if sm_90 => new,
        (Some((old, _)), _) => old,
        // One-way fences came with PTX 8.6.
        (_, Some(".version")) if sm_90 => ".version 8.6",
        (_, Some(".target")) if sm_90 => ".target sm_90",
        _ => line,
    }
}
