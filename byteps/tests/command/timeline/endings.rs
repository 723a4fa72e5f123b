//! A timeline is whole however its job ends.

use std::os::unix::process::CommandExt;
use std::process::Command;

use byteps::{Op, Runtime};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use super::trace::{Trace, route};
use super::{Folder, PARTS, TENSOR};
use crate::cluster::{ENDLESS, Layout};

#[test]
fn a_job_that_runs_on_has_written_its_steps_and_may_be_killed() {
    let folder = Folder::new();
    let mut cluster = folder.start(Layout::new("aab"), |_, command| {
        command.env(ENDLESS.0, ENDLESS.1);
    });
    for (rank, process) in cluster.ranks.iter().enumerate() {
        let is_complete = |trace: &Trace| trace.finished(TENSOR) == 2 * PARTS;
        process.wait_for("timeline", |_| Trace::try_read(&folder.file(rank)).filter(is_complete));
    }
    cluster.ranks[0].signal(Signal::KILL);
    cluster.ranks[1..].iter_mut().for_each(|rank| rank.expect_status(1));
    assert_eq!(folder.merge().0.finished(TENSOR), 3 * 2 * PARTS);
}

#[test]
fn a_verdict_shows_where_each_chunk_was_stuck() {
    let folder = Folder::new();
    let configure = |rank: usize, config: byteps::Config| {
        config.host_id(rank.to_string()).partition_bytes(8).timeline(folder.path(), 1..=u64::MAX)
    };
    let work = |bps: Runtime| {
        let lonely = || bps.push_pull_async("lonely", vec![1_i64; 3], Op::Sum).unwrap();
        let pending = (bps.rank() == 0).then(lonely);
        bps.push_pull("shared", &mut [1_i64; 3], Op::Sum).unwrap();
        // No rank ends the job before the other has its sum.
        let _ = bps.barrier();
        bps.abort("enough");
        assert!(pending.is_none_or(|pending| pending.wait().is_err()));
    };
    Runtime::threads_with(2, configure, work).unwrap();
    let (trace, _) = folder.merge();
    assert_eq!((trace.finished("shared"), trace.finished("lonely")), (6, 0));
    assert_eq!(trace.of("lonely").count(), 3);
    for (_, ranks) in trace.of("lonely") {
        assert!(ranks.len() == 1 && "PUSH PULL".starts_with(&route(&ranks[&0])), "{ranks:?}");
        assert!(ranks[&0].last().unwrap().is_unfinished, "{ranks:?}");
    }
}

/// Writes beyond this size fail, as on a full disk.
fn limit_files(command: &mut Command, bytes: u64) {
    let limit = move || {
        // SAFETY: ignoring is no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        Ok(setrlimit(Resource::Fsize, Rlimit { current: Some(bytes), maximum: Some(bytes) })?)
    };
    // SAFETY: between fork and exec `limit` only makes system calls.
    unsafe { command.pre_exec(limit) };
}

#[test]
fn a_full_disk_ends_the_timeline_and_not_the_job() {
    let folder = Folder::new();
    let cluster = folder.run(Layout::new("ab"), |_, command| limit_files(command, 8192));
    for (rank, process) in cluster.ranks.iter().enumerate() {
        process.expect_stderr("comm.json\" ends early: File too large");
        assert!(Trace::read(&folder.file(rank)).finished(TENSOR) < 2 * PARTS);
    }
}
