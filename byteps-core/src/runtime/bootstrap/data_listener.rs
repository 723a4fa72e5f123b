//! Where a member listens for its peers, and the address that it gives them.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::cannot;
use crate::config::Config;
use crate::config::rendezvous::{listen_everywhere, listen_on_any, unbracketed};
use crate::error::ErrorKind;
use crate::sys::sockets::{Socket, listen_tcp};
use crate::wire::control::Welcome;
use crate::wire::fault::Fault;

fn misconfigured(what: String) -> Fault {
    Fault::Failed { kind: ErrorKind::Config, what }
}

/// This host's address on an interface or in a subnet, of the same family as `like` if it has one.
fn address_on(network: &str, like: IpAddr) -> Result<IpAddr, Fault> {
    let mut all = if_addrs::get_if_addrs().map_err(cannot("list its interfaces"))?;
    // Such an address means nothing without its interface, which has another name elsewhere.
    all.retain(|one| !matches!(one.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let subnet = network.parse::<IpNet>().or_else(|_| network.parse::<IpAddr>().map(IpNet::from));
    let fitting = all.iter().filter(|one| {
        one.name == network || subnet.as_ref().is_ok_and(|net| net.contains(&one.ip()))
    });
    let best = fitting.map(if_addrs::Interface::ip).min_by_key(|ip| ip.is_ipv4() != like.is_ipv4());
    best.ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|one| format!("{} ({})", one.name, one.ip()))).join(", ");
        misconfigured(format!("has no address on {network:?}, which BYTEPS_INTERFACE or DMLC_INTERFACE names; it has {known}"))
    })
}

#[derive(Clone)]
pub(crate) struct DataListener {
    /// The address that reached the coordinator.
    own: SocketAddr,
    /// Where other hosts reached it.
    coordinator_ip: Option<IpAddr>,
    interface: Option<String>,
    advertised: Option<String>,
    ports: Option<RangeInclusive<u16>>,
}

impl DataListener {
    pub fn new(config: &Config, welcome: &Welcome, own: SocketAddr) -> Self {
        let Config { interface, advertised, ports, .. } = config.clone();
        let coordinator_ip = welcome.profiles.iter().find_map(|profile| profile.coordinator_ip);
        Self { own, coordinator_ip, interface, advertised, ports }
    }

    /// The same on another of this host's addresses.
    pub fn at(&self, ip: IpAddr) -> Self {
        Self { interface: Some(ip.to_string()), advertised: None, ..self.clone() }
    }

    /// Returns where peers should call, and the listener.
    pub fn open(&self) -> Result<(SocketAddr, Socket), Fault> {
        let own = self.own;
        let (mut bound, mut told) = (Some(own), None);
        if let Some(network) = &self.interface {
            bound = Some((address_on(network, own.ip())?, 0).into());
        } else if own.ip().is_loopback() {
            // This is the coordinator's host, which the others know under another address.
            told = self.coordinator_ip;
            bound = bound.filter(|_| told.is_none());
        }
        if let Some(host) = &self.advertised {
            let found = (unbracketed(host), 0)
                .to_socket_addrs()
                .and_then(|mut all| all.next().ok_or(io::ErrorKind::NotFound.into()));
            let unknown = |cause| {
                misconfigured(format!(
                    "cannot find {host:?}, which BYTEPS_ADVERTISE_ADDRESS names: {cause}"
                ))
            };
            (told, bound) =
                (Some(found.map_err(unknown)?.ip()), bound.filter(|_| self.interface.is_some()));
        }
        let listen = |port| match bound {
            Some(mut address) => listen_tcp((address.set_port(port), address).1),
            None => listen_everywhere(port),
        };
        let listener = listen_on_any(self.ports.clone().unwrap_or(0..=0), listen).map_err(|cause| match &self.ports {
            Some(ports) if cause.kind() == io::ErrorKind::AddrInUse => misconfigured(format!(
                "finds every port of BYTEPS_PORT_RANGE={}-{} in use; a host needs one for each of its processes",
                ports.start(),
                ports.end()
            )),
            _ => cannot("listen for its peers")(cause),
        })?;
        let address = listener.local_addr().map_err(cannot("listen for its peers"))?;
        Ok((told.map_or(address, |ip| (ip, address.port()).into()), listener.map(Into::into)))
    }
}
