//! What a rank knows of one key: its shelf, and its operations that may still be under way.

use std::collections::VecDeque;
use std::sync::Arc;

use super::key::StoreKey;
use super::local_sum::{Summand, sum_whole};
use super::operands::Given;
use super::pull::{Pull, Rounds, Unheard};
use crate::plan::Action;
use crate::runtime::Residuals;
use crate::store_client::staleness::Clock;
use crate::store_client::stored_tensor::StoredTensor;
use crate::store_client::{PendingRequest, RequestBuffers, StoreRequest};
use crate::tensor::values::OwnedValues;
use crate::{Error, ErrorKind, Op, Result, lock};

/// How many asynchronous pushes of one key may be under way, each with its copy of the value.
const PUSHES_MAX: usize = 16;

pub(super) struct Entry {
    pub key: StoreKey,
    pub stored_tensor: StoredTensor,
    pub clock: Option<Clock>,
    /// `None` on an asynchronous store; else how many push in each round.
    workers: Option<usize>,
    /// Whether all ranks are known to have initialised it.
    pub is_settled: bool,
    /// How many this rank has made.
    pub pushes: u64,
    /// The newest operation in the background. When it has ended, so have the others.
    pub last: Option<Arc<PendingRequest>>,
    /// Whether that ends with the value that a pull would get.
    is_last_current: bool,
    /// Pushes whose outcome has not been looked at, oldest first.
    unchecked: VecDeque<Arc<PendingRequest>>,
    /// One whose round was skipped, which the caller has yet to hear.
    skipped: Option<Arc<PendingRequest>>,
    unheard: Unheard,
}

impl Entry {
    pub fn new(
        key: StoreKey,
        (stored_tensor, init): (StoredTensor, PendingRequest),
        clock: Option<Clock>,
        workers: Option<usize>,
    ) -> Self {
        Self {
            key,
            stored_tensor,
            clock,
            workers,
            is_settled: false,
            pushes: 0,
            last: Some(init.into()),
            is_last_current: workers.is_some(),
            unchecked: VecDeque::new(),
            skipped: None,
            unheard: Unheard::default(),
        }
    }

    pub fn note(
        &mut self,
        pending_request: impl Into<Arc<PendingRequest>>,
        is_current: bool,
    ) -> Arc<PendingRequest> {
        self.is_last_current = is_current && self.workers.is_some();
        self.last.insert(pending_request.into()).clone()
    }

    /// The value changes, or has changed, by other means than the last errand.
    pub fn forget_value(&mut self) {
        self.is_last_current = false;
        self.last.take_if(|last| last.is_done());
    }

    /// Gives an input error the beginning of its sentence.
    pub fn refusal(&self, call: &str, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::Input => {
                Error::input(format_args!("the {call} of key {} {cause}", self.key))
            }
            _ => cause,
        }
    }

    /// Why no push can be made, if none can. It is the same on all ranks.
    pub fn check_settings(&self) -> Result<()> {
        let (dtype, compression) =
            (self.stored_tensor.layout.dtype, self.stored_tensor.compression);
        if !dtype.is_float() && !compression.is_none() {
            return Err(Error::input(format_args!(
                "is of {dtype}, but the compression {compression} needs floating-point numbers; keep \
                 integers in another store"
            )));
        }
        let objection = match self.stored_tensor.optimizer() {
            Some(optimizer) => optimizer.objection(dtype),
            None => {
                self.workers.is_none().then_some("call set_optimizer first on a dist_async store")
            }
        };
        objection.map_or(Ok(()), |why| Err(Error::input(format_args!("cannot be applied: {why}"))))
    }

    pub fn residuals(&self) -> Option<Residuals<'_>> {
        self.stored_tensor.residuals(if self.workers.is_some() {
            Action::Round
        } else {
            Action::Push
        })
    }

    /// Counts a push that is about to be started, and returns its action.
    pub fn begin_push(&mut self, pulls: bool) -> Result<Action> {
        self.clock.iter().try_for_each(|clock| clock.advance().map(drop))?;
        self.pushes += 1;
        Ok(match self.workers {
            Some(_) => Action::Round,
            None if pulls => Action::PushPull,
            None => Action::Push,
        })
    }

    /// Looks at the pushes that have ended, and lets go of them.
    fn reap(&mut self) -> Result<()> {
        lock(&self.unheard).drain(..).rev().for_each(|push| self.unchecked.push_front(push));
        while let Some(push) = self.unchecked.pop_front_if(|push| push.is_done()) {
            if push.wait()?.contributors() < self.workers.unwrap_or(0) {
                self.skipped = Some(push);
            }
        }
        Ok(())
    }

    /// Memory for the whole value: that of the last errand, if no one needs it any more.
    fn room(&mut self) -> Result<OwnedValues> {
        self.reap()?;
        self.is_last_current = false;
        let spare = self.last.take_if(|last| last.is_done()).and_then(Arc::into_inner);
        let spare = spare.map(PendingRequest::into_values).transpose()?;
        let spare = spare.filter(|spare| spare.layout() == self.stored_tensor.layout);
        spare.map_or_else(|| OwnedValues::zeros(self.stored_tensor.layout), Ok)
    }

    /// Starts a push. Returns its errand if that ends with the value.
    pub fn push(
        &mut self,
        given: Given<'_>,
        pulls: bool,
        priority: i32,
    ) -> Result<Option<Arc<PendingRequest>>> {
        let has_rows = given.has_rows;
        let pushed = self.try_push(given, pulls, priority);
        pushed.map_err(|cause| self.refuse_push(cause, has_rows))
    }

    fn try_push(
        &mut self,
        given: Given<'_>,
        pulls: bool,
        priority: i32,
    ) -> Result<Option<Arc<PendingRequest>>> {
        self.check_settings()?;
        let (pending_request, brings_value) = match Summand::new(given, self.stored_tensor.layout)?
        {
            Summand::Whole(pieces) => {
                let mut sum = self.room()?;
                let overflow = sum_whole(&pieces, self.stored_tensor.layout.dtype, sum.bytes_mut());
                let overflow = self.stored_tensor.runtime().share_overflow(&overflow)?;
                let action = self.begin_push(pulls)?;
                let order = StoreRequest {
                    overflow,
                    ..self.stored_tensor.order(action, Op::Sum.priority(priority))
                };
                (
                    self.stored_tensor.runtime().send(order, RequestBuffers::Whole(sum))?,
                    action != Action::Push,
                )
            }
            Summand::Rows(rows, sums) => {
                let packets = self.stored_tensor.pack_rows(&rows, &sums)?;
                self.reap()?;
                match self.begin_push(false)? {
                    Action::Round => {
                        (self.stored_tensor.join_round_of_rows(Some(packets), priority)?, false)
                    }
                    _ => (self.stored_tensor.push_rows(packets, priority)?, false),
                }
            }
        };
        let pending_request = self.note(pending_request, brings_value);
        self.unchecked.push_back(pending_request.clone());
        Ok(brings_value.then_some(pending_request))
    }

    /// The other ranks count on this push, so it takes its place in the round with no data. The
    /// owners then skip the round, and every rank hears of it.
    pub fn refuse_push(&mut self, cause: Error, has_rows: bool) -> Error {
        if self.workers.is_none() || cause.kind() != ErrorKind::Input {
            return self.refusal("push", cause);
        }
        self.pushes += 1;
        let stand_in = match has_rows {
            true => self.stored_tensor.join_round_of_rows(None, 0),
            false => self.room().and_then(|room| {
                self.stored_tensor.send(Action::Round, Op::Sum.without_data(), room)
            }),
        };
        stand_in
            .map(|pending_request| self.note(pending_request, false))
            .err()
            .unwrap_or(self.refusal("push", cause))
    }

    /// An asynchronous push that the caller should wait for, so that copies do not pile up.
    pub fn overdue_push(&self) -> Option<Arc<PendingRequest>> {
        let overdue =
            self.unchecked.len().checked_sub(PUSHES_MAX + 1).filter(|_| self.workers.is_none());
        overdue.map(|at| self.unchecked[at].clone())
    }

    /// The pushes that the caller has yet to hear about.
    pub fn take_rounds(&mut self) -> Result<Rounds> {
        self.reap()?;
        let (key, workers) = (self.key.clone(), self.workers.unwrap_or(0));
        let count = if workers > 0 { self.unchecked.len() } else { 0 };
        let pushes = self.skipped.take().into_iter().chain(self.unchecked.drain(..count)).collect();
        Ok(Rounds { key, workers, pushes, is_heard: false.into(), unheard: self.unheard.clone() })
    }

    /// `pushed` is what `push` has just returned, if anything.
    pub fn pull(&mut self, pushed: Option<Arc<PendingRequest>>, priority: i32) -> Result<Pull> {
        let pending_request =
            match pushed.or_else(|| self.last.clone().filter(|_| self.is_last_current)) {
                Some(pending_request) => pending_request,
                None => {
                    let room = self.room()?;
                    let pending_request =
                        self.stored_tensor.send(Action::Pull, Op::Sum.priority(priority), room)?;
                    self.note(pending_request, true)
                }
            };
        let rounds = self.take_rounds()?;
        Ok(Pull::whole(
            self.stored_tensor.runtime(),
            pending_request,
            self.stored_tensor.layout,
            rounds,
        ))
    }
}
