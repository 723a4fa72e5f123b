//! Checks whether a process may train alone, as a job of one rank. It may not if a launcher has
//! started several processes that would each be rank 0, since they would share no gradients and
//! overwrite each other's checkpoints.

use std::{fs, iter};

use super::{DMLC, HOROVOD, MPICH, OPEN_MPI, SLURM, TORCHRUN, pair, slurm_step};
use crate::config::invalid;
use crate::config::variables::{count, is_set};
use crate::engine::ENGINE_THREAD;
use crate::error::Result;

/// Environment variables in which a launcher gives each process an index from 0, but which are not
/// enough for byteps to form a job. They are those of Kubernetes, Slurm, PMIx, PMI over a port,
/// MVAPICH, Cray's PALS, jsrun and Flux.
///
/// `LOCAL_RANK` is not among them, because people also set it to choose the GPU of a single
/// process.
const OTHER_RANKS: [&str; 8] = [
    "JOB_COMPLETION_INDEX",
    "SLURM_PROCID",
    "PMIX_RANK",
    "PMI_ID",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "JSM_NAMESPACE_RANK",
    "FLUX_TASK_RANK",
];

/// Environment variables in which a launcher gives its number of processes, but which are not
/// enough for byteps to form a job.
const OTHER_SIZES: [&str; 5] = [
    "LOCAL_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
];

/// A sign in the environment that a launcher has started several processes, and advice on how to
/// make one job of them.
struct Evidence {
    fact: String,
    remedy: String,
}

/// Checks a process that no launcher has made part of a larger job. Fails if the process must not
/// train alone. Returns the text of a warning if it may train alone, but the user may not have
/// meant it to.
pub(crate) fn check() -> Result<Option<String>> {
    // Outside a job step of `srun`, Slurm's variables describe the batch script or the shell of the
    // allocation.
    let slurm = slurm_step()?.map(|_| SLURM);
    let launchers =
        Vec::from_iter([TORCHRUN, DMLC, HOROVOD, OPEN_MPI, MPICH].into_iter().chain(slurm));
    let evidence = half_set_launcher(&launchers)
        .or_else(|| hidden_launcher(&launchers))
        .or_else(unsupported_launcher);
    match evidence {
        Some(Evidence { fact, .. }) if is_under_mpi_daemon() || descends_from_rank() => {
            Ok(Some(fact))
        }
        Some(Evidence { fact, remedy }) => Err(invalid(format_args!(
            "{fact}, so every process would train alone: {remedy}; to train alone, set BYTEPS_RANK=0 \
             and BYTEPS_SIZE=1"
        ))),
        None if launchers.iter().any(|&names| size_of(names).is_some()) => Ok(None),
        // An indexed Job of Kubernetes may have only this pod, in which case training alone is
        // right. So warn, and do not fail.
        None if is_set("JOB_COMPLETION_INDEX") && !is_set("BYTEPS_SIZE") => {
            Ok(Some("JOB_COMPLETION_INDEX is set, but BYTEPS_SIZE is not".into()))
        }
        None => Ok(at_least("SLURM_NTASKS", 2).map(|tasks| {
            format!("SLURM_NTASKS is {tasks}, but the program was not started with srun")
        })),
    }
}

/// Returns the variable's value, if it is a number and at least `least`.
fn at_least(name: &str, least: usize) -> Option<usize> {
    count(name).ok().flatten().filter(|&value| value >= least)
}

/// Returns the size of a launcher's job, if its variables for the rank and the size are both set
/// and valid.
fn size_of(names: [&str; 2]) -> Option<usize> {
    let (_, size) = pair(names).ok()??;
    Some(size)
}

/// Detects a launcher's variable that shows several processes (a rank above 0, or a size above 1)
/// while its counterpart for the size or the rank is not set.
fn half_set_launcher(launchers: &[[&str; 2]]) -> Option<Evidence> {
    let halves = launchers.iter().flat_map(|&[rank, size]| [(size, rank, 2), (rank, size, 1)]);
    halves.chain([("BYTEPS_LOCAL_SIZE", "DMLC_WORKER_ID", 2)]).find_map(|(name, other, least)| {
        let value = at_least(name, least).filter(|_| !is_set(other))?;
        Some(Evidence {
            fact: format!("{name} is {value}, but {other} is not set"),
            remedy: "set it, or BYTEPS_RANK and BYTEPS_SIZE".into(),
        })
    })
}

/// Detects a launcher that has started several processes, but is overridden by another launcher's
/// variables that describe a job of one rank. A container image or a pod often sets such variables.
fn hidden_launcher(launchers: &[[&str; 2]]) -> Option<Evidence> {
    let mut jobs = launchers.iter().filter_map(|&names| Some((names, size_of(names)?)));
    let ([own_rank, own_size], _) = jobs.next()?;
    let ([_, name], size) = jobs.find(|&(_, size)| size > 1)?;
    Some(Evidence {
        fact: format!("{own_size} describes a job of one, although {name} is {size}"),
        remedy: format!("unset {own_rank} and {own_size}"),
    })
}

/// Detects an environment variable which shows that a launcher has started several processes, but
/// is not enough for byteps to form a job.
fn unsupported_launcher() -> Option<Evidence> {
    let ranks = OTHER_RANKS.map(|name| (name, 1));
    let sizes = OTHER_SIZES.map(|name| (name, 2));
    ranks.into_iter().chain(sizes).find_map(|(name, least)| {
        let value = at_least(name, least)?;
        Some(Evidence {
            fact: format!("{name} is {value}, but nothing describes a job of several ranks"),
            remedy: "give each process BYTEPS_RANK, BYTEPS_SIZE and BYTEPS_COORDINATOR".into(),
        })
    })
}

/// Whether `mpirun` has started just this one process inside a Slurm job of several nodes. Slurm's
/// task count then counts MPI's daemons, one on each node, and not training processes.
fn is_under_mpi_daemon() -> bool {
    let nodes = at_least("SLURM_STEP_NUM_NODES", 2);
    [OPEN_MPI, MPICH].into_iter().find_map(size_of) == Some(1)
        && nodes.is_some()
        && nodes == size_of(SLURM)
}

/// Whether an ancestor of this process is a byteps rank. The launcher's variables were then
/// inherited from that rank, and do not describe this process.
fn descends_from_rank() -> bool {
    let parent = std::os::unix::process::parent_id();
    iter::successors(Some(parent), |&process| parent_of(process)).any(has_engine_thread)
}

fn parent_of(process: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn has_engine_thread(process: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        let name = fs::read_to_string(thread.path().join("comm"));
        name.is_ok_and(|name| name.trim_end() == ENGINE_THREAD)
    })
}
