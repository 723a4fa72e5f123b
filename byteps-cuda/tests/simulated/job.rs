//! Starts jobs whose ranks are copies of the running test. Its coordinator and servers, which have
//! no GPU, are threads of the test itself.

use std::fs::{self, File};
use std::process::{Child, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use byteps_core::{Config, Scheduler, serve};
use byteps_cuda_sim::{Report, Simulation, this_test};

/// Only a hang reaches this, however busy the machine is.
const LIMIT: Duration = Duration::from_secs(90);

const TOKEN: &str = "the secret of this test";

pub const SEED: &str = "TEST_SEED";
pub const DEVICE: &str = "TEST_DEVICE";
pub const DIRECTORY: &str = "TEST_DIRECTORY";

#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The host of each rank.
    pub hosts: &'static [usize],
    /// The ordinal of each rank's GPU.
    pub devices: &'static [usize],
    /// Each has a host of its own.
    pub servers: usize,
    pub chunk_bytes: usize,
    /// For the ranks and for the simulation.
    pub seed: u64,
    /// Variables for all ranks, or as `name@rank` for one.
    pub env: &'static [(&'static str, &'static str)],
}

pub const fn layout(hosts: &'static [usize]) -> Job {
    Job { hosts, devices: &[0, 1, 2, 3], servers: 0, chunk_bytes: 512, seed: 0, env: &[] }
}

pub const ONE_HOST: Job = layout(&[0, 0, 0, 0]);
pub const TWO_BY_TWO: Job = layout(&[0, 0, 1, 1]);
pub const THREE_AND_ONE: Job = layout(&[0, 0, 0, 1]);
pub const LONE_GPUS: Job = layout(&[0, 1, 2]);
pub const PAIR: Job = layout(&[0, 0]);
pub const PAIR_AND_ONE: Job = layout(&[0, 0, 1]);

/// What a rank left behind.
pub struct Ended {
    pub status: ExitStatus,
    /// Its standard error.
    pub log: String,
    /// What its work returned.
    pub answer: String,
    pub report: Report,
}

impl Ended {
    pub fn lines_with(&self, words: &str) -> Vec<&str> {
        self.log.lines().filter(|line| line.contains(words)).collect()
    }
}

impl Job {
    /// Runs it on four GPUs with NCCL. Every rank must succeed.
    pub fn run(self) -> Vec<Ended> {
        self.run_on(Simulation::new())
    }

    pub fn run_on(self, simulation: Simulation) -> Vec<Ended> {
        let ranks = self.attempt(simulation);
        assert!(ranks.iter().all(|rank| rank.status.success()), "{self:?}\n{}", logs(&ranks));
        ranks
    }

    /// Ranks may fail, but not hang or commit a violation.
    pub fn attempt(self, simulation: Simulation) -> Vec<Ended> {
        let (simulation, size) = (simulation.seed(self.seed), self.hosts.len());
        let config = Config::new().size(size).servers(self.servers);
        let config = config.partition_bytes(self.chunk_bytes).token(TOKEN);
        let scheduler = Scheduler::start(&config.clone().coordinator("127.0.0.1:0")).unwrap();
        let address = scheduler.address().to_string();
        let (statuses, is_stuck) = thread::scope(|scope| {
            for server in 0..self.servers {
                let config = config.clone().coordinator(&address);
                scope.spawn(move || serve(config.host_id(format!("server {server}"))));
            }
            wait((0..size).map(|rank| self.start(rank, &address, &simulation)).collect())
        });
        let reports = simulation.reports();
        let ended = |(rank, status)| {
            let path = |kind| simulation.directory().join(format!("{rank}.{kind}"));
            let read = |kind| fs::read_to_string(path(kind)).unwrap_or_default();
            let report = reports.iter().find(|report| report.rank() == Some(rank));
            let report = report.cloned().unwrap_or_default();
            Ended { status, log: read("log"), answer: read("answer"), report }
        };
        let ranks: Vec<_> = statuses.into_iter().enumerate().map(ended).collect();
        assert!(!is_stuck, "a rank hangs: {self:?}\n{}", logs(&ranks));
        ranks
    }

    fn start(&self, rank: usize, coordinator: &str, simulation: &Simulation) -> Child {
        let mut command = this_test();
        let numbers = [
            ("BYTEPS_RANK", rank),
            ("BYTEPS_SIZE", self.hosts.len()),
            ("BYTEPS_HOST_ID", self.hosts[rank]),
            ("BYTEPS_NUM_SERVERS", self.servers),
            ("BYTEPS_PARTITION_BYTES", self.chunk_bytes),
            (DEVICE, self.devices[rank]),
            (SEED, self.seed as usize),
        ];
        let suffix = format!("@{rank}");
        let own = self.env.iter().map(|&(name, value)| (name.trim_end_matches(&suffix), value));
        let log = File::create(simulation.directory().join(format!("{rank}.log"))).unwrap();
        command
            .env_clear()
            .envs(simulation.env())
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .envs([
                ("BYTEPS_COORDINATOR", coordinator),
                ("BYTEPS_LOG_LEVEL", "INFO"),
                ("BYTEPS_TOKEN", TOKEN),
            ])
            .env(DIRECTORY, simulation.directory())
            .envs(own.filter(|(name, _)| !name.contains('@')))
            .stdout(std::process::Stdio::null())
            .stderr(log);
        command.spawn().unwrap()
    }
}

/// Returns how the children ended, and whether any had to be killed.
fn wait(mut children: Vec<Child>) -> (Vec<ExitStatus>, bool) {
    let start = Instant::now();
    let mut is_running = || children.iter_mut().any(|child| child.try_wait().unwrap().is_none());
    while is_running() && start.elapsed() < LIMIT {
        thread::sleep(Duration::from_millis(3));
    }
    let is_stuck = is_running();
    let end = |child: &mut Child| child.kill().and_then(|()| child.wait()).unwrap();
    (children.iter_mut().map(end).collect(), is_stuck)
}

/// The end of each rank's log, for a failure's message.
pub fn logs(ranks: &[Ended]) -> String {
    let tail = |(rank, ended): (usize, &Ended)| {
        let lines: Vec<_> = ended.log.lines().collect();
        let last = lines[lines.len().saturating_sub(6)..].join("\n");
        format!("--- rank {rank}, {}: {:.300}\n{last}\n", ended.status, ended.answer)
    };
    ranks.iter().enumerate().map(tail).collect()
}
