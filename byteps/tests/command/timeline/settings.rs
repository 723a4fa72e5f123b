//! The variables, their defaults, and what becomes of users' text.

use std::fs;

use byteps::{Op, Runtime};

use super::trace::Trace;
use super::{Folder, SIZE, TENSOR};
use crate::cluster::Layout;
use crate::process::{Process, byteps};

fn bench(ranks: &str, variables: &[(&str, &str)], status: i32) -> Process {
    let mut command = byteps(["bench", "--sizes", SIZE]);
    command.args(ranks.split_terminator(' ')).env("ITERS", "25").envs(variables.iter().copied());
    Process::run(&mut command, status)
}

const ON: (&str, &str) = ("BYTEPS_TRACE_ON", "1");

#[test]
fn the_defaults_are_steps_10_to_20_in_a_folder_named_trace() {
    let job = bench("-n 2", &[ON], 0);
    let steps = Trace::read(&job.path("trace/1/comm.json")).steps(TENSOR);
    assert_eq!(steps, Vec::from_iter(10..=20));
    assert!(!bench("-n 2", &[("BYTEPS_TRACE_DIR", "trace")], 0).path("trace").exists());
}

#[test]
fn bad_values_are_named() {
    for (name, value, said) in [
        ("BYTEPS_TRACE_ON", "2", "BYTEPS_TRACE_ON is \"2\""),
        ("BYTEPS_TRACE_DIR", " ", "BYTEPS_TRACE_DIR is \" \""),
        ("BYTEPS_TRACE_START_STEP", "0", "steps count from 1"),
        ("BYTEPS_TRACE_START_STEP", "21", "BYTEPS_TRACE_END_STEP is 20, but must be at least"),
        ("BYTEPS_TRACE_END_STEP", "-1", "BYTEPS_TRACE_END_STEP is \"-1\""),
    ] {
        bench("", &[ON, (name, value)], 1).expect_stderr(said);
    }
}

#[test]
fn one_ranks_bad_folder_is_everyones_error_at_start_up() {
    let folder = Folder::new();
    fs::write(folder.path().join("1"), "in the way").unwrap();
    for process in folder.start(Layout::new("ab"), |_, _| {}).processes() {
        process.expect_status(1);
        process.expect_stderr(&format!("timeline to {:?} (BYTEPS_TRACE_DIR)", folder.file(1)));
        process.expect_stderr("rank 1 (");
    }
    assert_eq!(fs::read_to_string(folder.path().join("1")).unwrap(), "in the way");
}

#[test]
fn an_empty_timeline_is_explained() {
    let late = [ON, ("BYTEPS_TRACE_START_STEP", "500"), ("BYTEPS_TRACE_END_STEP", "500")];
    let job = bench("-n 2", &late, 0);
    job.expect_stderr("no tensor was exchanged 500 time(s)");
    assert!(Trace::read(&job.path("trace/0/comm.json")).chunks.is_empty());
    bench("", &[ON], 0).expect_stderr("a job of one exchanges nothing, so it writes no timeline");
}

#[test]
fn names_stay_text_and_count_their_own_steps() {
    const ODD: &str = "\"},{\\ <b>é\u{2028}\n]}";
    let folder = Folder::new();
    let work = |bps: Runtime| {
        for (name, uses) in [(ODD, 2), ("often", 9), ("once", 1)] {
            for _ in 0..uses {
                bps.namespace("net").push_pull(name, &mut [0_f32; 0], Op::Sum).unwrap();
            }
        }
    };
    Runtime::threads_with(2, |_, config| config.host_id(ODD).timeline(folder.path(), 2..=4), work)
        .unwrap();
    let (trace, _) = folder.merge();
    // As in the log, control characters are spelt out.
    assert_eq!(trace.steps(&format!("net.{}", ODD.replace('\n', "\\n"))), [2]);
    assert_eq!((trace.steps("net.often"), trace.chunks.len()), (vec![2, 3, 4], 4));
}
