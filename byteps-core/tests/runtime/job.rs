//! Starts jobs of any layout.

use std::thread;

use byteps_core::{Config, OnLoss, Runtime, Scheduler, serve};

#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The host of each rank.
    pub hosts: &'static [usize],
    /// The number of servers. Each has a host of its own.
    pub servers: usize,
    pub chunk_bytes: usize,
    pub credit: Option<usize>,
    /// The numbers of lanes, which the ranks and then the servers take in turn.
    pub lanes: &'static [usize],
    /// How many threads each member computes on, unless the machine decides.
    pub threads: Option<usize>,
    pub on_loss: OnLoss,
}

const fn layout(hosts: &'static [usize]) -> Job {
    Job {
        hosts,
        servers: 0,
        chunk_bytes: 64 << 10,
        credit: None,
        lanes: &[1],
        threads: None,
        on_loss: OnLoss::Stop,
    }
}

pub const ONE_HOST: Job = layout(&[0, 0, 0, 0]);
pub const TWO_BY_TWO: Job = layout(&[0, 0, 1, 1]);
pub const FOUR_HOSTS: Job = layout(&[0, 1, 2, 3]);
pub const THREE_AND_ONE: Job = layout(&[0, 0, 0, 1]);
pub const INTERLEAVED: Job = layout(&[0, 1, 0, 2, 1, 0, 0]);

/// Returns a job of four ranks for each route that a chunk can take.
pub const ROUTES: [Job; 4] = [
    ONE_HOST,
    TWO_BY_TWO,
    Job { servers: 1, lanes: &[1, 1, 1, 2, 3], ..THREE_AND_ONE },
    Job { servers: 4, ..FOUR_HOSTS },
];

/// Starts a scheduler on a free port, and returns it with the settings that lead to it.
pub fn scheduler(config: Config) -> (Scheduler, Config) {
    let scheduler = Scheduler::start(&config.clone().coordinator("127.0.0.1:0")).unwrap();
    let address = scheduler.address().to_string();
    (scheduler, config.coordinator(address))
}

impl Job {
    pub fn run<R: Send>(self, work: impl Fn(Runtime) -> R + Sync) -> Vec<R> {
        let size = self.hosts.len();
        let config = Config::new().size(size).servers(self.servers).on_loss(self.on_loss);
        let config =
            if let Some(chunks) = self.credit { config.scheduling_credit(chunks) } else { config };
        let config =
            if let Some(threads) = self.threads { config.threads(threads) } else { config };
        let (scheduler, config) = scheduler(config.partition_bytes(self.chunk_bytes));
        let lanes = |member: usize| self.lanes[member % self.lanes.len()];
        thread::scope(|scope| {
            for server in 0..self.servers {
                let (config, scheduler) = (config.clone(), &scheduler);
                let config = config.host_id(format!("server {server}")).lanes(lanes(size + server));
                scope.spawn(move || assert_eq!(serve(config), scheduler.wait()));
            }
            let start = |(rank, host): (usize, &usize)| {
                let config =
                    config.clone().rank(rank, size).host_id(host.to_string()).lanes(lanes(rank));
                scope.spawn(|| work(Runtime::start(config).unwrap()))
            };
            let ranks: Vec<_> = self.hosts.iter().enumerate().map(start).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }
}
