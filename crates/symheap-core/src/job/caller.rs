//! Which call of the program the calling thread is in.

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;

/// One call, in any language.
pub trait Caller {
    /// As the program spells it.
    fn name(&self) -> &str;
    /// Where the program made it. It is asked for on the call's thread, and may take a while.
    fn site(&self) -> Option<String>;
}

/// A call from Rust.
pub struct Rust(pub &'static str, pub &'static Location<'static>);

impl Caller for Rust {
    fn name(&self) -> &str {
        self.0
    }

    fn site(&self) -> Option<String> {
        Some(format!("{}:{}", self.1.file(), self.1.line()))
    }
}

/// What a PE does with no call of the program.
pub struct Implicit(pub &'static str);

impl Caller for Implicit {
    fn name(&self) -> &str {
        self.0
    }

    fn site(&self) -> Option<String> {
        None
    }
}

thread_local! {
    static CURRENT: Cell<Option<*const dyn Caller>> = const { Cell::new(None) };
}

/// The thread is in the call until this is dropped.
struct Inside<'a> {
    current: *const Cell<Option<*const dyn Caller>>,
    outer: Option<*const dyn Caller>,
    caller: PhantomData<&'a ()>,
}

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this thread's variable, which has no destructor.
        unsafe { &*self.current }.set(self.outer);
    }
}

/// Does `work` as a part of `caller`'s call.
#[inline(always)]
pub fn within<T>(caller: &(dyn Caller + 'static), work: impl FnOnce() -> T) -> T {
    // In a shared library, finding the variable is a call.
    let _inside = CURRENT.with(|current| Inside {
        current,
        outer: current.replace(Some(caller)),
        caller: PhantomData,
    });
    work()
}

/// The thread's call, with its site if that is `wanted` and known. Outside a call it is empty.
pub fn describe(wanted: bool) -> String {
    // SAFETY: `within` borrows the caller for as long as it is current.
    let Some(caller) = CURRENT.get().map(|caller| unsafe { &*caller }) else {
        return String::new();
    };
    match wanted.then(|| caller.site()).flatten() {
        Some(site) => format!("{} at {site}", caller.name()),
        None => caller.name().into(),
    }
}
