//! Symmetric buffers. No Rust reference ever points into one, since a peer may be writing it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use symheap_core::base::members::PeSet;
use symheap_core::ensure;
use symheap_core::heap::{Block, Heap};
use symheap_core::ops::{CopyPath, Located, Resolver, Word, check_members};
use symheap_core::pe::Pe;
use symheap_device::Element;

use crate::Result;
use crate::sealed::Sealed;

/// A kind of memory that has a symmetric heap: [`Device`] or [`Host`].
pub trait Space: Sealed + 'static {
    #[doc(hidden)]
    const IS_DEVICE: bool;
}

/// The memory of each PE's GPU.
#[derive(Debug)]
pub enum Device {}
/// The node's main memory. Kernels reach it too, over the bus.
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

/// The untyped part of a [`Sym`].
struct Buffer {
    heap: Arc<Heap>,
    pe: Arc<Pe>,
    members: PeSet,
    at: usize,
}

/// A buffer that every PE of a team has, with the same length.
///
/// Dropping it does not block. Its memory is reused once every PE has dropped it and the kernels
/// that were launched with it have finished.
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

    /// Returns a view of the whole buffer.
    pub fn view(&self) -> View<'_, T, S> {
        View { buffer: &self.buffer, at: self.buffer.at, len: self.len, marker: PhantomData }
    }

    /// The number of elements on each PE.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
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

impl Buffer {
    /// Returns the PEs that have the buffer, if it is `caller`'s.
    #[inline]
    fn members_for(&self, caller: &Pe) -> Result<&PeSet> {
        let is_ours = std::ptr::eq(&*self.pe, caller);
        ensure!(is_ours, Invalid, "the buffer belongs to another context, of PE {}", self.pe.me);
        Ok(&self.members)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.heap.retire(self.at);
    }
}

/// A view is always inside its buffer, so only the buffer's owner and members need a check.
#[doc(hidden)]
impl<T, S: Space> Resolver for View<'_, T, S> {
    const IS_ALIGNED: bool = true;

    #[inline]
    fn resolve(&self, caller: &Pe, at: usize, _: usize, pes: &[usize]) -> Result<usize> {
        check_members(self.buffer.members_for(caller)?, at, pes).map(|()| at)
    }

    #[inline]
    fn locate(&self, caller: &Pe, at: usize, _: usize, pes: &[usize]) -> Result<Located> {
        Ok(Located::in_block(self.buffer.members_for(caller)?, at, pes))
    }

    #[inline]
    fn is_device(&self, _: &Pe, _: usize) -> bool {
        S::IS_DEVICE
    }
}

impl<T, S: Space> View<'_, T, S> {
    /// Returns the view's first element on PE `pe`, if the view is `caller`'s and `pe` has the
    /// buffer.
    #[inline]
    pub(crate) fn on(self, caller: &Pe, pe: usize) -> Result<Word> {
        caller.resolve_words(&self, self.at, (1, 0), pe)
    }

    pub(super) fn first_member(self) -> usize {
        self.buffer.members.first()
    }
}

impl<'a, T: Element, S: Space> View<'a, T, S> {
    /// The same elements as plain data.
    pub(super) fn values(self) -> View<'a, T::Value, S> {
        View { buffer: self.buffer, at: self.at, len: self.len, marker: PhantomData }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Returns a view of the elements in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        // Indexing a slice of `()` checks the range, and panics with the standard message.
        let (all, start) = (&[(); usize::MAX][..self.len], range.start_bound().cloned());
        let len = all[(start, range.end_bound().cloned())].len();
        let skipped = self.len - all[(start, std::ops::Bound::Unbounded)].len();
        Self { at: self.at + skipped * size_of::<T::Value>(), len, ..self }
    }

    /// Returns the element at `index`.
    ///
    /// # Panics
    /// If the index is out of bounds.
    #[track_caller]
    pub fn at(self, index: usize) -> Slot<'a, T, S> {
        assert!(index < self.len, "index {index} is out of bounds for length {}", self.len);
        Slot(self.slice(index..=index))
    }

    /// Returns the address of this PE's first element, for other libraries. In the device space of
    /// a real GPU it is a device pointer. Work on streams that symheap does not know of must finish
    /// before the buffer is dropped.
    pub fn as_ptr(self) -> *mut T::Value {
        self.at as _
    }

    /// Waits for this PE's streams, and copies `values`, of the same length, into this PE's part.
    #[track_caller]
    pub fn copy_from(self, values: &[T::Value]) -> Result<()> {
        // SAFETY: the destination is the view, and `values` is borrowed until the copy is complete.
        unsafe { self.copy(self.at, values.as_ptr() as usize, values.len()) }
    }

    /// Waits for this PE's streams, and copies this PE's part into `values`, of the same length.
    #[track_caller]
    pub fn copy_to(self, values: &mut [T::Value]) -> Result<()> {
        // SAFETY: the source is the view, and `values` is borrowed mutably until the copy is
        // complete.
        unsafe { self.copy(values.as_mut_ptr() as usize, self.at, values.len()) }
    }

    /// Waits for this PE's streams, and copies this PE's part into a new vector.
    #[track_caller]
    pub fn to_vec(self) -> Result<Vec<T::Value>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.copy_to(&mut values).map(|()| values)
    }

    /// # Safety
    /// One address is the view's. The other is valid for `len` elements, and writable if it is
    /// `dst`.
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
            // SAFETY: both addresses are valid for `len` elements, and the copy is complete on
            // return.
            unsafe { path.copy(dst, src, len * size_of::<T::Value>()) }?;
            // If the job has failed, the data may be incomplete.
            path.finish().and_then(|()| pe.job.check())
        })
    }
}

impl<'a, T, S: Space> Slot<'a, T, S> {
    /// Returns the element as a view of length one.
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
