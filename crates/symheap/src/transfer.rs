//! Copies between the host's own memory and symmetric buffers.

use std::cell::OnceCell;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use symheap_device::Element;

use crate::error::ensure;
use crate::gpu::{Queue, host_copy, host_zero};
use crate::pe::Pe;
use crate::{Context, Result, Slot, Space, View};

/// Copies with this PE's own part. They wait for its streams first, so they see its kernels' results.
impl<T: Element, S: Space> View<'_, T, S> {
    /// Copies `values`, which has the same length, into the view.
    pub fn copy_from(self, values: &[T::Value]) -> Result<()> {
        self.pe.call(|| self.pe.synchronize().and_then(|()| self.write(values)))
    }

    /// Copies the view into `values`, which has the same length.
    pub fn copy_to(self, values: &mut [T::Value]) -> Result<()> {
        self.pe.call(|| {
            self.pe.synchronize()?;
            let at = self.checked(self.pe, values.len(), self.pe.me)?;
            // SAFETY: both ranges have this size, and the copy is over before the borrow is.
            unsafe { self.copy_now(values.as_mut_ptr() as usize, at, size_of_val(values)) }?;
            // What a failed job left is not a result.
            self.pe.job.check()
        })
    }

    /// Copies the view into a new vector.
    pub fn to_vec(self) -> Result<Vec<T::Value>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.copy_to(&mut values).map(|()| values)
    }

    pub(crate) fn write(self, values: &[T::Value]) -> Result<()> {
        let at = self.checked(self.pe, values.len(), self.pe.me)?;
        // SAFETY: both ranges have this size, and the copy is over before the borrow is.
        unsafe { self.copy_now(at, values.as_ptr() as usize, size_of_val(values)) }
    }

    pub(crate) fn zero(self) -> Result<()> {
        let (at, bytes, queue) =
            (self.address(self.pe.me), self.len() * size_of::<T::Value>(), self.pe.streams.main());
        if !S::IS_DEVICE {
            // SAFETY: the view is mapped.
            unsafe { host_zero(at, bytes) };
            return Ok(());
        }
        // SAFETY: the view is mapped.
        unsafe { queue.zero(at, bytes) }.and_then(|()| queue.finish())
    }

    /// # Safety
    /// One range is in this view's space, the other is the caller's to use, and both are mapped.
    unsafe fn copy_now(self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        let queue = self.pe.streams.main();
        if !S::IS_DEVICE {
            // SAFETY: the caller's contract.
            unsafe { host_copy(dst, src, bytes) };
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { queue.copy(dst, src, bytes) }.and_then(|()| queue.finish())
    }

    /// The view's address on PE `pe`, if `caller` may copy `len` elements there.
    fn checked(self, caller: &Pe, len: usize, pe: usize) -> Result<usize> {
        self.belongs_to(caller)?;
        ensure!(
            pe < caller.job.pes(),
            Invalid,
            "PE {pe} is out of range for a job of {} PEs",
            caller.job.pes()
        );
        ensure!(
            len == self.len(),
            Invalid,
            "the slice has {len} elements and the view has {}",
            self.len()
        );
        Ok(self.address(pe))
    }

    pub(crate) fn belongs_to(self, caller: &Pe) -> Result<()> {
        ensure!(
            std::ptr::eq(self.pe, caller),
            Invalid,
            "the buffer belongs to another context, of PE {}",
            self.pe.me
        );
        Ok(())
    }
}

/// Transfers that are under way. They are all complete when [`Context::scope`] returns, and what
/// they use stays borrowed until then.
pub struct Scope<'scope, 'env: 'scope> {
    pe: &'env Pe,
    queue: OnceCell<Arc<dyn Queue>>,
    // Invariant, as in `std::thread::Scope`, so that neither lifetime can be shortened.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts to copy `src` to `dst` on PE `pe`: `shmem_put_nbi`.
    pub fn put<T: Pod, S: Space>(
        &'scope self,
        dst: impl Into<View<'scope, T, S>>,
        src: &'scope [T],
        pe: usize,
    ) -> Result<()> {
        self.pe.call(|| {
            let dst = dst.into().checked(self.pe, src.len(), pe)?;
            // SAFETY: both ranges have this size, and are borrowed until the scope has completed.
            unsafe { self.start::<S>(dst, src.as_ptr() as usize, size_of_val(src)) }
        })
    }

    /// Starts to copy `src` on PE `pe` to `dst`: `shmem_get_nbi`.
    pub fn get<T: Pod, S: Space>(
        &'scope self,
        dst: &'scope mut [T],
        src: impl Into<View<'scope, T, S>>,
        pe: usize,
    ) -> Result<()> {
        self.pe.call(|| {
            let src = src.into().checked(self.pe, dst.len(), pe)?;
            // SAFETY: both ranges have this size, and are borrowed until the scope has completed.
            unsafe { self.start::<S>(dst.as_mut_ptr() as usize, src, size_of_val(dst)) }
        })
    }

    /// # Safety
    /// Both ranges stay valid until [`complete`](Self::complete).
    unsafe fn start<S: Space>(&self, dst: usize, src: usize, bytes: usize) -> Result<()> {
        if !S::IS_DEVICE {
            // SAFETY: the caller's contract.
            unsafe { host_copy(dst, src, bytes) };
            return Ok(());
        }
        let queue = self.pe.streams.transfers(&*self.pe.gpu)?;
        // SAFETY: the caller's contract.
        unsafe { self.queue.get_or_init(|| queue).copy(dst, src, bytes) }
    }

    fn complete(&self) -> Result<()> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.queue.get().map_or(Ok(()), |queue| queue.finish())
    }
}

/// One-sided transfers with any PE. They do not wait for kernels, so they can watch one that is
/// running. Source and destination have the same length.
impl Context {
    /// Runs `start`, which starts transfers, and completes them all before it returns or unwinds.
    pub fn scope<'env, R>(
        &'env self,
        start: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope =
            Scope { pe: &self.pe, queue: OnceCell::new(), scope: PhantomData, env: PhantomData };
        let started = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| start(&scope)));
        let completed = scope.complete();
        let result = started.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.pe.call(|| completed.and(result))
    }

    /// Copies `src` to `dst` on PE `pe`, and completes it: `shmem_put` and `shmem_quiet`.
    pub fn put<'a, T: Pod, S: Space>(
        &self,
        dst: impl Into<View<'a, T, S>>,
        src: &[T],
        pe: usize,
    ) -> Result<()> {
        let dst = dst.into();
        self.scope(|scope| scope.put(dst, src, pe))
    }

    /// Copies `src` on PE `pe` to `dst`: `shmem_get`.
    pub fn get<'a, T: Pod, S: Space>(
        &self,
        dst: &mut [T],
        src: impl Into<View<'a, T, S>>,
        pe: usize,
    ) -> Result<()> {
        let src = src.into();
        self.scope(|scope| scope.get(dst, src, pe))
    }

    /// Writes one element on PE `pe`: `shmem_p`.
    pub fn p<T: Pod, S: Space>(&self, dst: Slot<'_, T, S>, value: T, pe: usize) -> Result<()> {
        self.put(dst.view(), &[value], pe)
    }

    /// Reads one element on PE `pe`: `shmem_g`.
    pub fn g<T: Pod, S: Space>(&self, src: Slot<'_, T, S>, pe: usize) -> Result<T> {
        let mut value = [Zeroable::zeroed()];
        self.get(&mut value, src.view(), pe).map(|()| value[0])
    }
}
