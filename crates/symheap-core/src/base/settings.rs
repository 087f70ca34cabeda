//! The environment variables: one table, which `symheap doctor` prints and the docs are tested against.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::Reach;
use crate::{Error, ErrorKind, Result};

/// An environment variable.
pub struct Variable {
    /// Its name and aliases. The first that is set is used.
    pub names: &'static [&'static str],
    /// What it means.
    pub help: &'static str,
}

macro_rules! variables {
    ($($id:ident $($name:literal)+ => $help:literal,)*) => {
        $(const $id: Variable = Variable { names: &[$($name),+], help: $help };)*
        /// All variables that symheap reads.
        pub const VARIABLES: &[Variable] = &[$($id),*];
    };
}

variables! {
    DEVICE "SYMHEAP_DEVICE" =>
        "`auto` (the default) uses a GPU if there is one, `cuda` requires one, `cpu` uses the \
        emulator in Rust programs, `pretend` uses it in C and Python too, and `none` uses neither",
    TIMEOUT "SYMHEAP_TIMEOUT" =>
        "seconds that one wait may last before the job ends with a hang report; 0 (the default) \
        means no limit",
    WARN_AFTER "SYMHEAP_WARN_AFTER" =>
        "seconds that one wait may last before a hang report is printed as a warning; 60 by \
        default, and 0 means never",
    DEADLOCK "SYMHEAP_DEADLOCK" =>
        "1 (the default) ends a deadlocked job; use 0 if something outside the job may end its \
        waits",
    CHECK "SYMHEAP_CHECK" =>
        "1 checks every access against the bounds of its allocation, on the host and in kernels, and \
        finds data races on the emulator; 0 by default",
    LOCKSTEP "SYMHEAP_LOCKSTEP" =>
        "1 makes the emulator run the lanes of a warp together, as a GPU without independent thread \
        scheduling does; 0 by default",
    SEED "SYMHEAP_SEED" =>
        "a whole number that selects a deterministic schedule of the emulator, with delayed puts; \
        if unset, PEs run freely",
    MAX_BLOCKS "SYMHEAP_MAX_BLOCKS" "NVSHMEM_MAX_CTAS" =>
        "the most blocks that a stream collective, send or receive takes, from 1; by default 32, or \
        a quarter of the multiprocessors if that is fewer",
    ALGORITHM "SYMHEAP_ALGORITHM" =>
        "for measuring, the algorithm of stream collectives where it applies: `one-shot`, \
        `two-shot`, `direct` or `staged`; `auto` (the default) picks by size, team and topology",
    TOPOLOGY "SYMHEAP_TOPOLOGY" =>
        "for measuring, picks the algorithms for PEs that have one `shared` GPU, or `separate` \
        GPUs; `auto` (the default) follows the hardware",
    REACH "SYMHEAP_REACH" =>
        "the highest reach between the GPUs of two PEs, for testing or where peer access is faulty: \
        `atomic` (the default), `mapped` or `staged`",
    MACHINES "SYMHEAP_MACHINES" =>
        "the number of simulated nodes to split the job into, each with an equal range of \
        consecutive PEs; 1 by default",
    STANDALONE "SYMHEAP_STANDALONE" =>
        "1 ignores MPI and every launcher except symheap's, so that each process they start is a \
        job of its own; 0 by default",
    NODES "SYMHEAP_NODES" => "the number of nodes in a job that bootstraps over TCP",
    NODE_ID "SYMHEAP_NODE_ID" => "the index of this node in such a job, from 0",
    PES_PER_NODE "SYMHEAP_PES_PER_NODE" =>
        "the number of PEs on this node, if it has several processes and no launcher",
    SERVER "SYMHEAP_SERVER" => "the `HOST:PORT` on which node 0 listens",
    SECRET "SYMHEAP_SECRET" =>
        "any text that only the nodes of the job know, with which they authenticate each other",
    INTERFACE "SYMHEAP_INTERFACE" =>
        "the network interface whose address is put in a unique id; by default, all of them",
    NIC "SYMHEAP_NIC" =>
        "the NICs that may carry data between nodes, such as `mlx5_0,mlx5_3`; by default the fastest \
        RDMA NICs, or for TCP the interface that the job started over",
    START_TIMEOUT "SYMHEAP_START_TIMEOUT" =>
        "seconds that a job waits for all its processes to start; 120 by default, and 0 means no \
        limit",
    DUMP "SYMHEAP_DUMP" =>
        "what to dump for each Rust kernel when it is loaded: any of `ptx,llvm,sass,registers`",
    DUMP_DIR "SYMHEAP_DUMP_DIR" => "a folder to write kernel dumps to, instead of standard error",
    DEVICE_FILES "SYMHEAP_DEVICE_FILES" =>
        "for testing with a stand-in driver, the folder of the GPUs' device files; `/dev` by default",
    SIZE "SHMEM_SYMMETRIC_SIZE" "SMA_SYMMETRIC_SIZE" =>
        "the guaranteed size of each heap of a PE, in bytes or with the suffix k, m, g or t, such \
        as `1.5g`; heaps grow beyond it on demand",
    DEVICE_SIZE "SHMEM_DEVICE_SYMMETRIC_SIZE" "SHMEM_GPU_SYMMETRIC_SIZE" "NVSHMEM_SYMMETRIC_SIZE" =>
        "the guaranteed size of the device heap alone, such as `512m`",
    VERSION "SHMEM_VERSION" "SMA_VERSION" => "if set, PE 0 prints the version at start-up",
    INFO "SHMEM_INFO" "SMA_INFO" => "if set, PE 0 prints this table at start-up",
    DEBUG "SHMEM_DEBUG" "SMA_DEBUG" =>
        "if set, each PE prints a line when it joins the job, opens its GPU, allocates and leaves",
}

impl Variable {
    /// The first of its names that is set, and the value. An empty value is used only if there is
    /// no other.
    pub fn get(&self) -> Option<(&'static str, OsString)> {
        let set = self.names.iter().filter_map(|&name| Some((name, env::var_os(name)?)));
        set.min_by_key(|(_, value)| value.is_empty())
    }

    /// Like [`get`](Self::get), but hides the value of the secret.
    pub fn shown(&self) -> Option<(&'static str, OsString)> {
        self.get().map(|(name, value)| {
            (name, if self.names == SECRET.names { "(hidden)".into() } else { value })
        })
    }

    fn text(&self) -> Option<String> {
        self.get()
            .map(|(_, value)| value.to_string_lossy().into_owned())
            .filter(|text| !text.is_empty())
    }

    /// Parses the value. An empty variable counts as unset, and an invalid one is an error that
    /// names it.
    fn read<T>(&self, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some((name, value)) = self.get() else { return Ok(None) };
        let text = value.to_string_lossy().trim().to_lowercase();
        let refuse = || {
            let message = format!("{name}={} is not understood: {}", value.display(), self.help);
            Error::new(ErrorKind::Invalid, message)
        };
        (!text.is_empty()).then(|| parse(&text).ok_or_else(refuse)).transpose()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeviceChoice {
    #[default]
    Auto,
    Cuda,
    Cpu,
    Pretend,
    None,
}

/// An algorithm of the stream collectives within a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamAlgorithm {
    /// Each member sends flagged packets to all that need its data.
    OneShot,
    /// Each member gets a slice as flagged packets, and sends its result on in the same way.
    TwoShot,
    /// Members access each other's buffers if those are symmetric, and otherwise as in `Staged`.
    Direct,
    /// Members pass chunks through each other's staging buffers.
    Staged,
}

/// A stage of a kernel's compilation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listing {
    /// The optimised LLVM IR of its functions.
    LlvmIr,
    /// The PTX that the driver is given.
    Ptx,
    /// The machine code. It needs CUDA's `ptxas` and `nvdisasm`.
    Sass,
    /// The assembler's report of registers, stack and spills. It needs CUDA's `ptxas`.
    Registers,
}

/// Each stage's name in `SYMHEAP_DUMP`, and the extension of its file.
pub(crate) const LISTINGS: [(Listing, &str, &str); 4] = [
    (Listing::LlvmIr, "llvm", "ll"),
    (Listing::Ptx, "ptx", "ptx"),
    (Listing::Sass, "sass", "sass"),
    (Listing::Registers, "registers", "registers.txt"),
];

impl Listing {
    fn named(name: &str) -> Option<Self> {
        LISTINGS.iter().find(|stage| stage.1 == name).map(|stage| stage.0)
    }
}

/// The options of a start over TCP.
#[derive(Clone, Default)]
pub(crate) struct TcpSettings {
    pub nodes: Option<usize>,
    pub node_id: Option<usize>,
    pub pes_per_node: Option<usize>,
    pub server: Option<String>,
    pub secret: Option<Vec<u8>>,
}

/// The limits on long waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitLimits {
    pub timeout: Option<Duration>,
    pub warn_after: Option<Duration>,
    pub finds_deadlocks: bool,
}

/// The parsed environment variables.
#[derive(Clone)]
pub struct Settings {
    pub(crate) device: DeviceChoice,
    pub(crate) wait_limits: WaitLimits,
    pub(crate) check: bool,
    pub(crate) lockstep: bool,
    pub(crate) seed: Option<u64>,
    pub(crate) max_blocks: Option<usize>,
    pub(crate) algorithm: Option<StreamAlgorithm>,
    pub(crate) shares_gpu: Option<bool>,
    /// The highest reach between two PEs.
    pub reach: Reach,
    pub(crate) simulated_nodes: usize,
    pub(crate) standalone: bool,
    pub(crate) tcp: TcpSettings,
    pub(crate) interface: Option<String>,
    pub(crate) nics: Vec<String>,
    pub(crate) start_timeout: Duration,
    pub(crate) dump: Vec<Listing>,
    pub(crate) dump_dir: Option<PathBuf>,
    pub(crate) host_bytes: usize,
    pub(crate) device_bytes: usize,
    pub(crate) debug: bool,
}

impl Settings {
    /// Reads the variables.
    pub fn from_env() -> Result<Self> {
        let device = |text: &str| match text {
            "auto" => Some(DeviceChoice::Auto),
            "cuda" => Some(DeviceChoice::Cuda),
            "cpu" => Some(DeviceChoice::Cpu),
            "pretend" => Some(DeviceChoice::Pretend),
            "none" => Some(DeviceChoice::None),
            _ => None,
        };
        let algorithm = |text: &str| match &*text.replace(['-', '_'], "") {
            "auto" => Some(None),
            "oneshot" => Some(Some(StreamAlgorithm::OneShot)),
            "twoshot" => Some(Some(StreamAlgorithm::TwoShot)),
            "direct" => Some(Some(StreamAlgorithm::Direct)),
            "staged" => Some(Some(StreamAlgorithm::Staged)),
            _ => None,
        };
        let is_shared = |text: &str| match text {
            "auto" => Some(None),
            "shared" => Some(Some(true)),
            "separate" => Some(Some(false)),
            _ => None,
        };
        let reach = |text: &str| {
            [Reach::Staged, Reach::Mapped, Reach::Atomic]
                .into_iter()
                .find(|reach| reach.to_string() == text)
        };
        let listings =
            |text: &str| text.split(',').map(|word| Listing::named(word.trim())).collect();
        let switch = |text: &str| match text {
            "1" | "on" | "true" | "yes" => Some(true),
            "0" | "off" | "false" | "no" => Some(false),
            _ => None,
        };
        let limit = |variable: &Variable, default| {
            let limit = variable.read(parse_time)?.unwrap_or(Duration::from_secs(default));
            Result::<_>::Ok(Some(limit).filter(|limit| !limit.is_zero()))
        };
        let count = |text: &str| text.parse().ok().filter(|&count| count > 0);
        let host_bytes = SIZE.read(parse_size)?.unwrap_or(0);
        Ok(Self {
            device: DEVICE.read(device)?.unwrap_or_default(),
            wait_limits: WaitLimits {
                timeout: limit(&TIMEOUT, 0)?,
                warn_after: limit(&WARN_AFTER, 60)?,
                finds_deadlocks: DEADLOCK.read(switch)?.unwrap_or(true),
            },
            check: CHECK.read(switch)?.unwrap_or(false),
            lockstep: LOCKSTEP.read(switch)?.unwrap_or(false),
            seed: SEED.read(|text| text.parse().ok())?,
            max_blocks: MAX_BLOCKS.read(count)?,
            algorithm: ALGORITHM.read(algorithm)?.flatten(),
            shares_gpu: TOPOLOGY.read(is_shared)?.flatten(),
            reach: REACH.read(reach)?.unwrap_or(Reach::Atomic),
            simulated_nodes: MACHINES.read(count)?.unwrap_or(1),
            standalone: STANDALONE.read(switch)?.unwrap_or(false),
            tcp: TcpSettings {
                nodes: NODES.read(count)?,
                node_id: NODE_ID.read(|text| text.parse().ok())?,
                pes_per_node: PES_PER_NODE.read(count)?,
                server: SERVER.text(),
                secret: SECRET.text().map(String::into_bytes),
            },
            interface: INTERFACE.text(),
            nics: NIC
                .read(|text| {
                    Some(
                        text.split([',', ' '])
                            .filter(|name| !name.is_empty())
                            .map(String::from)
                            .collect(),
                    )
                })?
                .unwrap_or_default(),
            start_timeout: limit(&START_TIMEOUT, 120)?.unwrap_or(Duration::MAX),
            dump: DUMP.read(listings)?.unwrap_or_default(),
            dump_dir: DUMP_DIR.get().filter(|(_, dir)| !dir.is_empty()).map(|(_, dir)| dir.into()),
            host_bytes,
            device_bytes: DEVICE_SIZE.read(parse_size)?.unwrap_or(host_bytes),
            debug: DEBUG.get().is_some(),
        })
    }

    /// Whether no GPU is to be used even where there is one.
    pub fn shuns_gpu(&self) -> bool {
        !matches!(self.device, DeviceChoice::Auto | DeviceChoice::Cuda)
    }

    /// Whether a missing GPU is an error.
    pub fn requires_gpu(&self) -> bool {
        self.device == DeviceChoice::Cuda
    }
}

/// The folder in which each GPU has a device file.
pub fn device_folder() -> PathBuf {
    DEVICE_FILES.text().unwrap_or("/dev".into()).into()
}

/// Prints what `SHMEM_VERSION` and `SHMEM_INFO` ask for.
pub(crate) fn introduce() {
    if VERSION.get().is_some() || INFO.get().is_some() {
        print_version(INFO.get().is_some());
    }
}

/// Prints the library's version, and if `with_variables` each variable's value and meaning.
pub fn print_version(with_variables: bool) {
    println!("symheap {} (OpenSHMEM 1.6)", env!("CARGO_PKG_VERSION"));
    for variable in VARIABLES.iter().filter(|_| with_variables) {
        let value = variable.shown().map_or("(not set)".into(), |(_, value)| value);
        println!("{} = {}\n    {}", variable.names.join(", "), value.display(), variable.help);
    }
}

/// Parses a number of seconds, or a time with units such as `30s` or `1h 30m`.
pub fn parse_time(text: &str) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    }
}

/// Parses a size in lower case. As the OpenSHMEM specification says, anything after the multiplier
/// is ignored.
fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|c| !"0123456789.e+".contains(c)).unwrap_or(text.len()));
    let power = match unit.trim_start() {
        "" | "b" | "bytes" => 0,
        unit => 1 + "kmgt".find(unit.chars().next()?)?,
    };
    Some((number.parse::<f64>().ok()? * 1024f64.powi(power as i32)).ceil() as usize)
}

#[cfg(test)]
mod tests {
    use super::{parse_size, parse_time};

    #[test]
    fn times() {
        let seconds = |text| parse_time(text).map(|time| time.as_secs_f64());
        let good = ["30", "0.5", "30s", " 30 S ", "2M", "1.5min", "250ms", "1h 30m"];
        assert_eq!(good.map(seconds), [30.0, 0.5, 30.0, 30.0, 120.0, 90.0, 0.25, 5400.0].map(Some));
        assert_eq!(["-1", "soon", "nan", "3x", "s"].map(seconds), [None; 5]);
    }

    #[test]
    fn sizes() {
        let good = [
            ("0", 0),
            ("123456789", 123_456_789),
            ("20m", 20_971_520),
            ("3.1m", 3_250_586),
            (".5m", 1 << 19),
            ("1.5g", 3 << 29),
            ("2gib", 2 << 30),
            ("2 gb", 2 << 30),
            ("20kk", 20 << 10),
            ("1t", 1 << 40),
            ("1e6", 1_000_000),
            ("100b", 100),
        ];
        for (text, bytes) in good {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for text in ["lots", "-1", "m", "1x", "1.2.3g", "nan", "inf", "1,5g", "0x100", "1e"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }
}
