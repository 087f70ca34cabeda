//! Red zones behind host blocks, in a program that was compiled with AddressSanitizer.

use std::ops::Range;
use std::sync::LazyLock;

use super::Heap;

/// The least bytes of a red zone.
const BYTES: usize = 256;

type Mark = unsafe extern "C" fn(usize, usize);

/// The sanitizer's functions that poison a range, and that make it accessible again.
static MARKS: LazyLock<Option<[Mark; 2]>> = LazyLock::new(|| {
    let program = libloading::os::unix::Library::this();
    // SAFETY: both functions take an address and a size, and stay loaded with the program.
    let find = |name: &str| unsafe { program.get::<Mark>(name).ok().map(|mark| *mark) };
    Some([find("__asan_poison_memory_region")?, find("__asan_unpoison_memory_region")?])
});

impl Heap {
    /// The bytes to add to a block.
    pub fn red_zone(&self) -> usize {
        if !self.on_device && !self.is_pool && MARKS.is_some() { BYTES } else { 0 }
    }

    /// Has the sanitizer refuse, or again allow, accesses to `addresses` on all PEs of the node.
    pub fn poison(&self, addresses: Range<usize>, is_poisoned: bool) {
        if let Some(marks) = MARKS.filter(|_| self.red_zone() != 0) {
            for at in self.backing.instances(addresses.start - self.segment) {
                // SAFETY: the range is in a window, and only the sanitizer's own tables change.
                unsafe { marks[usize::from(!is_poisoned)](at, addresses.len()) };
            }
        }
    }
}
