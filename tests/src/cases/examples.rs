//! The examples and the benchmark, which check their own results.

use std::process::Command;

use libtest_mimic::Trial;

use super::{Finish, Pes, program, symheap, test_case};

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        test_case("examples::ring", || {
            Command::new(program("ring"))
                .finish()
                .succeeded()
                .said(&["PE 0 got [3, 3, 3]"])
                .said_times(4, " got ");
            symheap(&["run", "-n", "2"])
                .arg(program("ring"))
                .finish()
                .succeeded()
                .said(&["PE 1 got [0, 0, 0]"])
                .said_times(2, " got ");
        }),
        test_case("examples::bfs", || {
            let outcome = Command::new(program("bfs")).finish().succeeded();
            outcome.said(&["3 vertices are at depth 1"]).said_times(4, "checked: every depth");
            let mut job = symheap(&["run", "-n", "3"]);
            job.arg(program("bfs")).finish().succeeded().said_times(3, "checked: every depth");
        }),
        test_case("examples::heat_converges", || {
            let outcome = heat(
                Pes::Threads(2),
                &["--width", "9", "--height", "8", "--tolerance", "1e-4", "--interval", "3"],
            );
            outcome.said_times(0, "2000 iterations");
        }),
        test_case("examples::refuse_bad_sizes", || {
            Pes::Threads(4)
                .command(program("heat"), &["--height", "5", "-n"])
                .finish()
                .ended_with(1)
                .said(&["at least 3 x 6"]);
            Pes::Threads(2)
                .command(program("moe"), &["--hidden", "12", "-n"])
                .finish()
                .ended_with(1)
                .said(&["multiple of 8"]);
        }),
    ];
    for pes in [Pes::Threads(1), Pes::Threads(4), Pes::Processes(3)] {
        cases.push(test_case(format!("examples::heat::{}", pes.label()), move || {
            heat(pes, &["--width", "1031", "--height", "403", "--iterations", "25"])
                .said(&["25 iterations"]);
        }));
    }
    for (pes, tokens) in [
        (Pes::Threads(1), "5"),
        (Pes::Threads(8), "24"),
        (Pes::Processes(3), "17"),
        (Pes::Threads(2), "0"),
    ] {
        cases.push(test_case(format!("examples::moe::{}", pes.label()), move || {
            pes.command(program("moe"), &["--tokens", tokens, "--rounds", "2", "-n"])
                .finish()
                .succeeded()
                .said(&["checked: every value"]);
        }));
    }
    for pes in [Pes::Threads(3), Pes::Processes(2)] {
        cases.push(test_case(format!("examples::bench::{}", pes.label()), move || {
            let outcome =
                pes.command(program("symheap"), &["bench", "--quick", "-n"]).finish().succeeded();
            outcome.said_times(27, "\tus\n").said(&["alltoall_block_262144B\t"]);
        }));
    }
    cases
}

fn heat(pes: Pes, size: &[&str]) -> super::Outcome {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let outcome = pes
        .command(program("heat"), &[size, &["-n"]].concat())
        .current_dir(&folder)
        .finish()
        .succeeded();
    assert!(
        std::fs::read(folder.path().join("heat.png"))
            .is_ok_and(|picture| picture.starts_with(b"\x89PNG"))
    );
    outcome.said(&["checked: every cell"])
}
