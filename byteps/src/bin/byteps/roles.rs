//! `byteps server` and `byteps scheduler`: the processes of a job that are not ranks.
//!
//! The token has no flag, because any user of a host can read a command line.

use std::num::NonZeroUsize;

use byteps::{Config, ErrorKind, Scheduler};

use crate::{Result, print_line};

#[derive(clap::Args)]
pub struct ServerArgs {
    /// Where the job's coordinator listens [default: $BYTEPS_COORDINATOR]
    #[arg(long, value_name = "HOST:PORT")]
    coordinator: Option<String>,

    /// Started by `byteps run`, which aborts every job whose command never joins: no fault of ours
    #[arg(long, hide = true)]
    supervised: bool,
}

#[derive(clap::Args)]
pub struct SchedulerArgs {
    /// How many ranks the job has, on all hosts [default: $BYTEPS_SIZE]
    #[arg(short = 'n', value_name = "N")]
    ranks: Option<NonZeroUsize>,

    /// How many dedicated servers the job has [default: $BYTEPS_NUM_SERVERS, or 0]
    #[arg(long, value_name = "K")]
    servers: Option<usize>,

    /// Where to listen; port 0 picks a free one [default: $BYTEPS_COORDINATOR]
    #[arg(long, value_name = "HOST:PORT")]
    coordinator: Option<String>,
}

pub fn server(args: ServerArgs) -> Result {
    match byteps::serve(config(args.coordinator)?) {
        Err(error) if args.supervised && error.kind() == ErrorKind::Aborted => Ok(()),
        result => Ok(result?),
    }
}

pub fn scheduler(args: SchedulerArgs) -> Result {
    let mut config = config(args.coordinator)?;
    if let Some(ranks) = args.ranks {
        config = config.size(ranks.get());
    }
    if let Some(servers) = args.servers {
        config = config.servers(servers);
    }
    let scheduler = Scheduler::start(&config)?;
    print_line(scheduler.address())?;
    Ok(scheduler.wait()?)
}

fn config(coordinator: Option<String>) -> Result<Config> {
    let config = Config::from_env()?;
    Ok(match coordinator {
        Some(address) => config.coordinator(address),
        None => config,
    })
}
