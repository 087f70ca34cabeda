//! The manual pages, which are made from the commands' help.

use std::path::Path;

use anyhow::Result;
use clap::{Arg, CommandFactory};

use crate::command::Command;

const OSHRUN: &str = "It also takes Open MPI's -np, -N, --host, --hostfile and --map-by, and `:` between \
    programs. It starts PEs on this node only. Without a count, it starts one for each CPU.";
const COMPILER: &str = "It runs cc, or c++ under the names oshc++, oshcxx and oshCC, with symheap's headers \
    and library. SYMHEAP_CC and SYMHEAP_CXX name other compilers.";

pub fn write(folder: &Path) -> Result<()> {
    let symheap = Command::command();
    let run = symheap.find_subcommand("run").expect("it is a subcommand").clone();
    let mut pages = vec![
        run.name("oshrun").after_help(OSHRUN),
        clap::Command::new("oshinfo").about("Show symheap's version, folder and settings"),
        symheap,
    ];
    pages.extend(["oshcc", "oshc++", "oshcxx", "oshCC"].map(|name| {
        let showme = Arg::new("showme").long("showme").num_args(0);
        let command =
            clap::Command::new(name).about("Compile an OpenSHMEM program").after_help(COMPILER);
        let command = command.arg(showme.help("Print the command line instead of running it"));
        command.arg(Arg::new("ARGUMENTS").num_args(1..).help("The compiler's arguments"))
    }));
    std::fs::create_dir_all(folder)?;
    Ok(pages.into_iter().try_for_each(|page| clap_mangen::generate_to(page, folder))?)
}
