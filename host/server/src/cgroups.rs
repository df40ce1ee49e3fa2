//! Gives each tenant a control group, among which the kernel shares the cores equally.
//!
//! The governor still pauses a greedy tenant, which would otherwise take every moment in which its
//! neighbour waits for a source on this machine, and so slow that source down.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The parent of the tenants' groups.
#[derive(Clone)]
pub(crate) struct Cgroups(PathBuf);

impl Cgroups {
    /// Below `given`, or else below the server's own group if systemd has delegated that.
    pub(crate) fn open(given: Option<&Path>) -> Result<Option<Self>> {
        let found = match given {
            Some(group) => Some(Self::below(group)?),
            None => delegated().and_then(|group| {
                Self::below(&group).inspect_err(|error| tracing::warn!("{error:#}")).ok()
            }),
        };
        match &found {
            Some(Cgroups(parent)) => {
                tracing::info!("tenants share the cores by the cgroups in {}", parent.display())
            }
            None => tracing::info!(
                "no cgroup is delegated, so the cores are shared only by pausing busy tenants"
            ),
        }
        Ok(found)
    }

    fn below(group: &Path) -> Result<Self> {
        let prepare = || {
            let (parent, own) = (group.join("tenants"), std::process::id().to_string());
            let members = fs::read_to_string(group.join("cgroup.procs"))?;
            let is_version_2 = group.join("cgroup.subtree_control").exists();
            anyhow::ensure!(
                is_version_2 || group.join("cpu.shares").exists(),
                "it lacks the controller `cpu`"
            );
            fs::create_dir_all(&parent)?;
            if is_version_2 {
                // There, a group that shares its cores out can have no process of its own.
                if members.lines().any(|member| member == own) {
                    join(&group.join("server"), &own)?;
                }
                for level in [group, &parent] {
                    fs::write(level.join("cgroup.subtree_control"), "+cpu")?;
                }
            }
            // All tenants together yield to the server, as a worker does by being nice.
            let (file, weight) =
                if is_version_2 { ("cpu.weight", "11") } else { ("cpu.shares", "110") };
            fs::write(parent.join(file), weight)?;
            Ok(Cgroups(parent))
        };
        prepare().with_context(|| format!("cannot use the cgroup {}", group.display()))
    }

    pub(crate) fn admit(&self, tenant: &str, process: i32) -> Result<()> {
        join(&self.group_of(tenant), &process.to_string())
            .context("cannot put a worker into its tenant's cgroup")
    }

    /// An empty group that stays costs nothing.
    pub(crate) fn forget(&self, tenant: &str) {
        let _ = fs::remove_dir(self.group_of(tenant));
    }

    /// The prefix keeps a tenant's name apart from the group's own files.
    fn group_of(&self, tenant: &str) -> PathBuf {
        self.0.join(format!("tenant-{tenant}"))
    }
}

fn join(group: &Path, process: &str) -> std::io::Result<()> {
    fs::create_dir_all(group)?;
    fs::write(group.join("cgroup.procs"), process)
}

/// systemd marks the group of a unit with `Delegate=yes` by an extended attribute.
fn delegated() -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = Path::new("/sys/fs/cgroup")
        .join(memberships.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let mut value = [0; 1];
    rustix::fs::getxattr(&group, "user.delegate", &mut value[..]).ok()?;
    (value == *b"1").then_some(group)
}
