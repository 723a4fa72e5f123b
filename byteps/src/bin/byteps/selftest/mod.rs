//! `byteps selftest`: checks every operation, type and route on this machine's hardware.
//!
//! The command's own process never loads the CUDA driver, which may hang or crash. That is left to
//! child processes, which it can kill.

mod cases;
mod hardware;
mod kernel;
mod processes;
mod rank;
mod route;
mod rows;
mod streams;
mod traffic;
mod trial;

use std::time::{Duration, Instant};

use byteps::internal::doctor;

use self::hardware::Hardware;
use self::rank::Task;
use self::rows::{CPU_ROWS, GPU_ROWS, Row};
use self::trial::RowResult;
use crate::{Failure, Result, print_error_line, print_line};

#[derive(clap::Args)]
pub struct Args {
    /// Check only this device's routes [default: the CPU's, and the GPUs' if there are any]
    #[arg(long, value_enum)]
    device: Option<DeviceFilter>,

    /// Fail a row that takes longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 40)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,

    /// Be one of the processes that the command starts
    #[arg(long, value_enum, hide = true)]
    task: Option<Task>,

    /// The ordinal of that process's GPU
    #[arg(long, hide = true, requires = "task")]
    gpu: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DeviceFilter {
    Cpu,
    Cuda,
}

pub fn main(args: Args) -> Result {
    if let Some(task) = args.task {
        return task.run(args.gpu);
    }
    let limit = Duration::from_secs(args.timeout);
    let uses_rdma = announce_rdma()?;
    let mut table = Table { limit, uses_rdma, passed: 0, failed: 0, skipped: 0 };
    let probed = (args.device != Some(DeviceFilter::Cpu)).then(|| Hardware::probe(limit));
    match (&probed, args.device) {
        (Some(Err(RowResult::Skipped(why) | RowResult::Failed(why))), Some(_)) => {
            return Err(Failure::new(why));
        }
        (Some(Ok(hardware)), _) => print_line(hardware)?,
        _ => {}
    }
    Table::print("row", "ranks", "result", "seconds", "route taken")?;
    if args.device != Some(DeviceFilter::Cuda) {
        CPU_ROWS.iter().try_for_each(|row| table.run(row, None))?;
    }
    match probed {
        Some(Ok(hardware)) => {
            GPU_ROWS.iter().try_for_each(|row| table.run(row, Some(&hardware)))?
        }
        Some(Err(row_result)) => table.add("GPU, all rows", "", None, row_result)?,
        None => {}
    }
    let Table { passed, failed, skipped, .. } = table;
    print_line(format_args!("{passed} passed, {failed} failed, {skipped} skipped"))?;
    match (passed, failed) {
        (_, 1..) => Err(Failure::new(format_args!("the selftest failed in {failed} row(s)"))),
        (0, _) => Err(Failure::new("no row of the selftest can run here")),
        _ => Ok(()),
    }
}

/// Returns whether the rows between hosts are to use RDMA, and says so if this machine could.
fn announce_rdma() -> Result<bool> {
    let config = doctor::transport_from_env()?;
    let uses_rdma = doctor::uses_rdma(&config);
    match (doctor::choose_rdma_port(&config, 0), uses_rdma) {
        (Ok(port), true) => print_line(format_args!("RDMA on {port}"))?,
        (Ok(port), false) => print_line(format_args!(
            "RDMA on {port} is not tested, since BYTEPS_TRANSPORT is not rdma"
        ))?,
        (Err(why), true) => return Err(Failure::new(format_args!("cannot use RDMA: {why}"))),
        (Err(_), false) => {}
    }
    Ok(uses_rdma)
}

/// The table of results. Each row is printed as soon as it is known, so that an interrupted run
/// still tells something.
struct Table {
    limit: Duration,
    uses_rdma: bool,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Table {
    fn run(&mut self, row: &Row, hardware: Option<&Hardware>) -> Result {
        let plan = match row.plan(hardware, self.uses_rdma) {
            Ok(plan) => plan,
            Err(why) => return self.add(row.name, "", None, RowResult::Skipped(why)),
        };
        let start = Instant::now();
        let (row_result, output) = trial::run(&plan, self.limit)?;
        self.add(row.name, &plan.layout(), Some(start.elapsed()), row_result)?;
        output.iter().for_each(print_error_line);
        Ok(())
    }

    fn add(
        &mut self,
        name: &str,
        ranks: &str,
        time: Option<Duration>,
        row_result: RowResult,
    ) -> Result {
        let (count, result, text) = match row_result {
            RowResult::Passed(route) => (&mut self.passed, "ok", route),
            RowResult::Failed(why) => (&mut self.failed, "FAILED", why),
            RowResult::Skipped(why) => (&mut self.skipped, "skipped", why),
        };
        *count += 1;
        let seconds = time.map(|time| format!("{:.1}", time.as_secs_f64())).unwrap_or_default();
        Self::print(name, ranks, result, &seconds, &text)
    }

    fn print(name: &str, ranks: &str, result: &str, seconds: &str, text: &str) -> Result {
        print_line(format_args!("{name:<28}  {ranks:<5}  {result:<7}  {seconds:>7}  {text}"))
    }
}
