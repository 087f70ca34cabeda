//! Helpers for all test programs.

use symheap::ErrorKind;

/// One case in this many is run. `SUITE_SAMPLE` sets it, for runs where every wait is slow.
pub fn sample() -> usize {
    std::env::var("SUITE_SAMPLE").map_or(1, |text| text.parse().expect("SUITE_SAMPLE is a number"))
}

/// Checks that `result` is an error of `kind` whose message has all of `words`.
#[track_caller]
pub fn assert_error<T>(result: symheap::Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("the call succeeded, and should have said {words:?}") };
    let message = error.to_string();
    assert!(
        error.kind() == kind && words.iter().all(|word| message.contains(word)),
        "{:?} `{message}` is not {kind:?} {words:?}",
        error.kind()
    );
}
