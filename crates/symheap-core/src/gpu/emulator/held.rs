//! The puts of a grid that nothing has required yet.

use std::collections::BTreeMap;

use symheap_device::abi::emulated::Put;

/// A put arrives in the end even with no fence: after this many rounds of its grid's threads.
const PATIENCE: u32 = 256;
/// It also arrives when this many stores are held, which bounds their memory.
const MOST: usize = 1 << 20;

/// Whatever is still held when it is dropped is lost, so it is dropped only when its grid has ended.
#[derive(Default)]
pub struct Held {
    /// By block, in order.
    puts: BTreeMap<usize, Vec<Put>>,
    stores: usize,
    rounds: u32,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.stores == 0
    }

    pub fn add(&mut self, block: usize, put: Put) {
        self.puts.entry(block).or_default().push(put);
        self.stores += 1;
        if self.stores >= MOST {
            self.deliver_all();
        }
    }

    pub fn deliver(&mut self, block: usize) {
        for put in self.puts.remove(&block).unwrap_or_default() {
            self.stores -= 1;
            // SAFETY: its grid has not ended.
            unsafe { put.deliver() }
        }
    }

    pub fn deliver_all(&mut self) {
        while let Some((&block, _)) = self.puts.first_key_value() {
            self.deliver(block);
        }
    }

    /// Follows a round in which every thread has run.
    pub fn age(&mut self) {
        self.rounds = if self.is_empty() { 0 } else { self.rounds + 1 };
        if self.rounds >= PATIENCE {
            self.rounds = 0;
            self.deliver_all();
        }
    }
}
