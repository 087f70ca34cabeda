//! Symmetric buffers. No Rust reference ever points into one, since a peer may be writing it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use symheap_device::Element;

use crate::exchange::Call;
use crate::pe::{Pe, SpaceState};
use crate::sealed::Sealed;
use crate::{Context, Result, heap, lock};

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

impl Pe {
    pub(crate) fn space<S: Space>(&self) -> &SpaceState {
        if S::IS_DEVICE { &self.device } else { &self.host }
    }
}

/// A buffer that every PE has, with the same length.
///
/// Dropping it does not wait. Its memory is used again once every PE has dropped it and the
/// kernels that were launched with it have finished.
pub struct Sym<T, S: Space = Device> {
    pe: Arc<Pe>,
    offset: usize,
    len: usize,
    marker: PhantomData<fn() -> (T, S)>,
}

/// A range of a [`Sym`]. A kernel receives it as a [`device::View`](crate::device::View).
pub struct View<'a, T, S: Space = Device> {
    pub(crate) pe: &'a Pe,
    offset: usize,
    len: usize,
    marker: PhantomData<fn() -> (T, S)>,
}

/// One element of a [`Sym`]. A kernel receives it as a [`device::Slot`](crate::device::Slot).
pub struct Slot<'a, T, S: Space = Device>(View<'a, T, S>);

/// Allocation waits for this PE's streams. Every PE asks for the same length; if they do not, or
/// if the heap cannot grow, all get an error and the heap stays usable.
impl Context {
    /// Collective. A zeroed buffer of `len` elements on the device.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Sym<T>> {
        self.alloc_in(len)
    }

    /// Collective. A buffer on the device that holds this PE's `values`.
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<Sym<T>> {
        self.allocate(values.len(), |view| view.write(values))
    }

    /// Collective. A zeroed buffer of `len` elements in the space `S`.
    pub fn alloc_in<T: Element, S: Space>(&self, len: usize) -> Result<Sym<T, S>> {
        self.allocate(len, |view| view.zero())
    }

    fn allocate<T: Element, S: Space>(
        &self,
        len: usize,
        fill: impl FnOnce(View<'_, T, S>) -> Result<()>,
    ) -> Result<Sym<T, S>> {
        const {
            assert!(
                align_of::<T::Value>() <= heap::ALIGN,
                "elements can be aligned to 256 bytes at most"
            )
        };
        let (pe, call) = (&self.pe, if S::IS_DEVICE { Call::AllocDevice } else { Call::AllocHost });
        pe.call(|| {
            pe.change_heap(pe.space::<S>(), |heap, world, retired| {
                let offset = heap.allocate(world, call, len, size_of::<T::Value>(), retired)?;
                let buffer = Sym { pe: Arc::clone(pe), offset, len, marker: PhantomData };
                // No peer may write the buffer before it is filled.
                world.agree(call, fill(buffer.view()))?;
                Ok(buffer)
            })
        })
    }

    /// Collective. Gives back the memory at the top of both heaps that no buffer uses, and returns
    /// how many bytes that was on this PE.
    pub fn trim(&self) -> Result<usize> {
        let pe = &self.pe;
        let trim = |space| pe.change_heap(space, |heap, world, retired| heap.trim(world, retired));
        pe.call(|| Ok(trim(&pe.device)? + trim(&pe.host)?))
    }
}

impl<T: Element, S: Space> Sym<T, S> {
    /// The whole buffer.
    pub fn view(&self) -> View<'_, T, S> {
        View { pe: &self.pe, offset: self.offset, len: self.len, marker: PhantomData }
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
    pub fn copy_from(&self, values: &[T::Value]) -> Result<()> {
        self.view().copy_from(values)
    }

    /// See [`View::copy_to`].
    pub fn copy_to(&self, values: &mut [T::Value]) -> Result<()> {
        self.view().copy_to(values)
    }

    /// See [`View::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T::Value>> {
        self.view().to_vec()
    }

    /// See [`View::as_ptr`].
    pub fn as_ptr(&self) -> *mut T::Value {
        self.view().as_ptr()
    }
}

impl<T, S: Space> Drop for Sym<T, S> {
    fn drop(&mut self) {
        lock(&self.pe.space::<S>().retired).push(self.offset as u64);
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
        Self { offset: self.offset + skipped * size_of::<T::Value>(), len, ..self }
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
        self.address(self.pe.me) as _
    }

    pub(crate) fn address(self, pe: usize) -> usize {
        self.pe.address(self.pe.space::<S>(), pe, self.offset)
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
        f.debug_struct("Sym").field("offset", &self.offset).field("len", &self.len).finish()
    }
}

impl<T, S: Space> fmt::Debug for View<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("offset", &self.offset).field("len", &self.len).finish()
    }
}

impl<T, S: Space> fmt::Debug for Slot<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("offset", &self.0.offset).finish()
    }
}
