//! Faults that the tests plant in the library, to show that the race detector and lockstep find them.
//!
//! A mutation changes only how the emulator sees the code. No setting turns one on.

use std::sync::OnceLock;

use symheap_device::abi::emulated::{Instruction, Operation, Scope};

/// A fault in the device library.
#[derive(Clone, Copy, Debug)]
pub enum Mutation {
    /// The instructions of one kind on one line are weaker.
    Weaken {
        /// The end of the file's path. In a function that tracks its caller, it is the caller's file.
        file: &'static str,
        /// The line in that file.
        line: u32,
        /// The kind of instruction.
        instruction: Instruction,
        /// The scope to narrow them to. With none, they neither acquire nor release.
        scope: Option<Scope>,
    },
    /// The library's known race is not excused.
    Unexcuse,
}

static MUTATION: OnceLock<Mutation> = OnceLock::new();

impl Mutation {
    /// Applies it to all later launches of this process.
    ///
    /// # Panics
    /// If the process has a mutation already.
    pub fn install(self) {
        MUTATION.set(self).expect("a process has one mutation");
    }
}

#[inline]
pub fn weaken(operation: Operation) -> Operation {
    let Some(&Mutation::Weaken { file, line, instruction, scope }) = MUTATION.get() else {
        return operation;
    };
    let is_on_line = operation.line.line() == line && operation.line.file().ends_with(file);
    match scope {
        _ if !is_on_line || operation.instruction != instruction => operation,
        Some(scope) => Operation { scope, ..operation },
        None => Operation { acquires: false, releases: false, ..operation },
    }
}

pub fn unexcuses() -> bool {
    matches!(MUTATION.get(), Some(Mutation::Unexcuse))
}
