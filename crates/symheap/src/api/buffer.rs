//! The operands of collectives and messages.

use bytemuck::Pod;
use symheap_core::bail;
use symheap_core::ops::{Located, Resolver};
use symheap_core::pe::Pe;
use symheap_device::Element;

use crate::{Device, Foreign, Result, Space, View};

/// A buffer of a collective, a send or a receive: a [`View`] or a `&`[`Sym`](crate::Sym) in either
/// space. On a stream it may also be [`Foreign`] memory.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a symmetric buffer of `{T}`",
    note = "pass `&buffer` or `buffer.slice(..)`, where the buffer is from `ctx.alloc` or `alloc_from`"
)]
pub trait Buffer<'a, T, S: Space> {
    #[doc(hidden)]
    fn operand(self) -> Operand<'a, T, S>;
}

#[diagnostic::do_not_recommend]
impl<'a, T: Element, S: Space, V: Into<View<'a, T, S>>> Buffer<'a, T, S> for V {
    #[inline]
    fn operand(self) -> Operand<'a, T, S> {
        let view = self.into();
        Operand { at: view.as_ptr() as usize, len: view.len(), view: Some(view) }
    }
}

impl<'a, T: Pod> Buffer<'a, T, Device> for Foreign<T> {
    #[inline]
    fn operand(self) -> Operand<'a, T, Device> {
        Operand { at: self.0 as usize, len: self.1, view: None }
    }
}

/// The location and the length of a [`Buffer`]. Other crates cannot name it, which seals that trait.
pub struct Operand<'a, T, S: Space> {
    pub(super) at: usize,
    pub(super) len: usize,
    /// It is `None` for foreign memory.
    view: Option<View<'a, T, S>>,
}

impl<'a, T: Element, S: Space> Operand<'a, T, S> {
    /// The same elements as plain data.
    pub(super) fn values(self) -> Operand<'a, T::Value, S> {
        Operand { at: self.at, len: self.len, view: self.view.map(View::values) }
    }
}

impl<T, S: Space> Clone for Operand<'_, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T, S: Space> Copy for Operand<'_, T, S> {}

impl<T, S: Space> Resolver for Operand<'_, T, S> {
    const IS_ALIGNED: bool = true;

    #[inline]
    fn resolve(&self, caller: &Pe, at: usize, bytes: usize, pes: &[usize]) -> Result<usize> {
        match self.view {
            Some(view) => view.resolve(caller, at, bytes, pes),
            None => bail!(
                Invalid,
                "foreign memory is not symmetric: only a stream's collectives take it"
            ),
        }
    }

    #[inline]
    fn locate(&self, caller: &Pe, at: usize, bytes: usize, pes: &[usize]) -> Result<Located> {
        self.view.map_or(Ok(Located::Elsewhere), |view| view.locate(caller, at, bytes, pes))
    }

    #[inline]
    fn is_device(&self, _: &Pe, _: usize) -> bool {
        S::IS_DEVICE
    }
}
