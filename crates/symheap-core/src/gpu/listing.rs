//! Listings of a kernel's code at each stage of its compilation.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use symheap_device::abi::Image;
use symheap_device::{KernelFn, Params};

pub use crate::base::settings::Listing;
use crate::base::settings::{LISTINGS, Settings};
use crate::gpu::Gpu;
use crate::gpu::cuda::code;
use crate::{Error, ErrorKind, Result, bail, ensure};

/// The text of `kernel` at a stage, for GPUs of architecture `sm`, such as 90. It needs no GPU.
///
/// CUDA's tools are looked for on `PATH`, in `$CUDA_HOME/bin` and in `/usr/local/cuda/bin`.
pub fn listing<P: Params>(kernel: KernelFn<P>, stage: Listing, sm: u32) -> Result<String> {
    render(kernel().image(), stage, sm)
}

/// Like [`listing`], for any image.
pub fn render(image: &Image, stage: Listing, sm: u32) -> Result<String> {
    ensure!(sm >= 80, Invalid, "symheap needs sm_80 or later, not sm_{sm}");
    let ptx = code::ptx(image, sm >= 90)?;
    let assemble = |folder: &Path| {
        fs::write(folder.join("kernel.ptx"), &ptx).map_err(Error::system("write the PTX"))?;
        run("ptxas", &[&format!("-arch=sm_{sm}"), "-v", "kernel.ptx", "-o", "kernel.cubin"], folder)
    };
    let folder = || tempfile::tempdir().map_err(Error::system("make a temporary folder"));
    match stage {
        Listing::LlvmIr => code::llvm_ir(image),
        Listing::Ptx => Ok(ptx),
        Listing::Registers => assemble(folder()?.path()),
        Listing::Sass => {
            let folder = folder()?;
            assemble(folder.path())?;
            run("nvdisasm", &["-c", "kernel.cubin"], folder.path())
        }
    }
}

/// Writes the listings that `SYMHEAP_DUMP` asks for.
pub fn dump(image: &Image, gpu: &Gpu, settings: &Settings) -> Result<()> {
    for (stage, name, ending) in LISTINGS.iter().filter(|stage| settings.dump.contains(&stage.0)) {
        let text = match render(image, *stage, gpu.sm.unwrap_or(90)) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                eprintln!("symheap: warning: no {name} of `{}` is dumped: {error}", image.name);
                continue;
            }
            text => text?,
        };
        let Some(folder) = &settings.dump_dir else {
            eprintln!("symheap: {name} of `{}`:\n{text}", image.name);
            continue;
        };
        let file = folder.join(format!("{}.{ending}", image.name));
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&file, text))
            .map_err(Error::system(&format!("write {}", file.display())))?;
    }
    Ok(())
}

/// Finds one of CUDA's programs on `PATH`, in `$CUDA_HOME/bin` or in `/usr/local/cuda/bin`.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let toolkits = env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    let folders = env::split_paths(&path).chain(toolkits.map(|home| Path::new(&home).join("bin")));
    let file = folders.map(|folder| folder.join(name)).find(|file| file.is_file())?;
    std::path::absolute(file).ok()
}

/// Runs a tool in `folder`, and returns all that it prints.
fn run(tool: &str, args: &[&str], folder: &Path) -> Result<String> {
    let Some(program) = find_tool(tool) else {
        bail!(Unavailable, "CUDA's `{tool}` was not found; `symheap doctor` says how to get it");
    };
    let output = Command::new(program)
        .args(args)
        .current_dir(folder)
        .output()
        .map_err(Error::system(&format!("run {tool}")))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), System, "{tool} failed: {text}");
    Ok(text)
}
