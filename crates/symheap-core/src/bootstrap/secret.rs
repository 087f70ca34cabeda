//! A job's secret. It never travels over a connection of ours: each side proves that it has it.

use hmac_sha256::{HMAC, Hash};

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(Hash::hash(bytes))
    }

    /// A value that only those who have the secret can work out, for one `purpose`.
    pub fn derive(&self, purpose: &str, bytes: &[u8]) -> Proof {
        HMAC::mac([purpose.as_bytes(), &[0], bytes].concat(), self.0)
    }

    /// Whether `proof` is that value. It takes as long wherever they differ.
    pub fn confirms(&self, purpose: &str, bytes: &[u8], proof: &Proof) -> bool {
        let differences = self.derive(purpose, bytes).into_iter().zip(proof).map(|(a, b)| a ^ b);
        differences.fold(0, |all, bits| std::hint::black_box(all | bits)) == 0
    }

    pub fn number(&self, purpose: &str, bytes: &[u8]) -> u64 {
        bytemuck::pod_read_unaligned(&self.derive(purpose, bytes)[..8])
    }
}
