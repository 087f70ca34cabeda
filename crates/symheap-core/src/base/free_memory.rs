//! How much more host memory this process can touch before the kernel kills something.

use std::fs;
use std::path::Path;

/// The files of one version of control groups.
struct Version {
    /// The mount point, relative to `/sys/fs/cgroup`.
    mount: &'static str,
    /// What `/proc/self/cgroup` calls the hierarchy.
    controller: &'static str,
    limit: &'static str,
    /// The rows of `memory.stat` that count against the limit. The page cache can be evicted, so it
    /// does not.
    used: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version { mount: "", controller: "", limit: "memory.max", used: ["anon ", "shmem "] },
    Version {
        mount: "memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        used: ["total_rss ", "total_shmem "],
    },
];

/// The bytes that are still available on the node and in this process's control groups.
pub fn available_memory() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let node = number(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024);
    let hierarchies = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = hierarchies.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let is_it =
            |version: &&Version| controllers.split(',').any(|one| one == version.controller);
        Some((VERSIONS.iter().find(is_it)?, Path::new(group)))
    });
    // A container may see its own group at the mount, under a name that does not exist there.
    let left = groups.flat_map(|(version, group)| {
        group.ancestors().filter_map(|group| {
            let folder = root.join("sys/fs/cgroup").join(version.mount).join(group);
            let limit = number(&folder.join(version.limit), "")?;
            let used =
                version.used.iter().filter_map(|row| number(&folder.join("memory.stat"), row));
            Some(limit.saturating_sub(used.sum()))
        })
    });
    left.chain(node).min()
}

/// The number after `name`, on the first line of `file` that starts with that.
fn number(file: &Path, name: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:  8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_node_is_the_limit_outside_control_groups() {
        assert_eq!(available_with(&[]), Some(8192));
    }

    #[test]
    fn version_1_limits_count() {
        let groups = ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/\n");
        let stat = "rss 1\ntotal_cache 900\ntotal_rss 100\ntotal_rss_huge 7\ntotal_shmem 200\n";
        let of_the_parent = [
            groups,
            ("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/slurm/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/slurm/memory.stat", stat),
        ];
        assert_eq!(available_with(&of_the_parent), Some(700));
        let in_a_container = [groups, ("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n")];
        assert_eq!(available_with(&in_a_container), Some(500));
    }

    #[test]
    fn version_2_limits_count() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 100\nfile 900\nshmem 300\n"),
        ];
        assert_eq!(available_with(&files), Some(600));
    }
}
