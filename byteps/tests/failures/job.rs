//! Starts jobs whose ranks are copies of the running test, and judges how they end.

use std::process::Command;

use byteps_cuda_sim::{Simulation, this_test};

use crate::cluster::free_address;
use crate::process::{Process, byteps, eventually, is_alive, isolated};

pub const TOKEN: &str = "the secret of this test";

/// How a job uses byteps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Operations,
    Trainer,
    Store,
}

pub const WORKS: [Work; 3] = [Work::Operations, Work::Trainer, Work::Store];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    Rank(usize),
    Server(usize),
    Scheduler,
}

#[derive(Clone, Debug)]
pub struct Job {
    /// A letter for each rank, which names its host.
    pub hosts: &'static str,
    pub servers: usize,
    /// Whether a scheduler runs the coordinator. Otherwise rank 0 does.
    pub has_scheduler: bool,
    pub work: Work,
    /// Whether the tensors are on GPUs of the simulated driver.
    pub is_on_gpu: bool,
    pub address: String,
    /// Further environment variables, each for one process or for all.
    pub variables: Vec<(Option<Who>, &'static str, String)>,
}

impl Job {
    pub fn new(hosts: &'static str) -> Self {
        let (work, address, variables) = (Work::Operations, free_address(), Vec::new());
        Self { hosts, servers: 0, has_scheduler: false, work, is_on_gpu: false, address, variables }
    }

    /// Returns the job on the CPU, and on the simulated driver.
    pub fn on_both(hosts: &'static str) -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(move |is_on_gpu| Self { is_on_gpu, ..Self::new(hosts) })
    }

    /// Returns a job for each kind of work, on the CPU and on the simulated driver.
    pub fn every(hosts: &'static str) -> impl Iterator<Item = Self> {
        WORKS
            .into_iter()
            .flat_map(move |work| Self::on_both(hosts).map(move |job| Self { work, ..job }))
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((None, name, value.to_string()));
        self
    }

    pub fn with_for(mut self, who: Who, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((Some(who), name, value.to_string()));
        self
    }

    /// Sets the text that the ranks read with `Rank::case`.
    pub fn case(self, case: impl ToString) -> Self {
        self.with("TEST_CASE", case)
    }

    /// Lists the job's processes, the scheduler first.
    pub fn everyone(&self) -> Vec<Who> {
        let (ranks, servers) = (0..self.hosts.len(), 0..self.servers);
        let scheduler = self.has_scheduler.then_some(Who::Scheduler).into_iter();
        scheduler.chain(ranks.map(Who::Rank)).chain(servers.map(Who::Server)).collect()
    }

    /// Sets the job up, and starts no process yet.
    pub fn prepare(self) -> Running {
        let simulation = self.is_on_gpu.then(|| Simulation::new().gpus(self.hosts.len()));
        Running { job: self, members: Vec::new(), simulation }
    }

    pub fn start(self) -> Running {
        self.start_with(|_, _| {})
    }

    /// Starts all processes. `adjust` may change each command just before it runs.
    pub fn start_with(self, adjust: impl Fn(Who, &mut Command)) -> Running {
        let mut running = self.prepare();
        for who in running.job.everyone() {
            let mut command = running.command(who);
            adjust(who, &mut command);
            running.add_as(who, &mut command);
            if who == Who::Scheduler {
                running.get(who).wait_for_lines(1);
            }
        }
        running
    }

    #[track_caller]
    pub fn succeed(self) -> Running {
        self.start().succeed()
    }
}

/// Starts all `jobs` at once, so that their waits overlap.
pub fn start_all(jobs: impl IntoIterator<Item = Job>) -> Vec<Running> {
    jobs.into_iter().map(Job::start).collect()
}

pub struct Running {
    pub job: Job,
    pub members: Vec<(Who, Process)>,
    simulation: Option<Simulation>,
}

impl Running {
    pub fn command(&self, who: Who) -> Command {
        match who {
            Who::Rank(_) => self.as_member(who, isolated(this_test())),
            Who::Server(_) => self.as_member(who, byteps(["server"])),
            Who::Scheduler => self.as_member(who, byteps(["scheduler"])),
        }
    }

    /// Gives any command the variables of `who`.
    pub fn as_member(&self, who: Who, mut command: Command) -> Command {
        let Job { hosts, servers, work, address, variables, .. } = &self.job;
        command.envs([
            ("BYTEPS_SIZE", hosts.len().to_string()),
            ("BYTEPS_NUM_SERVERS", servers.to_string()),
        ]);
        command.envs([("BYTEPS_COORDINATOR", &address[..]), ("BYTEPS_TOKEN", TOKEN)]);
        command.env("TEST_WORK", format!("{work:?}")).env("BYTEPS_HOST_ID", format!("{who:?}"));
        if let Who::Rank(rank) = who {
            command.env("BYTEPS_RANK", rank.to_string()).env("BYTEPS_HOST_ID", &hosts[rank..=rank]);
            command.envs(self.simulation.iter().flat_map(Simulation::env));
        }
        let own = variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == who));
        command.envs(own.map(|(_, name, value)| (name, value)));
        command
    }

    pub fn add(&mut self, who: Who) {
        self.add_as(who, &mut self.command(who));
    }

    pub fn add_as(&mut self, who: Who, command: &mut Command) {
        self.members.push((who, Process::start(command)));
    }

    pub fn get(&self, who: Who) -> &Process {
        &self.members.iter().find(|member| member.0 == who).unwrap().1
    }

    pub fn rank(&self, rank: usize) -> &Process {
        self.get(Who::Rank(rank))
    }

    /// Removes a process from the job's members, so that its end is no longer judged.
    pub fn take(&mut self, who: Who) -> Process {
        self.members.remove(self.members.iter().position(|member| member.0 == who).unwrap()).1
    }

    /// Waits until some process has written `text` to standard error.
    #[track_caller]
    pub fn wait_until_said(&self, text: &str) -> &Self {
        self.members[0].1.wait_for(text, |_| self.logs().find(text));
        self
    }

    /// Waits until each rank has finished a round.
    #[track_caller]
    pub fn under_way(self) -> Self {
        for rank in 0..self.job.hosts.len() {
            self.rank(rank).wait_for("round", |rank| rank.stderr().find("under way"));
        }
        self
    }

    /// Ends the ranks' `Rank::hold`.
    pub fn release(self) -> Self {
        self.members
            .iter()
            .for_each(|(_, process)| std::fs::write(process.path("go"), "").unwrap());
        self
    }

    pub fn logs(&self) -> String {
        let log = |(who, process): &(Who, Process)| format!("--- {who:?}\n{}", process.stderr());
        self.members.iter().map(log).collect()
    }

    #[track_caller]
    fn wait(&self) {
        let has_ended = |member: &(Who, Process)| !is_alive(member.1.child.id());
        let ended = eventually(|| self.members.iter().all(has_ended).then_some(()));
        assert!(ended.is_some(), "it hangs: {:?}\n{}", self.job, self.logs());
    }

    #[track_caller]
    pub fn succeed(mut self) -> Self {
        self.wait();
        assert!(
            self.members.iter_mut().all(|member| member.1.wait().success()),
            "{:?}\n{}",
            self.job,
            self.logs()
        );
        self
    }

    /// Waits for all processes, and returns their errors. Each must fail with an error, and not
    /// with a panic.
    #[track_caller]
    pub fn errors(&mut self) -> Vec<String> {
        self.wait();
        let errors: Vec<_> =
            self.members.iter_mut().map(|(_, process)| error_of(process)).collect();
        let Some(errors) = errors.into_iter().collect() else {
            panic!("{:?}\n{}", self.job, self.logs())
        };
        errors
    }

    /// Like `errors`, where each error must contain all the `phrases`.
    #[track_caller]
    pub fn fail(mut self, phrases: &[&str]) -> Vec<String> {
        let errors = self.errors();
        let has_all = |error: &String| phrases.iter().all(|phrase| error.contains(phrase));
        assert!(errors.iter().all(has_all), "not {phrases:?}: {:?}\n{}", self.job, self.logs());
        errors
    }

    /// Like `fail`, where the errors must also be one and the same.
    #[track_caller]
    pub fn verdict(self, phrases: &[&str]) {
        let errors = self.fail(phrases);
        assert!(errors.iter().all(|error| *error == errors[0]), "{errors:#?}");
    }
}

/// Waits for the process, and returns the error of byteps with which it has ended, if any.
#[track_caller]
pub fn error_of(process: &mut Process) -> Option<String> {
    let has_failed = process.wait().code() == Some(1);
    let stderr = format!("\n{}", process.stderr());
    stderr.rsplit_once("\nbyteps: ").filter(|_| has_failed).map(|(_, error)| error.trim().into())
}
