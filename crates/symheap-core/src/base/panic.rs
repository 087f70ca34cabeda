//! Catching a PE's panic together with its line.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use symheap_device::abi::emulated;

/// Where a panic came from, and its message.
#[derive(Default)]
pub struct Panic {
    /// The file and line.
    pub site: String,
    /// The panic's payload, if that is a string.
    pub message: String,
}

thread_local! {
    static LATEST: RefCell<Option<Panic>> = const { RefCell::new(None) };
}

/// Installs a panic hook that remembers each thread's latest panic. The program's own hook still
/// runs, except for an emulated kernel, whose panic is reported as a GPU's would be.
pub fn install_hook() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let site = info
                .location()
                .map_or_else(String::new, |at| format!("{}:{}", at.file(), at.line()));
            let panic = Panic { site, message: info.payload_as_str().unwrap_or("").into() };
            let _ = LATEST.try_with(|latest| latest.replace(Some(panic)));
            if cfg!(panic = "abort") || emulated::try_current(|_| ()).is_none() {
                earlier(info);
            }
        }));
    });
}

/// Takes this thread's latest panic.
pub fn latest() -> Panic {
    LATEST.take().unwrap_or_else(|| Panic { site: "an unknown line".into(), ..Panic::default() })
}

/// Runs `f`, and returns its panic if it has one. [`install_hook`] must have been called.
pub fn catch<R>(f: impl FnOnce() -> R) -> Result<R, Panic> {
    panic::catch_unwind(AssertUnwindSafe(f)).map_err(|_| latest())
}
