//! What `println!` expands to. A kernel sends its values to the proxy, which formats them, because
//! `core::fmt` would need all registers and a stack of unknown size.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::Number;
use crate::abi::{Awaits, ProxyOp, REQUEST_DATA, RequestHeader};
use crate::arch::{self, Relaxed};
use crate::proxy::Place;

coded! {
    /// The type of a printed value.
    PrintedKind {
        /// A number's word, and then the code of its `DataType` as another.
        Number,
        /// One byte.
        Bool,
        /// A character, as a `u32`.
        Char,
        /// A string in UTF-8.
        Text,
    }
}

/// In a line, this precedes a value's format, such as `>8.3`, and then its bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PrintedHeader {
    /// The code of the [`PrintedKind`].
    pub kind: u16,
    /// The format's length.
    pub format: u16,
    /// The value's length.
    pub bytes: u32,
}

// SAFETY: its fields are integers.
unsafe impl Zeroable for PrintedHeader {}
// SAFETY: it is `repr(C)`, and its fields are integers with no gap.
unsafe impl Pod for PrintedHeader {}

/// A line that a thread is printing.
pub struct Line {
    /// What has not been sent yet is the first `len` bytes.
    words: [u64; REQUEST_DATA / 16],
    len: usize,
    /// The [id](Place::id) of its first request.
    id: Option<usize>,
}

impl Line {
    /// A line with no values.
    pub const EMPTY: Self = Self { words: [0; _], len: 0, id: None };

    /// Appends `value`, to be shown with `format`.
    #[inline(always)]
    pub fn add(&mut self, format: &str, value: &(impl Printable + ?Sized)) {
        value.encode(|kind, bytes| {
            let (kind, lengths) = (kind as u16, (format.len() as u16, bytes.len() as u32));
            self.push(bytemuck::bytes_of(&PrintedHeader {
                kind,
                format: lengths.0,
                bytes: lengths.1,
            }));
            self.push(format.as_bytes());
            self.push(bytes);
        });
    }

    /// Returns once the host has written the line.
    #[inline(always)]
    pub fn print(&mut self) {
        self.send(true);
    }

    #[inline(never)]
    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.len >= size_of_val(&self.words) {
                self.send(false);
            }
            bytemuck::bytes_of_mut(&mut self.words)[self.len] = byte;
            self.len += 1;
        }
    }

    #[inline(never)]
    fn send(&mut self, is_last: bool) {
        arch::mark_as_printing();
        Place::with(arch::module_handle(), |place| {
            let (id, len) = (*self.id.get_or_insert(place.id()), core::mem::take(&mut self.len));
            let header = RequestHeader::new(ProxyOp::Print, Awaits::Source, [0; 2]);
            // SAFETY: the place is this thread's, its data has room for all words, and the request has
            // no address.
            unsafe {
                for (i, &word) in self.words.iter().take(len.div_ceil(8)).enumerate() {
                    arch::write::<Relaxed, u64, u64>(place.data() + 8 * i, word);
                }
                place.post(header, [id, len, is_last.into()]);
            }
            place.release(|| ());
        });
    }
}

/// What a kernel can print.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot print `{Self}`",
    note = "it prints numbers, `bool`, `char` and `&str`: pass the fields or elements one by one"
)]
pub trait Printable {
    /// Calls `add` with the value's bytes.
    fn encode(&self, add: impl FnOnce(PrintedKind, &[u8]));
}

macro_rules! printable {
    ($($($ty:ty),* => $kind:ident, $bytes:expr;)*) => {$($(
        #[diagnostic::do_not_recommend]
        impl Printable for $ty {
            #[inline(always)]
            fn encode(&self, add: impl FnOnce(PrintedKind, &[u8])) {
                add(PrintedKind::$kind, bytemuck::cast_slice(&$bytes(self)[..]));
            }
        }
    )*)*};
}

printable! {
    u8, i8, u16, i16, u32, i32, u64, i64, usize, isize, f16, bf16, f32, f64 => Number, words;
    bool => Bool, |value: &bool| [u8::from(*value)];
    char => Char, |value: &char| [u32::from(*value)];
    str => Text, str::as_bytes;
}

#[inline(always)]
fn words<T: Number>(value: &T) -> [u64; 2] {
    [value.to_word(), T::DTYPE as u64]
}

#[diagnostic::do_not_recommend]
impl<T: Printable + ?Sized> Printable for &T {
    #[inline(always)]
    fn encode(&self, add: impl FnOnce(PrintedKind, &[u8])) {
        T::encode(self, add);
    }
}
