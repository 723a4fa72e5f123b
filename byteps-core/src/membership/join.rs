//! A member's side of start-up, from its first message to the coordinator (`Hello`) until it has
//! its `View`.
//!
//! Once all members have sent a `Hello`, the coordinator sends each a `Welcome`. Four start-up
//! rounds follow. In each, every member gives an answer, and the coordinator sends all the answers
//! to all members.
//!
//! | round | a member answers with | then every member knows |
//! |---|---|---|
//! | leaders | the lowest member that it can share memory with | the roster |
//! | addresses | where it listens for its peers | where to connect |
//! | links | the speeds of the links that it has measured | the chunk size, the lanes, the owners' shares, and the view |
//! | connected | that it has its links and its engine | that the job runs |
//!
//! Later, two members may need a link that start-up did not make, for a message, a group or a
//! rank's own request on a stored value. The coordinator then tells the lower one to listen, and
//! passes its address to the higher one. A member that waits to accept thus waits only for higher
//! members, and one that connects finds its peer already waiting, so no cycle of waits can form.
//!
//! This module keeps no deadline: the coordinator enforces the start-up timeout.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::plan::{LANES_MAX, LinkSpeed, MemberId, Peer, Probe, Roster, View, chunk_bytes_for};
use crate::wire::control::{
    Hello, LinkAddress, Notice, PeerInfo, Request, RoundAnswer, SharedConfig, VERSION, Welcome,
};
use crate::wire::election::Contact;
use crate::wire::fault::Fault;

/// Makes a member's first message to the coordinator. A server's `config` is left out, since a
/// server takes its settings from the ranks.
pub(crate) fn hello(config: SharedConfig, heartbeat_timeout: Duration, info: PeerInfo) -> Request {
    let config = info.rank.map(|_| config);
    Request::Hello(Box::new(Hello { version: VERSION.into(), config, heartbeat_timeout, info }))
}

/// The I/O that a `Joiner` asks its caller to do.
pub(crate) enum JoinAction {
    /// Send this request to the coordinator.
    Send(Request),
    /// Find the lowest-numbered member that this member can share memory with, and call
    /// `handle_leader`.
    FindLeader(Arc<Welcome>),
    /// Set up shared memory among these ranks, which are all those of this host.
    ShareMemory(Vec<MemberId>),
    /// Listen for peers, and call `handle_listening`. `is_needed` is false if no peer will connect.
    /// In that case, close the listener at once: it is opened only so that a wrong network setting
    /// fails on every rank alike.
    Listen { is_needed: bool },
    /// Measure the network's speed: make the only link of each plan in turn, and time test messages on it.
    /// Then call `handle_measured`. The end that accepts a link sends the messages, and the other end
    /// acknowledges them.
    MeasureLinks(Vec<LinkPlan>),
    /// Make these links, build the engine, and call `handle_connected`.
    Connect(View, LinkPlan),
    /// Start the engine: every member is connected. If the job has a policy for losses, the list
    /// says how each member is reached between views.
    Start(Vec<Contact>),
    /// Add these links to a running job: make them, and give them to the engine.
    ConnectMore(LinkPlan),
}

/// The links that a member is to make. It connects to the peers that have a lower `MemberId`, and
/// accepts the links of those that have a higher one.
#[derive(Default)]
pub(crate) struct LinkPlan {
    pub outgoing: Vec<(PlannedLink, LinkAddress)>,
    pub incoming: Vec<PlannedLink>,
}

/// One link between a lane of this member and a lane of another.
#[derive(Clone, Copy)]
pub(crate) struct PlannedLink {
    pub own_lane: usize,
    pub peer: Peer,
    /// The link's number. The connecting end sends it in the handshake, so that the accepting end
    /// knows which link this is.
    pub id: usize,
}

/// The message that a joining member expects next from the coordinator.
#[derive(Clone, Copy)]
enum Expected {
    Welcome,
    Leaders,
    Addresses,
    Links,
    Connected,
    MoreLinks,
}

/// Takes one member through start-up.
///
/// Once the coordinator has accepted the member's `Hello`, call `handle_notice` with every `Notice`
/// for which `is_for_joiner` is true. Carry out the actions from `poll_action` in the order in
/// which they come.
pub(crate) struct Joiner {
    expected: Expected,
    actions: VecDeque<JoinAction>,
    /// What each member has said about itself, from the coordinator's `Welcome`.
    infos: Vec<PeerInfo>,
    ranks: usize,
    /// The chunk size, if the user has set it.
    fixed_chunk_bytes: Option<usize>,
    /// Where each member listens for its peers, as it has last said.
    addresses: Vec<Option<LinkAddress>>,
    /// The members whose links this one is about to accept in a running job.
    awaited: Vec<MemberId>,
    /// The job's view. It is filled in during start-up, and is complete once the links have been
    /// measured.
    view: View,
}

/// Whether this message from the coordinator is about forming the job or adding links, and so must
/// go to `Joiner::handle_notice`.
pub(crate) fn is_for_joiner(notice: &Notice) -> bool {
    matches!(
        notice,
        Notice::Welcome(_) | Notice::Answers(_) | Notice::Accept(_) | Notice::Connect(..)
    )
}

impl Joiner {
    /// Makes the start-up state of a member that waits for the coordinator's `Welcome`.
    /// `one_host_chunk_bytes` is the default chunk size of a job on one host, which has no network
    /// link whose speed could decide that size.
    pub fn new(one_host_chunk_bytes: usize) -> Self {
        let mut view = View::alone();
        view.chunk_bytes = one_host_chunk_bytes;
        Self {
            expected: Expected::Welcome,
            actions: VecDeque::new(),
            infos: Vec::new(),
            ranks: 0,
            fixed_chunk_bytes: None,
            addresses: Vec::new(),
            awaited: Vec::new(),
            view,
        }
    }

    /// Whether start-up is over, so that any further links are made in a running job.
    pub fn has_started(&self) -> bool {
        matches!(self.expected, Expected::MoreLinks)
    }

    pub fn poll_action(&mut self) -> Option<JoinAction> {
        self.actions.pop_front()
    }

    /// Handles the coordinator's next start-up message. Fails if the message is not the expected
    /// one.
    pub fn handle_notice(&mut self, notice: Notice) -> Result<(), Fault> {
        self.expected = match (self.expected, notice) {
            (Expected::Welcome, Notice::Welcome(welcome)) => {
                self.handle_welcome(welcome)?;
                Expected::Leaders
            }
            (Expected::MoreLinks, Notice::Accept(peers))
                if peers.iter().all(|peer| (self.view.me + 1..self.infos.len()).contains(peer)) =>
            {
                self.awaited = peers;
                self.actions.push_back(JoinAction::Listen { is_needed: true });
                Expected::MoreLinks
            }
            (Expected::MoreLinks, Notice::Connect(peer, address)) if peer < self.view.me => {
                self.addresses[peer] = Some(address);
                self.actions.push_back(JoinAction::ConnectMore(self.plan_links(&[peer])?));
                Expected::MoreLinks
            }
            (_, Notice::Answers(all)) if all.len() == self.infos.len() => self.handle_round(all)?,
            _ => return Err(Fault::out_of_turn()),
        };
        Ok(())
    }

    /// Reports the result of `JoinAction::FindLeader`: the lowest-numbered member that this member
    /// can share memory with.
    pub fn handle_leader(&mut self, leader: MemberId) {
        self.answer(RoundAnswer::Leader(leader));
    }

    /// Reports the result of `JoinAction::Listen`: the listener's address, or `None` if no listener
    /// is needed.
    pub fn handle_listening(&mut self, address: Option<LinkAddress>) {
        let peers = std::mem::take(&mut self.awaited);
        match (self.plan_links(&peers), address) {
            (Ok(plan), Some(address)) if !peers.is_empty() => {
                self.actions.push_back(JoinAction::Send(Request::Listening(peers, address)));
                self.actions.push_back(JoinAction::ConnectMore(plan));
            }
            (_, address) => self.answer(RoundAnswer::Address(address)),
        }
    }

    /// Reports the result of `JoinAction::MeasureLinks`: the links on which this member has sent.
    pub fn handle_measured(&mut self, probes: Vec<Probe>) {
        self.answer(RoundAnswer::Links(probes));
    }

    /// Tells the coordinator that this member has its links and its engine.
    pub fn handle_connected(&mut self, contact: Option<Contact>) {
        let (contact, chunk_bytes) = (contact.map(Box::new), self.view.chunk_bytes);
        self.answer(RoundAnswer::Connected { contact, chunk_bytes });
    }

    fn answer(&mut self, answer: RoundAnswer) {
        self.actions.push_back(JoinAction::Send(Request::Answer(answer)));
    }

    fn handle_welcome(&mut self, welcome: Welcome) -> Result<(), Fault> {
        let config = welcome.config;
        let members = welcome.infos.len();
        if welcome.member >= members || !(1..=members).contains(&config.ranks) {
            return Err(Fault::out_of_turn());
        }
        self.view.me = welcome.member;
        self.view.min_compress_bytes = config.min_compress_bytes;
        self.ranks = config.ranks;
        self.fixed_chunk_bytes = config.chunk_bytes;
        self.infos = welcome.infos.clone();
        self.actions.push_back(JoinAction::FindLeader(Arc::new(welcome)));
        Ok(())
    }

    /// Takes the next step of start-up, given the `answers` that the coordinator has gathered from
    /// all members, such as their addresses. Returns which message is expected next.
    fn handle_round(&mut self, answers: Vec<RoundAnswer>) -> Result<Expected, Fault> {
        let me = self.view.me;
        match self.expected {
            Expected::Leaders => {
                let leaders = read_all(answers, |answer| match answer {
                    RoundAnswer::Leader(leader) => Some(leader),
                    _ => None,
                })?;
                self.view.roster = Arc::new(Roster::new(self.ranks, &leaders));
                let host = self.view.roster.neighbours(me);
                if host.len() > 1 {
                    self.actions.push_back(JoinAction::ShareMemory(host.to_vec()));
                }
                self.listen_for(&self.view.roster.peers(me));
                Ok(Expected::Addresses)
            }
            Expected::Addresses => {
                self.addresses = read_addresses(answers)?;
                self.measure_links()?;
                Ok(Expected::Links)
            }
            Expected::Links => {
                self.adapt_to_links(&read_all(answers, |answer| match answer {
                    RoundAnswer::Links(probes) => Some(probes),
                    _ => None,
                })?);
                let peers = self.view.roster.peers(me);
                self.view.lanes = self.count_lanes(!peers.is_empty());
                let plan = self.plan_links(&peers)?;
                self.actions.push_back(JoinAction::Connect(self.view.clone(), plan));
                Ok(Expected::Connected)
            }
            Expected::Connected => {
                let contacts = read_all(answers, |answer| match answer {
                    RoundAnswer::Connected { contact, .. } => Some(contact),
                    _ => None,
                })?;
                let contacts = contacts.into_iter().flatten().map(|contact| *contact).collect();
                self.actions.push_back(JoinAction::Start(contacts));
                Ok(Expected::MoreLinks)
            }
            Expected::Welcome | Expected::MoreLinks => Err(Fault::out_of_turn()),
        }
    }

    /// Has the caller open a listener if this member has any `peers` to exchange chunks with.
    /// Otherwise it tells the coordinator at once that this member has no address.
    fn listen_for(&mut self, peers: &[MemberId]) {
        if peers.is_empty() {
            self.handle_listening(None);
        } else {
            let is_needed = peers.iter().any(|&peer| peer > self.view.me);
            self.actions.push_back(JoinAction::Listen { is_needed });
        }
    }

    /// Has the caller measure those of the roster's chosen links that end at this member.
    fn measure_links(&mut self) -> Result<(), Fault> {
        let mut links = self.view.roster.links_to_measure();
        // The links of a job that has no way out of its machine are all alike.
        if self.infos.iter().all(|info| info.coordinator_ip.is_none()) {
            links.truncate(1);
        }
        let mut plans = Vec::new();
        for [lower, higher] in links.into_iter().filter(|ends| ends.contains(&self.view.me)) {
            let id = link_id(Peer { member: higher, lane: 0 }, Peer { member: lower, lane: 0 })
                | IS_FOR_MEASURING;
            let link_to = |member| PlannedLink { own_lane: 0, peer: Peer { member, lane: 0 }, id };
            let mut plan = LinkPlan::default();
            if self.view.me == lower {
                plan.incoming.push(link_to(higher));
            } else {
                plan.outgoing.push((link_to(lower), self.address_of(lower)?));
            }
            plans.push(plan);
        }
        self.actions.push_back(JoinAction::MeasureLinks(plans));
        Ok(())
    }

    /// Chooses the owners' shares and the chunk size, given what each member has measured.
    fn adapt_to_links(&mut self, probes: &[Vec<Probe>]) {
        let view = &mut self.view;
        view.link = LinkSpeed::of_job(probes);
        if let Some(rates) = view.roster.unequal_rates(probes) {
            view.roster = Arc::new(view.roster.with_rates(&rates));
        }
        if view.link.bytes_per_second > 0.0 {
            view.chunk_bytes =
                chunk_bytes_for(view.link.bytes_per_second, view.roster.owner_hosts());
        }
        view.chunk_bytes = self.fixed_chunk_bytes.unwrap_or(view.chunk_bytes).max(1);
    }

    /// Returns each member's number of lanes: as many as its user has set, or else as many as suit
    /// its CPU cores and the network's speed. If all ranks are on one host, or for this member if
    /// it has no peers, the number is 1.
    fn count_lanes(&self, has_peers: bool) -> Vec<usize> {
        let roster = &self.view.roster;
        let lanes_of = |member: MemberId| {
            let suited =
                || roster.lanes_for(member, own_cores(member, &self.infos, roster), self.view.link);
            let is_linked = roster.worker_hosts.len() > 1 && (member != self.view.me || has_peers);
            let lanes_max = if is_linked { LANES_MAX } else { 1 };
            self.infos[member].lanes.unwrap_or_else(suited).clamp(1, lanes_max)
        };
        (0..self.infos.len()).map(lanes_of).collect()
    }

    /// Lists the links between this member's lanes and those of its `peers`.
    fn plan_links(&self, peers: &[MemberId]) -> Result<LinkPlan, Fault> {
        let View { me, ref lanes, .. } = self.view;
        let mut plan = LinkPlan::default();
        for own_lane in 0..lanes.get(me).copied().unwrap_or(0) {
            let own = Peer { member: me, lane: own_lane };
            for peer in own.peer_lanes(peers, lanes) {
                if peer.member < me {
                    let link = PlannedLink { own_lane, peer, id: link_id(own, peer) };
                    plan.outgoing.push((link, self.address_of(peer.member)?));
                } else {
                    plan.incoming.push(PlannedLink { own_lane, peer, id: link_id(peer, own) });
                }
            }
        }
        Ok(plan)
    }

    fn address_of(&self, member: MemberId) -> Result<LinkAddress, Fault> {
        self.addresses[member].clone().ok_or_else(Fault::out_of_turn)
    }
}

/// The bit of a link's number that marks a link which is only measured.
const IS_FOR_MEASURING: usize = 1 << 62;

/// Returns a link's number, which names both its ends. The handshake's proofs cover the number, so no one on
/// the path can lead a call to another member than the one that was called.
fn link_id(connecting: Peer, accepting: Peer) -> usize {
    let number = |end: Peer| end.member * LANES_MAX + end.lane;
    number(accepting) << 31 | number(connecting)
}

/// Extracts a value from each member's answer in one all-gather of start-up. Fails if `read`
/// returns `None` for any answer, as it does for the wrong kind of answer.
fn read_all<T>(
    answers: Vec<RoundAnswer>,
    read: fn(RoundAnswer) -> Option<T>,
) -> Result<Vec<T>, Fault> {
    answers.into_iter().map(|answer| read(answer).ok_or_else(Fault::out_of_turn)).collect()
}

fn read_addresses(answers: Vec<RoundAnswer>) -> Result<Vec<Option<LinkAddress>>, Fault> {
    read_all(answers, |answer| match answer {
        RoundAnswer::Address(address) => Some(address),
        _ => None,
    })
}

/// Returns how many CPU cores a member can count on: the number of its cores, divided by the number
/// of members that may run on any of those cores. Servers that own no chunks are not counted.
pub(crate) fn own_cores(member: MemberId, infos: &[PeerInfo], roster: &Roster) -> usize {
    cores_among(member, infos, roster.worker_hosts.iter().chain(&roster.server_hosts).flatten())
}

/// Returns how many CPU cores a member can count on, if only the `busy` members compete for them.
pub(crate) fn cores_among<'a>(
    member: MemberId,
    infos: &[PeerInfo],
    busy: impl IntoIterator<Item = &'a MemberId>,
) -> usize {
    let own = &infos[member];
    let sharers = busy.into_iter().map(|&member| &infos[member]).filter(|other| {
        let is_shared = |cpu| own.processors.binary_search(cpu).is_ok();
        other.machine == own.machine && other.processors.iter().any(is_shared)
    });
    own.cores / sharers.count().max(1)
}
