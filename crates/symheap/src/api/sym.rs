//! Symmetric buffers. No Rust reference ever points into one, since a peer may be writing it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use symheap_device::Element;

use crate::Result;
use crate::sealed::Sealed;
use symheap_core::base::members::{Members, PeSet};
use symheap_core::ensure;
use symheap_core::heap::{Block, Heap};
use symheap_core::ops::{CopyPath, Word};
use symheap_core::pe::Pe;

/// A kind of memory that has a symmetric heap: [`Device`] or [`Host`].
pub trait Space: Sealed + 'static {
    #[doc(hidden)]
    const IS_DEVICE: bool;
}

/// The memory of each PE's GPU.
#[derive(Debug)]
pub enum Device {}
/// The machine's main memory. Kernels reach it too, over the bus.
#[derive(Debug)]
pub enum Host {}

impl Sealed for Device {}
impl Space for Device {
    const IS_DEVICE: bool = true;
}

impl Sealed for Host {}
impl Space for Host {
    const IS_DEVICE: bool = false;
}

/// What a [`Sym`] is, whatever its type.
struct Buffer {
    heap: Arc<Heap>,
    pe: Arc<Pe>,
    members: PeSet,
    at: usize,
}

/// A buffer that every PE of a team has, with the same length.
///
/// Dropping it does not wait. Its memory is used again once every PE has dropped it and the
/// kernels that were launched with it have finished.
pub struct Sym<T, S: Space = Device> {
    buffer: Buffer,
    len: usize,
    marker: PhantomData<fn() -> (T, S)>,
}

/// A range of a [`Sym`]. A kernel receives it as a [`device::View`](crate::device::View).
pub struct View<'a, T, S: Space = Device> {
    buffer: &'a Buffer,
    /// This PE's address of the first element.
    at: usize,
    len: usize,
    marker: PhantomData<fn() -> (T, S)>,
}

/// One element of a [`Sym`]. A kernel receives it as a [`device::Slot`](crate::device::Slot).
pub struct Slot<'a, T, S: Space = Device>(View<'a, T, S>);

impl<T: Element, S: Space> Sym<T, S> {
    /// Takes over a `block` of `heap` that holds `len` elements.
    pub(super) fn new(pe: &Arc<Pe>, heap: &Arc<Heap>, block: &Block, len: usize) -> Self {
        let (heap, pe) = (Arc::clone(heap), Arc::clone(pe));
        let buffer = Buffer { heap, pe, members: block.members.clone(), at: block.addresses.start };
        Self { buffer, len, marker: PhantomData }
    }

    pub(super) fn heap(&self) -> &Arc<Heap> {
        &self.buffer.heap
    }

    /// The whole buffer.
    pub fn view(&self) -> View<'_, T, S> {
        View { buffer: &self.buffer, at: self.buffer.at, len: self.len, marker: PhantomData }
    }

    /// The number of elements on each PE.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// See [`View::slice`].
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> View<'_, T, S> {
        self.view().slice(range)
    }

    /// See [`View::at`].
    #[track_caller]
    pub fn at(&self, index: usize) -> Slot<'_, T, S> {
        self.view().at(index)
    }

    /// See [`View::copy_from`].
    #[track_caller]
    pub fn copy_from(&self, values: &[T::Value]) -> Result<()> {
        self.view().copy_from(values)
    }

    /// See [`View::copy_to`].
    #[track_caller]
    pub fn copy_to(&self, values: &mut [T::Value]) -> Result<()> {
        self.view().copy_to(values)
    }

    /// See [`View::to_vec`].
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T::Value>> {
        self.view().to_vec()
    }

    /// See [`View::as_ptr`].
    pub fn as_ptr(&self) -> *mut T::Value {
        self.view().as_ptr()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.heap.retire(self.at);
    }
}

impl<T, S: Space> View<'_, T, S> {
    /// The start of the view on PE `pe`, if that has it and the view is `caller`'s.
    #[inline]
    pub(crate) fn on(self, caller: &Pe, pe: usize) -> Result<Word> {
        let Buffer { pe: owner, members, .. } = self.buffer;
        ensure!(
            std::ptr::eq(&**owner, caller),
            Invalid,
            "the buffer belongs to another context, of PE {}",
            owner.me
        );
        ensure!(
            members.contains(pe),
            Invalid,
            "PE {pe} is not in the team that allocated the buffer"
        );
        Ok(Word { at: self.at, pe })
    }

    pub(super) fn is_on_all(self, caller: &Pe, members: &Members) -> Result<()> {
        members.pes().iter().try_for_each(|&pe| self.on(caller, pe).map(drop))
    }

    pub(super) fn first_member(self) -> usize {
        self.buffer.members.first()
    }
}

impl<'a, T: Element, S: Space> View<'a, T, S> {
    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The elements in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        // A slice of nothing checks the range, and words the panic, as any other slice would.
        let (all, start) = (&[(); usize::MAX][..self.len], range.start_bound().cloned());
        let len = all[(start, range.end_bound().cloned())].len();
        let skipped = self.len - all[(start, std::ops::Bound::Unbounded)].len();
        Self { at: self.at + skipped * size_of::<T::Value>(), len, ..self }
    }

    /// The element at `index`.
    ///
    /// # Panics
    /// If the index is out of bounds.
    #[track_caller]
    pub fn at(self, index: usize) -> Slot<'a, T, S> {
        assert!(index < self.len, "index {index} is out of bounds for length {}", self.len);
        Slot(self.slice(index..=index))
    }

    /// The address of this PE's first element, for other libraries. On a GPU, one in the device
    /// space is a device pointer. Work on streams that are not this PE's must end before the
    /// buffer is dropped.
    pub fn as_ptr(self) -> *mut T::Value {
        self.at as _
    }

    /// Copies `values`, which has the same length, into this PE's part, after its streams' work.
    #[track_caller]
    pub fn copy_from(self, values: &[T::Value]) -> Result<()> {
        // SAFETY: `values` is borrowed.
        unsafe { self.copy(self.at, values.as_ptr() as usize, values.len()) }
    }

    /// Copies this PE's part into `values`, which has the same length, after its streams' work.
    #[track_caller]
    pub fn copy_to(self, values: &mut [T::Value]) -> Result<()> {
        // SAFETY: `values` is borrowed mutably.
        unsafe { self.copy(values.as_mut_ptr() as usize, self.at, values.len()) }
    }

    /// Copies this PE's part into a new vector, after its streams' work.
    #[track_caller]
    pub fn to_vec(self) -> Result<Vec<T::Value>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.copy_to(&mut values).map(|()| values)
    }

    /// # Safety
    /// One address is the view's, and the other that of `len` elements for the caller to use.
    #[track_caller]
    unsafe fn copy(self, dst: usize, src: usize, len: usize) -> Result<()> {
        let pe = &self.buffer.pe;
        pe.call("copy", || {
            ensure!(
                len == self.len,
                Invalid,
                "the slice has {len} elements and the view has {}",
                self.len
            );
            pe.synchronize()?;
            let path = CopyPath::after_streams(pe, S::IS_DEVICE)?;
            // SAFETY: the caller's contract, and the copy is waited for.
            unsafe { path.copy(dst, src, len * size_of::<T::Value>()) }?;
            // What a failed job left is not a result.
            path.finish().and_then(|()| pe.job.check())
        })
    }
}

impl<'a, T, S: Space> Slot<'a, T, S> {
    /// The element as a view of length one.
    pub fn view(self) -> View<'a, T, S> {
        self.0
    }
}

impl<'a, T: Element, S: Space> From<&'a Sym<T, S>> for View<'a, T, S> {
    fn from(buffer: &'a Sym<T, S>) -> Self {
        buffer.view()
    }
}

impl<T, S: Space> Clone for View<'_, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T, S: Space> Copy for View<'_, T, S> {}

impl<T, S: Space> Clone for Slot<'_, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T, S: Space> Copy for Slot<'_, T, S> {}

impl<T, S: Space> fmt::Debug for Sym<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sym")
            .field("at", &(self.buffer.at as *const ()))
            .field("len", &self.len)
            .finish()
    }
}

impl<T, S: Space> fmt::Debug for View<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("at", &(self.at as *const ())).field("len", &self.len).finish()
    }
}

impl<T, S: Space> fmt::Debug for Slot<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("at", &(self.0.at as *const ())).finish()
    }
}
