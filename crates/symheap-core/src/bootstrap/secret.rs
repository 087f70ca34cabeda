//! A job's secret. The bootstrap protocol never sends it: each side proves that it has it, with an
//! HMAC.

use hmac_sha256::{HMAC, Hash};
use subtle::ConstantTimeEq;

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

    /// Whether `proof` is the value that [`derive`](Self::derive) gives. The comparison takes
    /// constant time.
    pub fn confirms(&self, purpose: &str, bytes: &[u8], proof: &Proof) -> bool {
        self.derive(purpose, bytes).ct_eq(proof).into()
    }

    pub fn number(&self, purpose: &str, bytes: &[u8]) -> u64 {
        bytemuck::pod_read_unaligned(&self.derive(purpose, bytes)[..8])
    }
}

#[test]
fn a_proof_holds_for_one_secret_purpose_and_nonce() {
    let secret = Secret::new(b"one");
    let proof = secret.derive("root", b"nonce");
    assert!(secret.confirms("root", b"nonce", &proof));
    assert!(!secret.confirms("participant", b"nonce", &proof));
    assert!(!secret.confirms("root", b"other", &proof));
    assert!(!Secret::new(b"two").confirms("root", b"nonce", &proof));
}
