//! How members reach other hosts: they measure one link, settle on a chunk size and on their lanes,
//! and connect those.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mio::{Poll, Registry};

use super::{Startup, cannot, cannot_reach, out_of_turn, profile};
use crate::engine::Connections;
use crate::net::authenticate::{Failure, Identified};
use crate::net::tcp::Tcp;
use crate::net::{Links, Transport, probe};
use crate::plan::View;
use crate::plan::{LANES_MAX, MemberId, Peer, Roster, chunk_bytes_for};
use crate::shm::segment::PIECE_BYTES;
use crate::sys::sockets;
use crate::sys::sockets::Socket;
use crate::wire::control::{Answer, Link, Notice, Welcome};
use crate::wire::fault::Fault;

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
    /// Within the start-up limit, whose verdict could only say that everyone is waiting.
    pub(super) fn connect_timeout(&self) -> Duration {
        CONNECT_TIMEOUT.min(self.config.startup_timeout / 3)
    }

    /// The first lane's connections are registered with `engine`.
    pub(super) fn link_up(
        &self,
        roster: &Arc<Roster>,
        engine: &Registry,
    ) -> Result<(Link, View, Connections), Fault> {
        let Welcome { member: me, ref profiles, .. } = self.welcome;
        let peers = roster.peers(me);
        let directory = self.listen(&peers)?;
        let link = self.settle_link(roster, &directory)?;
        let lanes_of = |member: MemberId| {
            let suited = || {
                roster.lanes_for(member, profile::own_cores(member, profiles, roster), link.rate)
            };
            let has_peers = roster.worker_hosts.len() > 1 && (member != me || !peers.is_empty());
            let most = if has_peers { LANES_MAX } else { 1 };
            profiles[member].lanes.unwrap_or_else(suited).clamp(1, most)
        };
        let view = View {
            number: 0,
            me,
            roster: roster.clone(),
            lanes: (0..profiles.len()).map(lanes_of).collect(),
            chunk_bytes: link.chunk_bytes,
            min_compress_bytes: self.config.min_compress_bytes,
        };
        let mut by_lane = self.connect_lanes(&view, &peers, directory)?.into_iter();
        let tcp = |sockets, registry: &Registry| -> io::Result<Box<dyn Transport>> {
            Ok(Box::new(Tcp::new(sockets, registry, self.config.heartbeat_timeout)?))
        };
        let set_up = || {
            let first = tcp(by_lane.next().unwrap_or_default(), engine)?;
            let with_poll =
                |sockets| Poll::new().and_then(|poll| Ok((tcp(sockets, poll.registry())?, poll)));
            Ok(Connections { first, further: by_lane.map(with_poll).collect::<io::Result<_>>()? })
        };
        Ok((link, view, set_up().map_err(cannot("set up its sockets"))?))
    }

    /// Waits until some rank must reach owners that are not its peers, and then connects all such
    /// pairs. Most jobs never need these connections, whose number grows with the square of the size.
    pub(super) fn link_all(&self, view: &View) -> Result<Vec<Links>, Fault> {
        let Notice::Links = self.talk.next()? else { return Err(out_of_turn()) };
        let others = view.roster.indirect_peers(view.me);
        let directory = self.listen(&others)?;
        self.connect_lanes(view, &others, directory)
    }

    /// Only a member that expects a call listens, and only until all have called. One that only calls
    /// checks its settings too, so that a mistake does not depend on the rank.
    fn listen(&self, peers: &[MemberId]) -> Result<Directory, Fault> {
        let opened = (!peers.is_empty()).then(|| self.data_listener.open()).transpose()?;
        let (address, listener) =
            opened.filter(|_| peers.iter().any(|&peer| peer > self.welcome.member)).unzip();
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
                for (_, socket) in self.join_up(directory, vec![other], &[])?.0 {
                    link.rate = probe::measure(&socket, probe::BRIEF, silence_max, &keep_waiting)
                        .map_err(cannot_reach(other, place))?
                        .rate;
                    link.chunk_bytes = chunk_bytes_for(link.rate, roster.owner_hosts());
                }
            }
            Some(other) if me == other => {
                for (_, socket) in self.join_up(directory, Vec::new(), &[(0, me)])?.1 {
                    probe::answer(&socket, silence_max, &keep_waiting)
                        .map_err(cannot_reach(0, place))?;
                }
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
        View { me, lanes, .. }: &View,
        peers: &[MemberId],
        directory: Directory,
    ) -> Result<Vec<Links>, Fault> {
        let mut by_lane: Vec<_> = (0..lanes[*me]).map(|_| Vec::new()).collect();
        let (mut callers, mut called, mut calls) = (HashMap::new(), Vec::new(), Vec::new());
        for own in (0..lanes[*me]).map(|lane| Peer { member: *me, lane }) {
            for peer in own.meets(peers, lanes) {
                if peer.member < *me {
                    called.push((own.lane, peer));
                    calls.push((peer.member, caller_id(own, peer.lane)));
                } else {
                    callers.insert(caller_id(peer, own.lane), (own.lane, peer));
                }
            }
        }
        let (accepted, made) =
            self.join_up(&directory, callers.keys().copied().collect(), &calls)?;
        let made = called.into_iter().zip(made.into_iter().map(|(_, socket)| socket));
        for ((lane, peer), socket) in
            made.chain(accepted.into_iter().map(|(id, socket)| (callers[&id], socket)))
        {
            by_lane[lane].push((peer, socket));
        }
        Ok(by_lane)
    }

    /// Accepts the `callers`, and calls some members, each under an id. Returns the sockets of both.
    fn join_up(
        &self,
        directory: &Directory,
        callers: Vec<usize>,
        calls: &[(MemberId, usize)],
    ) -> Result<(Identified, Identified), Fault> {
        let failure = |peer: MemberId| {
            let address = directory.addresses[peer].map(|address| address.to_string());
            cannot_reach(peer, format!("connecting to {}", address.unwrap_or_default()))
        };
        let call = |&(peer, id): &(MemberId, usize)| {
            let address = directory.addresses[peer].ok_or_else(out_of_turn)?;
            let socket =
                sockets::connect_tcp(address, self.connect_timeout(), &|| self.talk.keep_waiting());
            socket.map(|socket| (id, socket)).map_err(failure(peer))
        };
        let mut made = Vec::new();
        for one in calls {
            made.push(call(one).map_err(|fault| self.talk.report(fault))?);
        }
        let callers = directory.listener.as_ref().map(|listener| (listener, callers));
        let accepted = self.meet(callers, &made, |(at, cause): Failure| {
            self.talk.report(match at {
                Some(at) => failure(calls[at].0)(cause),
                None => cannot("accept its peers")(cause),
            })
        })?;
        Ok((accepted, made))
    }
}
