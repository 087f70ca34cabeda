//! The machine, and this process's view of it. The environment describes both:
//!
//! | variable | meaning |
//! |---|---|
//! | `STAND_IN_LINKS` | A row for each GPU, with a letter for each GPU: `a` for peer access with native atomics, `m` for peer access alone, and `-` for neither. Commas separate the rows. |
//! | `STAND_IN_VERSION` | The driver's CUDA version, such as 12020. |
//! | `STAND_IN_GPUDIRECT` | If this is set, the GPUs have GPUDirect RDMA, and need its writes flushed. |
//! | `SYMHEAP_DEVICE_FILES` | GPU `N` is in this process's cgroup if this folder's `nvidiaN` can be accessed. |
//! | `CUDA_VISIBLE_DEVICES` | As for NVIDIA's driver: UUIDs, or indices among the cgroup's GPUs. |
//! | `CUDA_MPS_PIPE_DIRECTORY` | MPS is on if this folder has a `control` pipe. |

use std::env;
use std::path::Path;
use std::sync::LazyLock;

use symheap_core::base::settings::device_folder;

/// A GPU's number in the machine, which unlike its CUDA ordinal is the same in all processes.
pub type Gpu = usize;

pub struct Machine {
    links: Vec<Vec<u8>>,
    pub version: i32,
    pub cgroup: Vec<Gpu>,
    /// The GPU of each CUDA ordinal.
    pub visible: Vec<Gpu>,
    pub has_mps: bool,
    pub has_gpudirect: bool,
}

pub static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let read = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let links: Vec<Vec<u8>> = read("STAND_IN_LINKS").split(',').map(Vec::from).collect();
    let is_allowed = |gpu: &Gpu| device_folder().join(format!("nvidia{gpu}")).exists();
    let cgroup: Vec<_> = (0..links.len()).filter(is_allowed).collect();
    let named = |name: &str| match name.parse::<usize>() {
        Ok(index) => cgroup.get(index).copied(),
        Err(_) => cgroup.iter().copied().find(|&gpu| uuid_text(gpu) == name),
    };
    // The first invalid entry ends the list.
    let visible = env::var("CUDA_VISIBLE_DEVICES")
        .map_or_else(|_| cgroup.clone(), |list| list.split(',').map_while(named).collect());
    Machine {
        links,
        version: read("STAND_IN_VERSION").parse().expect("the version is a number"),
        cgroup,
        visible,
        has_mps: Path::new(&read("CUDA_MPS_PIPE_DIRECTORY")).join("control").exists(),
        has_gpudirect: env::var_os("STAND_IN_GPUDIRECT").is_some(),
    }
});

impl Machine {
    pub fn has_access(&self, from: Gpu, to: Gpu) -> bool {
        self.links[from][to] != b'-'
    }

    pub fn has_atomics(&self, from: Gpu, to: Gpu) -> bool {
        self.links[from][to] == b'a'
    }
}

/// All bytes differ, so that a caller that gets their order wrong finds no GPU.
pub fn uuid(gpu: Gpu) -> [u8; 16] {
    std::array::from_fn(|i| (0x0f * i + gpu) as u8)
}

pub fn uuid_text(gpu: Gpu) -> String {
    let byte =
        |(i, byte)| format!("{}{byte:02x}", if [0, 4, 6, 8, 10].contains(&i) { "-" } else { "" });
    format!("GPU{}", uuid(gpu).into_iter().enumerate().map(byte).collect::<String>())
}
