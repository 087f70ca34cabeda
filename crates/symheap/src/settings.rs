//! The environment variables: one table, which `symheap doctor` prints and the docs are tested against.

use std::env;
use std::path::PathBuf;

use crate::{Error, ErrorKind, Listing, Result};

/// Each variable's name and meaning.
pub const VARIABLES: [(&str, &str); 4] = [
    (
        DEVICE,
        "`auto` (the default) uses a GPU if there is one, `cuda` \
             insists on one, `cpu` uses the emulator",
    ),
    (SEED, "the seed of the emulator's scheduler, a whole number; 0 by default"),
    (DUMP, "what to dump of each kernel as it is loaded: any of `ptx,llvm,sass,registers`"),
    (DUMP_DIR, "a folder for those dumps, in place of standard error"),
];

const DEVICE: &str = "SYMHEAP_DEVICE";
const SEED: &str = "SYMHEAP_SEED";
const DUMP: &str = "SYMHEAP_DUMP";
const DUMP_DIR: &str = "SYMHEAP_DUMP_DIR";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeviceChoice {
    #[default]
    Auto,
    Cuda,
    Cpu,
}

/// What the environment asks for.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) device: DeviceChoice,
    pub(crate) seed: u64,
    pub(crate) dump: Vec<Listing>,
    pub(crate) dump_dir: Option<PathBuf>,
}

impl Settings {
    /// Reads the variables. An empty one counts as unset, and nonsense is refused by name.
    pub fn from_env() -> Result<Self> {
        let device = |text: &str| match text {
            "auto" => Some(DeviceChoice::Auto),
            "cuda" => Some(DeviceChoice::Cuda),
            "cpu" => Some(DeviceChoice::Cpu),
            _ => None,
        };
        Ok(Self {
            device: read(DEVICE, device)?,
            seed: read(SEED, |text| text.parse().ok())?,
            dump: read(DUMP, |text| {
                text.split(',').map(|word| Listing::named(word.trim())).collect()
            })?,
            dump_dir: env::var_os(DUMP_DIR).filter(|dir| !dir.is_empty()).map(PathBuf::from),
        })
    }

    /// Whether the emulator is to be used even where there is a GPU.
    pub fn forces_emulator(&self) -> bool {
        self.device == DeviceChoice::Cpu
    }

    /// Whether a missing GPU is an error.
    pub fn requires_gpu(&self) -> bool {
        self.device == DeviceChoice::Cuda
    }
}

fn read<T: Default>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
    let value = env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy().trim().to_lowercase();
    if text.is_empty() {
        return Ok(T::default());
    }
    parse(&text).ok_or_else(|| {
        let help = VARIABLES.iter().find(|(known, _)| *known == name).map_or("", |(_, help)| help);
        Error::new(
            ErrorKind::Invalid,
            format!("{name}={} is not understood: {help}", value.display()),
        )
    })
}
