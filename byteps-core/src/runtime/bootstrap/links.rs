//! The part of start-up between hosts: making the links of a `LinkPlan` on a `Fabric`.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use mio::{Poll, Registry};

use super::Bootstrap;
use crate::engine::Connections;
use crate::membership::join::{LinkPlan, PlannedLink};
use crate::net::fabric::{Effort, HandshakeFailure, PeerHandshakes};
use crate::net::resume::is_refusal;
use crate::net::{Links, NewLink, rdma};
use crate::plan::Probe;
use crate::sys::sockets::KeepWaiting;
use crate::wire::control::LinkAddress;
use crate::wire::fault::Fault;

/// The longest that connecting to a peer may take. The peer is already listening by then, so a
/// longer wait means a firewall.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long one attempt to connect may take in a running job, where a failed attempt is repeated.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(900);

/// The pause before such a repetition.
const ATTEMPT_PAUSE: Duration = Duration::from_millis(50);

impl Bootstrap {
    /// Opens the listener for peers, unless it is open. If it `is_needed`, it stays open for all
    /// later links, and its address is returned.
    pub(super) fn listen(&mut self, is_needed: bool) -> Result<Option<LinkAddress>, Fault> {
        if self.listener.is_none() {
            self.listener = Some(self.fabric.listen(self.route)?).filter(|_| is_needed);
        }
        Ok(self.listener.as_ref().filter(|_| is_needed).map(|(address, _)| address.clone()))
    }

    /// Connects to a peer. In a running job it outlasts an outage, as the links that exist do.
    fn connect(&self, address: &LinkAddress, keep_waiting: KeepWaiting<'_>) -> io::Result<NewLink> {
        if !self.joiner.has_started() {
            return self.fabric.connect(address, self.connect_timeout(), keep_waiting);
        }
        let begun = Instant::now();
        loop {
            let is_last = begun.elapsed() > self.config.heartbeat_timeout;
            match self.fabric.connect(address, ATTEMPT_TIMEOUT, keep_waiting) {
                Err(cause) if !is_last && !is_refusal(&cause) => keep_waiting()?,
                outcome => return outcome,
            }
            std::thread::sleep(ATTEMPT_PAUSE);
        }
    }

    /// How long one attempt to connect to a peer may take. It is well within the start-up timeout,
    /// so that the error names the unreachable peer, and does not just say that everyone is
    /// waiting.
    fn connect_timeout(&self) -> Duration {
        CONNECT_TIMEOUT.min(self.config.startup_timeout / 3)
    }

    /// Builds the `PeerHandshakes` that authenticate a set of links, with this job's secret and
    /// timeouts.
    pub(super) fn handshakes<'a, Listener, Link>(
        &self,
        listener: Option<&'a Listener>,
        expected: Vec<usize>,
        outgoing: &'a [(usize, Link)],
        keep_waiting: KeepWaiting<'a>,
    ) -> PeerHandshakes<'a, Listener, Link> {
        // The handshake's timeout is longer than the heartbeat timeout. A frozen peer is then found
        // by its missing heartbeats, and not reported as a broken link.
        let timeout = self.config.heartbeat_timeout + self.connect_timeout();
        PeerHandshakes { secret: self.secret, listener, expected, outgoing, timeout, keep_waiting }
    }

    /// Makes the one link of `plan`, and measures its speed. Returns that at
    /// the end that accepted the link, and `None` at any other member.
    pub(super) fn measure_link(&self, plan: &LinkPlan) -> Result<Option<Probe>, Fault> {
        let Some((planned, link)) = self.make_links(plan)?.pop() else { return Ok(None) };
        let keep_waiting = || self.client.keep_waiting();
        let probe = if plan.incoming.is_empty() {
            self.fabric.answer_measurement(link, &keep_waiting).map(|()| None)
        } else {
            let measured = self.fabric.measure(link, Effort::BRIEF, &keep_waiting);
            measured.map(|link| Some(Probe { peer: planned.peer.member, link }))
        };
        let unreachable = Fault::unreachable(planned.peer.member, "measuring the link");
        probe.map_err(|cause| rdma::own_fault(&cause).unwrap_or_else(|| unreachable(cause)))
    }

    /// Makes the links of `plan`. Returns the links of each of `lanes` lanes.
    pub(super) fn connect_lanes(&self, plan: &LinkPlan, lanes: usize) -> Result<Vec<Links>, Fault> {
        let mut by_lane: Vec<Links> = (0..lanes).map(|_| Vec::new()).collect();
        for (planned, link) in self.make_links(plan)? {
            by_lane[planned.own_lane].push((planned.peer, Box::new(link)));
        }
        Ok(by_lane)
    }

    /// Gives each lane a transport over its links. The first lane registers its sockets with the
    /// `engine`'s `mio::Poll`, and each further lane gets a `Poll` of its own.
    pub(super) fn open_transports(
        &self,
        by_lane: Vec<Links>,
        engine: &Registry,
    ) -> io::Result<Connections> {
        let open = |links, registry: &Registry| -> io::Result<_> {
            let mut transport = self.fabric.transport(registry)?;
            transport.attach(links)?;
            Ok(transport)
        };
        let mut by_lane = by_lane.into_iter();
        let first = open(by_lane.next().unwrap_or_default(), engine)?;
        let mut further = Vec::new();
        for links in by_lane {
            let poll = Poll::new()?;
            further.push((open(links, poll.registry())?, poll));
        }
        Ok(Connections { first, further })
    }

    /// Connects the outgoing links of `plan`, accepts the incoming ones, and returns both.
    fn make_links(&self, plan: &LinkPlan) -> Result<Vec<(PlannedLink, NewLink)>, Fault> {
        let keep_waiting = || self.client.keep_waiting();
        let report = |HandshakeFailure { outgoing, cause }| {
            self.client.report(match outgoing.map(|index| &plan.outgoing[index]) {
                Some((planned, address)) => {
                    let activity = format!("connecting to {address}");
                    Fault::unreachable(planned.peer.member, &activity)(cause)
                }
                None => Fault::system("accept its peers")(cause),
            })
        };
        let mut outgoing = Vec::new();
        for (index, (planned, address)) in plan.outgoing.iter().enumerate() {
            match self.connect(address, &keep_waiting) {
                Ok(link) => outgoing.push((planned.id, link)),
                Err(cause) => {
                    return Err(report(HandshakeFailure { outgoing: Some(index), cause }));
                }
            }
        }
        let incoming: HashMap<_, _> = plan.incoming.iter().map(|link| (link.id, *link)).collect();
        let expected = incoming.keys().copied().collect();
        let listener = self.listener.as_ref().map(|(_, listener)| listener);
        let handshakes = self.handshakes(listener, expected, &outgoing, &keep_waiting);
        let accepted = self.fabric.accept(handshakes, report)?;

        let connected = plan.outgoing.iter().zip(outgoing);
        let connected = connected.map(|((planned, _), (_, link))| (*planned, link));
        Ok(connected.chain(accepted.into_iter().map(|(id, link)| (incoming[&id], link))).collect())
    }
}
