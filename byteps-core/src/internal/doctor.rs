//! For `byteps doctor`: measures the link between each two hosts, on every network that they share.
//!
//! In step `t` of the measurement, host `h` sends to host `h + t`, so every host sends and receives
//! at once, as in an all-reduce.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::config::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Acceptor;
use crate::net::fabric::{ControlRoute, Effort, Fabric, PeerHandshakes};
use crate::net::peer_socket::give_up_after;
use crate::net::rdma::{self, LocalProcess};
pub use crate::net::rdma::{Gid, Port};
pub use crate::plan::LONG_ROUND_TRIP;
use crate::plan::LinkSpeed;
use crate::runtime::bootstrap::own_info;
use crate::runtime::handle::Runtime;
use crate::runtime::node::fabric_of;
use crate::runtime::op::Op;
use crate::sys::sockets;
use crate::wire::control::LinkAddress;
use crate::wire::handshake::Secret;

/// How long connecting to another host may take. The other host is listening by then, so a longer
/// wait means that nothing gets through.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MEASURING_TIMEOUT: Duration = Duration::from_secs(20);

/// The measurements of one network that reaches all hosts.
#[derive(Debug, Serialize)]
pub struct MeasuredNetwork {
    /// The value of `BYTEPS_INTERFACE` that selects this network. It is `None` for the network that
    /// the job uses.
    pub subnet: Option<String>,
    /// Each host's address on this network.
    pub addresses: Vec<IpAddr>,
    /// The links that were tried. A network other than the job's is not measured further once a
    /// link has failed.
    pub links: Vec<Link>,
}

/// The measured speed of the link from one host to another, in that direction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    /// The host that sent.
    pub from: usize,
    /// The host that received.
    pub to: usize,
    /// The rate of one connection, or 0 if the measurement failed.
    pub bytes_per_second: f64,
    /// The round-trip time of the idle link, in microseconds.
    pub round_trip_us: f64,
    /// Why the measurement failed, if it did.
    pub error: Option<String>,
}

/// Returns the ranks of each host.
pub fn hosts(bps: &Runtime) -> Vec<Vec<usize>> {
    bps.view().roster.worker_hosts.clone()
}

/// Reads only the variables that choose the transport.
///
/// # Errors
/// Fails if one cannot be parsed.
pub fn transport_from_env() -> Result<Config> {
    Config::new().with_transport_from_env()
}

/// Whether a job with these settings sends over RDMA.
pub fn uses_rdma(config: &Config) -> bool {
    config.rdma.is_on
}

/// Returns the RDMA port over which this rank sends, unless it uses TCP.
pub fn rdma_port_in_use(bps: &Runtime) -> Option<Port> {
    Some(bps.communicator().threaded_driver()?.adapter.upgrade()?.port.clone())
}

/// Returns the RDMA port that the rank with this `local_rank` would choose.
///
/// # Errors
/// Says why there is none.
pub fn choose_rdma_port(config: &Config, local_rank: usize) -> Result<Port, String> {
    let processors = own_info(config, None).map_err(|cause| cause.to_string())?.processors;
    let index = config.launch.local_rank.unwrap_or(local_rank);
    rdma::choose_port(&config.rdma, LocalProcess { index, is_rank: true, processors: &processors })
}

/// Gives every rank's `own` value to all ranks, in order of rank.
///
/// # Errors
/// Fails with the job's verdict, or if a value cannot be encoded or decoded.
pub fn gather<T: Serialize + DeserializeOwned>(
    bps: &Runtime,
    name: &str,
    own: &T,
) -> Result<Vec<T>> {
    let garbled =
        |cause| Error::new(ErrorKind::Protocol, format_args!("cannot share {name}: {cause}"));
    let mut bytes = postcard::to_stdvec(own).map_err(garbled)?;
    let mut longest = [bytes.len().max(1) as i64];
    bps.push_pull(&format!("{name}.length"), &mut longest, Op::Max)?;
    bytes.resize(longest[0] as usize, 0);
    let all = bps.all_gather(name, &bytes)?;
    all.chunks(bytes.len()).map(|one| postcard::from_bytes(one).map_err(garbled)).collect()
}

/// Measures every network that all hosts share, starting with the job's own. All ranks call this
/// and get the same result, and each host's first rank does the work. A job of one host has no
/// networks.
///
/// # Errors
/// Fails with the job's verdict, or if this process has no token or cannot start a thread. A link
/// that fails is no error: the result says why it failed.
pub fn measure_networks(bps: &Runtime, config: &Config) -> Result<Vec<MeasuredNetwork>> {
    let driver = bps.communicator().threaded_driver().filter(|_| bps.hosts() > 1);
    let Some(driver) = driver else { return Ok(Vec::new()) };
    let own_fabric = Fabric {
        silence_max: MEASURING_TIMEOUT,
        adapter: driver.adapter.upgrade(),
        ..fabric_of(config)
    };
    let leaders: Vec<_> = hosts(bps).iter().map(|ranks| ranks[0]).collect();
    let salt = sockets::random().map_err(Error::system("draw a random number"))?;
    let secret = Token::of(config)?.secret.salted(gather(bps, "salt", &salt)?[0]);
    let host = leaders.iter().position(|&leader| leader == bps.rank());
    let tester = NetworkTester { bps, leaders, host, secret, route: driver.route };
    let interfaces: Vec<Vec<IpNet>> = tester.by_host("interfaces", Some(own_interfaces()))?;
    let mut networks = Vec::from_iter(tester.measure(&own_fabric, None)?);
    for (subnet, addresses) in shared_subnets(&interfaces) {
        // RDMA takes the same way whichever network its TCP connection is on.
        if own_fabric.adapter.is_none() && networks.iter().all(|known| known.addresses != addresses)
        {
            let interface = Some(addresses[host.unwrap_or(0)].to_string());
            let fabric = Fabric { interface, advertised: None, ..own_fabric.clone() };
            networks.extend(tester.measure(&fabric, Some(subnet.to_string()))?);
        }
    }
    Ok(networks)
}

/// Lists this host's addresses with their subnets, except loopback and link-local ones.
fn own_interfaces() -> Vec<IpNet> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let network = |one: if_addrs::Interface| match one.addr {
        if_addrs::IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
        if_addrs::IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
    };
    all.filter(|one| !one.is_loopback() && !one.is_link_local()).filter_map(network).collect()
}

/// Finds the subnets on which every host has an address that no other host has, which rules out
/// host-local bridges such as docker0. Each subnet comes with the hosts' addresses.
fn shared_subnets(by_host: &[Vec<IpNet>]) -> Vec<(IpNet, Vec<IpAddr>)> {
    let mut subnets: Vec<_> = by_host[0].iter().map(IpNet::trunc).collect();
    subnets.sort_unstable();
    subnets.dedup();
    let addresses = |subnet: IpNet| {
        let on_it = |all: &Vec<IpNet>| all.iter().map(IpNet::addr).find(|ip| subnet.contains(ip));
        let found: Vec<_> = by_host.iter().map(on_it).collect::<Option<_>>()?;
        let are_apart = found.iter().enumerate().all(|(at, ip)| !found[..at].contains(ip));
        are_apart.then_some((subnet, found))
    };
    subnets.into_iter().filter_map(addresses).collect()
}

/// One rank's state while `byteps doctor` measures the networks between the hosts.
struct NetworkTester<'a> {
    bps: &'a Runtime,
    /// The first rank of each host.
    leaders: Vec<usize>,
    /// The index of this rank's host if this rank is the host's lowest, which does the measuring.
    /// Otherwise it is `None`.
    host: Option<usize>,
    secret: Secret,
    route: ControlRoute,
}

impl NetworkTester<'_> {
    /// Gathers one value from the first rank of each host.
    fn by_host<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        own: Option<T>,
    ) -> Result<Vec<T>> {
        let mut all = gather(self.bps, name, &own)?;
        let all = self.leaders.iter().map(|&leader| all[leader].take()).collect::<Option<_>>();
        all.ok_or_else(|| Error::new(ErrorKind::Protocol, format_args!("a host has no {name}")))
    }

    /// Measures all links of one network. Returns `None` for a network other than the job's on
    /// which some host cannot listen, as when its interface is down.
    fn measure(&self, fabric: &Fabric, subnet: Option<String>) -> Result<Option<MeasuredNetwork>> {
        let (address, listener) = match self.host.map(|_| fabric.bind(self.route)).transpose() {
            Err(fault) if subnet.is_none() => return Err(self.bps.report(fault)),
            opened => opened.unwrap_or_default().unzip(),
        };
        let addresses = self.by_host::<Option<SocketAddr>>("addresses", Some(address))?;
        let Some(addresses) = addresses.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let mut links: Vec<Link> = Vec::new();
        for turn in 1..addresses.len() {
            let own = self.host.zip(listener.as_ref());
            let own = own
                .map(|(host, listener)| self.take_turn(fabric, host, turn, listener, &addresses));
            links.extend(self.by_host::<Link>("links", own.transpose()?)?);
            if subnet.is_some() && links.iter().any(|link| link.error.is_some()) {
                break;
            }
        }
        links.sort_by_key(|link| (link.from, link.to));
        Ok(Some(MeasuredNetwork {
            subnet,
            addresses: addresses.iter().map(SocketAddr::ip).collect(),
            links,
        }))
    }

    /// Measures the link from this host, `from`, to host `from + turn`. Meanwhile it acknowledges
    /// the test messages of host `from - turn`. Host numbers wrap around.
    fn take_turn(
        &self,
        fabric: &Fabric,
        from: usize,
        turn: usize,
        listener: &Acceptor,
        addresses: &[SocketAddr],
    ) -> Result<Link> {
        let to = (from + turn) % addresses.len();
        // The receiver ignores failures, since the sender reports them.
        let receive = || {
            let handshakes = PeerHandshakes {
                secret: self.secret,
                listener: Some(listener),
                expected: vec![turn],
                outgoing: &[],
                timeout: CONNECT_TIMEOUT,
                keep_waiting: &deadline_in(CONNECT_TIMEOUT),
            };
            for (_, link) in fabric.accept(handshakes, drop).unwrap_or_default() {
                let _ = fabric.answer_measurement(link, &deadline_in(MEASURING_TIMEOUT));
            }
        };
        let send = || {
            let keep_waiting = &deadline_in(CONNECT_TIMEOUT);
            let address = LinkAddress(addresses[to].to_string());
            let outgoing = [(turn, fabric.connect(&address, CONNECT_TIMEOUT, keep_waiting)?)];
            let handshakes = PeerHandshakes {
                secret: self.secret,
                listener: None,
                expected: Vec::new(),
                outgoing: &outgoing,
                timeout: CONNECT_TIMEOUT,
                keep_waiting,
            };
            fabric.accept(handshakes, |failure| failure.cause)?;
            let [(_, link)] = outgoing;
            fabric.measure(link, Effort::THOROUGH, &deadline_in(MEASURING_TIMEOUT))
        };
        let reading = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, receive).map(|_| send())
        });
        let failed = Link { from, to, bytes_per_second: 0.0, round_trip_us: 0.0, error: None };
        Ok(match reading.map_err(Error::system("start a thread"))? {
            Ok(LinkSpeed { bytes_per_second, round_trip, .. }) => {
                Link { bytes_per_second, round_trip_us: 1e6 * round_trip.as_secs_f64(), ..failed }
            }
            Err(cause) => Link { error: Some(format!("{}: {cause}", addresses[to])), ..failed },
        })
    }
}

/// Returns a function that fails once `limit` has passed. Given to a blocking call as its
/// `keep_waiting`, it acts as a timeout.
fn deadline_in(limit: Duration) -> impl Fn() -> io::Result<()> {
    give_up_after(limit, io::ErrorKind::TimedOut)
}
