//! How members reach other hosts: they measure one link, settle on a chunk size and on their lanes,
//! and connect those.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mio::{Poll, Registry};
use socket2::Socket;

use super::{Startup, cannot, cannot_reach, out_of_turn, profile};
use crate::pipeline::{Connections, Setting};
use crate::plan::{LANES_MAX, MemberId, Peer, Roster, chunk_bytes_for};
use crate::protocol::control::{Answer, Link, Notice, Welcome};
use crate::protocol::fault::Fault;
use crate::transport::shm::PIECE_BYTES;
use crate::transport::tcp::Tcp;
use crate::transport::{Sockets, Transport, probe, rendezvous};

/// A peer is already listening when it is called, so a longer wait means a firewall.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where every member accepts its peers, and this one's own listener.
struct Directory {
    addresses: Vec<Option<SocketAddr>>,
    listener: Option<Socket>,
}

/// What a connection greets with: who calls, and for which lane.
fn caller_id(caller: Peer, called_lane: usize) -> usize {
    (caller.member * LANES_MAX + caller.lane) * LANES_MAX + called_lane
}

impl Startup {
    /// The first lane's connections are registered with `engine`.
    pub(super) fn link_up(
        &self,
        roster: &Arc<Roster>,
        own_address: SocketAddr,
        engine: &Registry,
    ) -> Result<(Link, Setting, Connections), Fault> {
        let Welcome { member: me, ref profiles, .. } = self.welcome;
        let peers = roster.peers(me);
        let directory = self.listen(peers.iter().any(|&peer| peer > me), own_address)?;
        let link = self.settle_link(roster, &directory)?;
        let lanes_of = |member: MemberId| {
            let suited = || {
                roster.lanes_for(member, profile::own_cores(member, profiles, roster), link.rate)
            };
            let has_peers = roster.worker_hosts.len() > 1 && (member != me || !peers.is_empty());
            let most = if has_peers { LANES_MAX } else { 1 };
            profiles[member].lanes.unwrap_or_else(suited).clamp(1, most)
        };
        let (lanes, credit) =
            ((0..profiles.len()).map(lanes_of).collect(), self.config.scheduling_credit);
        let (roster, chunk_bytes) = (roster.clone(), link.chunk_bytes);
        let formulas = self.config.formulas.detached();
        let min_compress_bytes = self.config.min_compress_bytes;
        let setting =
            Setting { me, roster, lanes, chunk_bytes, credit, min_compress_bytes, formulas };
        let mut by_lane = self.connect_lanes(&setting, &peers, directory)?.into_iter();
        let tcp = |sockets, registry: &Registry| -> io::Result<Box<dyn Transport>> {
            Ok(Box::new(Tcp::new(sockets, registry, self.config.heartbeat_timeout)?))
        };
        let set_up = || {
            let first = tcp(by_lane.next().unwrap_or_default(), engine)?;
            let with_poll =
                |sockets| Poll::new().and_then(|poll| Ok((tcp(sockets, poll.registry())?, poll)));
            Ok(Connections { first, further: by_lane.map(with_poll).collect::<io::Result<_>>()? })
        };
        Ok((link, setting, set_up().map_err(cannot("set up its sockets"))?))
    }

    /// Waits until some rank must reach owners that are not its peers, and then connects all such
    /// pairs. Most jobs never need these connections, whose number grows with the square of the size.
    pub(super) fn link_all(
        &self,
        setting: &Setting,
        own_address: SocketAddr,
    ) -> Result<Vec<Sockets>, Fault> {
        let Notice::Links = self.talk.next()? else { return Err(out_of_turn()) };
        let others = setting.roster.indirect_peers(setting.me);
        let directory = self.listen(others.iter().any(|&other| other > setting.me), own_address)?;
        self.connect_lanes(setting, &others, directory)
    }

    /// Only a member that expects a call listens, only until all have called, and only on the
    /// address that reached the coordinator.
    fn listen(&self, is_called: bool, mut own_address: SocketAddr) -> Result<Directory, Fault> {
        own_address.set_port(0);
        let listen =
            || rendezvous::listen_tcp(own_address).and_then(|l| Ok((l.local_addr()?, l.into())));
        let listening = is_called.then(listen).transpose();
        let (address, listener) = listening.map_err(cannot("listen for its peers"))?.unzip();
        let addresses = self.round(Answer::Address(address), |answer| match answer {
            Answer::Address(address) => Some(address),
            _ => None,
        })?;
        Ok(Directory { addresses, listener })
    }

    /// Rank 0 measures the link to its last peer, which is a server if any owns chunks.
    fn settle_link(&self, roster: &Roster, directory: &Directory) -> Result<Link, Fault> {
        let Welcome { member: me, shape, .. } = self.welcome;
        let (keep_waiting, place) = (|| self.talk.keep_waiting(), "measuring the link");
        let silence_max = self.config.heartbeat_timeout;
        let mut link = Link { rate: 0.0, chunk_bytes: PIECE_BYTES };
        match roster.peers(0).into_iter().max() {
            Some(other) if me == 0 => {
                for (_, socket) in self.accept(directory, vec![other])? {
                    link.rate = probe::measure(&socket, silence_max, &keep_waiting)
                        .map_err(cannot_reach(other, place))?;
                    link.chunk_bytes = chunk_bytes_for(link.rate, roster.owner_hosts());
                }
            }
            Some(other) if me == other => {
                let socket = self.call(directory, 0, me)?;
                probe::answer(&socket, silence_max, &keep_waiting)
                    .map_err(cannot_reach(0, place))?;
            }
            _ => {}
        }
        link.chunk_bytes = shape.chunk_bytes.unwrap_or(link.chunk_bytes);
        let links = self.round(Answer::Link(link), |answer| match answer {
            Answer::Link(link) if link.chunk_bytes > 0 => Some(link),
            _ => None,
        })?;
        Ok(links[0])
    }

    /// Calls the lower peers and accepts the higher ones. Returns each lane's sockets.
    fn connect_lanes(
        &self,
        Setting { me, lanes, .. }: &Setting,
        peers: &[MemberId],
        directory: Directory,
    ) -> Result<Vec<Sockets>, Fault> {
        let mut by_lane: Vec<_> = (0..lanes[*me]).map(|_| Vec::new()).collect();
        let mut callers = std::collections::HashMap::new();
        for (lane, sockets) in by_lane.iter_mut().enumerate() {
            let own = Peer { member: *me, lane };
            for peer in own.meets(peers, lanes) {
                if peer.member < *me {
                    sockets.push((
                        peer,
                        self.call(&directory, peer.member, caller_id(own, peer.lane))?,
                    ));
                } else {
                    callers.insert(caller_id(peer, lane), (lane, peer));
                }
            }
        }
        for (id, socket) in self.accept(&directory, callers.keys().copied().collect())? {
            let (lane, peer) = callers[&id];
            by_lane[lane].push((peer, socket));
        }
        Ok(by_lane)
    }

    fn call(&self, directory: &Directory, peer: MemberId, id: usize) -> Result<Socket, Fault> {
        let address = directory.addresses[peer].ok_or_else(out_of_turn)?;
        let call = || {
            self.talk.keep_waiting()?;
            let socket = rendezvous::connect_tcp(address, CONNECT_TIMEOUT)?;
            rendezvous::greet(&socket, self.welcome.secret, id).map(|()| socket)
        };
        call().map_err(cannot_reach(peer, format!("connecting to {address}")))
    }

    fn accept(
        &self,
        directory: &Directory,
        ids: Vec<usize>,
    ) -> Result<Vec<(usize, Socket)>, Fault> {
        let Some(listener) = &directory.listener else { return Ok(Vec::new()) };
        rendezvous::accept(listener, self.welcome.secret, ids, &|| self.talk.keep_waiting())
            .map_err(cannot("accept its peers"))
    }
}
