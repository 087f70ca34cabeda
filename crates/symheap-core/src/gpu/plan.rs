//! Which GPU each PE is to have, worked out without the driver where that is possible.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::OnceLock;
use std::{env, fs};

use super::cuda;
use crate::base::settings::{DeviceChoice, Settings};
use crate::base::system::hash;
use crate::bootstrap::Membership;
use crate::job::Job;
use crate::{Error, ErrorKind, Result, ensure};

/// What is known of a PE when its GPU is chosen.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// Its number in the world.
    pub pe: usize,
    /// Its number among the PEs of its machine.
    pub node_pe: usize,
    /// The GPUs that its process can use. The emulator counts as one.
    pub gpus: usize,
}

/// How each PE's GPU is picked.
#[derive(Default)]
pub enum Choice {
    #[default]
    InTurn,
    By(Box<dyn Fn(Placement) -> Option<usize>>),
    /// The address of a `CUcontext`.
    Context(usize),
    /// For C: the calling thread's context when the GPU is first needed, if it has one.
    Current,
}

/// One PE's GPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pick {
    InTurn,
    Number(usize),
    Context(usize),
    Current,
}

/// What this process will do when a PE first needs a GPU.
pub struct Plan {
    /// For each of `pes`.
    pub picks: Vec<Option<Pick>>,
    pes: Range<usize>,
    /// That of the first of them.
    slot: usize,
    /// Names for the GPUs that there seem to be, or why there is none.
    pub gpus: Result<Vec<String>, String>,
    pub may_emulate: bool,
}

/// The GPUs that the driver would show, by `CUDA_VISIBLE_DEVICES`' names for them. Starting the
/// driver takes a second, so this goes by the device files.
pub fn visible_gpus() -> Vec<String> {
    let is_gpu = |name: &str| {
        // The second is WSL's.
        name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
            || name == "dxg"
    };
    let nodes = fs::read_dir("/dev").into_iter().flatten().flatten();
    let present = nodes.filter(|node| is_gpu(&node.file_name().to_string_lossy())).count();
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else {
        return (0..present).map(|number| number.to_string()).collect();
    };
    let is_valid = |entry: &&str| !entry.is_empty() && !entry.starts_with('-');
    list.split(',').map(str::trim).take_while(is_valid).take(present).map(String::from).collect()
}

impl Plan {
    pub fn new(membership: &Membership, settings: &Settings, choice: &Choice) -> Result<Self> {
        let mut gpus = match visible_gpus() {
            _ if settings.shuns_gpu() => {
                Err(format!("SYMHEAP_DEVICE={}", format!("{:?}", settings.device).to_lowercase()))
            }
            none if none.is_empty() => Err("no NVIDIA GPU was found".into()),
            gpus => Ok(gpus),
        };
        if let Ok(names) = &mut gpus {
            // With no link, the PEs of other pretend machines are threads here too.
            let Membership { job, pes, link, .. } = membership;
            cuda::ask_for_connections(if link.is_none() { job.pes() } else { pes.len() });
            // A program that chooses is not host-only, and is owed the true count.
            if matches!(choice, Choice::By(_)) {
                match cuda::find() {
                    Ok(survey) => names.resize(survey.usable().count(), String::new()),
                    Err(why) => gpus = Err(why.to_string()),
                }
            }
        }
        let may_emulate = match settings.device {
            DeviceChoice::Auto | DeviceChoice::Cpu => {
                !matches!(choice, Choice::Current | Choice::Context(_))
            }
            device => device == DeviceChoice::Pretend,
        };
        if let Err(why) = &gpus {
            ensure!(
                !settings.requires_gpu(),
                Unavailable,
                "SYMHEAP_DEVICE=cuda asks for a GPU, but {why}"
            );
            ensure!(
                !matches!(choice, Choice::Context(_)),
                Unavailable,
                "a CUDA context cannot be adopted, since {why}"
            );
        }
        let count = gpus.as_ref().map_or(may_emulate.into(), Vec::len);
        let pick = |pe| match choice {
            _ if count == 0 => Ok(None),
            Choice::InTurn => Ok(Some(Pick::InTurn)),
            Choice::Current => Ok(Some(Pick::Current)),
            Choice::Context(raw) => Ok(Some(Pick::Context(*raw))),
            Choice::By(choose) => {
                match choose(Placement { pe, node_pe: membership.job.local_rank(pe), gpus: count })
                {
                    Some(number) if number >= count => Err(not_usable(count).on(pe)),
                    number => Ok(number.map(Pick::Number)),
                }
            }
        };
        let (pes, slot) = (membership.pes.clone(), membership.job.local_rank(membership.pes.start));
        Ok(Self {
            picks: pes.clone().map(pick).collect::<Result<_>>()?,
            pes,
            slot,
            gpus,
            may_emulate,
        })
    }

    /// What PE `pe` tells the others at the start: nothing if it has no GPU, a 0 for an emulated one,
    /// and otherwise a name for its GPU and one for all that it sees.
    pub fn claim(&self, pe: usize) -> Vec<u64> {
        match (self.picks[pe - self.pes.start], &self.gpus) {
            (None, _) => vec![],
            (Some(_), Err(_)) => vec![0],
            (Some(pick), Ok(gpus)) => {
                let number = if let Pick::Number(number) = pick {
                    number
                } else {
                    (self.slot + pe - self.pes.start) % gpus.len()
                };
                vec![hash(&gpus[number]), hash(gpus)]
            }
        }
    }

    /// Whether the GPU is the calling thread's, as in C and Python.
    pub fn follows_caller(&self) -> bool {
        self.picks.contains(&Some(Pick::Current))
    }

    /// Why PE `pe` has no GPU.
    pub fn lack(&self, pe: usize) -> Error {
        let why = match (&self.gpus, self.picks[pe - self.pes.start]) {
            (Err(why), None) if !self.may_emulate => why.clone(),
            (Err(why), Some(_)) => format!("{why}, and other PEs have real ones"),
            _ => "none was chosen for it".into(),
        };
        Error::new(ErrorKind::Unavailable, format!("it has no GPU: {why}")).on(pe)
    }
}

pub fn not_usable(gpus: usize) -> Error {
    Error::new(
        ErrorKind::Invalid,
        format!("its GPU is not one of the {gpus} usable ones, numbered from 0"),
    )
}

/// For each PE: the first PE that has the same GPU, or `None` if it has no GPU.
pub type Sharing = Vec<Option<usize>>;

/// Which PEs have which GPUs.
pub struct Layout {
    /// From the PEs' claims.
    pub foreseen: Sharing,
    /// From the driver, once all PEs have opened their GPU, if that differs.
    pub corrected: OnceLock<Sharing>,
    /// Whether the PEs' GPUs are real ones, and each process of this machine sees the same ones.
    comparable: bool,
    emulated: bool,
    native_atomics: OnceLock<bool>,
}

impl Layout {
    /// Emulated GPUs count only in a job with no real one.
    pub fn new(job: &Job, claims: &[Vec<u64>]) -> Self {
        let real = || claims.iter().filter(|claim| claim.len() == 2);
        let here =
            || job.local_pes().iter().map(|&pe| &claims[pe]).filter(|claim| claim.len() == 2);
        let emulated = real().next().is_none();
        let name = |(pe, claim): (usize, &Vec<u64>)| match claim[..] {
            [name, _] => Some(name),
            [_] if emulated => Some(pe as u64),
            _ => None,
        };
        Self {
            foreseen: sharing(job, claims.iter().enumerate().map(name)),
            corrected: OnceLock::new(),
            comparable: here().zip(here().skip(1)).all(|(a, b)| a[1] == b[1]),
            emulated,
            native_atomics: OnceLock::new(),
        }
    }

    pub fn has_gpu(&self, pe: usize) -> bool {
        self.foreseen[pe].is_some()
    }

    pub fn is_mixed(&self) -> bool {
        self.foreseen.contains(&None)
    }

    /// Whether atomics are known to be native between any two GPUs of this machine. Its PEs agree.
    pub fn has_native_atomics(&self) -> bool {
        let all_pairs = |survey: cuda::Survey| {
            survey.usable().all(|from| survey.usable().all(|to| survey.link(from, to).1))
        };
        let ask = || self.comparable && cuda::survey().is_ok_and(all_pairs);
        self.emulated || *self.native_atomics.get_or_init(ask)
    }
}

/// From a name for each PE's GPU, which holds on its machine.
pub fn sharing<T: Hash + Eq>(job: &Job, names: impl Iterator<Item = Option<T>>) -> Sharing {
    let mut firsts = HashMap::new();
    names
        .enumerate()
        .map(|(pe, name)| Some(*firsts.entry((job.node_of(pe), name?)).or_insert(pe)))
        .collect()
}
