//! What a rank knows of one `StoreKey`: its stored tensor, and its requests that may still be under
//! way.

use std::collections::VecDeque;
use std::sync::Arc;

use super::device_buffers::DeviceBuffers;
use super::key::StoreKey;
use super::local_sum::{LocalSum, sum_whole};
use super::operands::StoreInputs;
use super::pull::{Pull, ReturnedPushes, UncheckedRounds};
use crate::store_client::{PendingRequest, PushOptions, StalenessClock, StoredTensor, ValueBuffer};
use crate::tensor::values::OwnedValues;
use crate::{Error, ErrorKind, Memory, Op, Result, Tensor, lock};

/// How many asynchronous pushes of one key may be under way, each with its copy of the value.
const PUSHES_MAX: usize = 16;

pub(super) struct KeyState {
    pub key: StoreKey,
    pub tensor: StoredTensor,
    /// Counts this rank's pushes, if the store has a bound on staleness.
    clock: Option<StalenessClock>,
    /// Whether all ranks are known to have initialised the key.
    pub is_confirmed: bool,
    /// How many pushes of this key this rank has made. On a synchronous store, that includes pushes
    /// which were refused for invalid input.
    pub pushes: u64,
    /// The newest of this key's requests that run in the background. When it has ended, so have the
    /// earlier ones.
    pub last: Option<Arc<PendingRequest>>,
    /// Whether `last` ends with the value that a pull would get, so that a pull can reuse it.
    is_last_current: bool,
    /// The pushes that have not been checked for an error or a skipped update, oldest first.
    unchecked: VecDeque<Arc<PendingRequest>>,
    /// A push that the owners did not apply, because another rank's push was refused for invalid
    /// input. The next pull or barrier reports that to the program.
    skipped: Option<Arc<PendingRequest>>,
    returned: ReturnedPushes,
    device_buffers: DeviceBuffers,
}

impl KeyState {
    /// The state of a new key. `init` is the request that creates `tensor`.
    pub fn new(
        key: StoreKey,
        tensor: StoredTensor,
        init: PendingRequest,
        clock: Option<StalenessClock>,
        device_buffers: DeviceBuffers,
    ) -> Self {
        Self {
            key,
            is_last_current: !tensor.is_async(),
            tensor,
            clock,
            is_confirmed: false,
            pushes: 0,
            last: Some(init.into()),
            unchecked: VecDeque::new(),
            skipped: None,
            returned: ReturnedPushes::default(),
            device_buffers,
        }
    }

    /// Records `request` as the key's newest request, and returns it. `brings_value` says whether
    /// its answer is the whole value, which later pulls on a synchronous store then reuse.
    pub fn record_request(
        &mut self,
        request: impl Into<Arc<PendingRequest>>,
        brings_value: bool,
    ) -> Arc<PendingRequest> {
        self.is_last_current = brings_value && !self.tensor.is_async();
        self.last.insert(request.into()).clone()
    }

    /// Whether a pull would reuse the value that the key's last request brings back.
    pub fn has_current_value(&self) -> bool {
        self.is_last_current && self.last.is_some()
    }

    /// Stops pulls from reusing the value that the key's last request brought back. Call it when
    /// something that is not recorded in `last` changes the stored value.
    pub fn invalidate_value(&mut self) {
        self.is_last_current = false;
        self.last.take_if(|last| last.is_done());
    }

    /// Puts "the `call` of key K" before the message of an `Input` error. Other errors stay as they
    /// are.
    pub fn prefix_error(&self, call: &str, cause: Error) -> Error {
        match cause.kind() {
            ErrorKind::Input => {
                Error::input(format_args!("the {call} of key {} {cause}", self.key))
            }
            _ => cause,
        }
    }

    /// Fails if the key cannot be pushed with its optimizer and compression, as when integers are
    /// to be compressed. All ranks get the same result.
    pub fn check_settings(&self) -> Result<()> {
        let dtype = self.tensor.layout.dtype;
        let compression = self.tensor.compression();
        if !dtype.is_float() && !compression.is_none() {
            return Err(Error::input(format_args!(
                "is of {dtype}, but the compression {compression} needs floating-point numbers; keep \
                 integers in another store"
            )));
        }
        let unsupported_reason = match self.tensor.optimizer() {
            Some(optimizer) => optimizer.unsupported_reason(dtype),
            None if self.tensor.is_async() => {
                Some("call set_optimizer first on a dist_async store")
            }
            None => None,
        };
        unsupported_reason
            .map_or(Ok(()), |why| Err(Error::input(format_args!("cannot be applied: {why}"))))
    }

    /// Counts a push that is about to start, and announces it to the owners if the store has a
    /// bound on staleness.
    pub fn count_push(&mut self) -> Result<()> {
        if let Some(clock) = &self.clock {
            clock.advance()?;
        }
        self.pushes += 1;
        Ok(())
    }

    /// Forgets the pushes that have ended. Fails if one of them failed, and keeps in `skipped` the
    /// last one that the owners did not apply.
    fn drop_ended_pushes(&mut self) -> Result<()> {
        for push in lock(&self.returned).drain(..).rev() {
            self.unchecked.push_front(push);
        }
        while let Some(push) = self.unchecked.pop_front_if(|push| push.is_done()) {
            if push.wait()?.contributors() < self.tensor.contributors_needed() {
                self.skipped = Some(push);
            }
        }
        Ok(())
    }

    /// Lets go of the last request, if it has ended. Returns its buffer for the whole value, if that
    /// is on the host and no one needs it any more. A buffer on a device becomes free instead.
    fn release_last(&mut self) -> Result<Option<OwnedValues>> {
        self.drop_ended_pushes()?;
        self.is_last_current = false;
        let spare = self.last.take_if(|last| last.is_done()).and_then(Arc::into_inner);
        let spare = spare.map(PendingRequest::into_values).transpose()?;
        Ok(spare.filter(|spare| spare.layout() == self.tensor.layout))
    }

    /// Returns a buffer on the host for the whole value. It reuses the last request's if it can.
    fn take_buffer(&mut self) -> Result<OwnedValues> {
        self.release_last()?.map_or_else(|| OwnedValues::zeros(self.tensor.layout), Ok)
    }

    /// Copies a value on a device for a push: into one of the key's buffers on that device if it can,
    /// and otherwise to the host.
    fn copy_from_device(&mut self, mut value: Memory<'_>) -> Result<ValueBuffer> {
        let spare = self.release_last()?;
        let copier = self.tensor.runtime().copier();
        if let Some(copy) = self.device_buffers.copy_of(&mut value, copier)? {
            return Ok(ValueBuffer::OnDevice(copy));
        }
        let mut copy = spare.map_or_else(|| OwnedValues::zeros(self.tensor.layout), Ok)?;
        copier.copy(&mut value, &mut copy.memory()?)?;
        Ok(copy.into())
    }

    /// Starts a push, and returns its request if that will bring back the updated value. A
    /// synchronous push of the whole value always does, an asynchronous one only with `pulls`, and
    /// a push of sparse rows never.
    pub fn push(
        &mut self,
        inputs: StoreInputs<'_>,
        pulls: bool,
        priority: i32,
    ) -> Result<Option<Arc<PendingRequest>>> {
        let has_rows = inputs.has_rows;
        let pushed = self.try_push(inputs, pulls, priority);
        pushed.map_err(|cause| self.refuse_push(cause, has_rows))
    }

    fn try_push(
        &mut self,
        inputs: StoreInputs<'_>,
        pulls: bool,
        priority: i32,
    ) -> Result<Option<Arc<PendingRequest>>> {
        self.check_settings()?;
        let sum = LocalSum::new(inputs, self.tensor.layout, self.tensor.runtime().copier())?;
        let brings_value = !matches!(sum, LocalSum::Rows(..)) && (pulls || !self.tensor.is_async());
        let reduction = Op::Sum.priority(priority);
        let request = match sum {
            LocalSum::Whole(values) => {
                let mut sum = self.take_buffer()?;
                let overflow = sum_whole(&values, self.tensor.layout.dtype, sum.bytes_mut());
                let options = self.tensor.options_for_sum(reduction, overflow)?;
                self.push_whole(sum.into(), options, brings_value)?
            }
            LocalSum::OnDevice(value) => {
                let copy = self.copy_from_device(value)?;
                self.push_whole(copy, reduction.into(), brings_value)?
            }
            LocalSum::Rows(rows, sums) => {
                let rows = self.tensor.prepare_rows(&rows, &sums)?;
                self.drop_ended_pushes()?;
                self.count_push()?;
                self.tensor.push_rows(rows, priority)?
            }
        };
        let request = self.record_request(request, brings_value);
        self.unchecked.push_back(request.clone());
        Ok(brings_value.then_some(request))
    }

    fn push_whole(
        &mut self,
        value: ValueBuffer,
        options: PushOptions,
        brings_value: bool,
    ) -> Result<PendingRequest> {
        self.count_push()?;
        if brings_value {
            self.tensor.push_pull(value, options)
        } else {
            self.tensor.push(value, options)
        }
    }

    /// Returns the error for a push that failed with `cause`. On a synchronous store the other
    /// ranks wait for this push, so a push without data takes its place. The owners then skip the
    /// update, and every rank learns of that.
    pub fn refuse_push(&mut self, cause: Error, has_rows: bool) -> Error {
        if !self.tensor.is_async()
            && cause.kind() == ErrorKind::Input
            && let Err(failure) = self.cancel_round(has_rows)
        {
            return failure;
        }
        self.prefix_error("push", cause)
    }

    fn cancel_round(&mut self, has_rows: bool) -> Result<()> {
        self.pushes += 1;
        let request = if has_rows {
            self.tensor.cancel_round_of_rows()?
        } else {
            let buffer = self.take_buffer()?;
            self.tensor.push(buffer, Op::Sum.without_data().into())?
        };
        self.record_request(request, false);
        Ok(())
    }

    /// If more than `PUSHES_MAX` asynchronous pushes are under way, returns the push that the
    /// caller should wait for, so that the pushes' copies of the value do not pile up.
    pub fn push_to_wait_for(&self) -> Option<Arc<PendingRequest>> {
        let at = self.unchecked.len().checked_sub(PUSHES_MAX + 1)?;
        self.tensor.is_async().then(|| self.unchecked[at].clone())
    }

    /// Takes the synchronous pushes that the owners have skipped or may yet skip, so that a pull or
    /// a barrier can report that to the program.
    pub fn take_rounds(&mut self) -> Result<UncheckedRounds> {
        self.drop_ended_pushes()?;
        let mut pushes = Vec::from_iter(self.skipped.take());
        if !self.tensor.is_async() {
            pushes.extend(self.unchecked.drain(..));
        }
        Ok(UncheckedRounds {
            key: self.key.clone(),
            contributors_needed: self.tensor.contributors_needed(),
            pushes,
            is_reported: false.into(),
            returned: self.returned.clone(),
        })
    }

    /// Starts a pull. On a synchronous store, if the key's last request brings back the current
    /// value, the pull reuses that request. It always reuses `pushed`, a push that the caller has
    /// just started and that brings back the value.
    pub fn pull(&mut self, pushed: Option<Arc<PendingRequest>>, priority: i32) -> Result<Pull> {
        let request = match pushed.or_else(|| self.last.clone().filter(|_| self.is_last_current)) {
            Some(request) => request,
            None => {
                let buffer = self.take_buffer()?;
                let request = self.tensor.pull_into(buffer, priority)?;
                self.record_request(request, true)
            }
        };
        let rounds = self.take_rounds()?;
        Ok(Pull::whole(self.tensor.runtime(), request, self.tensor.layout, rounds))
    }
}
