//! `byteps run`: starts a job on this host and sees it to its end.

mod exits;
mod family;
mod relay;
mod supervisor;

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use byteps::{Config, Scheduler};
use clap::builder::RangedU64ValueParser;
use rustix::rand::{GetRandomFlags, getrandom};

pub use self::exits::{Ending, Exit, Role};
pub use self::family::Family;
use self::supervisor::Supervisor;
use crate::{Failure, Result};

/// The most ranks, and the most servers, that one launcher starts. It catches slips of the finger.
const PROCESSES_MAX: u64 = 1024;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', value_name = "N", value_parser = process_count(1))]
    ranks: usize,

    /// How many dedicated servers to start beside them
    #[arg(long, value_name = "K", default_value_t = 0, value_parser = process_count(0))]
    servers: usize,

    /// The program that each rank runs, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Parses a number of processes to start.
pub fn process_count(min: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=PROCESSES_MAX)
}

pub fn main(Args { ranks, servers, mut command }: Args) -> Result {
    let program = command.remove(0).into();
    Job { ranks, servers, program, arguments: command, prefix_stdout: true }.run()
}

/// A job whose processes all run on this host.
pub struct Job {
    pub ranks: usize,
    pub servers: usize,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// Whether lines on standard output get a prefix, as those on standard error always do.
    pub prefix_stdout: bool,
}

impl Job {
    /// Returns the first failure, once every process of the job is gone.
    pub fn run(&self) -> Result {
        let token = random_token().map_err(Failure::cannot("make the job's token"))?;
        let config = Config::from_env()?.rank(0, self.ranks).servers(self.servers);
        let scheduler = Scheduler::start(&config.coordinator("127.0.0.1:0").token(&token))?;
        let variables = [
            ("BYTEPS_SIZE", self.ranks.to_string()),
            ("BYTEPS_COORDINATOR", scheduler.address().to_string()),
            ("BYTEPS_NUM_SERVERS", self.servers.to_string()),
            ("BYTEPS_TOKEN", token),
        ];
        let mut supervisor = Supervisor::new(scheduler, self.prefix_stdout)
            .map_err(Failure::cannot("prepare to supervise the job"))?;
        match self.start(&mut supervisor, &variables) {
            Ok(()) => supervisor.wait(),
            Err(failure) => {
                supervisor.cancel();
                Err(failure)
            }
        }
    }

    fn start(&self, supervisor: &mut Supervisor, variables: &[(&str, String)]) -> Result {
        // For PyTorch's own store, which rank 0 binds if the program uses it.
        let master_port = free_port().map_err(Failure::cannot("find a free port"))?;
        for rank in 0..self.ranks {
            let mut command = Command::new(&self.program);
            command
                .args(&self.arguments)
                .envs(variables.iter().cloned())
                .envs(["BYTEPS_RANK", "RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
                .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, self.ranks.to_string())))
                .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
                .env("MASTER_PORT", master_port.to_string())
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            // Python holds back what it writes to a pipe, and loses it when it is stopped.
            if env::var_os("PYTHONUNBUFFERED").is_none() {
                command.env("PYTHONUNBUFFERED", "1");
            }
            supervisor.start(Role::Rank(rank), command)?;
        }
        for server in 0..self.servers {
            let mut command = Command::new(own_program()?);
            command
                .args(["server", "--supervised"])
                .envs(variables.iter().cloned())
                .env_remove("BYTEPS_RANK")
                .stdin(Stdio::null());
            supervisor.start(Role::Server(server), command)?;
        }
        Ok(())
    }
}

/// The path of the `byteps` command itself.
pub fn own_program() -> Result<PathBuf> {
    env::current_exe().map_err(Failure::cannot("find the byteps command"))
}

pub fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    // The kernel never cuts a request of up to 256 bytes short.
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
