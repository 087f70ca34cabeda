//! Ending a job early, and saying why.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering};

use symheap_device::abi::{
    ABORT_BY_CONTEXT, ABORT_BY_KERNEL, ABORT_PE_BITS, Call, Fault, Report, Text,
};

use super::Job;
use crate::{Error, ErrorKind, Result};

/// Why a job ended early.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The PE that ended it.
    pub pe: usize,
    /// What happened there.
    pub message: String,
    /// The job's exit status.
    pub status: i32,
    /// Whether it was asked for, by `global_exit`.
    pub on_purpose: bool,
}

impl Failure {
    /// A failure of `pe` that gives the job status 1.
    pub fn new(pe: usize, message: impl Into<String>) -> Self {
        Self { pe, message: message.into(), status: 1, on_purpose: false }
    }

    /// A call of `global_exit`.
    pub fn exit(pe: usize, status: i32) -> Self {
        Self { pe, message: format!("called global_exit({status})"), status, on_purpose: true }
    }

    /// As the error that the other PEs get.
    pub fn error(&self) -> Error {
        Error::new(ErrorKind::Aborted, &self.message).on(self.pe)
    }
}

/// A [`Failure`] in shared memory. Whoever claims it writes it, and then sets the abort word.
#[repr(C)]
pub(super) struct Note {
    claimed: AtomicBool,
    body: UnsafeCell<NoteBody>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NoteBody {
    status: i32,
    on_purpose: bool,
    len: usize,
    text: [u8; 1024],
}

impl Job {
    /// Ends the job, unless it has ended already. Returns the error of whichever cause came first.
    pub fn abort(&self, failure: Failure) -> Error {
        let note = &self.header().records[failure.pe].note;
        if !note.claimed.swap(true, Ordering::Relaxed) {
            let mut body = NoteBody {
                status: failure.status,
                on_purpose: failure.on_purpose,
                len: 0,
                text: [0; _],
            };
            body.len = failure.message.floor_char_boundary(body.text.len());
            body.text[..body.len].copy_from_slice(&failure.message.as_bytes()[..body.len]);
            // SAFETY: we hold the claim, and nobody reads the note before the abort word names it.
            unsafe { note.body.get().write(body) };
            let _ = self.header().abort.compare_exchange(
                0,
                failure.pe as u32 + 1,
                Ordering::Release,
                Ordering::Relaxed,
            );
        }
        self.failure().unwrap_or(failure).error()
    }

    /// Ends the job because of `error`, which names its PE.
    pub fn abort_for(&self, error: &Error) -> Error {
        self.abort(Failure::new(error.pe().unwrap_or(0), error.message()))
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.header().abort.load(Ordering::Acquire) != 0
    }

    /// Why the job has ended, if it has.
    pub fn failure(&self) -> Option<Failure> {
        let word = self.header().abort.load(Ordering::Acquire);
        let pe = (word % (1 << ABORT_PE_BITS)).checked_sub(1)? as usize;
        if word & ABORT_BY_CONTEXT != 0 {
            let number = (word - ABORT_BY_CONTEXT) >> ABORT_PE_BITS;
            let more =
                if number + 1 == ABORT_BY_CONTEXT >> ABORT_PE_BITS { " or more" } else { "" };
            let message = format!(
                "a kernel failed: PE {number}{more} is out of range for its context's team"
            );
            return Some(Failure::new(pe, message));
        }
        let record = &self.header().records[pe];
        if word & ABORT_BY_KERNEL != 0 {
            // SAFETY: a report is complete before the abort word names it, and is written once.
            return Some(from_kernel(pe, unsafe { &*record.report.get() }));
        }
        // SAFETY: likewise a note.
        let body = unsafe { &*record.note.body.get() };
        let message = String::from_utf8_lossy(&body.text[..body.len]).into();
        Some(Failure { pe, message, status: body.status, on_purpose: body.on_purpose })
    }

    /// Prints why the job has failed, unless a PE asked for its end or another has printed it.
    pub fn announce_failure(&self) {
        if let Some(failure) = self.failure().filter(|failure| !failure.on_purpose)
            && !self.header().announced.swap(true, Ordering::Relaxed)
        {
            let line = format!("symheap: {}\n", failure.error());
            // Not through `stderr`, whose lock a thread that hangs may hold.
            let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
        }
    }

    /// Fails if the job has ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.has_failed() { Err(self.error()) } else { Ok(()) }
    }

    #[cold]
    fn error(&self) -> Error {
        self.failure().expect("the job has failed").error()
    }
}

impl Failure {
    /// A failure of one thread of a kernel, `at` a line of its source or `in` a call.
    pub(crate) fn in_kernel(
        pe: usize,
        site: &str,
        block: usize,
        thread: usize,
        what: &str,
    ) -> Self {
        Self::new(pe, format!("a kernel failed {site} (block {block}, thread {thread}): {what}"))
    }
}

fn from_kernel(pe: usize, report: &Report) -> Failure {
    let text = |text: &Text| String::from_utf8_lossy(&text.bytes[..text.len as usize]).into_owned();
    let call = |code: u64| {
        Call::from_code(code as u32).map_or("?".into(), |call| format!("{call:?}").to_lowercase())
    };
    let [a, b] = report.values;
    let (ours, theirs) = (call(b >> 8), call(b & 0xff));
    let letters = (0..12).map(|i| (a >> (5 * i)) as u8 & 31).take_while(|&letter| letter != 0);
    let argument: String =
        letters.map(|letter| if letter == 31 { '_' } else { char::from(b'`' + letter) }).collect();
    let what = match Fault::from_code(report.fault).unwrap_or(Fault::Panic) {
        Fault::Exit => return Failure::exit(pe, a as i32),
        Fault::Panic if report.message.len == 0 => {
            "it panicked (the emulator shows the message)".into()
        }
        Fault::Panic => format!("it panicked: {}", text(&report.message)),
        Fault::Index => format!("index {a} is out of bounds for length {b}"),
        Fault::Range => format!("a range reaches {a}, past its limit of {b}"),
        Fault::NoSuchPe if a < b => format!("PE {a} has no GPU, and so no device heap"),
        Fault::NoSuchMember => format!("PE {} is out of range for a context of {b} PEs", a as i64),
        Fault::TeamWithoutGpu => "it called a collective of a team in which a PE has no GPU".into(),
        Fault::NoSuchPe => format!("PE {} is out of range for a job of {b} PEs", a as i64),
        Fault::NoSuchRoot => format!("root {} is out of range for a team of {b} PEs", a as i64),
        Fault::Length => format!("an array has {a} elements where the call needs {b}"),
        Fault::Misaligned => format!("address {a:#x} is not a multiple of {b}"),
        Fault::Mismatch if ours == theirs => format!(
            "PE {a} of the team called {ours} with another buffer, length, type, operator or root"
        ),
        Fault::Mismatch => format!("it called {ours} where PE {a} of the team called {theirs}"),
        Fault::Overlap => "source and destination overlap in a way \
             that the call does not allow"
            .into(),
        Fault::Concurrent => "two threads, warps, blocks or streams are in collectives of one \
                 team at once; one group makes the call"
            .into(),
        Fault::NotMember => {
            "it called a collective of a team that it is not in, or that was destroyed".into()
        }
        Fault::NotCollective => "grid scope needs `launch_collective`".into(),
        Fault::PrivateMemory => "a slice can be the local side of a \
             transfer at thread scope only"
            .into(),
        Fault::NoPeerAtomics => format!(
            "an atomic on PE {a} needs GPUs that are linked \
             with native atomics, as by NVLink"
        ),
        Fault::Offsets => format!(
            "the offsets of PE {a} of the team fall, or \
             pass the source's length of {b}"
        ),
        Fault::ZeroStride => "a stride is zero or negative".into(),
        Fault::NotSymmetric => format!("the address {a:#x} is not symmetric"),
        Fault::NoSuchContext => "its context is invalid, or its team was destroyed".into(),
        Fault::NoSuchComparison => format!("{} is not a comparison", a as i32),
        Fault::NoSuchSignalOp => format!("{} is neither SIGNAL_SET nor SIGNAL_ADD", a as i32),
        Fault::ShortArray => format!("`{argument}` is too short: the call needs {b} elements"),
        Fault::NotContiguous => format!("`{argument}` is not contiguous"),
        Fault::NotGlobal => format!("`{argument}` is in shared or local memory, and needs global"),
    };
    let site = match report.line {
        0 => format!("in {}", text(&report.file).trim_end_matches('\0')),
        line => format!("at {}:{line}", text(&report.file)),
    };
    Failure::in_kernel(pe, &site, report.block as usize, report.thread as usize, &what)
}
