//! Handles to memory. They are not references, since a peer or another thread may write there.

use core::marker::PhantomData;
use core::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use crate::abi::Fault;
use crate::arch::{self, Bits, Load, Store};
use crate::element::Element;
use crate::fault::require;
use crate::observe::check_allocated;
use crate::sealed::{Sealed, Writable};

/// Where an [`Array`] lies: [`Symmetric`] or [`Anywhere`].
pub trait Memory: Sealed + 'static {
    #[doc(hidden)]
    type Access: Load + Store;
    #[doc(hidden)]
    const IS_SYMMETRIC: bool;
}

/// This PE's part of a symmetric buffer, which names the same part on every other PE.
pub enum Symmetric {}
/// Any memory that the kernel reaches: shared memory, a peer's buffer, another library's.
pub enum Anywhere {}

impl Sealed for Symmetric {}
impl Memory for Symmetric {
    type Access = arch::Global;
    const IS_SYMMETRIC: bool = true;
}

impl Sealed for Anywhere {}
impl Memory for Anywhere {
    type Access = arch::Generic;
    const IS_SYMMETRIC: bool = false;
}

/// A range of elements. Every access is checked against its length.
#[repr(C)]
pub struct Array<T, M> {
    pub(crate) at: usize,
    len: usize,
    // The raw pointer makes the handle `!Send`, so that it cannot leave the kernel through a
    // `static`.
    marker: PhantomData<(*mut T, M)>,
}

/// A range of a symmetric buffer.
pub type View<T> = Array<T, Symmetric>;
/// A range of memory that is not symmetric.
pub type Span<T> = Array<T, Anywhere>;

/// One element of a symmetric buffer.
#[repr(C)]
pub struct Slot<T> {
    pub(crate) at: usize,
    marker: PhantomData<*mut T>,
}

impl<T, M> Clone for Array<T, M> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T, M> Copy for Array<T, M> {}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Slot<T> {}

impl<T: Element, M: Memory> Array<T, M> {
    /// A handle to `len` elements at `ptr`.
    ///
    /// # Safety
    /// The elements are aligned, stay mapped and have no reference pointing at them while the
    /// handle is in use. For a [`View`] they lie in this PE's part of one symmetric buffer, which a
    /// kernel checks under `SYMHEAP_CHECK=1`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn from_raw_parts(ptr: *mut T::Value, len: usize) -> Self {
        let (at, bytes) = (ptr as usize, len.saturating_mul(size_of::<T::Value>()));
        if M::IS_SYMMETRIC
            && let Some(handle) = arch::handle_if_in_kernel().filter(|handle| handle.checks())
        {
            core::hint::cold_path();
            require(bytes == 0 || handle.is_own(at), Fault::NotSymmetric, at, 0);
            check_allocated(handle, at, bytes);
        }
        // SAFETY: the elements are aligned, mapped and unborrowed, as this function requires.
        unsafe { Self::unchecked(at, len) }
    }

    /// Makes a handle without the check of a checked job.
    ///
    /// # Safety
    /// The elements are aligned, mapped and unborrowed while the handle is in use, and those of a
    /// [`View`] lie in one symmetric buffer.
    #[inline(always)]
    pub(crate) unsafe fn unchecked(at: usize, len: usize) -> Self {
        Self { at, len, marker: PhantomData }
    }

    /// The address of the first element.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T::Value {
        self.at as _
    }

    /// The number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there is no element.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The elements in `range`.
    #[inline(always)]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        require(end <= self.len, Fault::Range, end, self.len);
        require(start <= end, Fault::Range, start, end);
        Self { at: self.at + start * size_of::<T::Value>(), len: end - start, marker: PhantomData }
    }

    /// Row `index` of a row-major matrix whose rows have `len` elements.
    #[inline(always)]
    #[track_caller]
    pub fn row(self, index: usize, len: usize) -> Self {
        let start = index.saturating_mul(len);
        self.slice(start..start.saturating_add(len))
    }

    /// The same elements as plain data.
    #[inline(always)]
    pub(crate) fn values(self) -> Array<T::Value, M> {
        Array { at: self.at, len: self.len, marker: PhantomData }
    }

    /// The address of element `index`, after a bounds check.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn address(self, index: usize) -> usize {
        require(index < self.len, Fault::Index, index, self.len);
        self.at + index * size_of::<T::Value>()
    }
}

impl<T: Element> View<T> {
    /// The element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn at(self, index: usize) -> Slot<T> {
        Slot { at: self.address(index), marker: PhantomData }
    }
}

/// Evaluates `$call` with `$unit` as the widest access that divides `$bytes`.
macro_rules! widest {
    ($bytes:expr, |$unit:ident| $call:expr) => {
        widest!($bytes, $unit, $call, 0 u8 1 u16 2 u32 3 u64)
    };
    ($bytes:expr, $unit:ident, $call:expr, $($zeros:literal $ty:ident)*) => {
        match const { $bytes.trailing_zeros() } {
            $($zeros => { type $unit = $ty; $call })*
            _ => { type $unit = Bits; $call }
        }
    };
}

impl<T: Pod, M: Memory> Array<T, M> {
    /// Reads the element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, index: usize) -> T {
        // SAFETY: the element is in bounds, and any bits are a `T`.
        unsafe { arch::read::<M::Access, T, T>(self.address(index)) }
    }

    /// Writes the element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn set(self, index: usize, value: T) {
        // SAFETY: the element is in bounds, and `T` has no padding.
        unsafe { arch::write::<M::Access, T, T>(self.address(index), value) }
    }

    /// Views the same bytes as elements of `U`. Bytes that do not fill an element are left out.
    #[inline(always)]
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Array<U, M> {
        const { assert!(size_of::<U>() > 0, "cannot cast to a type of size zero") };
        require(
            self.at.is_multiple_of(align_of::<U>()),
            Fault::Misaligned,
            self.at,
            align_of::<U>(),
        );
        Array { at: self.at, len: self.len * size_of::<T>() / size_of::<U>(), marker: PhantomData }
    }

    /// Reads vector number `index` of `N` elements each, up to 16 bytes an instruction.
    ///
    /// The array must start on a multiple of that width, as a whole buffer does.
    #[inline(always)]
    #[track_caller]
    pub fn get_vector<const N: usize>(self, index: usize) -> [T; N] {
        // SAFETY: `vector` checks the bounds and the alignment.
        widest!(size_of::<[T; N]>(), |U| unsafe {
            arch::read::<M::Access, _, U>(self.vector::<N, U>(index))
        })
    }

    /// Writes vector number `index`: the counterpart of [`get_vector`](Self::get_vector).
    #[inline(always)]
    #[track_caller]
    pub fn set_vector<const N: usize>(self, index: usize, value: [T; N]) {
        // SAFETY: `vector` checks the bounds and the alignment.
        widest!(size_of::<[T; N]>(), |U| unsafe {
            arch::write::<M::Access, _, U>(self.vector::<N, U>(index), value)
        })
    }

    /// The address of vector `index`, after checking its bounds and its alignment for `U`.
    #[inline(always)]
    #[track_caller]
    fn vector<const N: usize, U>(self, index: usize) -> usize {
        require(
            self.at.is_multiple_of(align_of::<U>()),
            Fault::Misaligned,
            self.at,
            align_of::<U>(),
        );
        self.cast::<[T; N]>().address(index)
    }
}

impl<T: Element> Slot<T> {
    /// The element as a view of length one.
    #[inline(always)]
    pub fn view(self) -> View<T> {
        Array { at: self.at, len: 1, marker: PhantomData }
    }
}

impl<T: Pod> Slot<T> {
    /// Reads this PE's element.
    #[inline(always)]
    #[track_caller]
    pub fn get(self) -> T {
        self.view().get(0)
    }

    /// Writes this PE's element.
    #[inline(always)]
    #[track_caller]
    pub fn set(self, value: T) {
        self.view().set(0, value);
    }
}

/// The local side of a call, to be read: an [`Array`], or at thread scope a slice or array.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a source of `{T}` elements",
    note = "pass a `View<{T}>` or a `Span<{T}>`; a single thread may also pass a `&[{T}]`"
)]
pub trait Source<T>: Sealed {
    #[doc(hidden)]
    type Access: Load + Store;
    /// Whether it is private to a thread, so that each thread of a group may mean different memory.
    #[doc(hidden)]
    const PRIVATE: bool;
    /// The address and the length.
    #[doc(hidden)]
    fn parts(self) -> (usize, usize);
}

/// The local side of a call, to be written: an [`Array`], or at thread scope a mutable slice or
/// array.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a destination for `{T}` elements",
    note = "pass a `View<{T}>` or a `Span<{T}>`; a single thread may also pass a `&mut [{T}]`"
)]
pub trait Sink<T>: Source<T> + Writable {}

impl<T, M> Sealed for Array<T, M> {}
impl<T, M> Writable for Array<T, M> {}
impl<T: Pod, M: Memory> Sink<T> for Array<T, M> {}
impl<T: Pod, M: Memory> Source<T> for Array<T, M> {
    type Access = M::Access;
    const PRIVATE: bool = false;

    #[inline(always)]
    fn parts(self) -> (usize, usize) {
        (self.at, self.len)
    }
}

macro_rules! references {
    ($([$($n:ident)?] $ty:ty, $as_ptr:ident;)*) => {$(
        impl<T $(, const $n: usize)?> Sealed for $ty {}
        impl<T: Pod $(, const $n: usize)?> Source<T> for $ty {
            type Access = arch::Generic;
            const PRIVATE: bool = true;

            #[inline(always)]
            fn parts(self) -> (usize, usize) {
                (self.$as_ptr() as usize, self.len())
            }
        }
    )*};
}

references! {
    [] &[T], as_ptr;
    [N] &[T; N], as_ptr;
    [] &mut [T], as_mut_ptr;
    [N] &mut [T; N], as_mut_ptr;
}

impl<T: ?Sized> Writable for &mut T {}
impl<T: Pod> Sink<T> for &mut [T] {}
impl<T: Pod, const N: usize> Sink<T> for &mut [T; N] {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_rows_and_casts_address_the_right_elements() {
        let mut data: [u32; 12] = core::array::from_fn(|i| i as u32);
        // SAFETY: the array is aligned, outlasts the span, and is not borrowed meanwhile.
        let span = unsafe { Span::<u32>::from_raw_parts(data.as_mut_ptr(), 12) };
        let ends = |part: Span<u32>| (part.get(0), part.len());
        assert_eq!(
            [span.slice(2..5), span.slice(..=3), span.slice(9..), span.row(2, 4)].map(ends),
            [(2, 3), (0, 4), (9, 3), (8, 4)]
        );
        assert!(span.slice(12..).is_empty());
        let triples = span.slice(1..).cast::<[u32; 3]>();
        assert_eq!((triples.len(), triples.get(1)), (3, [4, 5, 6]));
    }
}
