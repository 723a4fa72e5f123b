//! A process's place in its job, from the variables of whatever started it. `docs/clusters.md` has
//! the table.

mod alone;
pub(crate) mod slurm;

use std::net::{IpAddr, UdpSocket};

use super::variables::{count, is_set, parsed, port, switch, text};
use super::{Config, invalid};
use crate::error::{Error, Result};
use crate::log;

const LOOPBACK: &str = "127.0.0.1";

/// Slurm's own steps, such as the shell of `salloc`, have numbers from here.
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
pub(crate) enum Root {
    #[default]
    Unknown,
    /// The launcher gives none. This is how to pass one on.
    Needed(&'static str),
    /// On a port of this host that follows from what the job is called.
    Derived { host: String, job: String },
    /// At this address, in a process of its own.
    Scheduler(String),
}

/// What a launcher says, beyond the rank and the size.
#[derive(Clone, Debug, Default)]
pub(crate) struct Launch {
    pub local_rank: Option<usize>,
    pub root: Root,
    /// Why this process has no rank. Only one that would be a rank minds.
    pub refusal: Option<Error>,
    /// What to say if it then trains alone. A launcher or a server never does.
    pub doubt: Option<String>,
}

struct Place {
    launcher: &'static str,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    root: Root,
}

impl Config {
    /// Puts the coordinator where the ranks of a job with this `MASTER_ADDR` and `MASTER_PORT` look.
    #[doc(hidden)]
    pub fn master(mut self, host: &str, port: u16) -> Self {
        self.launch.root = beside_torch(host.into(), port);
        self
    }

    /// Whether BytePS's variables describe a job with a scheduler.
    #[doc(hidden)]
    pub fn is_dmlc_distributed() -> Result<bool> {
        Ok(count("DMLC_NUM_WORKER")?.is_some_and(|machines| machines > 1)
            || switch("BYTEPS_FORCE_DISTRIBUTED")?.unwrap_or(false))
    }

    pub(crate) fn under_launcher(mut self) -> Result<Self> {
        // torchrun comes first, for the coordinator and the servers too. bpslaunch sets its
        // variables as well, but also BYTEPS_RANK.
        let is_torchrun =
            ["RANK", "WORLD_SIZE", "MASTER_ADDR"].into_iter().all(is_set) && !is_set("BYTEPS_RANK");
        let is_distributed = !is_torchrun && Self::is_dmlc_distributed()?;
        let dmlc_servers = if is_distributed { count("DMLC_NUM_SERVER")? } else { None };
        self.servers = count("BYTEPS_NUM_SERVERS")?.or(dmlc_servers).unwrap_or(0);
        if self.coordinator.is_none() {
            self.launch.root = if is_distributed { dmlc_root()? } else { torch_root()? };
        }
        self.rank = count("BYTEPS_RANK")?;
        if self.rank.is_some() {
            self.launch.local_rank = count("BYTEPS_LOCAL_RANK")?;
            return self
                .size
                .map(|_| self)
                .ok_or_else(|| invalid("BYTEPS_RANK is set, so BYTEPS_SIZE must be too"));
        }
        if let Err(refusal) = self.take_place(is_distributed) {
            self.launch.refusal = Some(refusal);
        }
        Ok(self)
    }

    /// Takes the rank and the size from the launcher, if there is one. An error changes nothing.
    fn take_place(&mut self, is_distributed: bool) -> Result<()> {
        let place = self.find_place(is_distributed)?;
        if place.as_ref().is_none_or(|place| place.size == 1) {
            self.launch.doubt = alone::check()?;
        }
        if let Some(Place { launcher, rank, size, local_rank, root }) = place {
            log::info!("{launcher} makes this process rank {rank} of {size}");
            (self.rank, self.size) = (Some(rank), Some(size));
            (self.launch.local_rank, self.launch.root) = (local_rank, root);
        }
        Ok(())
    }

    fn find_place(&self, is_distributed: bool) -> Result<Option<Place>> {
        if let Some(role) = text("DMLC_ROLE")?.filter(|role| !role.eq_ignore_ascii_case("worker")) {
            return Err(invalid(format_args!(
                "DMLC_ROLE is {role:?}, but only a worker can be a rank; start a server or the scheduler with bpslaunch"
            )));
        }
        let mut place = self.torchrun()?;
        place = place.map_or_else(|| self.dmlc(is_distributed), |place| Ok(Some(place)))?;
        for find in [Self::horovod, Self::open_mpi, Self::mpich, Self::slurm, Self::kubernetes] {
            place = place.map_or_else(|| find(self), |place| Ok(Some(place)))?;
        }
        match (&place, self.size) {
            (Some(Place { launcher, size, .. }), Some(own)) if own != *size => Err(invalid(
                format_args!("BYTEPS_SIZE is {own}, but {launcher} has started {size} rank(s)"),
            )),
            _ => Ok(place),
        }
    }

    /// A job that never leaves this host listens on loopback alone.
    fn kept_local(&self, root: Root, is_one_host: bool) -> Root {
        match root {
            Root::Derived { job, .. } if is_one_host && self.servers == 0 => {
                Root::Derived { host: LOOPBACK.into(), job }
            }
            other => other,
        }
    }

    fn torchrun(&self) -> Result<Option<Place>> {
        let Some((rank, size)) = pair(TORCHRUN)? else { return Ok(None) };
        let root = match self.launch.root.clone() {
            Root::Unknown => {
                Root::Needed("set MASTER_ADDR and MASTER_PORT, or BYTEPS_COORDINATOR=HOST:PORT")
            }
            root => self.kept_local(root, count("LOCAL_WORLD_SIZE")? == Some(size)),
        };
        Ok(Some(Place {
            launcher: "WORLD_SIZE",
            rank,
            size,
            local_rank: count("LOCAL_RANK")?,
            root,
        }))
    }

    /// Its variables count machines.
    fn dmlc(&self, is_distributed: bool) -> Result<Option<Place>> {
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
        let root = match is_distributed {
            true => self.launch.root.clone(),
            false => {
                let job = format!(
                    "dmlc {:?} {:?}",
                    rustix::process::geteuid(),
                    port("DMLC_PS_ROOT_PORT")?
                );
                Root::Derived { host: LOOPBACK.into(), job }
            }
        };
        let rank = machine.saturating_mul(local_size).saturating_add(local_rank);
        let (rank, size) =
            (count("BYTEPS_GLOBAL_RANK")?.unwrap_or(rank), machines.saturating_mul(local_size));
        Ok(Some(Place {
            launcher: "DMLC_NUM_WORKER",
            rank,
            size,
            local_rank: count(local[0])?,
            root,
        }))
    }

    /// `horovodrun` sets these variables if it uses Gloo. Otherwise it calls MPI's launcher.
    fn horovod(&self) -> Result<Option<Place>> {
        let Some((rank, size)) = pair(HOROVOD)? else { return Ok(None) };
        if switch("HOROVOD_ELASTIC")? == Some(true) {
            return Err(invalid(
                "HOROVOD_ELASTIC is 1, but a job cannot change its size: give horovodrun -np and -H in \
                 place of --host-discovery-script",
            ));
        }
        // This is where horovodrun itself runs. Its port tells jobs apart.
        let host = text("HOROVOD_GLOO_RENDEZVOUS_ADDR")?;
        let job = format!("horovod {host:?} {:?}", port("HOROVOD_GLOO_RENDEZVOUS_PORT")?);
        let is_one_host = count("HOROVOD_LOCAL_SIZE")? == Some(size);
        let advice = "start horovodrun on the first host of its -H, or export \
                      BYTEPS_COORDINATOR=HOST:29400, where HOST is that of rank 0";
        let root = match (self.mpi_root(job.clone(), is_one_host, advice), host) {
            // Only rank 0 can tell that it is on another host. When it fails, horovodrun ends the rest.
            (Root::Needed(_), Some(host)) if rank > 0 || !is_address_of_another_host(&host) => {
                Root::Derived { host, job }
            }
            (root, _) => root,
        };
        let local_rank = count("HOROVOD_LOCAL_RANK")?;
        Ok(Some(Place { launcher: "horovodrun", rank, size, local_rank, root }))
    }

    /// MPI's launchers give no address. On one host none is needed.
    fn mpi_root(&self, job: String, is_one_host: bool, advice: &'static str) -> Root {
        match &self.launch.root {
            _ if is_one_host && self.servers == 0 => Root::Derived { host: LOOPBACK.into(), job },
            Root::Unknown => Root::Needed(advice),
            given => given.clone(),
        }
    }

    fn open_mpi(&self) -> Result<Option<Place>> {
        let Some((rank, size)) = pair(OPEN_MPI)? else { return Ok(None) };
        let names = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"];
        let job = format!("open mpi {:?}", names.map(std::env::var_os));
        let advice =
            "give mpirun the flag -x BYTEPS_COORDINATOR=HOST:29400, where HOST is that of rank 0";
        let root = self.mpi_root(job, count("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size), advice);
        let local_rank = count("OMPI_COMM_WORLD_LOCAL_RANK")?;
        Ok(Some(Place { launcher: "Open MPI", rank, size, local_rank, root }))
    }

    fn mpich(&self) -> Result<Option<Place>> {
        let Some((rank, size)) = pair(MPICH)? else { return Ok(None) };
        // srun sets these too, and knows more. An mpiexec within a step has its own count.
        if !is_set("MPI_LOCALNRANKS")
            && let Some(place) = self.slurm()?.filter(|own| (own.rank, own.size) == (rank, size))
        {
            return Ok(Some(place));
        }
        let job = format!("mpich {:?}", pmi_proxy()?.or(rustix::process::getppid()));
        let advice = "give mpiexec the flag -genv BYTEPS_COORDINATOR HOST:29400, where HOST is that of rank 0";
        let root = self.mpi_root(job, count("MPI_LOCALNRANKS")? == Some(size), advice);
        Ok(Some(Place {
            launcher: "MPICH",
            rank,
            size,
            local_rank: count("MPI_LOCALRANKID")?,
            root,
        }))
    }

    fn slurm(&self) -> Result<Option<Place>> {
        let Some(step) = slurm_step()? else { return Ok(None) };
        let size = if is_set(SLURM[1]) { SLURM[1] } else { "SLURM_NTASKS" };
        let Some((rank, size)) = pair([SLURM[0], size])? else { return Ok(None) };
        let job = format!("slurm {:?} {step}", text("SLURM_JOB_ID")?);
        let root = match parsed(
            "SLURM_STEP_NODELIST",
            "a list of nodes, such as gpu[01-04]",
            slurm::first_host,
        )? {
            Some(host) => self
                .kept_local(Root::Derived { host, job }, count("SLURM_STEP_NUM_NODES")? == Some(1)),
            None => {
                Root::Needed("SLURM_STEP_NODELIST is not set, so set BYTEPS_COORDINATOR=HOST:PORT")
            }
        };
        Ok(Some(Place { launcher: "Slurm", rank, size, local_rank: count("SLURM_LOCALID")?, root }))
    }

    fn kubernetes(&self) -> Result<Option<Place>> {
        let (launcher, root) = ("JOB_COMPLETION_INDEX", self.launch.root.clone());
        let place = |(rank, size)| Place { launcher, rank, size, local_rank: None, root };
        Ok(pair([launcher, "BYTEPS_SIZE"])?.map(place))
    }
}

/// A rank and a size, if both are set.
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

fn slurm_step() -> Result<Option<usize>> {
    let step = parsed("SLURM_STEP_ID", "a whole number", |text| text.parse::<i64>().ok())?;
    Ok(step.and_then(|step| usize::try_from(step).ok()).filter(|&step| step < SLURM_SPECIAL_STEPS))
}

/// `MASTER_PORT` itself is usually held by PyTorch's store.
fn beside_torch(host: String, port: u16) -> Root {
    Root::Derived {
        host,
        job: format!("torch {port} {:?}", std::env::var_os("TORCHELASTIC_RUN_ID")),
    }
}

fn torch_root() -> Result<Root> {
    let Some(host) = text("MASTER_ADDR")? else { return Ok(Root::Unknown) };
    Ok(beside_torch(host, port("MASTER_PORT")?.unwrap_or(29_500)))
}

fn dmlc_root() -> Result<Root> {
    Ok(match text("DMLC_PS_ROOT_URI")?.zip(port("DMLC_PS_ROOT_PORT")?) {
        Some((host, port)) => Root::Scheduler(format!("{host}:{port}")),
        None => {
            Root::Needed("set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT to where the scheduler runs")
        }
    })
}

/// The process that started this host's ranks, also if a script lies between.
fn pmi_proxy() -> Result<Option<rustix::process::Pid>> {
    let descriptor = parsed("PMI_FD", "a descriptor", |text| text.parse::<u16>().ok())?;
    let peer = descriptor.and_then(|number| crate::sys::sockets::peer_of(number.into()));
    Ok(peer.and_then(|peer| rustix::process::Pid::from_raw(peer.pid)))
}
