//! Ranks are on one clock, whatever their machines' clocks say.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};

use super::trace::{Stay, Trace};
use super::{Folder, PARTS, TENSOR};
use crate::cluster::Layout;

/// Events that are closer than 10 ns are spread out, which adds up to less than this.
const SPREAD: i64 = 10_000;

/// Puts the process's monotonic clock ahead, where the kernel allows a time namespace.
fn set_clock_ahead(command: &mut Command, days: usize) {
    let offsets = format!("monotonic {} 0", days * 86_400);
    let enter = move || {
        // SAFETY: it changes only this process's namespaces.
        if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWTIME) } == 0 {
            let file =
                rustix::fs::open(c"/proc/self/timens_offsets", OFlags::WRONLY, Mode::empty());
            let _ = file.and_then(|file| rustix::io::write(file, offsets.as_bytes()));
        }
        Ok(())
    };
    // SAFETY: between fork and exec `enter` only makes system calls.
    unsafe { command.pre_exec(enter) };
}

fn can_set_clocks() -> bool {
    let mut probe = Command::new("sh");
    set_clock_ahead(
        probe.args(["-c", "readlink /proc/$$/ns/time; cat /proc/$$/timens_offsets"]),
        1,
    );
    let said = String::from_utf8(probe.output().unwrap().stdout).unwrap();
    let ours = fs::read_link("/proc/self/ns/time").unwrap_or_default();
    said.contains("86400") && !said.starts_with(ours.to_str().unwrap())
}

/// No rank has a sum before every host has begun to push its part. That holds both ways between any
/// two hosts, so it pins their clocks to each other.
fn expect_causes_before_effects(trace: &Trace, error: impl Fn(usize) -> i64) {
    let mut pairs = 0;
    for (chunk, ranks) in trace.of(TENSOR) {
        let find = |stays: &[Stay], queue| stays.iter().position(|stay| stay.queue == queue);
        for (&pusher, stays) in ranks {
            let Some(push) = find(stays, "PUSH").map(|index| &stays[index]) else { continue };
            for (&rank, stays) in ranks {
                let result = &stays[find(stays, "PULL").unwrap_or(stays.len() - 1)];
                let slack = error(pusher) + error(rank) + SPREAD;
                assert!(push.started <= result.left + slack, "{chunk:?}: {push:?}, {result:?}");
                pairs += u64::from(pusher != rank);
            }
        }
    }
    assert!(pairs >= 2 * PARTS, "{pairs}");
}

#[test]
fn ranks_on_the_coordinators_clock_are_exact() {
    let folder = Folder::new();
    folder.run(Layout::new("aabb"), |_, _| {});
    expect_causes_before_effects(&folder.merge().0, |_| 0);
}

#[test]
fn hosts_whose_clocks_are_days_apart_agree_within_the_error_that_they_state() {
    if !can_set_clocks() {
        eprintln!("this kernel allows no time namespace, so the hosts' clocks are the same");
    }
    for scheduler in [true, false] {
        let folder = Folder::new();
        let days = [2, 2, 5, 5, 0];
        let layout = Layout { scheduler, ..Layout::new("aabbc") };
        folder.run(layout, |rank, command| set_clock_ahead(command, days[rank]));
        let (trace, _) = folder.merge();
        // However slow the round trips of a busy machine are, they do not take days.
        assert!(trace.clock_errors.values().all(|&error| error < 90_000_000_000));
        expect_causes_before_effects(&trace, |rank| trace.clock_errors[&rank]);
    }
}

#[test]
fn only_some_ranks_may_be_traced() {
    let folder = Folder::new();
    folder.run(Layout { scheduler: false, ..Layout::new("abc") }, |rank, command| {
        set_clock_ahead(command.env("BYTEPS_TRACE_ON", ["0", "1", "1"][rank]), rank);
    });
    let (trace, said) = folder.merge();
    assert!(said.contains("on 2 of 3 ranks") && !folder.path().join("0").exists(), "{said}");
    expect_causes_before_effects(&trace, |rank| trace.clock_errors[&rank]);
}
