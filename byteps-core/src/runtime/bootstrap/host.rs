//! The part of start-up inside one host: describing it, finding its other ranks, and sharing
//! memory.

use std::io;

use rustix::thread::CpuSet;

use super::Bootstrap;
use crate::config::Config;
use crate::membership::join::cores_among;
use crate::net::authenticate;
use crate::net::peer_socket::PeerSocket;
use crate::net::rdma::LocalProcess;
use crate::plan::MemberId;
use crate::shm::ring_size::RingSize;
use crate::shm::segment::HostMemory;
use crate::sys::cache;
use crate::sys::sockets::{self, Socket};
use crate::wire::control::{PeerInfo, Welcome};
use crate::wire::fault::Fault;

/// Describes this process to the other members. The fields that depend on how it reaches the
/// coordinator, and those for elections, are filled in later.
pub(crate) fn own_info(config: &Config, rank: Option<usize>) -> io::Result<PeerInfo> {
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    Ok(PeerInfo {
        rank,
        node: 0,
        vote_log: None,
        hostname,
        pid: std::process::id(),
        host_id: config.host_id.clone(),
        // The boot id tells machines apart. If it cannot be read, `find_leader` only has to try the
        // Unix sockets of more members to see which share this host.
        machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        processors: (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .map(|cpu| cpu as u16)
            .collect(),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        lanes: config.lanes,
        encrypts: config.encrypts,
        uses_rdma: config.rdma.is_on,
        local_socket: sockets::random()?,
        runs_coordinator: false,
        coordinator_ip: None,
    })
}

/// Says which of its machine's processes the member `me` is, given what all members have told of themselves.
pub(super) fn local_process<'a>(
    config: &Config,
    infos: &'a [PeerInfo],
    me: MemberId,
) -> LocalProcess<'a> {
    let own = &infos[me];
    let earlier = infos[..me].iter().filter(|other| other.machine == own.machine).count();
    let local_rank = config.launch.local_rank.filter(|_| own.rank.is_some());
    LocalProcess {
        index: local_rank.unwrap_or(earlier),
        is_rank: own.rank.is_some(),
        processors: &own.processors,
    }
}

/// Finds the lowest member on this host, which may be this member itself, by trying the lower
/// members' Unix sockets. Equal host names would prove nothing: containers on one machine may be
/// apart, and machines may share a name.
pub(super) fn find_leader(welcome: &Welcome) -> MemberId {
    let own = &welcome.infos[welcome.member];
    let is_neighbour = |other: &PeerInfo| {
        other.machine == own.machine
            && other.host_id == own.host_id
            && sockets::connect_local(other.local_socket).is_ok()
    };
    welcome.infos[..welcome.member].iter().position(is_neighbour).unwrap_or(welcome.member)
}

impl Bootstrap {
    /// Maps the memory that the ranks of `host` share. The first of them, the leader, creates it,
    /// and passes its descriptors to the others over its Unix `listener`.
    pub(super) fn share_memory(
        &self,
        host: &[MemberId],
        listener: &Socket,
    ) -> Result<HostMemory, Fault> {
        let (me, leader) = (self.welcome.member, host[0]);
        let keep_waiting = || self.client.keep_waiting();
        let activity = "passing shared memory";
        let descriptors = if me == leader {
            let cores = cores_among(me, &self.welcome.infos, host);
            let threads = match self.config.threads {
                // Even that one thread may have no core to itself.
                Some(1) => cores.min(1),
                threads => threads.unwrap_or(cores),
            };
            let ring_size = RingSize::choose(host.len(), threads, cache::second_level_bytes());
            let descriptors = HostMemory::create(host.len(), ring_size)
                .map_err(Fault::system("create shared memory"))?;
            let handshakes =
                self.handshakes(Some(listener), host[1..].to_vec(), &[], &keep_waiting);
            let followers = authenticate::all_peers(handshakes, |failure| failure.cause);
            for (rank, socket) in
                followers.map_err(Fault::system("accept the ranks of its host"))?
            {
                sockets::send_descriptors(&socket, &descriptors, &keep_waiting)
                    .map_err(Fault::unreachable(rank, activity))?;
            }
            descriptors
        } else {
            let receive = || -> io::Result<_> {
                let name = self.welcome.infos[leader].local_socket;
                let outgoing = [(me, PeerSocket::new(sockets::connect_local(name)?))];
                let handshakes = self.handshakes(None, Vec::new(), &outgoing, &keep_waiting);
                authenticate::all_peers(handshakes, |failure| failure.cause)?;
                let [(_, socket)] = &outgoing;
                (0..HostMemory::descriptors(host.len()))
                    .map(|_| sockets::receive_descriptor(socket, &keep_waiting))
                    .collect()
            };
            receive().map_err(Fault::unreachable(leader, activity))?
        };
        HostMemory::open(descriptors, host.partition_point(|&rank| rank < me))
            .map_err(Fault::system("map shared memory"))
    }
}
