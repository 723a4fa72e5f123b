//! Jobs whose ranks and servers are copies of the running test. The trainer's tests use them too.

use std::io::Read;
use std::process::{self, Child, Command, Stdio};
use std::{env, thread};

use byteps_core::{Config, Runtime, Scheduler, serve};

const ARGUMENT: &str = "TEST_ARGUMENT";
const TOKEN: &str = "the secret of this test";

/// In a member's process, plays its part and exits. In the test's own process it does nothing, so a
/// test begins with it and goes on to start jobs.
pub fn as_member(work: impl FnOnce(&Runtime, &str)) {
    let Ok(argument) = env::var(ARGUMENT) else { return };
    let config = Config::from_env().unwrap();
    if env::var("BYTEPS_RANK").is_err() {
        process::exit(serve(config).is_err().into());
    }
    let bps = Runtime::start(config).unwrap();
    work(&bps, &argument);
    process::exit(bps.shutdown().is_err().into());
}

pub struct Processes {
    /// The processes of the ranks, and then those of the servers.
    pub members: Vec<Child>,
    _scheduler: Scheduler,
}

impl Processes {
    /// Starts a job. `hosts` has the host of each rank. Each server has a host of its own.
    pub fn start(hosts: &[usize], servers: usize, chunk_bytes: usize, argument: &str) -> Self {
        let config = Config::new()
            .size(hosts.len())
            .servers(servers)
            .coordinator("127.0.0.1:0")
            .token(TOKEN);
        let scheduler = Scheduler::start(&config).unwrap();
        let start = |member: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
            let numbers = [
                ("BYTEPS_SIZE", hosts.len()),
                ("BYTEPS_NUM_SERVERS", servers),
                ("BYTEPS_PARTITION_BYTES", chunk_bytes),
                ("BYTEPS_HOST_ID", hosts.get(member).copied().unwrap_or(100 + member)),
            ];
            let rank = (member < hosts.len()).then_some(("BYTEPS_RANK", member));
            command.envs(numbers.into_iter().chain(rank).map(|(name, n)| (name, n.to_string())));
            command
                .env("BYTEPS_COORDINATOR", scheduler.address().to_string())
                .envs([("BYTEPS_TOKEN", TOKEN), (ARGUMENT, argument)]);
            command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
        };
        Self { members: (0..hosts.len() + servers).map(start).collect(), _scheduler: scheduler }
    }

    /// Whether each member succeeded, and its standard error.
    pub fn wait(&mut self) -> Vec<(bool, String)> {
        let wait = |member: &mut Child| {
            let mut log = String::new();
            member.stderr.take().map(|mut pipe| pipe.read_to_string(&mut log).unwrap());
            (member.wait().unwrap().success(), log)
        };
        self.members.iter_mut().map(wait).collect()
    }

    /// Waits for the members, which must all succeed. Returns what they wrote to standard error.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        let ended = self.wait();
        let logs: String = ended.iter().map(|(_, log)| log.as_str()).collect();
        assert!(ended.iter().all(|(is_success, _)| *is_success), "{logs}");
        logs
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for member in &mut self.members {
            member.kill().and_then(|()| member.wait()).unwrap();
        }
    }
}
