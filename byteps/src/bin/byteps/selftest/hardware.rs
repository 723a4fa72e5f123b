//! Finds the machine's GPUs. A child process looks for them, and reports one line of JSON.

use std::fmt;
use std::time::Duration;

use byteps::cuda;
use byteps::cuda::cudarc::driver::result::device;
use byteps::cuda::cudarc::driver::sys::{self, CUdevice_attribute};
use serde_json::{Value, json};

use super::processes::{Report, TestProcesses};
use super::rank::Task;
use super::trial::RowResult;
use crate::Result;
use crate::run::Role;

pub struct Hardware {
    /// The names of the GPUs; at least one.
    pub gpus: Vec<String>,
    /// Whether some GPU admits only one process, or none.
    pub is_exclusive: bool,
    /// The driver's CUDA version, such as 12040.
    pub driver: u64,
    /// NCCL's version, or why there is none.
    pub nccl: std::result::Result<String, String>,
}

impl Hardware {
    /// Looks for GPUs in a child process. The error is a skip if there is no GPU, and a failure if
    /// looking for one went wrong.
    pub fn probe(limit: Duration) -> std::result::Result<Self, RowResult> {
        let failed = |why: &str| RowResult::Failed(format!("cannot look for GPUs: {why}"));
        let start = || -> Result<TestProcesses> {
            let mut processes = TestProcesses::new()?;
            processes.start(Role::Rank(0), &mut Task::Probe.command(None)?)?;
            Ok(processes)
        };
        let mut processes =
            start().map_err(|failure| failed(&failure.message.unwrap_or_default()))?;
        processes.watch(limit, |_| {});
        if let Some(why) = processes.describe_failure(None) {
            return Err(failed(&why));
        }
        if let Some(why) = processes.reports(Report::Skipped).next() {
            return Err(RowResult::Skipped(why.into()));
        }
        processes
            .reports(Report::Found)
            .find_map(Self::parse)
            .ok_or_else(|| failed("there was no answer"))
    }

    fn parse(line: &str) -> Option<Self> {
        let found: Value = serde_json::from_str(line).ok()?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        Some(Self {
            gpus: found["gpus"].as_array()?.iter().map(text).collect::<Option<_>>()?,
            is_exclusive: found["is_exclusive"].as_bool()?,
            driver: found["driver"].as_u64()?,
            nccl: text(&found["nccl"]).map(Ok).or(text(&found["no_nccl"]).map(Err))?,
        })
    }
}

/// Reports the GPUs to [`Hardware::probe`], from its child process. It creates no CUDA context.
pub fn report() -> Result {
    Report::Step.send("starting the driver");
    let count = match cuda::devices() {
        Ok(count) => count,
        Err(missing) => {
            Report::Skipped.send(missing);
            return Ok(());
        }
    };
    let mut gpus = Vec::new();
    let mut is_exclusive = false;
    let mut driver = 0;
    // SAFETY: the driver is loaded, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
    for ordinal in 0..count {
        let gpu = device::get(ordinal as i32)?;
        gpus.push(device::get_name(gpu)?);
        let mode = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE;
        // SAFETY: the device comes from `get`.
        is_exclusive |= unsafe { device::get_attribute(gpu, mode) }? != 0;
    }
    Report::Step.send("loading NCCL");
    let nccl = cuda::nccl_version().map_err(|missing| missing.to_string());
    Report::Found.send(json!({
        "gpus": gpus,
        "is_exclusive": is_exclusive,
        "driver": driver,
        "nccl": nccl.as_ref().ok(),
        "no_nccl": nccl.as_ref().err(),
    }));
    Ok(())
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for same in self.gpus.chunk_by(PartialEq::eq) {
            write!(f, "{} x {}; ", same.len(), same[0])?;
        }
        write!(f, "driver for CUDA {}.{}; ", self.driver / 1000, self.driver % 1000 / 10)?;
        match &self.nccl {
            Ok(version) => write!(f, "NCCL {version}"),
            Err(missing) => f.write_str(missing),
        }
    }
}
