//! `--bind-to`: CPU affinity for the PEs.

use std::fs;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity};
use symheap_core::hang::name_all;

/// The unit of CPUs that each PE is bound to. PEs take the units round-robin.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Unit {
    #[default]
    #[value(alias = "board")]
    None,
    Hwthread,
    #[value(alias = "l1cache", alias = "l2cache")]
    Core,
    L3cache,
    Numa,
    #[value(alias = "socket")]
    Package,
}

impl Unit {
    /// Groups the CPUs that the launcher may use by this unit. [`Unit::None`] gives no group.
    pub fn groups(self) -> Result<Vec<CpuSet>> {
        let (allowed, mut groups) = (sched_getaffinity(None)?, Vec::<(String, CpuSet)>::new());
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| self != Self::None && allowed.is_set(cpu)) {
            let name = self.of(cpu).unwrap_or_else(|| cpu.to_string());
            let index = groups.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
                groups.push((name, CpuSet::new()));
                groups.len() - 1
            });
            groups[index].1.set(cpu);
        }
        Ok(groups.into_iter().map(|(_, cpus)| cpus).collect())
    }

    /// Returns a name that all CPUs in the same unit as `cpu` share, or `None` if it is a unit by itself.
    fn of(self, cpu: usize) -> Option<String> {
        let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
        let file = match self {
            Self::None | Self::Hwthread => return None,
            Self::Core => "topology/thread_siblings_list",
            Self::L3cache => "cache/index3/shared_cpu_list",
            Self::Package => "topology/core_siblings_list",
            Self::Numa => {
                let entries = fs::read_dir(folder).ok()?.flatten();
                let mut names = entries.flat_map(|entry| entry.file_name().into_string());
                return Some(names.find(|name| name.starts_with("node")).unwrap_or_default());
            }
        };
        fs::read_to_string(format!("{folder}/{file}")).ok()
    }
}

/// Says where a PE runs that is bound to `cpus`, or to none.
pub fn describe(cpus: Option<CpuSet>) -> String {
    let allowed = cpus.or_else(|| sched_getaffinity(None).ok()).unwrap_or_default();
    let names = name_all("CPU", (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
    format!(
        "{} {names}",
        if cpus.is_some() { "is bound to" } else { "is not bound, and may run on" }
    )
}
