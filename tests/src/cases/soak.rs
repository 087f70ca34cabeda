//! Valid jobs that receive random signals. Environment variables lengthen the runs for a release.

use std::thread::sleep;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use super::running::DEADLINE;
use super::{Finish, Pes, test_case, without_mps};

pub fn cases() -> Vec<Trial> {
    vec![test_case("soak::no_false_alarm", no_false_alarm), test_case("soak::kills", kills)]
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is a number")))
}

/// Two jobs at a time, whose processes are stopped and resumed.
fn no_false_alarm() {
    let (seconds, began) = (setting("SUITE_SOAK_SECONDS", 4), Instant::now());
    let run = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let pes = Pes::both(random.usize(2..=16))[usize::from(seed % 4 != 3)];
        let mut job = pes.job("soak");
        job.env("SUITE_SOAK", format!("{seed} {}", seconds.min(10))).env("SYMHEAP_DEVICE", "cpu");
        let job = job.start();
        while let Some(member) = random.choice(job.members()) {
            let whom = if random.u8(..8) == 0 { job.members() } else { vec![member] };
            whom.iter().for_each(|&member| _ = job.signal(member, libc::SIGSTOP));
            sleep(Duration::from_millis(if random.u8(..4) == 0 {
                random.u64(..2500)
            } else {
                random.u64(..50)
            }));
            whom.iter().for_each(|&member| _ = job.signal(member, libc::SIGCONT));
            sleep(Duration::from_millis(random.u64(..1500)));
        }
        let (Pes::Threads(count) | Pes::Processes(count)) = pes;
        println!("seed {seed}: {}", pes.label());
        job.finish()
            .succeeded()
            .said_times(count, "is done")
            .said_times(0, "symheap: PE")
            .said_times(0, "warning");
    };
    std::thread::scope(|scope| {
        for first in 0..2 {
            let seeds = (first..).step_by(2).take_while(|_| began.elapsed().as_secs() < seconds);
            scope.spawn(|| seeds.for_each(run));
        }
    });
}

/// Kills a PE or the launcher at a random time. The job has ended when its process group is empty.
fn kills() {
    let (mut random, folder) =
        (fastrand::Rng::with_seed(1), tempfile::tempdir().expect("a temporary folder"));
    let (mut slowest, mut early) = (Duration::ZERO, 0);
    for seed in 0..setting("SUITE_KILLS", 16) {
        let job = without_mps(random.usize(2..=6), "soak")
            .env("SUITE_SOAK", format!("{seed} 600"))
            .env("TMPDIR", folder.path())
            .current_dir(&folder)
            .start();
        // The delay is log-uniform, so that many kills happen during start-up.
        let longest: f64 = if super::has_gpu() { 4e6 } else { 3e5 };
        sleep(Duration::from_micros((300.0 * (longest / 300.0).powf(random.f64())) as u64));
        let victim = random.choice(job.members()).expect("the job runs for long");
        early += usize::from(!job.output().contains("emulated"));
        assert!(job.signal(victim, libc::SIGKILL));
        let (killed, is_launcher) = (Instant::now(), victim == job.id());
        let outcome = job.finish().ended_with(128 + libc::SIGKILL);
        slowest = slowest.max(killed.elapsed());
        assert!(slowest < DEADLINE, "job {seed} took {slowest:?} to end:\n{}", outcome.output);
        if !is_launcher {
            outcome.said(&[
                "symheap: PE ",
                &format!("was killed by SIGKILL (process {victim} on host"),
            ]);
        }
        let names = |folder| {
            std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let in_memory =
            names("/dev/shm".as_ref()).filter(|path| path.to_string_lossy().contains("symheap"));
        assert_eq!(names(folder.path()).chain(in_memory).next(), None);
    }
    println!(
        "{early} kills came before the emulator was open, and the slowest job took {slowest:?} to end"
    );
    super::failures::gpu_is_usable();
}
