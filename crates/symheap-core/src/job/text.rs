//! Text in memory that other processes read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

/// A string of up to `N` bytes. Its user must synchronise writes with reads.
#[repr(C)]
pub struct SharedText<const N: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; N],
}

impl<const N: usize> SharedText<N> {
    /// Keeps as much of `text` as fits.
    pub fn set(&self, text: &str) {
        let text = &text[..text.floor_char_boundary(N)];
        self.bytes.iter().zip(text.bytes()).for_each(|(to, byte)| to.store(byte, Relaxed));
        self.len.store(text.len() as u32, Relaxed);
    }

    pub fn get(&self) -> String {
        let bytes = self.bytes.iter().take(self.len.load(Relaxed) as usize);
        String::from_utf8_lossy(&bytes.map(|byte| byte.load(Relaxed)).collect::<Vec<_>>()).into()
    }
}
