//! Shared and constant memory.

use core::marker::PhantomData;

use bytemuck::Pod;

use crate::abi::Fault;
use crate::fault::require;
use crate::{Atomic, AtomicNumber, BlockAtomics, Element, Span, arch};

/// Both kinds of memory are aligned to this.
const ALIGN: usize = 128;

/// Declares an array in the block's shared memory, as a [`Span`]. It starts with unknown contents.
/// An array of [`Atomic`] words is a [`BlockAtomics`].
///
/// ```no_run
/// symheap_device::shared!(tile: [f32; 256]);
/// tile.set(0, 1.0);
/// ```
#[macro_export]
macro_rules! shared {
    ($name:ident: [$ty:ty; $len:expr]) => {
        let $name = $crate::abi::static_shared::<
            $ty,
            { $len },
            { $crate::site_id!($name, module_path!()) },
        >();
    };
}

/// Declares an array in constant memory, as a [`Constant`]. It holds zeros until the host sets it.
///
/// ```
/// symheap_device::constant!(pub WEIGHTS: [f32; 9]);
/// ```
#[macro_export]
macro_rules! constant {
    ($(#[$doc:meta])* $vis:vis $name:ident: [$ty:ty; $len:expr]) => {
        $(#[$doc])*
        $vis const $name: $crate::Constant<$ty, { $len }, { $crate::site_id!($name, "") }> =
            $crate::Constant::NEW;
    };
}

/// A number that identifies this declaration. The host's and the GPU's compilation agree on it if
/// they agree on `$more`, which they do not for a module path.
#[doc(hidden)]
#[macro_export]
macro_rules! site_id {
    ($name:ident, $more:expr) => {
        $crate::abi::site_id(file!(), concat!(line!(), ":", column!(), stringify!($name), $more))
    };
}

/// Hashes `site` and the base name of `file` with FNV-1a. The two compilations see different
/// folders.
pub const fn site_id(file: &str, site: &str) -> u64 {
    const fn mix(mut hash: u64, mut bytes: &[u8]) -> u64 {
        while let [byte, rest @ ..] = bytes {
            hash = (hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3);
            bytes = rest;
        }
        hash
    }
    let file = file.as_bytes();
    let mut start = file.len();
    while start > 0 && file[start - 1] != b'/' {
        start -= 1;
    }
    mix(mix(0xcbf2_9ce4_8422_2325, file.split_at(start).1), site.as_bytes())
}

/// What shared memory can hold: any [`Element`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not plain data, so shared memory cannot hold it",
    note = "a struct needs `#[derive(Clone, Copy, symheap::device::Element)]` and `#[repr(C)]`"
)]
pub trait InShared: Element {
    /// A [`Span`] for plain data, and [`BlockAtomics`] for atomic words.
    type Array;

    /// # Safety
    /// `span` is in shared memory.
    #[doc(hidden)]
    unsafe fn array(span: Span<Self::Value>) -> Self::Array;
}

#[diagnostic::do_not_recommend]
impl<T: Pod> InShared for T {
    type Array = Span<T>;

    #[inline(always)]
    unsafe fn array(span: Span<T>) -> Span<T> {
        span
    }
}

impl<T: AtomicNumber> InShared for Atomic<T> {
    type Array = BlockAtomics<T>;

    #[inline(always)]
    unsafe fn array(span: Span<T>) -> BlockAtomics<T> {
        BlockAtomics(span)
    }
}

/// What [`shared!`] expands to.
#[inline(always)]
pub fn static_shared<T: InShared, const N: usize, const ID: u64>() -> T::Array {
    const { assert!(align_of::<T::Value>() <= ALIGN) };
    let at = arch::static_shared::<T::Value, N, ID>();
    // SAFETY: the array has this size, lasts as long as the block and is reached by handles only.
    unsafe { T::array(Span::from_raw_parts(at as *mut T::Value, N)) }
}

/// The shared memory that the launch asked for, as elements of `T` with unknown contents.
#[inline(always)]
pub fn dynamic_shared<T: Pod>() -> Span<T> {
    const { assert!(align_of::<T>() <= ALIGN && size_of::<T>() > 0) };
    let (at, bytes) = arch::dynamic_shared();
    // SAFETY: the memory has this size, lasts as long as the block and is reached by handles only.
    unsafe { Span::from_raw_parts(at as *mut T, bytes / size_of::<T>()) }
}

/// An array in constant memory, declared by [`constant!`]. Each loaded kernel has its own copy.
#[derive(Clone, Copy)]
pub struct Constant<T, const N: usize, const ID: u64>(PhantomData<T>);

impl<T: Pod, const N: usize, const ID: u64> Constant<T, N, ID> {
    #[doc(hidden)]
    pub const NEW: Self = Self(PhantomData);

    /// Reads the element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, index: usize) -> T {
        require(index < N, Fault::Index, index, N);
        let at = arch::constant::<T, N, ID>() + index * size_of::<T>();
        // SAFETY: the element is in bounds, and any bits are a `T`.
        unsafe { arch::read::<arch::Const, T, T>(at) }
    }
}
