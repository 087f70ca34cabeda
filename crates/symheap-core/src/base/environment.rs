//! Adding an environment variable while other threads may be reading the environment.

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};

/// Adds the variable `name`, which is not set.
///
/// `setenv` may free the list that another thread's `getenv` is walking. This publishes a longer
/// copy in one store, and frees nothing.
pub fn add(name: &str, value: &str) {
    unsafe extern "C" {
        static environ: AtomicPtr<*mut c_char>;
    }
    let entry = CString::new(format!("{name}={value}")).expect("neither has a zero byte");
    // SAFETY: `environ` is null or a null-terminated list. Code that changes the environment in
    // another way must already exclude all other threads, including this one.
    unsafe {
        let old = environ.load(Ordering::Acquire);
        let entries = (0..).map_while(|i| (!old.is_null()).then(|| *old.add(i)));
        let kept = entries.take_while(|entry| !entry.is_null());
        let new: Vec<_> = kept.chain([entry.into_raw(), std::ptr::null_mut()]).collect();
        environ.store(new.leak().as_mut_ptr(), Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn readers_keep_their_variables_while_others_are_added() {
        let path = std::env::var_os("PATH");
        std::thread::scope(|scope| {
            let adding = scope.spawn(|| {
                (0..200).for_each(|i| super::add(&format!("ADDED_BY_A_TEST_{i}"), &i.to_string()));
            });
            while !adding.is_finished() {
                assert_eq!(std::env::var_os("PATH"), path);
            }
        });
        assert_eq!(std::env::var("ADDED_BY_A_TEST_199").as_deref(), Ok("199"));
    }
}
