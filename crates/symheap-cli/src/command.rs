//! The subcommands of `symheap`.

use crate::{bench, doctor, ps, run};

/// OpenSHMEM for CPUs and GPUs
#[derive(clap::Parser)]
#[command(name = "symheap", version)]
pub enum Command {
    /// Run a program as several PEs on this node
    Run(run::Options),
    /// Show which call each PE of the running jobs is in
    Ps(ps::Options),
    /// Show what was found, how the GPUs reach each other, what is missing, and how to fix it
    Doctor(doctor::Options),
    /// Time calls, and check their results
    Bench(bench::Options),
    /// Keep an MPS daemon running until standard input ends
    #[command(hide = true)]
    KeepMps,
    /// Write the manual pages
    #[command(hide = true)]
    ManualPages { folder: std::path::PathBuf },
}
