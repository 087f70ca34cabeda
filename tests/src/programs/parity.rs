//! The CUDA parity tests, which run the device tests with the kernels of `tests/cuda/parity`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use symheap::device::abi::Image;
use symheap::device::{KernelFn, Params};
use symheap::{Context, Kernel, Result, Team};

/// The handle under which a kernel's first team is published.
const FIRST_TEAM: i32 = 256;

/// The folder with the compiled CUDA C++ kernels. Each is in `NAME.cubin` or in `others.cubin`.
fn folder() -> Option<PathBuf> {
    std::env::var_os("SUITE_PARITY").map(Into::into)
}

fn find(image: &'static Image) -> Option<&'static Image> {
    let read = |file| std::fs::read(folder()?.join(format!("{file}.cubin"))).ok();
    let cubin = read(image.name).or_else(|| read("others"))?;
    if !String::from_utf8_lossy(&cubin).contains(&format!(".text.{}_kernel\0", image.name)) {
        return None;
    }
    println!("{} is in C++", image.name);
    Some(Box::leak(Box::new(Image { compiled: Ok([cubin.leak(), b""]), ..*image })))
}

/// Loads `kernel`. In a parity test, it loads the CUDA C++ version instead if there is one.
pub fn load<P: Params>(ctx: &Context, kernel: KernelFn<P>) -> Result<Kernel<P>> {
    static IMAGES: LazyLock<Mutex<HashMap<&str, Option<&Image>>>> = LazyLock::new(Mutex::default);
    let image = kernel().image();
    let in_cuda =
        *IMAGES.lock().expect("no panic").entry(image.name).or_insert_with(|| find(image));
    let Some(in_cuda) = in_cuda else { return ctx.load(kernel) };
    // SAFETY: the CUDA C++ kernel has the same parameters as the Rust kernel of the same name.
    let kernel = unsafe { ctx.load_image(in_cuda) }?;
    ctx.as_core().publish().map(|()| kernel)
}

/// Publishes the teams that the next kernel takes, so that CUDA C++ can refer to them by handle.
pub fn publish(ctx: &Context, teams: &[Option<&Team>]) -> Result<()> {
    (FIRST_TEAM..)
        .zip(teams)
        .filter(|_| folder().is_some())
        .try_for_each(|(handle, team)| ctx.as_core().publish_team(handle, team.map(Team::as_core)))
}
