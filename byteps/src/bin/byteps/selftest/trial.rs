//! Runs one row's job, and judges it.

use std::env;
use std::iter::repeat_n;
use std::process::Command;
use std::time::Duration;

use byteps::{Config, Scheduler};

use super::processes::{Report, TestProcesses};
use super::rank::VICTIM;
use super::route::{Route, remarks};
use super::rows::RowPlan;
use crate::run::{Role, own_program, random_token};
use crate::{Failure, Result};

/// The result of one row.
pub enum RowResult {
    /// The row passed, by the route that the text describes.
    Passed(String),
    Failed(String),
    Skipped(String),
}

/// Runs a row's job. If it fails, the second value is an excerpt of the processes' output.
pub fn run(plan: &RowPlan, limit: Duration) -> Result<(RowResult, Vec<String>)> {
    let token = random_token().map_err(Failure::cannot("make the job's token"))?;
    let config = Config::new().rank(0, plan.hosts.iter().sum()).servers(plan.servers);
    let scheduler = Scheduler::start(&config.coordinator("127.0.0.1:0").token(&token))?;
    let mut processes = TestProcesses::new()?;
    for (role, mut command) in commands(plan)? {
        command.env("BYTEPS_COORDINATOR", scheduler.address().to_string());
        processes.start(role, command.env("BYTEPS_TOKEN", &token))?;
    }

    let mut victim = None;
    processes.watch(limit, |processes| {
        if victim.is_none() && processes.reports(Report::Busy).next().is_some() {
            victim = Some(Role::Rank(VICTIM));
            processes.kill(Role::Rank(VICTIM));
        }
        // The others would wait for a process that failed before it joined.
        if let Some(exit) = processes.failures(victim).next() {
            scheduler.abort(exit.role.rank(), &exit.to_string());
        }
    });
    let row_result = judge(plan, &processes, victim);
    let output =
        if matches!(row_result, RowResult::Failed(_)) { processes.excerpt() } else { Vec::new() };
    Ok((row_result, output))
}

fn commands(plan: &RowPlan) -> Result<Vec<(Role, Command)>> {
    let mut commands = Vec::new();
    let hosts = plan.hosts.iter().enumerate().flat_map(|(host, &ranks)| repeat_n(host, ranks));
    for (rank, host) in hosts.enumerate() {
        let mut command = plan.task.command(rank.checked_rem(plan.gpus))?;
        prepare(&mut command, plan, host);
        command.env("BYTEPS_RANK", rank.to_string());
        if plan.has_host_ids {
            // NCCL must not look for NVLink between the hosts that it believes in.
            command.env("NCCL_HOSTID", format!("selftest-{rank}")).env("NCCL_MNNVL_ENABLE", "0");
        }
        commands.push((Role::Rank(rank), command));
    }
    for server in 0..plan.servers {
        let mut command = Command::new(own_program()?);
        prepare(command.arg("server"), plan, plan.hosts.len() + server);
        commands.push((Role::Server(server), command));
    }
    Ok(commands)
}

/// Sets a process's environment. A row is a job of its own on loopback, whatever job the command's
/// environment describes. Only the settings for RDMA are kept.
fn prepare(command: &mut Command, plan: &RowPlan, host: usize) {
    for (name, _) in env::vars_os() {
        let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if (starts_with("BYTEPS_") && !starts_with("BYTEPS_RDMA_")) || name == "NCCL_COMM_ID" {
            command.env_remove(name);
        }
    }
    command
        .env("BYTEPS_SIZE", plan.hosts.iter().sum::<usize>().to_string())
        .env("BYTEPS_NUM_SERVERS", plan.servers.to_string())
        .env("BYTEPS_HOST_ID", host.to_string())
        .env("BYTEPS_TRANSPORT", if plan.intended.rdma { "rdma" } else { "tcp" })
        .env("BYTEPS_NCCL", if plan.is_nccl_off { "0" } else { "1" })
        // The log is only shown after a failure. No result depends on it.
        .env("BYTEPS_LOG_LEVEL", env::var_os("BYTEPS_LOG_LEVEL").unwrap_or_else(|| "INFO".into()))
        .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1")])
        .env("NCCL_DEBUG", "INFO");
}

fn judge(plan: &RowPlan, processes: &TestProcesses, victim: Option<Role>) -> RowResult {
    let mut wrong = processes.reports(Report::Wrong);
    let wrong = wrong.next().map(|first| match wrong.count() {
        0 => first.to_owned(),
        more => format!("{first}, and {more} more"),
    });
    let faults: Vec<_> = wrong.into_iter().chain(processes.describe_failure(victim)).collect();
    if !faults.is_empty() {
        return RowResult::Failed(faults.join("; "));
    }
    if let Some(why) = processes.reports(Report::Skipped).next() {
        return RowResult::Skipped(why.into());
    }
    let taken = Route::taken(plan, processes);
    if taken != plan.intended {
        return RowResult::Failed(format!("the route was {taken}, instead of {}", plan.intended));
    }
    let mut parts = vec![taken.to_string()];
    parts.extend(remarks(plan, processes).into_iter().map(str::to_owned));
    parts.extend(processes.reports(Report::Found).next().map(str::to_owned));
    RowResult::Passed(parts.join("; "))
}
