//! `byteps doctor`: one rank of a job that examines its own hosts and links.

mod advice;
mod facts;
mod rdma;
mod report;

use byteps::internal::doctor::{self, MeasuredNetwork};
use byteps::{Config, Runtime};
use serde::Serialize;

use self::advice::{Finding, Severity};
use self::facts::Facts;
use crate::{Failure, Result, print_line};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The facts and measurements of the whole job, which every rank has at the end.
#[derive(Serialize)]
struct Examination {
    ranks: Vec<Facts>,
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    servers: usize,
    uses_rdma: bool,
    networks: Vec<MeasuredNetwork>,
}

#[derive(Serialize)]
struct Diagnosis<'a> {
    #[serde(flatten)]
    examination: &'a Examination,
    findings: &'a [Finding],
}

pub fn main(Args { json }: Args) -> Result {
    let config = Config::from_env()?;
    // Joining is itself the first check: its errors name who is missing or out of reach.
    let job = Runtime::start(config.clone())?;
    let bps = job.namespace("doctor");
    let examination = Examination {
        ranks: doctor::gather(&bps, "facts", &Facts::own(&bps, &config))?,
        hosts: doctor::hosts(&bps),
        servers: bps.servers(),
        uses_rdma: doctor::uses_rdma(&config),
        networks: doctor::measure_networks(&bps, &config)?,
    };
    job.shutdown()?;
    if job.rank() > 0 {
        return Ok(());
    }
    let findings = advice::on(&examination);
    let text = if json {
        serde_json::to_string(&Diagnosis { examination: &examination, findings: &findings })
            .map_err(Failure::cannot("write JSON"))?
    } else {
        report::as_text(&examination, &findings)
    };
    print_line(text)?;
    if findings.iter().any(|finding| finding.severity == Severity::Problem) {
        return Err(Failure { status: 1, message: None });
    }
    Ok(())
}

impl Examination {
    /// Names a host for messages, such as `host 1 (gpu07)`.
    fn host_name(&self, host: usize) -> String {
        format!("host {host} ({})", self.ranks[self.hosts[host][0]].hostname.escape_debug())
    }
}

/// Formats a rate of bytes a second in Mbit/s or Gbit/s.
fn in_bits(rate: f64) -> String {
    match 8.0 * rate {
        bits @ 1e9.. => format!("{:.1} Gbit/s", bits / 1e9),
        bits @ 1e7.. => format!("{:.0} Mbit/s", bits / 1e6),
        bits => format!("{:.2} Mbit/s", bits / 1e6),
    }
}
