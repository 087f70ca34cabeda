//! Where the program made the call that this thread is in.

use std::backtrace::Backtrace;
use std::ffi::CStr;
use std::sync::OnceLock;

use crate::abi::Locate;

/// Python knows its own lines.
pub static PYTHON: OnceLock<Locate> = OnceLock::new();

pub fn in_python() -> Option<String> {
    let mut text = [0; 256];
    let len = PYTHON.get()?(&mut text);
    (len > 0).then(|| String::from_utf8_lossy(&text[..len]).into())
}

/// The file and the start of the loaded object that holds `at`.
fn object(at: usize) -> Option<(String, usize)> {
    // SAFETY: zeros are a description, which the call fills in with a string of the loader's.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(at as _, &mut info) != 0 && !info.dli_fname.is_null()).then(|| {
            (CStr::from_ptr(info.dli_fname).to_string_lossy().into(), info.dli_fbase as usize)
        })
    }
}

struct Frame<'a> {
    at: usize,
    function: &'a str,
    line: Option<&'a str>,
}

/// The frames of a backtrace in its long form, which is the only way to them in stable Rust.
fn frames(text: &str) -> Vec<Frame<'_>> {
    let mut frames = Vec::<Frame>::new();
    for line in text.lines().map(str::trim) {
        if let (Some(place), Some(frame)) = (line.strip_prefix("at "), frames.last_mut()) {
            // The column goes.
            let is_line =
                |text: &&str| text.rsplit_once(':').is_some_and(|(_, n)| n.parse::<u32>().is_ok());
            frame.line =
                place.rsplit_once(':').map(|(line, _)| line).filter(is_line).or(Some(place));
        } else if let Some((head, function)) = line.split_once(" - ") {
            let at = head.rsplit_once("0x").and_then(|(_, at)| usize::from_str_radix(at, 16).ok());
            frames.extend(at.map(|at| Frame { at, function, line: None }));
        }
    }
    frames
}

/// A line if the program has debugging information, and otherwise what `addr2line` takes.
pub fn in_c() -> Option<String> {
    let text = format!("{:#}", Backtrace::force_capture());
    let (frames, own) = (frames(&text), object(in_c as *const () as usize)?);
    let is_in_library = |frame: &Frame| {
        frame.function.starts_with("symheap_")
            || own.0.contains("libsymheap") && object(frame.at).as_ref() == Some(&own)
    };
    // The headers have inline functions.
    let is_in_header = |frame: &&Frame| {
        ["shmem", "pshmem", "nvshmem"].iter().any(|start| frame.function.starts_with(start))
    };
    let frame = frames[frames.iter().rposition(is_in_library)? + 1..]
        .iter()
        .find(|frame| !is_in_header(frame))?;
    let (file, start) = object(frame.at)?;
    let file = file.rsplit('/').next()?;
    match frame.line {
        // Returning from `main` finalises.
        _ if file.starts_with("libc.so") => None,
        Some(line) => Some(line.trim_start_matches("./").into()),
        None => {
            // The frame has the address behind the call. Only a program at a fixed one starts this low.
            let offset = frame.at - 1 - if start < 1 << 32 { 0 } else { start };
            let function = Some(frame.function).filter(|name| !name.starts_with('<'));
            Some(format!(
                "{file}+{offset:#x}{}",
                function.map_or(String::new(), |name| format!(" in {name}"))
            ))
        }
    }
}
