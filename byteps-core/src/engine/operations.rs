//! A rank's operations, from submission to their end. Those on one name run in program order, one
//! at a time, once the coordinator has given the name its key.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::callbacks::Callback;
use super::operation::{NameId, Operation, Submission};
use crate::compute::kernels::Weighting;
use crate::error::{Error, Result};
use crate::log;
use crate::membership::coordinator::rounds_of;
use crate::plan::{MemberId, Name, Partition, Topology, route, stream_bytes};
use crate::tensor::Span;
use crate::trace::meter::Meter;
use crate::trace::stage::Event::{Ends, Moves};
use crate::trace::stage::Stage;
use crate::trace::timeline::Recorder;
use crate::wire::control::{Declaration, Rounds};
use crate::wire::fault::Fault;

/// The most names in one request to the coordinator, which keeps it far below a message's limit.
const DECLARATIONS_MAX: usize = 4096;

#[derive(Default)]
struct NameState {
    declaration: Option<Declaration>,
    is_used: bool,
    /// The operations of all ranks: how many were submitted, and how many started.
    submitted: u64,
    round: u64,
    /// With those of this rank alone.
    started: u64,
    running: Option<Operation>,
    waiting: VecDeque<Submission>,
}

pub(super) struct Operations {
    rank: usize,
    topology: Topology,
    meter: Arc<Meter>,
    names: Vec<NameState>,
    by_key: FxHashMap<u32, NameId>,
    /// Names to ask the coordinator about, and all those it has not yet answered for.
    to_declare: VecDeque<(Name, u64)>,
    undeclared: VecDeque<NameId>,
    started: VecDeque<NameId>,
    uploads: VecDeque<(NameId, usize)>,
    leaver: Option<(MemberId, Rounds)>,
    unfinished: usize,
    /// Whether none has finished since the rank was idle.
    is_fresh: bool,
    recorder: Option<Recorder>,
    /// What the operations that have ended leave to be run outside the engine.
    pub callbacks: Vec<Callback>,
}

impl Operations {
    pub fn new(
        rank: usize,
        topology: Topology,
        meter: Arc<Meter>,
        recorder: Option<Recorder>,
    ) -> Self {
        Self {
            rank,
            topology,
            meter,
            names: Vec::new(),
            by_key: FxHashMap::default(),
            to_declare: VecDeque::new(),
            undeclared: VecDeque::new(),
            started: VecDeque::new(),
            uploads: VecDeque::new(),
            leaver: None,
            unfinished: 0,
            is_fresh: true,
            recorder,
            callbacks: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    pub fn submit(&mut self, submission: Submission) -> Result<(), Fault> {
        let id = submission.name_entry.id;
        self.names.resize_with(self.names.len().max(id + 1), NameState::default);
        let name = &mut self.names[id];
        if !std::mem::replace(&mut name.is_used, true) {
            let bytes = stream_bytes(submission.signature, self.meter.chunk_bytes);
            self.to_declare.push_back((submission.name_entry.name.clone(), bytes));
            self.undeclared.push_back(id);
        }
        name.submitted += u64::from(!submission.signature.rule.is_one_sided());
        self.unfinished += 1;
        match (name.declaration, &name.running) {
            (Some(declaration), None) => self.start(submission, declaration),
            _ => {
                // Most names never have a second one waiting, and a job may have many names.
                name.waiting.reserve_exact(name.waiting.is_empty().into());
                name.waiting.push_back(submission);
            }
        }
        self.check_against_leaver(id)
    }

    #[inline]
    pub fn poll_declare(&mut self) -> Option<Vec<(Name, u64)>> {
        let count = self.to_declare.len().min(DECLARATIONS_MAX);
        (count > 0).then(|| self.to_declare.drain(..count).collect())
    }

    pub fn handle_declared(&mut self, declarations: Vec<Declaration>) -> Result<(), Fault> {
        for declaration in declarations {
            let Some(id) = self.undeclared.pop_front() else { break };
            self.names[id].declaration = Some(declaration);
            self.by_key.insert(declaration.key, id);
            self.start_next(id);
            self[id].submission.name_entry.position.get_or_init(|| declaration.position);
            self.log_declaration(&self[id]);
            self.check_against_leaver(id)?;
        }
        Ok(())
    }

    fn log_declaration(&self, operation: &Operation) {
        let (name, rank) = (&operation.submission.name_entry.name, self.rank);
        let (key, parts) = (operation.declaration.key, operation.partition.parts());
        log::info!("Declared tensor byteps.{name}, declared key (not PS key): {key} rank={rank}");
        log::debug!(
            "byteps.{name} partitioned to {parts} part(s), total_len={}, key_range=[{}, {}] rank={rank}",
            operation.submission.bytes(),
            operation.key(0).0,
            operation.key(parts - 1).0,
        );
    }

    pub fn handle_left(&mut self, leaver: MemberId, rounds: Rounds) -> Result<(), Fault> {
        self.leaver = Some((leaver, rounds));
        (0..self.names.len()).try_for_each(|id| self.check_against_leaver(id))
    }

    fn check_against_leaver(&self, id: NameId) -> Result<(), Fault> {
        let name = &self.names[id];
        match (&self.leaver, name.declaration) {
            (Some((leaver, rounds)), Some(Declaration { key, .. }))
                if name.submitted > rounds_of(rounds, key) =>
            {
                Err(Fault::Abandoned { declared: key, leaver: *leaver })
            }
            _ => Ok(()),
        }
    }

    /// `None` while some name has no key yet.
    pub fn rounds(&self) -> Option<Rounds> {
        self.undeclared.is_empty().then(|| {
            let rounds = self.by_key.iter().map(|(&key, &id)| (key, self.names[id].submitted));
            let mut rounds: Rounds = rounds.collect();
            rounds.sort_unstable();
            rounds
        })
    }

    fn start_next(&mut self, id: NameId) {
        let name = &mut self.names[id];
        if let (Some(declaration), None) = (name.declaration, &name.running)
            && let Some(submission) = name.waiting.pop_front()
        {
            self.start(submission, declaration);
        }
    }

    /// `submission` is its name's oldest that has not run.
    fn start(&mut self, submission: Submission, declaration: Declaration) {
        let id = submission.name_entry.id;
        let name = &mut self.names[id];
        let (round, uses) = (name.round, name.started);
        name.round += u64::from(!submission.signature.rule.is_one_sided());
        name.started += 1;
        let partition =
            Partition::new(submission.signature, self.meter.chunk_bytes, self.topology.ranks);
        let route = route(&submission.signature, submission.residence(), self.topology);
        let begin = |recorder: &Recorder| {
            recorder.begin(&submission.name_entry.name, declaration.key, uses)
        };
        let trace_handle = self.recorder.as_ref().and_then(begin);
        let packets = submission.packets().len();
        name.running = Some(Operation {
            submission,
            declaration,
            partition,
            route,
            round,
            rank: self.rank,
            is_traced: trace_handle.is_some() || log::enabled!(TRACE),
            trace_handle,
            meter: self.meter.clone(),
            last: self.rank as u32,
            result: Weighting::default(),
            parts_left: if packets > 0 { packets } else { partition.parts() },
            stall: None,
        });
        self.started.push_back(id);
    }

    /// An operation that has yet to enter its first stage.
    pub fn poll_started(&mut self) -> Option<NameId> {
        self.started.pop_front()
    }

    /// The name with this declared key, if an operation on it is under way.
    pub fn running(&self, declared: u32) -> Option<NameId> {
        self.by_key.get(&declared).copied().filter(|&id| self.names[id].running.is_some())
    }

    pub fn running_tensors(&self) -> impl Iterator<Item = Span> {
        self.names.iter().filter_map(|name| Some(name.running.as_ref()?.submission.destination))
    }

    /// Takes a chunk that holds its result on the host, from the last stage that works there.
    pub fn deliver(&mut self, id: NameId, part: usize, from: Stage) {
        if self[id].submission.device.is_some() {
            self[id].trace(part, &[Moves(from, Stage::CopyToDevice)]);
            self.uploads.push_back((id, part));
        } else {
            self[id].trace(part, &[Ends(from)]);
            self.finish_parts(id, 1);
        }
    }

    /// A delivered chunk that has yet to reach its device.
    pub fn poll_upload(&mut self) -> Option<(NameId, usize)> {
        self.uploads.pop_front()
    }

    /// Lets go of every caller's stream.
    pub fn drop_fences(&mut self) {
        for name in &mut self.names {
            let running = name.running.iter_mut().map(|operation| &mut operation.submission);
            let on_devices = running.chain(&mut name.waiting).filter_map(|s| s.device.as_mut());
            on_devices.for_each(|on_device| on_device.fence = None);
        }
    }

    /// No stage may refer to these chunks any more.
    pub fn finish_parts(&mut self, id: NameId, parts: usize) {
        let is_last = |operation: &mut Operation| {
            operation.parts_left -= parts;
            operation.parts_left == 0
        };
        if let Some(Operation { submission, result, last, .. }) =
            self.names[id].running.take_if(is_last)
        {
            self.unfinished -= 1;
            let was_fresh = std::mem::replace(&mut self.is_fresh, self.unfinished == 0);
            let last = was_fresh.then_some(last as usize);
            self.meter.finish(submission.bytes(), last, self.is_idle());
            submission.finish(Ok(result), &mut self.callbacks);
            self.start_next(id);
        }
    }

    /// No stage may refer to any operation any more.
    pub fn fail_all(&mut self, error: &Error) {
        self.recorder.iter().for_each(Recorder::close);
        for name in &mut self.names {
            let running = name.running.take().map(|operation| operation.submission);
            let all = running.into_iter().chain(name.waiting.drain(..));
            all.for_each(|submission| submission.finish(Err(error.clone()), &mut self.callbacks));
        }
        self.unfinished = 0;
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    pub fn all_running(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.names.iter_mut().filter_map(|name| name.running.as_mut())
    }

    /// The operation that must end before the ticket at `address` can be done, or is its own.
    pub fn ahead_of(&self, address: usize) -> Option<&Operation> {
        let has_it = |one: &Submission| one.completer.address() == address;
        self.names.iter().find_map(|name| {
            let running = name.running.as_ref()?;
            (has_it(&running.submission) || name.waiting.iter().any(has_it)).then_some(running)
        })
    }

    /// How many operations of all ranks this one has submitted under each key. `None` while some name
    /// has no key yet.
    pub fn submitted(&self, keys: &[u32]) -> Option<Vec<u64>> {
        let count = |key| self.by_key.get(key).map_or(0, |&id| self.names[id].submitted);
        self.undeclared.is_empty().then(|| keys.iter().map(count).collect())
    }
}

impl Index<NameId> for Operations {
    type Output = Operation;

    fn index(&self, id: NameId) -> &Operation {
        self.names[id].running.as_ref().expect("stages hold only running operations")
    }
}

impl IndexMut<NameId> for Operations {
    fn index_mut(&mut self, id: NameId) -> &mut Operation {
        self.names[id].running.as_mut().expect("stages hold only running operations")
    }
}
