//! What the host passes for each kind of kernel parameter.

use std::cell::RefCell;
use std::sync::Arc;

use bytemuck::Pod;
use symheap_core::ensure;
use symheap_core::pe::Pe;
use symheap_device::{Element, Params};

use crate::{Ctx, Error, Foreign, Result, Slot, Space, Sym, Team, View, device};

/// The launching PE. Other crates cannot name this type, which seals [`Arg`] and [`Args`].
pub struct Owner<'a>(&'a Arc<Pe>, RefCell<Unchecked>);

/// Arguments that a kernel could combine without a membership check. They are collected only if
/// this PE has team allocations, and are checked against each other before the launch.
#[derive(Default)]
struct Unchecked {
    /// The addresses of the buffer arguments.
    buffers: Vec<usize>,
    /// The members of the `SharedCtx` arguments.
    peers: Vec<usize>,
}

impl<'a> Owner<'a> {
    /// Converts `args` to the kernel's parameters.
    pub(super) fn resolve<P>(pe: &'a Arc<Pe>, args: impl Args<P>) -> Result<P> {
        let owner = Self(pe, RefCell::default());
        let params = args.resolve(&owner)?;
        let Unchecked { buffers, peers } = owner.1.into_inner();
        buffers.iter().try_for_each(|&at| pe.team_blocks.check(at, &peers)).map_err(|cause| {
            let cure = "and a `SharedCtx` does not check its peers: pass the kernel a `Ctx`";
            Error::new(cause.kind(), format!("{}, {cure}", cause.message()))
        })?;
        Ok(params)
    }
}

/// A host value for a kernel parameter of type `P`.
///
/// | parameter | argument |
/// |---|---|
/// | plain data | the same type |
/// | [`device::View<T>`] | `&Sym<T>` or [`View<T>`] |
/// | [`device::Slot<T>`] | [`Slot<T>`] |
/// | [`device::Span<T>`] | a [`Foreign<T>`], for memory of another library |
/// | [`device::Team`] | `&Team`, or `Option<&Team>` |
/// | [`device::Ctx`] | `&Ctx` |
/// | [`device::SharedCtx`] | `&Ctx` of a team whose PEs all have a GPU, on one node |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a kernel parameter of type `{P}`",
    note = "a `View<T>` takes `&buffer`, a `Slot<T>` takes `buffer.at(i)`, and a `Team` takes `&team`",
    note = "a number must have the parameter's own type: write `1.0f32` or `n as u32`"
)]
pub trait Arg<P> {
    #[doc(hidden)]
    fn resolve(self, owner: &Owner<'_>) -> Result<P>;
}

/// A tuple with an [`Arg`] for each of the parameters `P`.
#[diagnostic::on_unimplemented(
    message = "the arguments `{Self}` do not fit the kernel's parameters `{P}`",
    note = "pass a tuple with a value for each parameter after the `Pe`; one value is written `(x,)`"
)]
pub trait Args<P> {
    #[doc(hidden)]
    fn resolve(self, owner: &Owner<'_>) -> Result<P>;
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Arg<T> for T {
    fn resolve(self, _: &Owner<'_>) -> Result<T> {
        Ok(self)
    }
}

impl<T: Element, S: Space> Arg<device::View<T>> for View<'_, T, S> {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::View<T>> {
        self.on(owner.0, owner.0.me)?;
        if owner.0.team_blocks.has_any() && !self.is_empty() {
            owner.1.borrow_mut().buffers.push(self.as_ptr() as usize);
        }
        // SAFETY: the view is this PE's part of a buffer, which is not reused before the kernel
        // ends.
        Ok(unsafe { device::View::from_raw_parts(self.as_ptr(), self.len()) })
    }
}

impl<T: Element, S: Space> Arg<device::View<T>> for &Sym<T, S> {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::View<T>> {
        self.view().resolve(owner)
    }
}

impl<T: Element, S: Space> Arg<device::Slot<T>> for Slot<'_, T, S> {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::Slot<T>> {
        self.view().resolve(owner).map(|view| view.at(0))
    }
}

impl<T: Pod> Arg<device::Span<T>> for Foreign<T> {
    fn resolve(self, _: &Owner<'_>) -> Result<device::Span<T>> {
        // SAFETY: `Foreign::new` requires aligned elements that kernels can access until they end.
        Ok(unsafe { device::Span::from_raw_parts(self.0, self.1) })
    }
}

impl Arg<device::Team> for Option<&Team> {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::Team> {
        let Some(team) = self else { return Ok(device::Team::INVALID) };
        let is_own = Arc::ptr_eq(&team.pe, owner.0);
        ensure!(is_own, Invalid, "the team belongs to another context, of PE {}", team.pe.me);
        owner.0.team_on_device(&team.state, false)
    }
}

impl Arg<device::Team> for &Team {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::Team> {
        Some(self).resolve(owner)
    }
}

impl Arg<device::Ctx> for &Ctx {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::Ctx> {
        self.team().resolve(owner).map(device::Ctx::new)
    }
}

impl Arg<device::SharedCtx> for &Ctx {
    fn resolve(self, owner: &Owner<'_>) -> Result<device::SharedCtx> {
        let team = self.team().resolve(owner)?;
        for &pe in self.team().state.members().pes() {
            let is_shared = owner.0.layout.has_gpu(pe) && owner.0.reach(pe) >= crate::Reach::Mapped;
            ensure!(is_shared, Invalid, "PE {pe} of the context's team is not in GpuShared");
        }
        if owner.0.team_blocks.has_any() {
            owner.1.borrow_mut().peers.extend(self.team().state.members().pes());
        }
        // SAFETY: every member has a GPU that this one reaches, and loading the kernel mapped their heaps.
        Ok(unsafe { device::SharedCtx::new(team) })
    }
}

macro_rules! tuples {
    ($($arg:ident $param:ident)*) => {
        #[allow(non_snake_case, unused_variables)]
        impl<$($param, $arg: Arg<$param>),*> Args<($($param,)*)> for ($($arg,)*)
        where
            ($($param,)*): Params,
        {
            fn resolve(self, owner: &Owner<'_>) -> Result<($($param,)*)> {
                let ($($arg,)*) = self;
                Ok(($($arg.resolve(owner)?,)*))
            }
        }
        tuples!(@shorter $($arg $param)*);
    };
    (@shorter) => {};
    (@shorter $arg:ident $param:ident $($rest:ident)*) => { tuples!($($rest)*); };
}

tuples! {
    A0 P0 A1 P1 A2 P2 A3 P3 A4 P4 A5 P5 A6 P6 A7 P7
    A8 P8 A9 P9 A10 P10 A11 P11 A12 P12 A13 P13 A14 P14 A15 P15
}
