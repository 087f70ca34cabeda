//! Finds the line of the program that made the current call, for hang reports.

use std::ffi::CStr;
use std::sync::OnceLock;

use symheap_abi::Locate;

/// The Python module's function that finds the current line.
pub static PYTHON: OnceLock<Locate> = OnceLock::new();

pub fn in_python() -> Option<String> {
    let mut text = [0; 256];
    let len = PYTHON.get()?(&mut text);
    (len > 0).then(|| String::from_utf8_lossy(&text[..len]).into())
}

/// Returns the file name and the base address of the loaded object that contains `at`.
fn object(at: usize) -> Option<(String, usize)> {
    // SAFETY: all zeros is a valid `Dl_info`, and on success `dli_fname` is null or a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(at as _, &mut info) != 0 && !info.dli_fname.is_null()).then(|| {
            (CStr::from_ptr(info.dli_fname).to_string_lossy().into(), info.dli_fbase as usize)
        })
    }
}

/// One function of a backtrace. Inlined functions share the address of their caller's frame.
struct Frame {
    /// The return address.
    at: usize,
    function: Option<String>,
    /// Its `file:line`.
    line: Option<String>,
}

/// Returns this thread's frames, innermost first.
fn frames() -> Vec<Frame> {
    let mut frames = Vec::new();
    for frame in backtrace::Backtrace::new().frames() {
        let at = frame.ip() as usize;
        frames.extend(frame.symbols().iter().map(|symbol| {
            let line = symbol.filename().zip(symbol.lineno());
            let line = line.map(|(file, line)| format!("{}:{line}", file.display()));
            Frame { at, function: symbol.name().map(|name| name.to_string()), line }
        }));
        if frame.symbols().is_empty() {
            frames.push(Frame { at, function: None, line: None });
        }
    }
    frames
}

/// Finds the C caller of the library. Returns its `file:line` if the program has debugging
/// information, and otherwise an offset for `addr2line`.
pub fn in_c() -> Option<String> {
    let (frames, own) = (frames(), object(in_c as *const () as usize)?);
    let has_prefix = |frame: &Frame, prefix| {
        frame.function.as_ref().is_some_and(|name| name.starts_with(prefix))
    };
    let is_in_library = |frame: &Frame| {
        has_prefix(frame, "symheap_")
            || own.0.contains("libsymheap") && object(frame.at).as_ref() == Some(&own)
    };
    // The headers' inline functions are compiled into the program, but are not its own code.
    let is_in_header = |frame: &Frame| {
        ["shmem", "pshmem", "nvshmem"].into_iter().any(|prefix| has_prefix(frame, prefix))
    };
    let callers = &frames[frames.iter().rposition(is_in_library)? + 1..];
    let frame = callers.iter().find(|frame| !is_in_header(frame))?;
    let (file, start) = object(frame.at)?;
    let file = file.rsplit('/').next()?;
    match &frame.line {
        // The caller is libc when a return from `main` finalises the PE.
        _ if file.starts_with("libc.so") => None,
        Some(line) => Some(line.trim_start_matches("./").into()),
        None => {
            // The call is just before the return address. Only a non-PIE program is loaded below
            // 4 GiB, and `addr2line` takes its addresses as they are.
            let offset = frame.at - 1 - if start < 1 << 32 { 0 } else { start };
            let function = frame.function.as_ref().map(|name| format!(" in {name}"));
            Some(format!("{file}+{offset:#x}{}", function.unwrap_or_default()))
        }
    }
}
