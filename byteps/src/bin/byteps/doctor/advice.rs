//! What to change, given what was found.

use byteps::internal::doctor::{LONG_ROUND_TRIP, Link, MeasuredNetwork};
use serde::Serialize;

use super::facts::Facts;
use super::{Examination, in_bits};

/// The ratio by which one network or link must beat another to count as faster. A smaller
/// difference may come from measuring at a bad moment.
const CLEARLY_FASTER: f64 = 2.0;

/// The rate, in bytes a second, below which a codec is faster than the link.
const SLOW_LINK: f64 = 2.5e9 / 8.0;

/// The file descriptors that are set aside for the program itself: its data, its loaders and CUDA.
const SPARE_FILES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job may fail.
    Problem,
    /// A job works, but could be faster or safer.
    Advice,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub message: String,
}

/// Returns the findings about a job, the worst first.
pub fn on(job: &Examination) -> Vec<Finding> {
    let mut findings = Findings { job, all: Vec::new() };
    findings.check_layout();
    findings.check_limits();
    findings.check_devices();
    findings.check_rdma();
    if let [used, others @ ..] = &job.networks[..] {
        findings.check_links(used);
        if !job.uses_rdma {
            findings.check_congestion_control(used);
        }
        findings.compare_networks(used, others);
    }
    findings.all.sort_by_key(|finding| finding.severity);
    findings.all
}

/// The rates of a network's links, in bytes a second.
pub struct LinkRates {
    pub slowest: f64,
    pub median: f64,
    pub fastest: f64,
}

/// Summarises the rates of the links that worked. Returns `None` if none did.
pub fn rates(network: &MeasuredNetwork) -> Option<LinkRates> {
    let working = network.links.iter().filter(|link| link.error.is_none());
    let mut rates: Vec<_> = working.map(|link| link.bytes_per_second).collect();
    rates.sort_by(f64::total_cmp);
    Some(LinkRates {
        slowest: *rates.first()?,
        median: rates[rates.len() / 2],
        fastest: *rates.last()?,
    })
}

pub struct Findings<'a> {
    pub job: &'a Examination,
    all: Vec<Finding>,
}

impl Findings<'_> {
    pub fn add(&mut self, severity: Severity, message: impl Into<String>) {
        self.all.push(Finding { severity, message: message.into() });
    }

    /// Adds one finding for all the ranks about which `check` has a message, in the words of the
    /// first. `check` gets a rank's facts, and the number of ranks on its host.
    pub fn of_ranks(
        &mut self,
        severity: Severity,
        check: impl Fn(&Facts, usize) -> Option<String>,
    ) {
        let job = self.job;
        let ranks = job
            .hosts
            .iter()
            .enumerate()
            .flat_map(|(host, all)| all.iter().map(move |&rank| (host, rank)));
        let mut found = ranks.filter_map(|(host, rank)| {
            Some((host, rank, check(&job.ranks[rank], job.hosts[host].len())?))
        });
        let Some((host, rank, what)) = found.next() else { return };
        let more = match found.count() {
            0 => String::new(),
            more => format!(" (and {more} more rank(s))"),
        };
        self.add(severity, format!("rank {rank} on {}{more} {what}", job.host_name(host)));
    }

    fn check_layout(&mut self) {
        let Examination { ranks, hosts, .. } = self.job;
        if ranks.len() == 1 {
            self.add(Severity::Advice, "this is a job of one; start `byteps doctor` with the launcher and the options of your training");
        }
        let leader = |host: usize| &ranks[hosts[host][0]];
        let is_split = |&(one, other): &(usize, usize)| {
            let (one, other) = (leader(one), leader(other));
            !one.machine.is_empty()
                && one.machine == other.machine
                && !one.has_host_id
                && !other.has_host_id
        };
        let mut pairs = (0..hosts.len()).flat_map(|other| (0..other).map(move |one| (one, other)));
        if let Some((one, other)) = pairs.find(is_split) {
            let [one, other] = [one, other].map(|host| self.job.host_name(host));
            self.add(Severity::Advice, format!("{one} and {other} are one machine, but cannot share memory; run its ranks as one user in one network namespace, such as one pod"));
        }
    }

    fn check_limits(&mut self) {
        let members = self.job.ranks.len() + self.job.servers;
        // Any rank may come to need a connection to every member, and rank 0 a second one.
        // RDMA takes one more descriptor for each.
        let per_member = 2 + usize::from(self.job.uses_rdma);
        let needed = |neighbours| (12 + 2 * neighbours + per_member * members + SPARE_FILES) as u64;
        self.of_ranks(Severity::Problem, |facts, neighbours| {
            let limit = facts.open_files_limit?;
            let needed = needed(neighbours);
            (limit < needed)
                .then(|| format!("may open {limit} files, and may need {needed}; raise ulimit -n"))
        });
        self.of_ranks(Severity::Advice, |facts, _| {
            let limit = facts.address_space_limit? >> 20;
            Some(format!("may map {limit} MiB, which counts shared buffers and CUDA's reservations too; raise ulimit -v"))
        });
        self.of_ranks(Severity::Advice, |facts, neighbours| {
            (facts.cores == 1 && facts.machine_cores >= 2 * neighbours).then(|| {
                format!(
                    "may use 1 of {} cores, so its exchange cannot overlap with its computation; give mpirun --bind-to none, or srun --cpus-per-task",
                    facts.machine_cores
                )
            })
        });
    }

    /// A job uses BBR on long links and CUBIC on short ones, where it may.
    fn check_congestion_control(&mut self, used: &MeasuredNetwork) {
        let is_long = |link: &Link| link.round_trip_us >= 1e6 * LONG_ROUND_TRIP.as_secs_f64();
        let working = || used.links.iter().filter(|link| link.error.is_none());
        let (has_long, has_short) = (working().any(is_long), !working().all(is_long));
        self.of_ranks(Severity::Advice, |facts, _| {
            (has_long && !facts.may_use_bbr).then(|| {
                "may not use TCP's BBR, without which a long link slows down at each lost packet; run modprobe tcp_bbr, and add bbr to the sysctl net.ipv4.tcp_allowed_congestion_control".into()
            })
        });
        self.of_ranks(Severity::Advice, |facts, _| {
            (has_short && !facts.may_use_cubic).then(|| {
                "may not use TCP's CUBIC, which is faster than BBR on short links; add cubic to the sysctl net.ipv4.tcp_allowed_congestion_control".into()
            })
        });
    }

    fn check_devices(&mut self) {
        let some_have_gpus = self.job.ranks.iter().any(|facts| facts.gpus > 0);
        let lack = |facts: &Facts| {
            facts.lack.as_deref().unwrap_or_default().replace(char::is_control, " ")
        };
        self.of_ranks(Severity::Problem, |facts, _| {
            (facts.gpus == 0 && some_have_gpus)
                .then(|| format!("has no GPU, as other ranks do: {}", lack(facts)))
        });
        self.of_ranks(Severity::Advice, |facts, _| {
            (facts.has_gpu_module && !some_have_gpus)
                .then(|| format!("cannot use its machine's GPUs: {}", lack(facts)))
        });
        self.of_ranks(Severity::Advice, |facts, neighbours| {
            (facts.gpus > 0 && neighbours > 1 && facts.nccl.is_none()).then(|| {
                format!("would sum its GPU tensors through the host's memory: {}", lack(facts))
            })
        });
        let would_use_nccl = |facts: &Facts, neighbours| neighbours > 1 && facts.nccl.is_some();
        self.of_ranks(Severity::Problem, |facts, neighbours| {
            let why = facts.nccl_refusal.as_ref().filter(|_| would_use_nccl(facts, neighbours))?;
            Some(format!("cannot sum GPU tensors: {}", why.replace(char::is_control, " ")))
        });
        self.of_ranks(Severity::Advice, |facts, neighbours| {
            let why = facts.nccl_warning.as_ref().filter(|_| would_use_nccl(facts, neighbours))?;
            Some(format!("has an unsafe setting: {}", why.replace(char::is_control, " ")))
        });
        // A launcher may give each rank a GPU of its own, and hide the others.
        self.of_ranks(Severity::Advice, |facts, neighbours| {
            (2..neighbours).contains(&facts.gpus).then(|| {
                format!("sees {} GPUs for {neighbours} ranks, and ranks that share one do without NCCL; start one rank for each", facts.gpus)
            })
        });
    }

    fn describe(&self, link: &Link) -> String {
        format!(
            "the link from {} to {}",
            self.job.host_name(link.from),
            self.job.host_name(link.to)
        )
    }

    fn check_links(&mut self, used: &MeasuredNetwork) {
        let more =
            |count: usize| if count > 0 { format!(" (and {count} more)") } else { String::new() };
        let mut failed = used.links.iter().filter_map(|link| Some((link, link.error.as_ref()?)));
        if let Some((link, error)) = failed.next() {
            let link = self.describe(link);
            let more = more(failed.count());
            self.add(Severity::Problem, format!("{link}{more} failed: {error}; check any firewall, BYTEPS_PORT_RANGE and BYTEPS_INTERFACE"));
        }
        let Some(LinkRates { slowest, fastest, .. }) = rates(used) else { return };
        let is_slow =
            |link: &&Link| link.error.is_none() && CLEARLY_FASTER * link.bytes_per_second < fastest;
        let slow: Vec<_> = used.links.iter().filter(is_slow).collect();
        if let Some(link) = slow.iter().find(|link| link.bytes_per_second == slowest) {
            let is_in_all =
                |host: &usize| slow.iter().all(|link| [link.from, link.to].contains(host));
            let suspects: Vec<_> = [link.from, link.to].into_iter().filter(is_in_all).collect();
            let suspect = if let [host] = suspects[..] {
                self.job.host_name(host)
            } else {
                "those hosts".into()
            };
            let link = self.describe(link);
            let more = more(slow.len() - 1);
            self.add(Severity::Advice, format!("{link}{more} gave {}, and the fastest {}; the slowest sets the job's pace, so check the cables and the load of {suspect}", in_bits(slowest), in_bits(fastest)));
        }
        if slowest < SLOW_LINK {
            self.add(
                Severity::Advice,
                format!("at {}, compression pays: try int8", in_bits(slowest)),
            );
        }
    }

    fn compare_networks(&mut self, used: &MeasuredNetwork, others: &[MeasuredNetwork]) {
        let pace = |network: &MeasuredNetwork| {
            network.links.iter().map(|link| link.bytes_per_second).fold(f64::INFINITY, f64::min)
        };
        let Some(best) = others.iter().max_by(|one, other| pace(one).total_cmp(&pace(other)))
        else {
            return;
        };
        if let Some(subnet) = &best.subnet
            && pace(best) > CLEARLY_FASTER * pace(used)
        {
            let [best, used] = [best, used].map(|network| in_bits(pace(network)));
            self.add(Severity::Advice, format!("the network {subnet} gave {best}, and the one in use {used}; set BYTEPS_INTERFACE={subnet}"));
        }
    }
}
