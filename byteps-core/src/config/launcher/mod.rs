//! Finds a process's rank, the job's size and the coordinator in the variables of the launcher that
//! started it. `docs/guides/clusters.md` lists the launchers.

mod alone;
pub(crate) mod slurm;

use std::net::{IpAddr, UdpSocket};

use super::variables::{count, is_set, parsed, port, switch, text};
use super::{Config, invalid};
use crate::error::{Error, Result};
use crate::log;

const LOOPBACK: &str = "127.0.0.1";

/// The lowest `SLURM_STEP_ID` of the job steps that Slurm makes for itself, such as the shell of
/// `salloc`.
const SLURM_SPECIAL_STEPS: usize = 0xffff_fff0;

// Each launcher's variables for the rank and the size.
const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];
const DMLC: [&str; 2] = ["DMLC_WORKER_ID", "DMLC_NUM_WORKER"];
const HOROVOD: [&str; 2] = ["HOROVOD_RANK", "HOROVOD_SIZE"];
const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const MPICH: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];
const SLURM: [&str; 2] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];

/// Where the coordinator is, if `BYTEPS_COORDINATOR` does not say.
#[derive(Clone, Debug, Default)]
pub(crate) enum Location {
    #[default]
    Unknown,
    /// The launcher gives no address. The text tells the user how to set one.
    Needed(&'static str),
    /// On `host`, at a port that is chosen by hashing `job`, a text that identifies the launcher's
    /// job.
    Derived { host: String, job: String },
    /// At this address, in a scheduler process of its own.
    Scheduler(String),
}

/// What a launcher's environment variables say about this process, apart from the rank and the
/// size.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaunchInfo {
    /// The rank's index on its machine, if the launcher gives one.
    pub local_rank: Option<usize>,
    pub location: Location,
    /// Why the launcher's variables do not let this process be a rank, if they do not. A server or
    /// a scheduler ignores this error.
    pub rank_error: Option<Error>,
    /// The warning to log if this process goes on to train as a job of one rank, although its
    /// environment suggests that several were meant. A launcher or a server does not train, and so
    /// never logs it.
    pub alone_warning: Option<String>,
}

/// What one launcher's variables say about this process.
struct Assignment {
    /// The launcher's name in errors and log lines.
    launcher: &'static str,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    location: Location,
}

impl Config {
    /// Sets the coordinator's address to the one that ranks derive from this `MASTER_ADDR` and
    /// `MASTER_PORT`.
    #[doc(hidden)]
    pub fn master(mut self, host: &str, port: u16) -> Self {
        self.launch.location = location_from_master(host.into(), port);
        self
    }

    /// Whether BytePS's `DMLC_*` variables describe a job with a scheduler.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if `DMLC_NUM_WORKER` or `BYTEPS_FORCE_DISTRIBUTED`
    /// cannot be parsed.
    #[doc(hidden)]
    pub fn is_dmlc_distributed() -> Result<bool> {
        Ok(count("DMLC_NUM_WORKER")?.is_some_and(|machines| machines > 1)
            || switch("BYTEPS_FORCE_DISTRIBUTED")?.unwrap_or(false))
    }

    /// Fills in the rank, the size, the number of servers and the coordinator's location. The
    /// `BYTEPS_*` variables take precedence over a launcher's.
    pub(crate) fn under_launcher(mut self) -> Result<Self> {
        // torchrun's variables take precedence over BytePS's `DMLC_*` variables, also for the
        // coordinator's address and the number of servers. bpslaunch sets torchrun's variables as
        // well, and is told apart by its setting `BYTEPS_RANK`.
        let is_torchrun =
            ["RANK", "WORLD_SIZE", "MASTER_ADDR"].into_iter().all(is_set) && !is_set("BYTEPS_RANK");
        let is_distributed = !is_torchrun && Self::is_dmlc_distributed()?;
        let dmlc_servers = if is_distributed { count("DMLC_NUM_SERVER")? } else { None };
        self.servers = count("BYTEPS_NUM_SERVERS")?.or(dmlc_servers).unwrap_or(0);
        if self.coordinator.is_none() {
            self.launch.location =
                if is_distributed { dmlc_location()? } else { torch_location()? };
        }
        self.rank = count("BYTEPS_RANK")?;
        if self.rank.is_some() {
            self.launch.local_rank = count("BYTEPS_LOCAL_RANK")?;
            if self.size.is_none() {
                return Err(invalid("BYTEPS_RANK is set, so BYTEPS_SIZE must be too"));
            }
            return Ok(self);
        }
        if let Err(rank_error) = self.take_rank(is_distributed) {
            self.launch.rank_error = Some(rank_error);
        }
        Ok(self)
    }

    /// Takes the rank and the size from the launcher, if there is one. On an error, `self` is left
    /// unchanged.
    fn take_rank(&mut self, is_distributed: bool) -> Result<()> {
        let assignment = self.find_assignment(is_distributed)?;
        if assignment.as_ref().is_none_or(|assignment| assignment.size == 1) {
            self.launch.alone_warning = alone::check()?;
        }
        if let Some(Assignment { launcher, rank, size, local_rank, location }) = assignment {
            log::info!("{launcher} makes this process rank {rank} of {size}");
            self.rank = Some(rank);
            self.size = Some(size);
            self.launch.local_rank = local_rank;
            self.launch.location = location;
        }
        Ok(())
    }

    /// Tries the launchers in order of precedence, and returns the rank, the size and the
    /// coordinator's location from the first launcher whose variables are set.
    fn find_assignment(&self, is_distributed: bool) -> Result<Option<Assignment>> {
        if let Some(role) = text("DMLC_ROLE")?.filter(|role| !role.eq_ignore_ascii_case("worker")) {
            return Err(invalid(format_args!(
                "DMLC_ROLE is {role:?}, but only a worker can be a rank; start a server or the scheduler with bpslaunch"
            )));
        }
        let mut assignment = self.torchrun()?;
        if assignment.is_none() {
            assignment = self.dmlc(is_distributed)?;
        }
        for find in [Self::horovod, Self::open_mpi, Self::mpich, Self::slurm, Self::kubernetes] {
            if assignment.is_none() {
                assignment = find(self)?;
            }
        }
        match (&assignment, self.size) {
            (Some(Assignment { launcher, size, .. }), Some(own)) if own != *size => Err(invalid(
                format_args!("BYTEPS_SIZE is {own}, but {launcher} has started {size} rank(s)"),
            )),
            _ => Ok(assignment),
        }
    }

    /// Puts the coordinator on 127.0.0.1 if all ranks are on this host and there are no servers.
    /// Only an address that byteps has derived from a launcher's variables is changed.
    fn kept_local(&self, location: Location, is_one_host: bool) -> Location {
        match location {
            Location::Derived { job, .. } if is_one_host && self.servers == 0 => {
                Location::Derived { host: LOOPBACK.into(), job }
            }
            other => other,
        }
    }

    fn torchrun(&self) -> Result<Option<Assignment>> {
        let Some((rank, size)) = pair(TORCHRUN)? else { return Ok(None) };
        let location = match self.launch.location.clone() {
            Location::Unknown => {
                Location::Needed("set MASTER_ADDR and MASTER_PORT, or BYTEPS_COORDINATOR=HOST:PORT")
            }
            location => self.kept_local(location, count("LOCAL_WORLD_SIZE")? == Some(size)),
        };
        Ok(Some(Assignment {
            launcher: "WORLD_SIZE",
            rank,
            size,
            local_rank: count("LOCAL_RANK")?,
            location,
        }))
    }

    /// Works out the rank and the size from BytePS's variables. `DMLC_WORKER_ID` and
    /// `DMLC_NUM_WORKER` count machines, and not ranks.
    fn dmlc(&self, is_distributed: bool) -> Result<Option<Assignment>> {
        let Some((machine, machines)) = pair(DMLC)? else { return Ok(None) };
        let local = ["BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE"];
        let (local_rank, local_size) = match pair(local)? {
            None if count(local[0])? > Some(0) || count(local[1])? > Some(1) => {
                return Err(invalid(
                    "BYTEPS_LOCAL_RANK and BYTEPS_LOCAL_SIZE must be set together, as bpslaunch does",
                ));
            }
            given => given.unwrap_or((0, 1)),
        };
        let location = if is_distributed {
            self.launch.location.clone()
        } else {
            let user = rustix::process::geteuid();
            let job = format!("dmlc {user:?} {:?}", port("DMLC_PS_ROOT_PORT")?);
            Location::Derived { host: LOOPBACK.into(), job }
        };
        let rank = machine.saturating_mul(local_size).saturating_add(local_rank);
        let rank = count("BYTEPS_GLOBAL_RANK")?.unwrap_or(rank);
        let size = machines.saturating_mul(local_size);
        Ok(Some(Assignment {
            launcher: "DMLC_NUM_WORKER",
            rank,
            size,
            local_rank: count(local[0])?,
            location,
        }))
    }

    /// Reads the variables that `horovodrun` sets if it uses Gloo. Without Gloo, `horovodrun` calls
    /// MPI's launcher.
    fn horovod(&self) -> Result<Option<Assignment>> {
        let Some((rank, size)) = pair(HOROVOD)? else { return Ok(None) };
        if switch("HOROVOD_ELASTIC")? == Some(true) {
            return Err(invalid(
                "HOROVOD_ELASTIC is 1, but a job cannot change its size: give horovodrun -np and -H in \
                 place of --host-discovery-script",
            ));
        }
        // This is the host on which horovodrun itself runs. The port of its rendezvous server tells
        // jobs apart.
        let host = text("HOROVOD_GLOO_RENDEZVOUS_ADDR")?;
        let job = format!("horovod {host:?} {:?}", port("HOROVOD_GLOO_RENDEZVOUS_PORT")?);
        let is_one_host = count("HOROVOD_LOCAL_SIZE")? == Some(size);
        let advice = "start horovodrun on the first host of its -H, or export \
                      BYTEPS_COORDINATOR=HOST:29400, where HOST is that of rank 0";
        let location = match (self.mpi_location(job.clone(), is_one_host, advice), host) {
            // The coordinator is assumed to be on horovodrun's host. Only rank 0, which runs the
            // coordinator, can tell if that is wrong. Rank 0 then fails, and horovodrun ends the
            // other ranks.
            (Location::Needed(_), Some(host)) if rank > 0 || !is_address_of_another_host(&host) => {
                Location::Derived { host, job }
            }
            (location, _) => location,
        };
        let local_rank = count("HOROVOD_LOCAL_RANK")?;
        Ok(Some(Assignment { launcher: "horovodrun", rank, size, local_rank, location }))
    }

    /// Finds the coordinator of a job that MPI has started. MPI's launchers give no address, so a
    /// job of several hosts needs one from the user. If the user has set none, `advice` goes into
    /// the error.
    fn mpi_location(&self, job: String, is_one_host: bool, advice: &'static str) -> Location {
        match &self.launch.location {
            _ if is_one_host && self.servers == 0 => {
                Location::Derived { host: LOOPBACK.into(), job }
            }
            Location::Unknown => Location::Needed(advice),
            given => given.clone(),
        }
    }

    fn open_mpi(&self) -> Result<Option<Assignment>> {
        let Some((rank, size)) = pair(OPEN_MPI)? else { return Ok(None) };
        let names = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"];
        let job = format!("open mpi {:?}", names.map(std::env::var_os));
        let advice =
            "give mpirun the flag -x BYTEPS_COORDINATOR=HOST:29400, where HOST is that of rank 0";
        let location =
            self.mpi_location(job, count("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size), advice);
        let local_rank = count("OMPI_COMM_WORLD_LOCAL_RANK")?;
        Ok(Some(Assignment { launcher: "Open MPI", rank, size, local_rank, location }))
    }

    fn mpich(&self) -> Result<Option<Assignment>> {
        let Some((rank, size)) = pair(MPICH)? else { return Ok(None) };
        // srun sets MPICH's variables too. Then Slurm's own variables are preferred, since they
        // also name the nodes. But an mpiexec within a Slurm job step numbers its processes itself,
        // so its variables stay in force.
        if !is_set("MPI_LOCALNRANKS")
            && let Some(assignment) =
                self.slurm()?.filter(|own| (own.rank, own.size) == (rank, size))
        {
            return Ok(Some(assignment));
        }
        let job = format!("mpich {:?}", pmi_proxy()?.or(rustix::process::getppid()));
        let advice = "give mpiexec the flag -genv BYTEPS_COORDINATOR HOST:29400, where HOST is that of rank 0";
        let location = self.mpi_location(job, count("MPI_LOCALNRANKS")? == Some(size), advice);
        Ok(Some(Assignment {
            launcher: "MPICH",
            rank,
            size,
            local_rank: count("MPI_LOCALRANKID")?,
            location,
        }))
    }

    fn slurm(&self) -> Result<Option<Assignment>> {
        let Some(step) = slurm_step()? else { return Ok(None) };
        let size = if is_set(SLURM[1]) { SLURM[1] } else { "SLURM_NTASKS" };
        let Some((rank, size)) = pair([SLURM[0], size])? else { return Ok(None) };
        let job = format!("slurm {:?} {step}", text("SLURM_JOB_ID")?);
        let location = match parsed(
            "SLURM_STEP_NODELIST",
            "a list of nodes, such as gpu[01-04]",
            slurm::first_host,
        )? {
            Some(host) => self.kept_local(
                Location::Derived { host, job },
                count("SLURM_STEP_NUM_NODES")? == Some(1),
            ),
            None => Location::Needed(
                "SLURM_STEP_NODELIST is not set, so set BYTEPS_COORDINATOR=HOST:PORT",
            ),
        };
        Ok(Some(Assignment {
            launcher: "Slurm",
            rank,
            size,
            local_rank: count("SLURM_LOCALID")?,
            location,
        }))
    }

    /// Reads a pod's index in an indexed Job of Kubernetes. The size must come from `BYTEPS_SIZE`.
    fn kubernetes(&self) -> Result<Option<Assignment>> {
        let launcher = "JOB_COMPLETION_INDEX";
        let location = self.launch.location.clone();
        let assignment =
            |(rank, size)| Assignment { launcher, rank, size, local_rank: None, location };
        Ok(pair([launcher, "BYTEPS_SIZE"])?.map(assignment))
    }
}

/// Reads a rank and a size from these two variables, if both are set.
fn pair([rank_name, size_name]: [&str; 2]) -> Result<Option<(usize, usize)>> {
    if !is_set(rank_name) || !is_set(size_name) {
        return Ok(None);
    }
    match count(rank_name)?.zip(count(size_name)?) {
        Some((rank, size)) if rank >= size => Err(invalid(format_args!(
            "{rank_name} is {rank} and {size_name} is {size}, but the first counts from 0 and must be below the second"
        ))),
        both => Ok(both),
    }
}

fn is_address_of_another_host(host: &str) -> bool {
    host.parse::<IpAddr>().is_ok_and(|address| UdpSocket::bind((address, 0)).is_err())
}

/// Returns the number of the Slurm job step that this process is in, unless Slurm made that step
/// for itself, as for the shell of `salloc`.
fn slurm_step() -> Result<Option<usize>> {
    let step = parsed("SLURM_STEP_ID", "a whole number", |text| text.parse::<i64>().ok())?;
    Ok(step.and_then(|step| usize::try_from(step).ok()).filter(|&step| step < SLURM_SPECIAL_STEPS))
}

/// Derives the coordinator's address from PyTorch's `MASTER_ADDR` and `MASTER_PORT`. The
/// coordinator gets a different port, since PyTorch's store usually listens on `MASTER_PORT`.
fn location_from_master(host: String, port: u16) -> Location {
    Location::Derived {
        host,
        job: format!("torch {port} {:?}", std::env::var_os("TORCHELASTIC_RUN_ID")),
    }
}

fn torch_location() -> Result<Location> {
    let Some(host) = text("MASTER_ADDR")? else { return Ok(Location::Unknown) };
    Ok(location_from_master(host, port("MASTER_PORT")?.unwrap_or(29_500)))
}

fn dmlc_location() -> Result<Location> {
    Ok(match text("DMLC_PS_ROOT_URI")?.zip(port("DMLC_PS_ROOT_PORT")?) {
        Some((host, port)) => Location::Scheduler(format!("{host}:{port}")),
        None => Location::Needed(
            "set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT to where the scheduler runs",
        ),
    })
}

/// Returns the pid of MPICH's proxy process, which started this host's ranks, even if it started
/// them through a wrapper script.
fn pmi_proxy() -> Result<Option<rustix::process::Pid>> {
    let descriptor = parsed("PMI_FD", "a descriptor", |text| text.parse::<u16>().ok())?;
    let peer = descriptor.and_then(|number| crate::sys::sockets::peer_of(number.into()));
    Ok(peer.and_then(|peer| rustix::process::Pid::from_raw(peer.pid)))
}
