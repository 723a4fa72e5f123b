//! Where the coordinator listens, and is looked for.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::{fmt, io};

use sha2::{Digest, Sha256};

use super::launcher::Root;
use super::token::Token;
use super::{Config, invalid};
use crate::error::Result;
use crate::log::Text;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{listen_everywhere, listen_on_any, listen_tcp, unbracketed};
use crate::wire::handshake::ListenerId;

/// Below the ports that Linux hands out by itself, and below PyTorch's usual ones.
const DERIVED_PORTS: RangeInclusive<u16> = 20_000..=28_999;

/// The coordinator takes the first of so many derived ports that is free.
const CANDIDATES: usize = 8;

pub(crate) struct Rendezvous {
    host: String,
    pub ports: Vec<u16>,
    /// Whether the port was given. Derived ports are shared with other jobs.
    pub is_given: bool,
    /// Tells this job's coordinator from others that have the same token; 0 if nothing does.
    pub job: u64,
    /// Whether rank 0 is the coordinator if no one else is.
    pub is_for_rank_0: bool,
    /// Whether the host is this one under an address that it does not have.
    is_mapped_here: bool,
}

impl Config {
    /// `who` cannot do without one.
    pub(crate) fn rendezvous(&self, who: &str) -> Result<Rendezvous> {
        let given = |address: &str| {
            let (host, port) = address.rsplit_once(':').unwrap_or_default();
            (host.to_owned(), port.parse().into_iter().collect(), None)
        };
        let missing = |advice| Err(invalid(format_args!("{who} needs a coordinator: {advice}")));
        let (host, ports, derived_from) = match (&self.coordinator, &self.launch.root) {
            (Some(address), _) | (None, Root::Scheduler(address)) => given(address),
            (None, Root::Derived { host, job }) => {
                let range = self.ports.clone().unwrap_or(DERIVED_PORTS);
                let ports = range.clone().cycle().skip(hash_of(job) as usize % range.len());
                (host.clone(), ports.take(CANDIDATES.min(range.len())).collect(), Some(job))
            }
            (None, Root::Needed(advice)) => return missing(*advice),
            (None, Root::Unknown) => {
                return missing(
                    "set BYTEPS_COORDINATOR to its host:port, or start the job with `byteps run`",
                );
            }
        };
        let host = unbracketed(&host).to_owned();
        let is_for_rank_0 =
            self.coordinator.is_some() || !matches!(self.launch.root, Root::Scheduler(_));
        let is_mapped_here = self.advertised.as_deref().map(unbracketed) == Some(&host);
        let is_given = derived_from.is_none();
        let job = self.job_id.as_ref().or(derived_from).map_or(0, |name| hash_of(name));
        Ok(Rendezvous { host, ports, is_given, job, is_for_rank_0, is_mapped_here })
    }
}

/// The hash is cryptographic, since a job's name may come from PyTorch's store, which anyone can write to.
fn hash_of(job_name: &str) -> u64 {
    let digest = Sha256::digest(job_name);
    u64::from_le_bytes(std::array::from_fn(|index| digest[index])).max(1)
}

impl Rendezvous {
    /// The listener that must answer a call to `port`.
    ///
    /// A tunnel or a proxy may change the port only if the user has chosen both the address and the
    /// token. Otherwise the one who passes the call on could be another user of the host, who has taken
    /// a port first, or has changed the address in PyTorch's store.
    pub fn expected_listener(&self, port: u16, token: &Token) -> ListenerId {
        let may_be_forwarded = self.job == 0 && token.is_configured();
        ListenerId { job: self.job, port: if may_be_forwarded { 0 } else { port } }
    }

    /// Each port with each of the host's addresses. A name is looked up anew every time.
    ///
    /// `localhost` always means 127.0.0.1. If it also meant `::1`, another user could listen on the
    /// address that the coordinator has left free, and pass a rank's proof on.
    pub fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let is_localhost = self.host.eq_ignore_ascii_case("localhost");
        let host = if is_localhost { "127.0.0.1" } else { &self.host };
        let found: Vec<_> = (host, 0).to_socket_addrs()?.collect();
        let with_port = |port| {
            found.iter().copied().map(move |mut address| (address.set_port(port), address).1)
        };
        let all: Vec<_> = self.ports.iter().copied().flat_map(with_port).collect();
        if all.is_empty() { Err(io::Error::other("the name has no address")) } else { Ok(all) }
    }

    /// Fails unless the host is this one.
    ///
    /// A name may mean another address elsewhere: Debian gives a host's own as 127.0.1.1. So only an
    /// address, or `localhost`, keeps the coordinator to itself.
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
        let (host, port) = (Text(&self.host), self.ports.first().copied().unwrap_or(0));
        if self.host.contains(':') {
            write!(f, "[{host}]:{port}")?
        } else {
            write!(f, "{host}:{port}")?
        }
        if self.ports.len() > 1 {
            write!(f, " or the next {} ports", self.ports.len() - 1)
        } else {
            Ok(())
        }
    }
}
