//! `symheap-bindings PREFIX SOURCES` writes the C and CUDA C++ headers and Python's device code
//! under the folder `PREFIX`, and the C files of the functions that they declare to the folder
//! `SOURCES`.

mod calls;
mod cuda;
mod function;
mod header;
mod intrinsic;
mod python;
mod source;
mod types;

use std::path::{Path, PathBuf};
use std::{fs, io};

use function::{Function, Interface};
use symheap_device::abi::LAYOUT_VERSION;

/// A template's path and text.
macro_rules! template {
    ($path:literal) => {
        ($path, include_str!(concat!("../templates/", $path)))
    };
}

/// Writes `template` under `folder`, with `text` in place of its `GENERATED` marker.
fn write(folder: &Path, (path, template): (&str, &str), text: &str) -> io::Result<()> {
    let path = folder.join(path);
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    fs::write(path, template.replace("/* GENERATED */\n", text))
}

fn main() -> io::Result<()> {
    let [prefix, sources] = &std::env::args_os().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..]
    else {
        return Err(io::Error::other("usage: symheap-bindings PREFIX SOURCES"));
    };
    let (include, families, intrinsics) = (&prefix.join("include"), calls::all(), intrinsic::all());
    let [shmem, nvshmem, shmemg] =
        [Interface::Shmem, Interface::Nvshmem, Interface::Shmemg].map(|interface| {
            families.iter().flat_map(|family| family.functions(interface)).collect::<Vec<_>>()
        });

    for template in [template!("shmem.h"), template!("shmemx.h"), template!("shmemg.h")] {
        let is_own =
            |function: &&Function| template.0.strip_suffix(".h") == Some(function.header());
        let own: Vec<_> = shmem.iter().filter(is_own).collect();
        let text =
            header::declarations(&own, "") + &header::inlines(&own) + &header::generics(&own);
        write(include, template, &format!("#ifndef __CUDACC_RTC__\n{text}#endif\n"))?;
    }
    let profiling = header::declarations(&shmem.iter().collect::<Vec<_>>(), "p");
    write(include, template!("pshmem.h"), &profiling)?;
    for name in ["shmem.h", "shmemx.h", "pshmem.h"] {
        write(&include.join("mpp"), (name, &format!("#include \"../{name}\"\n")), "")?;
    }

    let layout = format!("#define SYMHEAP_LAYOUT_VERSION {LAYOUT_VERSION}\n");
    write(include, template!("nvshmem.h"), &(layout + &cuda::nvshmem(&nvshmem)))?;
    write(include, ("nvshmem_host.h", template!("nvshmemx.h").1), "")?;
    write(include, ("non_abi/nvshmem_version.h", "#include \"../nvshmem_version.h\"\n"), "")?;
    write(include, template!("symheap/shmemg_kernels.h"), &cuda::shmemg(&shmemg))?;
    write(include, template!("symheap/intrinsics.h"), &cuda::intrinsics(&intrinsics))?;
    for (name, text) in python::files(&intrinsics) {
        write(&prefix.join("share/symheap/intrinsics"), (&name, &text), "")?;
    }
    for template in [
        template!("nvshmemx.h"),
        template!("nvshmem_version.h"),
        template!("symheap/shmem4py.h"),
        template!("symheap/device.h"),
        template!("symheap/integers.h"),
        template!("symheap/nvshmem_host.h"),
        template!("symheap/nvshmem_types.h"),
    ] {
        write(include, template, "")?;
    }

    write(sources, template!("core.h"), &source::forwarded(shmem.iter().chain(&nvshmem)))?;
    write(sources, template!("shmem.c"), &source::shmem(&shmem))?;
    write(sources, template!("nvshmem.c"), &source::nvshmem(&nvshmem))
}
