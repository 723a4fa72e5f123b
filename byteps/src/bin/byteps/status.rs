//! `byteps status`: what a running job is doing.

use std::net::SocketAddr;

use byteps::internal::observer::{MemberStatus, Status, local_statuses, status_of};
use serde_json::Value;

use crate::{Failure, Result, print_error_line, print_line, roles};

#[derive(clap::Args)]
pub struct Args {
    /// Ask this coordinator, with $BYTEPS_TOKEN [default: each of your jobs on this host]
    #[arg(long, value_name = "HOST:PORT", value_parser = roles::parse_address)]
    coordinator: Option<String>,

    /// Print a JSON array with one object for each job
    #[arg(long)]
    json: bool,
}

pub fn main(Args { coordinator, json }: Args) -> Result {
    let ask = |coordinator| Ok::<_, Failure>(vec![status_of(&roles::config(coordinator)?)]);
    let mut answers = if coordinator.is_some() { ask(coordinator)? } else { local_statuses()? };
    if answers.is_empty() && std::env::var_os("BYTEPS_COORDINATOR").is_some() {
        answers = ask(None)?;
    }
    let jobs: Vec<_> = answers.iter().flatten().collect();
    if json {
        print_line(jobs.iter().map(|job| as_json(job)).collect::<Result<Value>>()?)?;
    } else if !jobs.is_empty() {
        print_line(jobs.iter().map(|job| as_text(job)).collect::<Vec<_>>().join("\n\n"))?;
    }
    if answers.is_empty() {
        return Err(Failure::new(
            "you have no job on this host that has reached its coordinator; for one elsewhere, give --coordinator HOST:PORT",
        ));
    }
    let errors: Vec<_> = answers.iter().filter_map(|answer| answer.as_ref().err()).collect();
    for error in &errors {
        print_error_line(format_args!("byteps: {error}"));
    }
    if errors.is_empty() { Ok(()) } else { Err(Failure { status: 1, message: None }) }
}

fn as_json((coordinator, status): &(SocketAddr, Status)) -> Result<Value> {
    let mut job = serde_json::to_value(status).map_err(Failure::cannot("write JSON"))?;
    job["coordinator"] = coordinator.to_string().into();
    Ok(job)
}

fn as_text((coordinator, status): &(SocketAddr, Status)) -> String {
    let Status { job, state, verdict, members, waits } = status;
    let heading = ["process", "state", "host", "pid", "heartbeat", "step", "operations"];
    let rows: Vec<_> =
        [heading.map(String::from)].into_iter().chain(members.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 7] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut lines = vec![format!("job {job} at {coordinator}: {state}")];
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        lines.push(cells.collect::<String>().trim_end().into());
    }
    lines.extend(waits.iter().map(|wait| wait.summary.clone()));
    if let Some(verdict) = verdict {
        lines.push(format!("verdict: {verdict}"));
    }
    lines.join("\n")
}

fn row(member: &MemberStatus) -> [String; 7] {
    let known = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    [
        member.name.clone(),
        member.state.clone(),
        known(member.host.as_ref().map(|host| host.escape_debug().to_string())),
        known(member.pid.map(|pid| pid.to_string())),
        known(member.heartbeat_age.map(|age| format!("{age:.1} s ago"))),
        known(member.step.map(|step| step.to_string())),
        member.operations.to_string(),
    ]
}
