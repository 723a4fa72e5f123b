//! `BYTEPS_TRACE_ON` and `byteps timeline`.

mod clocks;
mod endings;
mod merging;
mod routes;
mod settings;
mod trace;

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use self::trace::Trace;
use crate::cluster::{Cluster, Layout};
use crate::process::{Process, byteps};

/// A tensor of `PARTS` chunks, and the benchmark's name for it.
const SIZE: &str = "256K";
const TENSOR: &str = "bench.256K";
const PARTS: u64 = 32;

/// A `BYTEPS_TRACE_DIR`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn file(&self, rank: usize) -> PathBuf {
        self.path().join(format!("{rank}/comm.json"))
    }

    /// The variables that trace steps 2 and 3 of a benchmark's five.
    fn variables(&self) -> [(&str, &str); 7] {
        [
            ("BYTEPS_TRACE_ON", "1"),
            ("BYTEPS_TRACE_DIR", self.path().to_str().unwrap()),
            ("BYTEPS_TRACE_START_STEP", "2"),
            ("BYTEPS_TRACE_END_STEP", "3"),
            ("BYTEPS_PARTITION_BYTES", "8192"),
            ("BYTEPS_LANES", "1"),
            ("ITERS", "4"),
        ]
    }

    fn start(&self, layout: Layout, adjust: impl Fn(usize, &mut Command)) -> Cluster {
        Cluster::start_with(layout, SIZE, &self.variables(), adjust)
    }

    /// Runs a traced job in which every process must succeed.
    fn run(&self, layout: Layout, adjust: impl Fn(usize, &mut Command)) -> Cluster {
        let mut cluster = self.start(layout, adjust);
        cluster.processes().for_each(|process| process.expect_status(0));
        cluster
    }

    fn merge_command(&self) -> Command {
        byteps(["timeline", self.path().to_str().unwrap()])
    }

    /// The merged timeline, and what the command said.
    fn merge(&self) -> (Trace, String) {
        let said = Process::run(&mut self.merge_command(), 0).stderr();
        (Trace::read(&self.path().join("timeline.json")), said)
    }
}
