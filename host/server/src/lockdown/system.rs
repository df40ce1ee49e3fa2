//! Landlock's rules and the seccomp filter.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope, path_beneath_rules,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// What resolving names, checking certificates, telling the time and counting cores need to read.
const SYSTEM_FILES: [&str; 22] = [
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/host.conf",
    "/etc/gai.conf",
    "/etc/services",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/etc/ca-certificates",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
    "/etc/localtime",
    "/usr/share/zoneinfo",
    "/etc/ld.so.cache",
    "/dev/urandom",
    "/dev/random",
    "/proc/self",
    "/sys/fs/cgroup",
    "/sys/devices/system/cpu",
];

/// The C library loads its resolvers from these.
const LIBRARY_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// Calls that reach into other processes, leave the process group by which the server governs a
/// worker, or change files in ways that Landlock does not see.
const REFUSED_CALLS: &[i64] = &[
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_process_madvise,
    libc::SYS_pidfd_getfd,
    libc::SYS_kcmp,
    libc::SYS_perf_event_open,
    libc::SYS_bpf,
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_pidfd_send_signal,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_setpriority,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setattr,
    libc::SYS_setsid,
    libc::SYS_setpgid,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchownat,
    libc::SYS_truncate,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

/// These have the same numbers on x86-64, Arm and RISC-V, and the `libc` crate lacks them on some.
const SYS_FCHMODAT2: i64 = 452;
const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: i32 = 0x8901;
const SIOCSPGRP: i32 = 0x8902;

/// Says whether the kernel enforces it.
pub(super) fn restrict_files(folder: &Path, programs: &[PathBuf]) -> Result<bool> {
    // The first version of Landlock lets no file move between folders, as the sinks of files need.
    let Ok(ruleset) = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))
    else {
        return Ok(false);
    };
    let ruleset = ruleset
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?;
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    // No symbolic links, since the server would follow one out of the folder.
    let own = read
        | AccessFs::WriteFile
        | AccessFs::Truncate
        | AccessFs::Refer
        | AccessFs::MakeReg
        | AccessFs::MakeDir
        | AccessFs::RemoveFile
        | AccessFs::RemoveDir;
    let certificates = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(std::env::var_os);
    let certificates = Vec::from_iter(
        certificates.flat_map(|paths| Vec::from_iter(std::env::split_paths(&paths))),
    );
    // The compiler is this same program, with the libraries that are mapped now.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mapped = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let runnable = mapped
        .chain(LIBRARY_FOLDERS)
        .chain(["/proc/self/exe"])
        .map(Path::new)
        .chain(programs.iter().map(PathBuf::as_path));
    let status = ruleset
        .create()?
        .add_rules(path_beneath_rules([folder], own))?
        .add_rules(path_beneath_rules(["/dev/null"], AccessFs::ReadFile | AccessFs::WriteFile))?
        .add_rules(path_beneath_rules(SYSTEM_FILES, read))?
        .add_rules(path_beneath_rules(certificates, read))?
        .add_rules(path_beneath_rules(runnable, AccessFs::ReadFile | AccessFs::Execute))?
        .restrict_self()
        .context("cannot give up the server's files")?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// Says whether the kernel enforces it.
pub(super) fn restrict_calls() -> Result<bool> {
    let Ok(architecture) = std::env::consts::ARCH.try_into() else { return Ok(false) };
    let when = |argument: u8, comparison: SeccompCmpOp, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            comparison,
            value as u64,
        )?])
    };
    let (equal, other) = (|| SeccompCmpOp::Eq, || SeccompCmpOp::Ne);
    let mut refused = BTreeMap::from_iter(REFUSED_CALLS.iter().map(|call| (*call, Vec::new())));
    refused.extend([
        // `abort` signals its own thread.
        (libc::SYS_tgkill, vec![when(0, other(), std::process::id() as i32)?]),
        (libc::SYS_prlimit64, vec![when(0, other(), 0)?]),
        // A file's owner gets a signal when that file is ready.
        (libc::SYS_fcntl, vec![when(1, equal(), libc::F_SETOWN)?, when(1, equal(), F_SETOWN_EX)?]),
        (
            libc::SYS_ioctl,
            vec![
                when(1, equal(), FIOSETOWN)?,
                when(1, equal(), SIOCSPGRP)?,
                when(1, equal(), libc::TIOCSTI as i32)?,
            ],
        ),
        // The machine's other services listen on such sockets.
        (libc::SYS_socket, vec![when(0, equal(), libc::AF_UNIX)?]),
    ]);
    if cfg!(target_arch = "x86_64") {
        // The x32 ABI has each call a second time, and from 512 on those whose structures differ.
        const X32: i64 = 0x4000_0000;
        let twins = Vec::from_iter(refused.keys().copied().chain(512..=547));
        refused.extend(twins.into_iter().map(|call| (call | X32, Vec::new())));
    }
    let filter = SeccompFilter::new(
        refused,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        architecture,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?).is_ok())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use rustix::process::{Pid, test_kill_process};

    use crate::lockdown::lock_down;

    #[test]
    fn a_locked_thread_keeps_its_own_folder_and_nothing_else() {
        let data = tempfile::tempdir().unwrap();
        let [own, other] = ["own", "other"].map(|name| data.path().join(name));
        fs::create_dir_all(own.join("inner")).unwrap();
        fs::create_dir(&other).unwrap();
        fs::write(other.join("rows"), "secret").unwrap();
        let mut neighbour = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = Pid::from_child(&neighbour);
        let attempts = || {
            [
                fs::read(other.join("rows")).is_ok(),
                fs::read_dir(&other).is_ok(),
                fs::write(other.join("new"), "").is_ok(),
                std::os::unix::fs::symlink(other.join("rows"), own.join("link"))
                    .and_then(|()| fs::remove_file(own.join("link")))
                    .is_ok(),
                fs::read(format!("/proc/{}/cmdline", pid.as_raw_pid())).is_ok(),
                Command::new("true").status().is_ok(),
                test_kill_process(pid).is_ok(),
                fs::metadata(&other)
                    .and_then(|folder| fs::set_permissions(&other, folder.permissions()))
                    .is_ok(),
                std::os::unix::net::UnixDatagram::unbound().is_ok(),
            ]
        };
        let locked = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                let lacks = lock_down(&own, &[]).unwrap();
                fs::write(own.join("rows"), "mine").unwrap();
                fs::rename(own.join("rows"), own.join("inner/rows")).unwrap();
                (lacks, attempts())
            });
            thread.join()
        });
        let free = attempts();
        neighbour.kill().and_then(|()| neighbour.wait()).unwrap();
        assert_eq!(free, [true; 9]);
        // The first six are Landlock's to refuse. What it reports of the kernel must be what holds.
        let (lacks, locked) = locked.unwrap();
        let lacks = |wall: &str| lacks.iter().any(|lack| lack.starts_with(wall));
        assert_eq!(locked[..6], [lacks("Landlock"); 6]);
        assert_eq!(locked[6..], [lacks("seccomp"); 3]);
    }
}
