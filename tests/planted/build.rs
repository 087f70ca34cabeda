//! Copies the examples, and plants a bug in each.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Each example, with a fragment of its kernels and the text that replaces it.
const BUGS: [(&str, &str, &str); 3] = [
    ("ring", "pe.block().put_signal(", "crate::put_then_signal(pe, "),
    ("heat", "pe.block().put_signal(", "crate::put_then_signal(pe, "),
    // The barrier that ends `dispatch`.
    ("moe", "    }\n    pe.grid().barrier_all();", "    }"),
];

fn main() -> Result<(), Box<dyn Error>> {
    let (out, mut modules) = (PathBuf::from(env::var("OUT_DIR")?), String::new());
    for (name, right, wrong) in BUGS {
        let (from, to) = (Path::new("../../examples").join(name).join("src"), out.join(name));
        println!("cargo::rerun-if-changed={}", from.display());
        fs::create_dir_all(&to)?;
        for file in fs::read_dir(from)? {
            let (file, text) =
                file.and_then(|file| Ok((file.file_name(), fs::read_to_string(file.path())?)))?;
            assert_eq!(text.contains(right), file == "kernels.rs", "{name} has changed");
            let text = text.replace("crate::", "super::").replace("fn main", "pub fn main");
            fs::write(to.join(file), text.replace(right, wrong))?;
        }
        modules += &format!("#[path = {:?}] mod {name};\n", to.join("main.rs"));
    }
    Ok(fs::write(out.join("examples.rs"), modules)?)
}
