//! What a test tells the library, through the environment.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

const DIRECTORY: &str = "SIMULATED_CUDA_DIRECTORY";
const GPUS: &str = "SIMULATED_CUDA_GPUS";
const SEED: &str = "SIMULATED_CUDA_SEED";
const PINNING: &str = "SIMULATED_CUDA_PINNING";
const NCCL_VERSION: &str = "SIMULATED_CUDA_NCCL_VERSION";
const INJECTION: &str = "SIMULATED_CUDA_INJECTION";

/// What goes wrong at a chosen call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call returns an error. One that releases or waits for something still does so.
    Error,
    /// As after a kernel's illegal access: all pending work is lost, and every later call that
    /// needs a context returns an error.
    Sticky,
    /// The process's communicators report an asynchronous error, and their collectives hang.
    AsyncNccl,
    /// The process dies of `SIGKILL`.
    Kill,
}

#[derive(Clone, Debug)]
pub(crate) struct Injection {
    pub fault: Fault,
    pub function: String,
    /// The number of the call that fails, counted from one.
    pub call: u64,
    /// The rank that the fault strikes, or `None` for every process.
    pub rank: Option<usize>,
}

impl FromStr for Injection {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [fault, function, call, rank] = text.split(' ').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let faults = [Fault::Error, Fault::Sticky, Fault::AsyncNccl, Fault::Kill];
        Ok(Self {
            fault: faults.into_iter().find(|known| format!("{known:?}") == fault).ok_or(())?,
            function: function.to_owned(),
            call: call.parse().map_err(drop)?,
            rank: rank.parse().ok(),
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// Where processes meet, and leave their ledgers and violations.
    pub directory: PathBuf,
    pub gpus: u8,
    pub seed: u64,
    pub pinning: bool,
    pub nccl_version: i32,
    pub injection: Option<Injection>,
}

impl Settings {
    pub fn to_env(&self) -> Vec<(&'static str, OsString)> {
        let injection = self.injection.as_ref().map(|Injection { fault, function, call, rank }| {
            let rank = rank.map_or("all".to_owned(), |rank| rank.to_string());
            format!("{fault:?} {function} {call} {rank}")
        });
        vec![
            (DIRECTORY, self.directory.clone().into()),
            (GPUS, self.gpus.to_string().into()),
            (SEED, self.seed.to_string().into()),
            (PINNING, self.pinning.to_string().into()),
            (NCCL_VERSION, self.nccl_version.to_string().into()),
            (INJECTION, injection.unwrap_or_default().into()),
        ]
    }

    pub fn from_env() -> Option<Self> {
        Some(Self {
            directory: env::var_os(DIRECTORY)?.into(),
            gpus: parsed(GPUS)?,
            seed: parsed(SEED)?,
            pinning: parsed(PINNING)?,
            nccl_version: parsed(NCCL_VERSION)?,
            injection: parsed(INJECTION),
        })
    }

    pub fn violations(&self) -> PathBuf {
        self.directory.join("violations")
    }

    /// The machine's GPUs that this process sees, by ordinal. As with the real driver, the list in
    /// `CUDA_VISIBLE_DEVICES` ends at its first entry that names none.
    pub fn visible_gpus(&self) -> Vec<u8> {
        let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return (0..self.gpus).collect() };
        let gpu = |entry: &str| entry.trim().parse().ok().filter(|&gpu| gpu < self.gpus);
        list.split(',').map_while(gpu).collect()
    }
}

/// This process's rank, if a launcher gave it one.
pub(crate) fn rank() -> Option<usize> {
    parsed("BYTEPS_RANK")
}

fn parsed<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}
