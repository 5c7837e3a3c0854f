//! How much of the host's memory this process may use.

use std::sync::OnceLock;

/// The machine's memory, or the limit of the process's cgroup if that is less. It is read once.
///
/// Past a cgroup's limit allocations still succeed, and the kernel kills a process when the pages are touched.
pub(crate) fn usable_bytes() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| physical_bytes().min(cgroup_limit().unwrap_or(usize::MAX)))
}

fn physical_bytes() -> usize {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` has no preconditions.
        let (pages, page) =
            unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        if let (Ok(pages), Ok(page)) = (usize::try_from(pages), usize::try_from(page)) {
            return pages.saturating_mul(page);
        }
    }
    isize::MAX as usize
}

#[cfg(not(target_os = "linux"))]
fn cgroup_limit() -> Option<usize> {
    None
}

#[cfg(target_os = "linux")]
fn cgroup_limit() -> Option<usize> {
    let read = |path| Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned());
    lowest_limit(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

/// The lowest limit on memory among the process's cgroups and their ancestors, in either version of cgroups.
#[cfg(target_os = "linux")]
fn lowest_limit(cgroups: &str, mounts: &str) -> Option<usize> {
    use std::path::Path;

    use procfs_core::process::MountInfo;
    use procfs_core::{FromRead, ProcessCGroups};

    let groups = ProcessCGroups::from_read(cgroups.as_bytes()).ok()?.0;
    let limit_under = |mount: MountInfo| -> Option<usize> {
        let (file, group) = match mount.fs_type.as_str() {
            "cgroup2" => ("memory.max", groups.iter().find(|group| group.hierarchy == 0)?),
            "cgroup" if mount.super_options.contains_key("memory") => (
                "memory.limit_in_bytes",
                groups
                    .iter()
                    .find(|group| group.controllers.iter().any(|name| name == "memory"))?,
            ),
            _ => return None,
        };
        // A container's mount often starts at the container's own group.
        let below = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        let limit = |group| std::fs::read_to_string(mount.mount_point.join(group).join(file)).ok();
        // A group without a limit says `max`.
        below.ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
    };
    mounts.lines().filter_map(|line| limit_under(MountInfo::from_line(line).ok()?)).min()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// `mount` has `@` for the folder in which `files` are written.
    fn limit(cgroups: &str, mount: &str, files: &[(&str, &str)]) -> Option<usize> {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = folder.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let mount = mount.replace('@', folder.path().to_str().unwrap());
        lowest_limit(cgroups, &format!("1 0 8:1 / / rw - ext4 /dev/sda1 rw\nnonsense\n{mount}\n"))
    }

    const VERSION_2: &str = "30 1 0:26 / @ rw,nosuid shared:4 - cgroup2 cgroup2 rw";

    #[test]
    fn a_container_has_the_limit_of_its_root() {
        assert_eq!(limit("0::/\n", VERSION_2, &[("memory.max", "4096\n")]), Some(4096));
        assert_eq!(limit("0::/\n", VERSION_2, &[("memory.max", "max\n")]), None);
    }

    #[test]
    fn a_job_has_the_lowest_limit_above_it() {
        let files = [
            ("jobs/memory.max", "9000\n"),
            ("jobs/7/memory.max", "5000\n"),
            ("jobs/7/step/memory.max", "max\n"),
            ("jobs/8/memory.max", "1000\n"),
        ];
        assert_eq!(limit("0::/jobs/7/step\n", VERSION_2, &files), Some(5000));
    }

    #[test]
    fn version_1_may_be_mounted_at_the_containers_group() {
        let cgroups = "5:cpu,cpuacct:/other\n4:memory:/docker/ab/inner\n0::/\n";
        let mount = "31 1 0:27 /docker/ab @ ro - cgroup cgroup rw,memory";
        let files = [
            ("memory.limit_in_bytes", "8192\n"),
            ("inner/memory.limit_in_bytes", "9223372036854771712\n"),
        ];
        assert_eq!(limit(cgroups, mount, &files), Some(8192));
    }
}
