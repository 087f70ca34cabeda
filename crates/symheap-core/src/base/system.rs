//! Small queries of the operating system: the clock, thread ids, the host's name and IP addresses.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::{IpAddr, Ipv6Addr};

use crate::{Error, Result};

/// One second, in the unit of [`now`].
pub(crate) const SECOND: u64 = 1_000_000_000;

/// Nanoseconds on a monotonic clock that all processes of the node share.
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

/// The kernel's id of the calling thread.
pub(crate) fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// A hash that is the same in every process.
pub(crate) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Names a process of this host in a message: `(process 123 on host a)`.
pub fn whereabouts(process: u32) -> String {
    format!("(process {process} on host {})", host_name())
}

/// An IPv6 address as it is, and an IPv4 address in its IPv6-mapped form.
pub(crate) fn to_octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The inverse of [`to_octets`].
pub(crate) fn from_octets(octets: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(octets).to_canonical()
}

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
