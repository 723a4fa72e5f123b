//! The rendezvous address: where the coordinator listens, and where the other processes look for
//! it.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::{fmt, io};

use sha2::{Digest, Sha256};

use super::launcher::Location;
use super::token::Token;
use super::{Config, invalid};
use crate::error::Result;
use crate::log::Text;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{listen_everywhere, listen_on_any, listen_tcp, unbracketed};
use crate::wire::handshake::ListenerId;

/// The default range for the coordinator's port, when no port is given and one is chosen by hashing
/// the launcher's id for the job. It lies below Linux's ephemeral ports, and below PyTorch's usual
/// ones.
const DERIVED_PORTS: RangeInclusive<u16> = 20_000..=28_999;

/// How many consecutive ports the coordinator may use, when no port is given and one is chosen by
/// hashing the launcher's id for the job. The coordinator takes the first that is free.
const CANDIDATES: usize = 8;

/// The host of a job's coordinator, and the ports at which it may listen.
pub(crate) struct Rendezvous {
    host: String,
    pub ports: Vec<u16>,
    /// Whether the coordinator's port was set explicitly, and not chosen by hashing the launcher's
    /// id for the job. Other jobs may be listening on ports that were chosen by hashing.
    pub is_given: bool,
    /// A hash of the job's name, which is `Config::job_id`, or else the launcher's id from which
    /// the port was derived. It tells this job's coordinator from others that have the same token
    /// (shared secret). It is 0 if the job has no name.
    pub job: u64,
    /// Whether rank 0 runs the coordinator if no separate scheduler process listens at this
    /// address.
    pub is_for_rank_0: bool,
    /// Whether `host` is this process's `BYTEPS_ADVERTISE_ADDRESS`. Such an address is forwarded to
    /// this machine, as by NAT, and need not belong to any of its interfaces.
    is_mapped_here: bool,
}

impl Config {
    /// Returns the host and the ports at which the coordinator may listen. If the settings give
    /// none, the error says that `who` needs one.
    pub(crate) fn rendezvous(&self, who: &str) -> Result<Rendezvous> {
        let given = |address: &str| {
            let (host, port) = address.rsplit_once(':').unwrap_or_default();
            (host.to_owned(), port.parse().into_iter().collect(), None)
        };
        let missing = |advice| Err(invalid(format_args!("{who} needs a coordinator: {advice}")));
        let (host, ports, derived_from) = match (&self.coordinator, &self.launch.location) {
            (Some(address), _) | (None, Location::Scheduler(address)) => given(address),
            (None, Location::Derived { host, job }) => {
                let range = self.ports.clone().unwrap_or(DERIVED_PORTS);
                let ports = range.clone().cycle().skip(hash_of(job) as usize % range.len());
                (host.clone(), ports.take(CANDIDATES.min(range.len())).collect(), Some(job))
            }
            (None, Location::Needed(advice)) => return missing(*advice),
            (None, Location::Unknown) => {
                return missing(
                    "set BYTEPS_COORDINATOR to its host:port, or start the job with `byteps run`",
                );
            }
        };
        let host = unbracketed(&host).to_owned();
        let is_for_rank_0 =
            self.coordinator.is_some() || !matches!(self.launch.location, Location::Scheduler(_));
        let is_mapped_here = self.advertised.as_deref().map(unbracketed) == Some(&host);
        let is_given = derived_from.is_none();
        let job = self.job_id.as_ref().or(derived_from).map_or(0, |name| hash_of(name));
        Ok(Rendezvous { host, ports, is_given, job, is_for_rank_0, is_mapped_here })
    }
}

/// Hashes a job's name to a number other than 0. The hash is cryptographic, since the name may come
/// from PyTorch's store, which anyone can write to, and no one must be able to craft a name with
/// another job's hash.
fn hash_of(job_name: &str) -> u64 {
    let digest = Sha256::digest(job_name);
    u64::from_le_bytes(std::array::from_fn(|index| digest[index])).max(1)
}

impl Rendezvous {
    /// Returns the job and the port that the coordinator must name as its own when this process
    /// connects to `port` and authenticates. A port of 0 accepts any.
    ///
    /// A tunnel or a proxy may change the port only if the user has chosen both the address and the
    /// token (shared secret). Otherwise the process that forwards the connection could belong to
    /// another user of the host, who has taken a port first, or has changed the address in
    /// PyTorch's store.
    pub fn expected_listener(&self, port: u16, token: &Token) -> ListenerId {
        let may_be_forwarded = self.job == 0 && token.is_configured();
        ListenerId { job: self.job, port: if may_be_forwarded { 0 } else { port } }
    }

    /// Returns every socket address at which the coordinator may listen: each of `ports` at each of
    /// the host's addresses. A host name is looked up anew every time.
    ///
    /// `localhost` always means 127.0.0.1. If it also meant `::1`, another user could listen on the
    /// address that the coordinator has left free, and join the job by relaying a rank's
    /// authentication.
    pub fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let is_localhost = self.host.eq_ignore_ascii_case("localhost");
        let host = if is_localhost { "127.0.0.1" } else { &self.host };
        let found: Vec<_> = (host, 0).to_socket_addrs()?.collect();
        let mut all = Vec::new();
        for &port in &self.ports {
            for mut address in found.iter().copied() {
                address.set_port(port);
                all.push(address);
            }
        }
        if all.is_empty() { Err(io::Error::other("the name has no address")) } else { Ok(all) }
    }

    /// Opens the coordinator's listener on the first free port. Fails unless `host` names this
    /// machine, or is this process's `BYTEPS_ADVERTISE_ADDRESS`.
    ///
    /// If the host is given by name, the listener is on all addresses, since the name may mean
    /// another address elsewhere: Debian gives a host's own name as 127.0.1.1. Only one of this
    /// machine's IP addresses, or `localhost`, binds the listener to one address.
    pub fn listen(&self) -> io::Result<CloseOnFork<TcpListener>> {
        let is_exact =
            self.host.eq_ignore_ascii_case("localhost") || self.host.parse::<IpAddr>().is_ok();
        if !self.is_mapped_here {
            let addresses = self.addresses()?;
            if is_exact {
                return listen_on_any(self.ports.clone(), |port| {
                    listen_tcp((addresses[0].ip(), port).into())
                });
            }
            let is_own =
                |address: &SocketAddr| std::net::UdpSocket::bind((address.ip(), 0)).is_ok();
            if !addresses.iter().any(is_own) {
                return Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL));
            }
        }
        listen_on_any(self.ports.clone(), listen_everywhere)
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = Text(&self.host);
        let port = self.ports.first().copied().unwrap_or(0);
        if self.host.contains(':') {
            write!(f, "[{host}]:{port}")?;
        } else {
            write!(f, "{host}:{port}")?;
        }
        if self.ports.len() > 1 {
            write!(f, " or the next {} ports", self.ports.len() - 1)?;
        }
        Ok(())
    }
}
