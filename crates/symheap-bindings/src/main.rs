//! `symheap-bindings INCLUDE SOURCE` writes the C headers to the folder `INCLUDE`, and the functions
//! that they declare to the file `SOURCE`.

mod calls;
mod function;
mod header;
mod source;
mod types;

use std::path::{Path, PathBuf};
use std::{fs, io};

const HEADERS: [(&str, &str); 3] = [
    ("shmem", include_str!("../templates/shmem.h")),
    ("shmemx", include_str!("../templates/shmemx.h")),
    ("shmemg", include_str!("../templates/shmemg.h")),
];

/// Writes `template`, with `text` in place of its mark.
fn write(path: &Path, template: &str, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(path, template.replace("/* GENERATED */\n", text))
}

fn main() -> io::Result<()> {
    let [include, source] = &std::env::args_os().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..]
    else {
        return Err(io::Error::other("usage: symheap-bindings INCLUDE SOURCE"));
    };
    let families = calls::all();
    let functions: Vec<_> = families.iter().flat_map(calls::Family::functions).collect();
    for (name, template) in HEADERS {
        let own: Vec<_> = functions.iter().filter(|function| function.header() == name).collect();
        let text =
            header::declarations(&own, "") + &header::inlines(&own) + &header::generics(&own);
        write(&include.join(format!("{name}.h")), template, &text)?;
    }
    let profiling = header::declarations(&functions.iter().collect::<Vec<_>>(), "p");
    write(&include.join("pshmem.h"), include_str!("../templates/pshmem.h"), &profiling)?;
    for name in ["shmem.h", "shmemx.h"] {
        write(&include.join("mpp").join(name), &format!("#include \"../{name}\"\n"), "")?;
    }
    write(source, include_str!("../templates/functions.c"), &source::definitions(&functions))
}
