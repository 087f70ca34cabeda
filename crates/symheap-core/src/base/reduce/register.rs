//! Loads and stores of memory that another PE may be writing, a register at a time.
//!
//! Rust makes a race on a plain or a volatile access undefined, and has no atomic as wide as a vector.
//! These are assembly, which to the compiler is a relaxed atomic access to each byte.

/// Evaluates `$body` with the constant `$name` equal to `$n`.
macro_rules! with_constant {
    ($n:ident, $name:ident => $body:expr) => { with_constant!($n, $name => $body; 0 1 2 3 4 5 6 7) };
    ($n:ident, $name:ident => $body:expr; $($value:literal)*) => {
        match $n {
            $($value => { const $name: usize = $value; $body })*
            _ => unreachable!(),
        }
    };
}

/// A type that fits one register. Any bits are a valid value.
pub trait Register: Copy {
    /// Loads element `N` of an array of registers at `at`.
    ///
    /// # Safety
    /// The element is mapped, and the processor has the register.
    unsafe fn load<const N: usize>(at: usize) -> Self;
    /// Stores element `N` of an array of registers at `at`.
    ///
    /// # Safety
    /// As for [`load`](Self::load), and no reference that is in use points at the element.
    unsafe fn store<const N: usize>(self, at: usize);

    /// Like [`load`](Self::load), for an `n` below 8 that is constant after inlining and so becomes
    /// the instruction's offset.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    unsafe fn load_nth(at: usize, n: usize) -> Self {
        // SAFETY: element `n` is mapped, as this function requires.
        unsafe { with_constant!(n, N => Self::load::<N>(at)) }
    }

    /// Like [`store`](Self::store), for an `n` as in [`load_nth`](Self::load_nth).
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(always)]
    unsafe fn store_nth(self, at: usize, n: usize) {
        // SAFETY: element `n` is mapped and free of references, as this function requires.
        unsafe { with_constant!(n, N => self.store::<N>(at)) }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! registers {
    ($($(#[$feature:meta])? $ty:ty: $class:ident, $load:literal, $store:literal;)*) => {$(
        impl Register for $ty {
            $(#[$feature])?
            #[inline]
            unsafe fn load<const N: usize>(at: usize) -> Self {
                let value;
                // SAFETY: the instruction reads only element `N`, which is mapped, as this function
                // requires.
                unsafe {
                    std::arch::asm!($load, out($class) value, in(reg) at, const N * size_of::<Self>(), options(nostack, preserves_flags, readonly))
                };
                value
            }

            $(#[$feature])?
            #[inline]
            unsafe fn store<const N: usize>(self, at: usize) {
                // SAFETY: the instruction writes only element `N`, which is mapped and free of
                // references, as this function requires.
                unsafe { std::arch::asm!($store, in($class) self, in(reg) at, const N * size_of::<Self>(), options(nostack, preserves_flags)) }
            }
        }
    )*};
}

cfg_select! {
    target_arch = "x86_64" => {
        /// The vector register that every x86-64 processor has.
        pub type Vector = std::arch::x86_64::__m128i;

        registers! {
            u8: reg_byte, "mov {}, [{} + {}]", "mov [{1} + {2}], {0}";
            u16: reg, "movzx {:e}, word ptr [{} + {}]", "mov [{1} + {2}], {0:x}";
            u32: reg, "mov {:e}, [{} + {}]", "mov [{1} + {2}], {0:e}";
            u64: reg, "mov {}, [{} + {}]", "mov [{1} + {2}], {0}";
            Vector: xmm_reg, "movups {}, [{} + {}]", "movups [{1} + {2}], {0}";
            #[target_feature(enable = "avx")]
            std::arch::x86_64::__m256i: ymm_reg, "vmovups {}, [{} + {}]", "vmovups [{1} + {2}], {0}";
            #[target_feature(enable = "avx512f")]
            std::arch::x86_64::__m512i: zmm_reg, "vmovups {}, [{} + {}]", "vmovups [{1} + {2}], {0}";
        }
    }
    target_arch = "aarch64" => {
        /// The vector register that every AArch64 processor has.
        pub type Vector = std::arch::aarch64::uint8x16_t;

        registers! {
            u8: reg, "ldrb {:w}, [{}, #{}]", "strb {:w}, [{}, #{}]";
            u16: reg, "ldrh {:w}, [{}, #{}]", "strh {:w}, [{}, #{}]";
            u32: reg, "ldr {:w}, [{}, #{}]", "str {:w}, [{}, #{}]";
            u64: reg, "ldr {}, [{}, #{}]", "str {}, [{}, #{}]";
            Vector: vreg, "ldr {:q}, [{}, #{}]", "str {:q}, [{}, #{}]";
        }
    }
    _ => {
        /// A stand-in for a vector register on other processors.
        pub type Vector = u128;

        impl<T: bytemuck::Pod> Register for T {
            unsafe fn load<const N: usize>(at: usize) -> Self {
                let mut value = T::zeroed();
                // SAFETY: element `N` is mapped, as this function requires, and `value` is a local
                // of the same size.
                unsafe { crate::base::host_copy(&raw mut value as usize, at + N * size_of::<T>(), size_of::<T>()) };
                value
            }

            unsafe fn store<const N: usize>(self, at: usize) {
                // SAFETY: element `N` is mapped and free of references, as this function requires,
                // and `self` has its size.
                unsafe { crate::base::host_copy(at + N * size_of::<T>(), &raw const self as usize, size_of::<T>()) }
            }
        }
    }
}
