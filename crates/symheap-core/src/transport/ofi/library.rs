//! Loading libfabric, and choosing among what it offers.

use std::ffi::{CStr, c_char, c_int};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use super::sys;
use super::sys::{Fid, Info};
use crate::bootstrap::interfaces::address_of;
use crate::{Error, ErrorKind, Result, bail, ensure};

/// The functions that it exports. It is never unloaded.
pub struct Library {
    version: unsafe extern "C" fn() -> u32,
    getinfo: unsafe extern "C" fn(u32, usize, usize, u64, *const Info, *mut *mut Info) -> c_int,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut sys::FabricAttr, *mut Fid, usize) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Runs `load`, and undoes what libraries under libfabric do to signals as they are loaded: some
/// turn a crash into a file in the working folder.
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // SAFETY: zeros are an action, and each signal gets back the one that it had.
    unsafe {
        let actions = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            (signal, action)
        });
        let loaded = load();
        actions
            .iter()
            .for_each(|(signal, action)| _ = libc::sigaction(*signal, action, null_mut()));
        loaded
    }
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: these are the signatures in its headers, and the library is kept.
        let load = || unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new("libfabric.so.1")?);
            Ok(Self {
                version: *library.get("fi_version")?,
                getinfo: *library.get("fi_getinfo")?,
                dupinfo: *library.get("fi_dupinfo")?,
                freeinfo: *library.get("fi_freeinfo")?,
                fabric: *library.get("fi_fabric")?,
                strerror: *library.get("fi_strerror")?,
            })
        };
        let why = |error: libloading::Error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        };
        LOADED.get_or_init(|| keeping_signals(load).map_err(why)).as_ref().map_err(|why| {
            let message = format!("a job on several machines needs libfabric: {why}");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    pub fn explain(&self, code: c_int) -> String {
        // SAFETY: it gives a static text for any code.
        unsafe { text((self.strerror)(code.abs())) }
    }

    /// What suits us, best first, which reaches GPU memory too if `hmem`.
    fn offers(&'static self, hmem: bool) -> Result<Offer> {
        // SAFETY: the hints come zeroed, with all their parts.
        unsafe {
            let version = (self.version)().min(*sys::VERSIONS.end());
            ensure!(sys::VERSIONS.contains(&version), Unavailable, "libfabric is older than 1.9");
            let hints = Offer((self.dupinfo)(null()), self);
            let Some(wanted) = hints.0.as_mut() else { bail!(System, "libfabric has no memory") };
            wanted.caps = sys::MSG | sys::RMA | sys::REMOTE_COMM | if hmem { sys::HMEM } else { 0 };
            wanted.mode = sys::CONTEXTS;
            (*wanted.ep).kind = sys::EP_RDM;
            (*wanted.tx).op_flags = sys::DELIVERY_COMPLETE;
            let domain = &mut *wanted.domain;
            (domain.threading, domain.resource_mgmt) = (sys::THREAD_DOMAIN, sys::RM_ENABLED);
            domain.mr_mode = sys::MR_LOCAL
                | sys::MR_VIRT_ADDR
                | sys::MR_ALLOCATED
                | sys::MR_PROV_KEY
                | sys::MR_ENDPOINT
                | sys::MR_HMEM;
            let mut list = Offer(null_mut(), self);
            keeping_signals(|| (self.getinfo)(version, 0, 0, 0, hints.0, &mut list.0));
            Ok(list)
        }
    }

    /// The best provider's best domain: that of the address `near`, if it has one there.
    pub fn choose(&'static self, near: IpAddr, wants_hmem: bool) -> Result<Offer> {
        let lists = [wants_hmem.then(|| self.offers(true)).transpose()?, Some(self.offers(false)?)];
        // SAFETY: each is a list of whole offers, until it is dropped.
        unsafe {
            let all = lists
                .iter()
                .flatten()
                .flat_map(|list| std::iter::successors(list.0.as_ref(), |info| info.next.as_ref()));
            let provider = |info: &Info| text((*info.fabric).prov_name);
            let Some(best) = all.clone().next() else {
                let chosen =
                    std::env::var("FI_PROVIDER").map(|name| format!(" (FI_PROVIDER={name})"));
                bail!(
                    Unavailable,
                    "libfabric has no provider with reliable messages and RMA between machines{}: see `fi_info`",
                    chosen.unwrap_or_default()
                );
            };
            let is_near = |info: &&Info| {
                provider(info) == provider(best)
                    && sys::SOCKET_FORMATS.contains(&info.addr_format)
                    && address_of(info.src_addr) == Some(near)
            };
            let chosen = Offer((self.dupinfo)(all.clone().find(is_near).unwrap_or(best)), self);
            ensure!(!chosen.0.is_null(), System, "libfabric has no memory");
            Ok(chosen)
        }
    }
}

/// A list of `fi_info`s.
pub struct Offer(pub *mut Info, &'static Library);

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: libfabric made the list, which may be empty.
        unsafe { (self.1.freeinfo)(self.0) }
    }
}

/// # Safety
/// `at` is null or a C string.
pub unsafe fn text(at: *const c_char) -> String {
    if at.is_null() {
        String::new()
    } else {
        // SAFETY: the caller's contract.
        unsafe { CStr::from_ptr(at) }.to_string_lossy().into()
    }
}
