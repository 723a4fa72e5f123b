//! `byteps timeline`, on folders that hold more or less than one job's whole files.

use std::fs;

use super::trace::Trace;
use super::{Folder, PARTS, TENSOR};
use crate::cluster::Layout;
use crate::process::{Process, byteps};

fn traced(hosts: &'static str) -> Folder {
    let folder = Folder::new();
    folder.run(Layout::new(hosts), |_, _| {});
    folder
}

#[test]
fn what_an_earlier_job_left_is_named_and_left_out() {
    let folder = traced("abc");
    folder.merge();
    folder.run(Layout::new("ab"), |rank, command| {
        command.env("BYTEPS_TRACE_ON", rank.to_string());
    });
    let (trace, said) = folder.merge();
    assert_eq!(Vec::from_iter(trace.ranks), [1]);
    for stale in [0, 2].map(|rank| folder.file(rank)) {
        assert!(said.contains(&format!("{stale:?}, which is from an earlier job")), "{said}");
    }
}

#[test]
fn a_file_that_is_cut_short_gives_what_it_has_and_a_strange_one_nothing() {
    let folder = traced("abc");
    let whole = fs::read(folder.file(1)).unwrap();
    fs::write(folder.file(1), &whole[..whole.len() * 3 / 4]).unwrap();
    fs::write(folder.file(2), "{\n  \"traceEvents\": []\n}").unwrap();
    let (trace, said) = folder.merge();
    assert!((2 * PARTS + 1..4 * PARTS).contains(&trace.finished(TENSOR)));
    assert!(said.contains("cut short") && said.contains("not a timeline"), "{said}");
    assert!(said.contains("on 2 of 3 ranks"), "{said}");
}

#[test]
fn the_output_may_go_anywhere_but_over_an_input() {
    let folder = traced("aa");
    let merged = Process::run(folder.merge_command().args(["--output", "both.json"]), 0);
    assert_eq!(Trace::read(&merged.path("both.json")).finished(TENSOR), 4 * PARTS);
    Process::run(folder.merge_command().arg("-o").arg(folder.file(1)), 2).expect_stderr("own");
    assert_eq!(Trace::read(&folder.file(1)).finished(TENSOR), 2 * PARTS);
    Process::run(folder.merge_command().args(["-o", "absent/both.json"]), 1)
        .expect_stderr("cannot write \"absent/both.json\"");
}

#[test]
fn a_folder_without_timelines_is_an_error() {
    Process::run(&mut byteps(["timeline", "absent"]), 1).expect_stderr("cannot read \"absent\"");
    let merged = Process::run(&mut byteps(["timeline", "."]), 1);
    merged.expect_stderr("BYTEPS_TRACE_ON=1");
    assert!(!merged.path("timeline.json").exists());
}
