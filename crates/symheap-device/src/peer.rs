//! The one place that decides whether a peer is remote, and the two paths to its memory.
//!
//! A call resolves its target to a [`Peer`], and then runs its operation through [`with_path!`].
//! Memory that this GPU maps is reached by loads and stores ([`Direct`]). That of another node, or of
//! a GPU without peer access, is reached by requests to this PE's proxy thread ([`Proxied`]).

use crate::abi::{self, AmoOp, DataType, Fault, Handle};
use crate::arch::{self, Global, Ordered, Posted, Relaxed, Store};
use crate::copy::DEEP;
use crate::fault::require;
use crate::membership::require_member;
use crate::observe::Traffic;
use crate::proxy::Form;
use crate::{Group, Number, Route, Source, proxy};

/// Whether only the proxy reaches the memory for which [`Handle::look_up`] has returned `entry`.
#[inline(always)]
pub fn is_remote(entry: u16) -> bool {
    entry & abi::IS_REMOTE != 0
}

/// A symmetric address, resolved on a peer.
#[derive(Clone, Copy)]
pub struct Peer {
    /// The mapped address, or for a remote PE its [remote address](proxy::remote_address).
    pub at: usize,
    is_proxied: bool,
}

impl Peer {
    /// The memory that is mapped at `at`.
    #[inline(always)]
    pub fn direct(at: usize) -> Self {
        Self { at, is_proxied: false }
    }

    /// This PE's symmetric address `at`, on the PE of this node that has `segment`.
    #[inline(always)]
    pub fn in_segment(handle: Handle, at: usize, segment: u32) -> Self {
        Self::direct(handle.on(segment, at))
    }

    /// Resolves `at` on any PE of any job, by the peer table. Remote traffic is not counted here,
    /// since the host counts it.
    #[inline(always)]
    #[track_caller]
    pub fn look_up(handle: Handle, at: usize, pe: usize, traffic: Traffic) -> Self {
        let entry = handle.look_up(at, pe);
        require(entry.is_some(), Fault::NoSuchPe, pe, handle.world()[1] as usize);
        if !traffic.is_empty() {
            require_member(handle, at, pe);
        }
        let entry = entry.unwrap_or(0);
        if is_remote(entry) {
            return Self { at: proxy::remote_address(at, pe), is_proxied: true };
        }
        traffic.count(handle, entry as u8 as usize);
        Self::in_segment(handle, at, (entry as u8).into())
    }

    /// Whether it takes the proxied path. Operations use [`with_path!`] instead of asking.
    #[inline(always)]
    pub fn is_proxied(self) -> bool {
        self.is_proxied
    }

    /// Sends a mapped peer down the proxied path too if `needs_proxy` says so, as for an atomic that
    /// this GPU cannot perform.
    #[inline(always)]
    pub fn or_proxied(self, needs_proxy: impl FnOnce() -> bool) -> Self {
        Self { is_proxied: self.is_proxied || needs_proxy(), ..self }
    }

    /// Another resolved address on the same peer.
    #[inline(always)]
    pub fn at_address(self, at: usize) -> Self {
        Self { at, ..self }
    }
}

/// Evaluates `$body` with `$path` as the [`Path`] to `$peer`. A function that took closures would
/// lose the caller's line, which error messages name.
///
/// `or` does what [`Peer::or_proxied`] does, but as a second branch instead of a stored flag.
macro_rules! with_path {
    ($peer:expr, $(or $needs_proxy:expr,)? |$path:ident| $body:expr) => {{
        let peer: $crate::peer::Peer = $peer;
        if peer.is_proxied() $(|| $needs_proxy)? {
            let $path = $crate::peer::Proxied(peer.at);
            $body
        } else {
            let $path = $crate::peer::Direct(peer.at);
            $body
        }
    }};
}
pub(crate) use with_path;

/// The one-sided operations on an address of a peer.
pub trait Path {
    /// Reads a `T`.
    ///
    /// # Safety
    /// The address has an aligned `T`, for which any bits are valid.
    unsafe fn read<T>(self, handle: Handle) -> T;

    /// Writes a `T`. A direct write uses the stores of `S`.
    ///
    /// # Safety
    /// The address has an aligned `T`, which has no padding.
    unsafe fn write<S: Store, T>(self, handle: Handle, value: T);

    /// Puts `len` elements from `src`. A direct put has `depth` loads in flight in each thread.
    /// Returns whether it has also updated the signal of its `form`.
    ///
    /// # Safety
    /// The address and `src` each have `len` aligned elements.
    #[track_caller]
    unsafe fn put<T, S: Source<T>, R: Route>(
        self,
        group: Group<R>,
        form: Form,
        depth: u32,
        src: usize,
        len: usize,
    ) -> bool;

    /// Gets `len` elements into `dst`.
    ///
    /// # Safety
    /// The address and `dst` each have `len` aligned elements, and `dst` may be written.
    #[track_caller]
    unsafe fn get<T, D: Source<T>, R: Route>(
        self,
        group: Group<R>,
        blocks: bool,
        dst: usize,
        len: usize,
    );

    /// Reads a word atomically, and acquires.
    ///
    /// # Safety
    /// The address has an aligned `T`.
    unsafe fn atomic_fetch<T: Number>(self, handle: Handle) -> T;

    /// Writes a word atomically.
    ///
    /// # Safety
    /// The address has an aligned `T`.
    unsafe fn atomic_set<T: Number>(self, handle: Handle, value: T);

    /// Does any atomic, and returns the old value if it `fetches`. A direct one is left to `perform`.
    ///
    /// # Safety
    /// The address has an aligned word of the dtype.
    unsafe fn atomic(
        self,
        handle: Handle,
        kind: (DataType, AmoOp),
        fetches: bool,
        operands: [u64; 2],
        perform: impl FnOnce(usize) -> u64,
    ) -> u64;

    /// Sets or adds to a signal, releasing what came before.
    ///
    /// # Safety
    /// The address has an aligned 8-byte word.
    unsafe fn signal(self, handle: Handle, op: AmoOp, value: u64);
}

/// A mapped address, which the calling threads load from and store to.
pub struct Direct(pub usize);

impl Path for Direct {
    #[inline(always)]
    unsafe fn read<T>(self, _: Handle) -> T {
        // SAFETY: the address has a mapped and aligned `T`, for which any bits are valid.
        unsafe { arch::read::<Relaxed, T, T>(self.0) }
    }

    #[inline(always)]
    unsafe fn write<S: Store, T>(self, _: Handle, value: T) {
        // SAFETY: the address has a mapped and aligned `T`, which has no padding.
        unsafe { arch::write::<S, T, T>(self.0, value) }
    }

    #[inline(always)]
    unsafe fn put<T, S: Source<T>, R: Route>(
        self,
        group: Group<R>,
        _: Form,
        depth: u32,
        src: usize,
        len: usize,
    ) -> bool {
        // SAFETY: both ranges are mapped and have `len` elements, and no reference points into a
        // heap.
        unsafe { group.contiguous::<T, S::Access, Posted<Global>>(depth, self.0, src, len) };
        false
    }

    #[inline(always)]
    unsafe fn get<T, D: Source<T>, R: Route>(
        self,
        group: Group<R>,
        _: bool,
        dst: usize,
        len: usize,
    ) {
        // SAFETY: both ranges are mapped and have `len` elements, and `dst` may be written.
        unsafe { group.contiguous::<T, Relaxed, D::Access>(DEEP, dst, self.0, len) }
    }

    #[inline(always)]
    unsafe fn atomic_fetch<T: Number>(self, _: Handle) -> T {
        // SAFETY: the address has a mapped and aligned `T`, and any bits are a number.
        unsafe { arch::read::<Ordered, T, T>(self.0) }
    }

    #[inline(always)]
    unsafe fn atomic_set<T: Number>(self, _: Handle, value: T) {
        // SAFETY: the address has a mapped and aligned `T` in a heap.
        unsafe { Relaxed::store::<T>(self.0, value.to_word().into()) }
    }

    #[inline(always)]
    unsafe fn atomic(
        self,
        _: Handle,
        _: (DataType, AmoOp),
        _: bool,
        _: [u64; 2],
        perform: impl FnOnce(usize) -> u64,
    ) -> u64 {
        perform(self.0)
    }

    #[inline(always)]
    unsafe fn signal(self, _: Handle, op: AmoOp, value: u64) {
        // SAFETY: the address has a mapped and aligned 8-byte word in a heap.
        unsafe {
            if op == AmoOp::Set {
                Ordered::store::<u64>(self.0, value.into());
            } else {
                arch::add_release(self.0, value);
            }
        }
    }
}

/// An address on which the proxy thread operates for the kernel.
pub struct Proxied(pub usize);

impl Path for Proxied {
    #[inline(always)]
    unsafe fn read<T>(self, handle: Handle) -> T {
        // SAFETY: the remote address has a `T`, for which any bits are valid.
        unsafe { proxy::read(handle, self.0) }
    }

    #[inline(always)]
    unsafe fn write<S: Store, T>(self, handle: Handle, value: T) {
        // SAFETY: the remote address has a `T`, which has no padding.
        unsafe { proxy::write(handle, self.0, value) }
    }

    #[inline(always)]
    unsafe fn put<T, S: Source<T>, R: Route>(
        self,
        group: Group<R>,
        form: Form,
        _: u32,
        src: usize,
        len: usize,
    ) -> bool {
        // SAFETY: the remote address and `src` each have `len` elements.
        unsafe { group.transfer_remote::<T, S>(form, self.0, src, len) }
    }

    #[inline(always)]
    unsafe fn get<T, D: Source<T>, R: Route>(
        self,
        group: Group<R>,
        blocks: bool,
        dst: usize,
        len: usize,
    ) {
        // SAFETY: the remote address and `dst` each have `len` elements.
        unsafe { group.transfer_remote::<T, D>(Form::new(false, blocks), self.0, dst, len) };
    }

    #[inline(always)]
    unsafe fn atomic_fetch<T: Number>(self, handle: Handle) -> T {
        // SAFETY: the address has an aligned word of the dtype of `T`.
        unsafe {
            T::from_word(proxy::update(handle, (T::DTYPE, AmoOp::Fetch), true, self.0, [0; 2]))
        }
    }

    #[inline(always)]
    unsafe fn atomic_set<T: Number>(self, handle: Handle, value: T) {
        // SAFETY: the address has an aligned word of the dtype of `T`.
        unsafe {
            proxy::update(handle, (T::DTYPE, AmoOp::Set), false, self.0, [value.to_word(); 2]);
        }
    }

    #[inline(always)]
    unsafe fn atomic(
        self,
        handle: Handle,
        kind: (DataType, AmoOp),
        fetches: bool,
        operands: [u64; 2],
        _: impl FnOnce(usize) -> u64,
    ) -> u64 {
        // SAFETY: the address has an aligned word of the dtype.
        unsafe { proxy::update(handle, kind, fetches, self.0, operands) }
    }

    #[inline(always)]
    unsafe fn signal(self, handle: Handle, op: AmoOp, value: u64) {
        // SAFETY: the address has an aligned 8-byte word.
        unsafe {
            proxy::update(handle, (DataType::U64, op), false, self.0, [value; 2]);
        }
    }
}
