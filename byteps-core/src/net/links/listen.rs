//! Where a member listens for its peers, and the address that it gives them.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use ipnet::IpNet;

use super::Acceptor;
use crate::error::ErrorKind;
use crate::net::fabric::{ControlRoute, Fabric};
use crate::sys::sockets::{Socket, listen_everywhere, listen_on_any, listen_tcp, unbracketed};
use crate::wire::fault::Fault;

fn misconfigured(what: String) -> Fault {
    Fault::Failed { kind: ErrorKind::Config, what }
}

/// Finds this host's address on an interface or in a subnet. An address of the same family (IPv4 or
/// IPv6) as `like` is preferred.
fn address_on(network: &str, like: IpAddr) -> Result<IpAddr, Fault> {
    let mut all = if_addrs::get_if_addrs().map_err(Fault::system("list its interfaces"))?;
    // Skip IPv6 link-local addresses. A peer could use one only together with an interface's name,
    // and those names differ between hosts.
    all.retain(|one| !matches!(one.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let subnet = network.parse::<IpNet>().or_else(|_| network.parse::<IpAddr>().map(IpNet::from));
    let fitting = all.iter().filter(|one| {
        one.name == network || subnet.as_ref().is_ok_and(|net| net.contains(&one.ip()))
    });
    let best = fitting.map(if_addrs::Interface::ip).min_by_key(|ip| ip.is_ipv4() != like.is_ipv4());
    best.ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|one| format!("{} ({})", one.name, one.ip())).collect();
        misconfigured(format!(
            "has no address on {network:?}, which BYTEPS_INTERFACE or DMLC_INTERFACE names; it has {}",
            known.join(", ")
        ))
    })
}

/// Resolves `BYTEPS_ADVERTISE_ADDRESS`, the name or address under which peers reach this host.
fn resolve_advertised(host: &str) -> Result<IpAddr, Fault> {
    let found = (unbracketed(host), 0).to_socket_addrs();
    match found.and_then(|mut all| all.next().ok_or(io::ErrorKind::NotFound.into())) {
        Ok(address) => Ok(address.ip()),
        Err(cause) => Err(misconfigured(format!(
            "cannot find {host:?}, which BYTEPS_ADVERTISE_ADDRESS names: {cause}"
        ))),
    }
}

impl Fabric {
    /// Starts to listen. Returns the address that peers should connect to, and the listener.
    pub fn bind(&self, route: ControlRoute) -> Result<(SocketAddr, Acceptor), Fault> {
        self.bind_socket(route).map(|(address, listener)| (address, Acceptor::new(listener)))
    }

    /// Like `bind`, for a listener that carries no links.
    pub fn bind_socket(&self, route: ControlRoute) -> Result<(SocketAddr, Socket), Fault> {
        let own = route.own_address;
        let announced = match &self.advertised {
            // This member reached the coordinator over loopback, so it is on the coordinator's
            // host. It announces the address at which other hosts reached the coordinator.
            None if self.interface.is_none() && own.ip().is_loopback() => route.coordinator_ip,
            None => None,
            Some(host) => Some(resolve_advertised(host)?),
        };
        // The address to bind to. `None` stands for all addresses, since the address that peers are
        // given may belong to none of this host's interfaces.
        let bound = match &self.interface {
            Some(network) => Some((address_on(network, own.ip())?, 0).into()),
            None => announced.is_none().then_some(own),
        };
        let listen = |port| match bound {
            Some(mut address) => {
                SocketAddr::set_port(&mut address, port);
                listen_tcp(address)
            }
            None => listen_everywhere(port),
        };
        let explain = |cause: io::Error| match &self.ports {
            Some(ports) if cause.kind() == io::ErrorKind::AddrInUse => misconfigured(format!(
                "finds every port of BYTEPS_PORT_RANGE={}-{} in use; a host needs one for each of \
                 its processes",
                ports.start(),
                ports.end()
            )),
            _ => Fault::system("listen for its peers")(cause),
        };
        let ports = self.ports.clone().unwrap_or(0..=0);
        let listener = listen_on_any(ports, listen).map_err(explain)?;
        let address = listener.local_addr().map_err(explain)?;
        let address = announced.map_or(address, |ip| (ip, address.port()).into());
        Ok((address, listener.map(Into::into)))
    }
}
