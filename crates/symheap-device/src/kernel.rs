//! Kernels and their parameters: what `#[kernel]` expands to.

use core::marker::PhantomData;

use bytemuck::Pod;

use crate::abi::Handle;
use crate::sealed::Sealed;
use crate::{Array, Ctx, Element, Memory, Pe, SharedCtx, Slot, Team, World};

/// What a kernel can take: plain data, a [`View`](crate::View), a [`Span`](crate::Span), a
/// [`Slot`], a [`Team`], a [`Ctx`] or a [`SharedCtx`].
///
/// # Safety
/// The type is laid out alike on the host and on the GPU. Derive `Element` instead of this.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take `{Self}`",
    note = "it takes numbers, arrays, `View`, `Span`, `Slot`, `Team` and contexts",
    note = "a struct needs `#[derive(Clone, Copy, symheap::device::Element)]` and `#[repr(C)]`",
    note = "pass a `bool` as an integer, and a slice as a `View`"
)]
pub unsafe trait Param: Copy + 'static {}

// SAFETY: plain data has the same layout on both sides.
#[diagnostic::do_not_recommend]
unsafe impl<T: Pod> Param for T {}
// SAFETY: it is `repr(C)`, and its fields are integers.
unsafe impl<T: Element, M: Memory> Param for Array<T, M> {}
// SAFETY: it is `repr(C)`, and its fields are integers.
unsafe impl<T: Element> Param for Slot<T> {}
// SAFETY: it is `repr(C)`, and its fields are integers.
unsafe impl Param for Team {}
// SAFETY: it is a transparent wrapper of a `Team`.
unsafe impl Param for Ctx {}
// SAFETY: it is a transparent wrapper of a `Team`.
unsafe impl Param for SharedCtx {}

/// A kernel's parameters after the [`Pe`]: a tuple of up to 16 [`Param`]s.
pub trait Params: Copy + Sealed + 'static {
    /// The same values with a fixed layout, which a tuple lacks.
    #[doc(hidden)]
    type Packed: Copy;
    #[doc(hidden)]
    fn pack(self) -> Self::Packed;
    #[doc(hidden)]
    fn unpack(packed: Self::Packed) -> Self;
}

/// A cell of the list into which a tuple is packed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pair<A, B>(A, B);

impl Sealed for () {}
impl Params for () {
    type Packed = ();
    fn pack(self) {}
    fn unpack((): ()) {}
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Sealed for ($first, $($rest,)*) {}
        #[allow(non_snake_case)]
        impl<$first: Param, $($rest: Param),*> Params for ($first, $($rest,)*) {
            type Packed = Pair<$first, <($($rest,)*) as Params>::Packed>;

            #[inline(always)]
            fn pack(self) -> Self::Packed {
                let ($first, $($rest,)*) = self;
                Pair($first, ($($rest,)*).pack())
            }

            #[inline(always)]
            fn unpack(Pair($first, rest): Self::Packed) -> Self {
                let ($($rest,)*) = Params::unpack(rest);
                ($first, $($rest,)*)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);

/// The one parameter of a kernel's entry point.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Launch<P: Params> {
    /// The PE's handle for this launch.
    pub handle: Handle,
    /// The kernel's arguments.
    pub params: P::Packed,
}

/// Runs one thread of a kernel.
///
/// # Safety
/// The runtime made `launch`, and the caller is one of the threads that it launched.
#[inline(always)]
pub unsafe fn enter<P: Params>(launch: Launch<P>, body: impl FnOnce(Pe, P)) {
    let pe = Pe { handle: launch.handle, route: World, in_kernel: PhantomData };
    body(pe, P::unpack(launch.params));
}

/// A kernel's code, for the GPU and for the emulator.
pub struct Image {
    /// The function's name.
    pub name: &'static str,
    /// The most threads in a block, or 0 if the kernel sets no limit.
    pub max_threads: usize,
    /// Its PTX and LLVM IR, deflated, or why they were not built.
    pub compiled: Result<[&'static [u8]; 2], &'static str>,
    /// Runs one thread, given the bytes of a [`Launch`].
    pub emulate: unsafe fn(*const u8),
    /// Whether it is the library's built-in kernel.
    pub is_builtin: bool,
}

/// The body of a generic kernel, for a type of the kernel's name and generic parameters.
pub trait Generic {
    /// The kernel's parameters after the [`Pe`].
    type Params: Params;
    /// Runs one thread.
    fn run(pe: Pe, params: Self::Params);
}

/// An instance of a generic kernel that its `#[kernel]` lists. Generic host code that loads
/// `name::<T>` needs the bound `where name<T>: Instantiated`.
///
/// # Safety
/// Only `#[kernel]` implements it, with an image that takes the instance's parameters.
#[diagnostic::on_unimplemented(
    message = "the kernel `{Self}` is not among those that are compiled",
    note = "add its values to the kernel's attribute, as in `#[kernel(T = [f32, f64], N = [4])]`",
    note = "generic code needs the bound `{Self}: symheap::device::Instantiated`"
)]
pub unsafe trait Instantiated {
    #[doc(hidden)]
    fn image() -> &'static Image;
}

/// What [`#[kernel]`](macro@crate::kernel) makes of a function's name: a handle that the host
/// loads. It is a function so that a variable may have the same name.
pub type KernelFn<P> = fn() -> KernelCode<P>;

/// The code of a kernel whose parameters after the [`Pe`] are the tuple `P`.
#[derive(Clone, Copy)]
pub struct KernelCode<P> {
    image: &'static Image,
    params: PhantomData<fn(P) -> P>,
}

impl<P: Params> KernelCode<P> {
    /// # Safety
    /// Both forms of the code in `image` take a `Launch<P>`.
    #[doc(hidden)]
    pub const unsafe fn new(image: &'static Image) -> Self {
        Self { image, params: PhantomData }
    }

    #[doc(hidden)]
    pub fn image(self) -> &'static Image {
        self.image
    }

    /// The function's name.
    pub fn name(self) -> &'static str {
        self.image.name
    }
}
