//! Small wrappers of the operating system that both the bootstrap and the transport use.

use std::net::IpAddr;

use crate::{Error, Result};

/// Returns bytes from the kernel's cryptographic random number generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .map_err(Error::system("get random bytes"))?;
    Ok(bytes)
}

/// Returns the IP address of a socket address, if it has one.
///
/// # Safety
/// `at` is null, or points to a socket address of the family that it names.
pub unsafe fn address_of(at: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: `at` is checked for null, and is read as the structure of its own family.
    unsafe {
        match i32::from(at.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = at.cast::<libc::sockaddr_in>().read_unaligned().sin_addr;
                Some(address.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(at.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
