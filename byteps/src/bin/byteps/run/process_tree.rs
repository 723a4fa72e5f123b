//! The launcher's descendants: starting them so that none can be lost, and finding them again.
//!
//! Each child leads a session of its own, so one signal to its process group reaches what it has
//! started, and a terminal's Ctrl-C arrives once, through the launcher. The launcher is a
//! subreaper: a descendant that leaves its group becomes the launcher's child when its parent dies.

use std::collections::HashSet;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};

/// Starts the launcher's children, reaps them, and finds the process groups that are left.
pub struct ProcessTree {
    /// The launcher's own session, and those of children that it had from the start, such as the
    /// `tee` of a shell's `> >(tee log)`. They are not the job's.
    foreign_sessions: HashSet<i32>,
    /// The limit on open files that the launcher was given, which its children get back. The
    /// launcher raises its own to the maximum, since it needs three for each child, but a child
    /// that uses `select` could not cope with more.
    files: Rlimit,
}

impl ProcessTree {
    pub fn new() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let processes = children().chain(Stat::read("self"));
        let files = process::getrlimit(Resource::Nofile);
        // If this is refused, the job may still fit.
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        Ok(Self { foreign_sessions: processes.map(|stat| stat.session).collect(), files })
    }

    /// Starts a child that the kernel kills when the calling thread ends, however that happens.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let launcher = process::getpid();
        let files = self.files;
        let prepare = move || {
            process::setrlimit(Resource::Nofile, files)?;
            process::setsid()?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // A launcher that died before the line above sends no signal.
            if process::getppid() == Some(launcher) { Ok(()) } else { Err(Errno::SRCH.into()) }
        };
        // SAFETY: between fork and exec `prepare` only makes system calls; it neither allocates
        // nor takes a lock.
        unsafe { command.pre_exec(prepare) }.spawn()
    }

    /// Collects one child that has ended, if there is one.
    pub fn reap(&self) -> Option<(Pid, WaitStatus)> {
        process::wait(WaitOptions::NOHANG).ok().flatten()
    }

    /// Lists the process groups of the job's children, started or adopted. Each has a child that is
    /// not yet reaped, so its id cannot have passed to an unrelated process.
    pub fn groups(&self) -> HashSet<Pid> {
        children()
            .filter(|stat| !self.foreign_sessions.contains(&stat.session))
            .filter_map(|stat| Pid::from_raw(stat.group))
            .collect()
    }
}

fn children() -> impl Iterator<Item = Stat> {
    let launcher = process::getpid().as_raw_pid();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()))
        .filter_map(|pid| Stat::read(&pid))
        .filter(move |stat| stat.parent == launcher)
}

/// The part of `/proc/PID/stat` that relates a process to others.
struct Stat {
    parent: i32,
    group: i32,
    session: i32,
}

impl Stat {
    fn read(pid: &str) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // "PID (NAME) STATE PARENT GROUP SESSION ...", where NAME may hold any byte.
        let after_name = str::from_utf8(bytes.rsplit(|&byte| byte == b')').next()?).ok()?;
        let mut fields = after_name.split_whitespace().skip(1);
        let mut next = || fields.next()?.parse().ok();
        Some(Self { parent: next()?, group: next()?, session: next()? })
    }
}
