//! Loading libfabric at run time, and choosing a provider and a domain.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use super::sys::{Fid, Info};
use super::{Owned, sys};
use crate::base::system::address_of;
use crate::base::{environment, signals};
use crate::transport::nic::{Domain, Wishes};
use crate::{Error, Result, bail, ensure, error};

const SHARED_RECEIVES: &str = "FI_OFI_RXM_USE_SRX";

/// The functions that libfabric exports, without their prefix `fi_`. It is never unloaded.
pub struct Library {
    version: unsafe extern "C" fn() -> u32,
    getinfo: unsafe extern "C" fn(u32, usize, usize, u64, *const Info, *mut *mut Info) -> c_int,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut sys::FabricAttr, *mut Fid, usize) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Runs `load`, and then restores the signal handlers. Some libraries that libfabric loads install
/// their own, which turn a crash into a file in the working directory.
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let kept = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM];
    let actions = kept.map(signals::action);
    let loaded = load();
    for (signal, action) in kept.into_iter().zip(actions) {
        // SAFETY: each signal gets back the action that it had.
        unsafe { libc::sigaction(signal, &action, null_mut()) };
    }
    loaded
}

impl Library {
    /// Loads the library on first use.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        // SAFETY: the fields have the signatures of libfabric's headers, and the library stays loaded.
        let load = || unsafe {
            // Without a shared receive queue, verbs posts 2 MiB of buffers for each peer.
            if std::env::var_os(SHARED_RECEIVES).is_none() {
                environment::add(SHARED_RECEIVES, "1");
            }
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
        let loaded = LOADED.get_or_init(|| keeping_signals(load).map_err(why)).as_ref();
        loaded.map_err(|why| error!(Unavailable, "a job on several nodes needs libfabric: {why}"))
    }

    /// Returns the text for an error code of either sign.
    pub fn explain(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` returns a static C string for any code.
        unsafe { text((self.strerror)(code.abs())) }
    }

    /// Turns a negative `status` into an error that says what we were `doing`.
    pub fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status < 0 { Err(Error::system(doing)(self.explain(status))) } else { Ok(()) }
    }

    /// Returns the object that `call` opens through its argument.
    pub(super) fn open(&self, doing: &str, call: impl FnOnce(*mut Fid) -> c_int) -> Result<Owned> {
        let mut fid = null_mut();
        self.check(doing, call(&mut fid)).map(|()| Owned(fid))
    }

    /// The version of the API that we use.
    pub fn api(&self) -> u32 {
        // SAFETY: `fi_version` has no precondition.
        unsafe { (self.version)() }.min(*sys::VERSIONS.end())
    }

    /// Lists the configurations that suit us, best first. They must have the capabilities `more` too.
    fn candidates(&'static self, more: u64) -> Result<InfoList> {
        // SAFETY: `fi_dupinfo(NULL)` allocates an `fi_info` with all its attribute structures zeroed.
        unsafe {
            let version = self.api();
            ensure!(sys::VERSIONS.contains(&version), Unavailable, "libfabric is older than 1.9");
            let hints = InfoList((self.dupinfo)(null()), self);
            let Some(wanted) = hints.0.as_mut() else { bail!(System, "libfabric has no memory") };
            wanted.caps = sys::MSG | sys::RMA | more;
            wanted.mode = sys::CONTEXT | sys::CONTEXT2;
            (*wanted.ep_attr).r#type = sys::EP_RDM;
            (*wanted.tx_attr).op_flags = sys::DELIVERY_COMPLETE;
            let domain = &mut *wanted.domain_attr;
            (domain.threading, domain.resource_mgmt) = (sys::THREAD_DOMAIN, sys::RM_ENABLED);
            domain.mr_mode = sys::MR_LOCAL
                | sys::MR_VIRT_ADDR
                | sys::MR_ALLOCATED
                | sys::MR_PROV_KEY
                | sys::MR_ENDPOINT
                | sys::MR_HMEM;
            let mut list = InfoList(null_mut(), self);
            keeping_signals(|| (self.getinfo)(version, 0, 0, 0, hints.0, &mut list.0));
            Ok(list)
        }
    }

    /// Returns the domain of the best provider that suits the `wishes`.
    pub fn choose(&'static self, wishes: &Wishes) -> Result<InfoList> {
        // Loopback does not count as communication between nodes.
        let between = if wishes.address.is_loopback() { 0 } else { sys::REMOTE_COMM };
        let with_hmem = wishes.hmem.then(|| self.candidates(between | sys::HMEM)).transpose()?;
        let lists = [with_hmem, Some(self.candidates(between)?)];
        // SAFETY: the lists own complete `fi_info`s and outlive all references to them. A source
        // address is read as a `sockaddr` only if its format is one.
        unsafe {
            let firsts = lists.iter().flatten().map(|list| list.0.as_ref());
            let address = |info: &Info| {
                let is_ip = (sys::SOCKADDR..=sys::SOCKADDR_IN6).contains(&info.addr_format);
                is_ip.then(|| address_of(info.src_addr)).flatten()
            };
            let all = firsts
                .flat_map(|first| std::iter::successors(first, |info| info.next.as_ref()))
                .filter(|info| {
                    info.caps & sys::REMOTE_COMM != 0 || address(info) == Some(wishes.address)
                });
            let provider = |info: &Info| text((*info.fabric_attr).prov_name);
            let Some(best) = all.clone().next() else {
                let chosen =
                    std::env::var("FI_PROVIDER").map(|name| format!(" (FI_PROVIDER={name})"));
                bail!(
                    Unavailable,
                    "libfabric has no provider with reliable messages and RMA between nodes{}: see `fi_info`",
                    chosen.unwrap_or_default()
                );
            };
            let offered: Vec<_> = all.filter(|info| provider(info) == provider(best)).collect();
            let domain = |info: &&Info| Domain {
                name: text((*info.domain_attr).name),
                address: address(info),
            };
            let domains: Vec<_> = offered.iter().map(domain).collect();
            let chosen = (self.dupinfo)(offered[wishes.choose(&provider(best), &domains)?]);
            ensure!(!chosen.is_null(), System, "libfabric has no memory");
            Ok(InfoList(chosen, self))
        }
    }
}

/// An owned list of `fi_info`s. A null pointer is the empty list.
pub struct InfoList(pub *mut Info, &'static Library);

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: libfabric allocated the list, and `fi_freeinfo` accepts null.
        unsafe { (self.1.freeinfo)(self.0) }
    }
}

/// Copies a C string. Null gives the empty string.
///
/// # Safety
/// `at` is null or points to a C string.
pub unsafe fn text(at: *const c_char) -> String {
    // SAFETY: the closure runs only if `at` is not null, and it then points to a C string.
    let text = (!at.is_null()).then(|| unsafe { CStr::from_ptr(at) });
    text.unwrap_or_default().to_string_lossy().into()
}
