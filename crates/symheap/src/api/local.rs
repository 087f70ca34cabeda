//! The local side of a transfer.

use bytemuck::Pod;
use symheap_core::pe::Pe;

use crate::sealed::{Mapped, Sealed, Writable};
use crate::{Result, Space, Sym, View};

/// The location and the length of a transfer's local operand.
pub struct LocalOperand {
    pub(super) at: usize,
    pub(super) len: usize,
    pub(super) on_gpu: bool,
}

/// Memory of another library, such as a PyTorch tensor, as a kernel's argument, the local side of a
/// transfer, or a [`Buffer`](crate::Buffer) of a call on a stream.
#[derive(Clone, Copy, Debug)]
pub struct Foreign<T>(pub(crate) *mut T, pub(crate) usize);

impl<T: Pod> Foreign<T> {
    /// Wraps the `len` elements at `ptr`.
    ///
    /// # Safety
    /// The elements are aligned, and accessible to this PE's kernels. They stay allocated, with no
    /// Rust reference to them, until the kernels and calls that use them have finished.
    pub unsafe fn new(ptr: *mut T, len: usize) -> Self {
        Self(ptr, len)
    }
}

/// The local source of a put: a slice, an array, a vector, this PE's part of a buffer in either
/// space, or [`Foreign`] memory.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a source of `{T}` elements",
    note = "pass a reference to a slice, an array, a `Vec` or a buffer of `{T}`"
)]
pub trait Source<T>: Sealed {
    #[doc(hidden)]
    fn locate(self, pe: &Pe) -> Result<LocalOperand>;
}

/// The local destination of a get.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a destination for `{T}` elements",
    note = "pass a `&mut` to a slice, an array or a `Vec` of `{T}`, or a `&` to a buffer"
)]
pub trait Sink<T>: Source<T> + Writable {}

/// A local operand that stays valid for as long as a stream needs it: a symmetric buffer, or
/// [`Foreign`] memory.
pub trait Lasting<T>: Sink<T> + Mapped {}

macro_rules! references {
    ($([$($n:ident)?] $ty:ty, $as_ptr:ident;)*) => {$(
        impl<T $(, const $n: usize)?> Sealed for $ty {}
        impl<T: Pod $(, const $n: usize)?> Source<T> for $ty {
            #[inline]
            fn locate(self, _: &Pe) -> Result<LocalOperand> {
                Ok(LocalOperand { at: self.$as_ptr() as usize, len: self.len(), on_gpu: false })
            }
        }
    )*};
}

references! {
    [] &[T], as_ptr;
    [N] &[T; N], as_ptr;
    [] &Vec<T>, as_ptr;
    [] &mut [T], as_mut_ptr;
    [N] &mut [T; N], as_mut_ptr;
    [] &mut Vec<T>, as_mut_ptr;
}

impl<T> Writable for &mut [T] {}
impl<T, const N: usize> Writable for &mut [T; N] {}
impl<T> Writable for &mut Vec<T> {}
impl<T: Pod> Sink<T> for &mut [T] {}
impl<T: Pod, const N: usize> Sink<T> for &mut [T; N] {}
impl<T: Pod> Sink<T> for &mut Vec<T> {}

macro_rules! lasting {
    ($([$($space:ident)?] $ty:ty),*) => {$(
        impl<T $(, $space: Space)?> Sealed for $ty {}
        impl<T $(, $space: Space)?> Writable for $ty {}
        impl<T $(, $space: Space)?> Mapped for $ty {}
        impl<T: Pod $(, $space: Space)?> Sink<T> for $ty {}
        impl<T: Pod $(, $space: Space)?> Lasting<T> for $ty {}
    )*};
}

lasting!([S] View<'_, T, S>, [S] &Sym<T, S>, [] Foreign<T>);

impl<T: Pod, S: Space> Source<T> for View<'_, T, S> {
    #[inline]
    fn locate(self, pe: &Pe) -> Result<LocalOperand> {
        Ok(LocalOperand { at: self.on(pe, pe.me)?.at, len: self.len(), on_gpu: S::IS_DEVICE })
    }
}

impl<T: Pod, S: Space> Source<T> for &Sym<T, S> {
    #[inline]
    fn locate(self, pe: &Pe) -> Result<LocalOperand> {
        self.view().locate(pe)
    }
}

impl<T: Pod> Source<T> for Foreign<T> {
    fn locate(self, _: &Pe) -> Result<LocalOperand> {
        Ok(LocalOperand { at: self.0 as usize, len: self.1, on_gpu: true })
    }
}
