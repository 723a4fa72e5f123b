//! Jobs whose processes are started one by one, as on a cluster. Each rank is a `byteps bench`.

use std::net::TcpListener;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU16, Ordering};

use crate::process::{Process, byteps};

/// Makes a benchmark run until something ends it.
pub const ENDLESS: (&str, &str) = ("ITERS", "10000000");

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// A letter for each rank, which names its host.
    pub hosts: &'static str,
    pub servers: usize,
    /// Whether `byteps scheduler` coordinates, or else rank 0.
    pub scheduler: bool,
}

impl Layout {
    pub const fn new(hosts: &'static str) -> Self {
        Self { hosts, servers: 0, scheduler: true }
    }
}

pub struct Cluster {
    pub ranks: Vec<Process>,
    pub servers: Vec<Process>,
    pub scheduler: Option<Process>,
}

impl Cluster {
    /// Starts a job that sums a tensor of `size`, with these variables for every process.
    pub fn start(layout: Layout, size: &str, variables: &[(&str, &str)]) -> Self {
        Self::start_with(layout, size, variables, |_, _| {})
    }

    /// The same, but `adjust` has the last word on each rank's command.
    pub fn start_with(
        layout: Layout,
        size: &str,
        variables: &[(&str, &str)],
        adjust: impl Fn(usize, &mut Command),
    ) -> Self {
        let command = |arguments: &str| {
            let mut command = byteps(arguments.split(' '));
            command.env("BYTEPS_TOKEN", "secret of the test").envs(variables.iter().copied());
            command
        };
        let (ranks, servers) = (layout.hosts.len(), layout.servers);
        let arguments =
            format!("scheduler -n {ranks} --servers {servers} --coordinator 127.0.0.1:0");
        let scheduler = layout.scheduler.then(|| Process::start(&mut command(&arguments)));
        let address =
            scheduler.as_ref().map_or_else(free_address, |s| s.wait_for_lines(1).remove(0));

        let start = |command: &mut Command, host: String| {
            Process::start(command.env("BYTEPS_HOST_ID", host))
        };
        let rank = |(rank, host): (usize, char)| {
            let mut command = command(&format!("bench --sizes {size}"));
            command.env("BYTEPS_RANK", rank.to_string()).env("BYTEPS_SIZE", ranks.to_string());
            command.env("BYTEPS_NUM_SERVERS", servers.to_string());
            adjust(rank, command.env("BYTEPS_COORDINATOR", &address));
            start(&mut command, host.to_string())
        };
        let server = |server| {
            start(&mut command(&format!("server --coordinator {address}")), format!("s{server}"))
        };
        Self {
            ranks: layout.hosts.chars().enumerate().map(rank).collect(),
            servers: (0..servers).map(server).collect(),
            scheduler,
        }
    }

    /// Starts a job that never ends, and waits until every rank is exchanging.
    pub fn running(layout: Layout, variables: &[(&str, &str)]) -> Self {
        let variables = [&[ENDLESS, ("BYTEPS_LOG_LEVEL", "INFO")], variables].concat();
        let cluster = Self::start(layout, "1M", &variables);
        for rank in &cluster.ranks {
            rank.wait_for("exchange", |rank| rank.stderr().find("Declared tensor byteps.bench.1M"));
        }
        cluster
    }

    /// Runs a job of one sum after one to warm up, in which every process must succeed.
    pub fn finished(layout: Layout, size: &str, variables: &[(&str, &str)]) -> Self {
        let mut cluster = Self::start(layout, size, &[&[("ITERS", "1")], variables].concat());
        cluster.processes().for_each(|process| process.expect_status(0));
        cluster
    }

    pub fn processes(&mut self) -> impl Iterator<Item = &mut Process> {
        self.ranks.iter_mut().chain(&mut self.servers).chain(&mut self.scheduler)
    }
}

/// A free port on a loopback address that no other test uses, so that it stays free. It may be taken
/// on another address, so a process that listens on all of them needs a network of its own.
pub fn free_address() -> String {
    static CALLS: AtomicU16 = AtomicU16::new(0);
    let [.., high, low] = process::id().to_be_bytes();
    let ip = format!("127.{}.{high}.{low}", 1 + CALLS.fetch_add(1, Ordering::Relaxed) % 254);
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string()
}
