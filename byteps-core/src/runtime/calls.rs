//! The operations.

use std::sync::Arc;

use super::handle::Runtime;
use super::op::{Coding, Outcome, Reduction};
use super::pending::{CallState, Pending, wait};
use crate::compute::kernels::Weighting;
use crate::engine::{Completer, Completion, NameEntry, Submission};
use crate::error::{Error, MEMORY_ADVICE, Result};
use crate::lock;
use crate::plan::{NAME_BYTES_MAX, Rule, Signature, TENSOR_BYTES_MAX};
use crate::tensor::Element;
use crate::tensor::memory::{Memory, Tensor};

/// An operation whose arguments have been checked, without its tensor.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    name: &'a str,
    rule: Rule,
    pub weighting: Weighting,
    pub priority: i32,
    coding: Coding,
}

impl<'a> Call<'a> {
    const BARRIER: Self = Self {
        name: "",
        rule: Rule::Barrier,
        weighting: Weighting { weight: 0.0, contributors: 0, weighted: false },
        priority: 0,
        coding: Coding::NONE,
    };

    /// A copy, which always has one contributor.
    pub fn named(name: &'a str, rule: Rule) -> Result<Self> {
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            let len = name.len();
            return Err(Error::input(format_args!(
                "a tensor's name must have from 1 to {NAME_BYTES_MAX} bytes, but has {len}"
            )));
        }
        Ok(Self {
            name,
            rule,
            weighting: Weighting { contributors: 1, ..Weighting::default() },
            ..Self::BARRIER
        })
    }

    pub fn push_pull(name: &'a str, op: Reduction) -> Result<Self> {
        let (weighting, priority, coding) = (op.weighting(name)?, op.priority, op.coding);
        Ok(Self { weighting, priority, coding, ..Self::named(name, op.rule())? })
    }

    pub fn broadcast(name: &'a str, root: usize, size: usize) -> Result<Self> {
        if root >= size {
            return Err(Error::input(format_args!(
                "the root of {name:?} is {root}, but the job's ranks are 0 to {}",
                size - 1
            )));
        }
        Self::named(name, Rule::Broadcast { root: root as u32 })
    }
}

impl Runtime {
    /// Replaces `tensor` with the combination of all ranks' tensors of this name. Every rank gets
    /// the same bits, and so does every run.
    ///
    /// ```
    /// use byteps_core::{Op, Runtime};
    ///
    /// let means = Runtime::threads(2, |bps| {
    ///     let (mut loss, samples) = [(1.0_f32, 30.0), (5.0, 10.0)][bps.rank()];
    ///     bps.push_pull("loss", &mut loss, Op::Average.weight(samples)).map(|_| loss)
    /// })?;
    /// assert_eq!(means, [Ok(2.0), Ok(2.0)]);
    /// # Ok::<(), byteps_core::Error>(())
    /// ```
    #[doc(alias = "all_reduce", alias = "allreduce")]
    pub fn push_pull(
        &self,
        name: &str,
        tensor: &mut (impl Tensor + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<Outcome> {
        self.run(Call::push_pull(name, op.into())?, tensor.memory())
    }

    /// Replaces `tensor` with the bits of the one on rank `root`.
    pub fn broadcast(
        &self,
        name: &str,
        tensor: &mut (impl Tensor + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Call::broadcast(name, root, self.size())?, tensor.memory()).map(drop)
    }

    /// Returns all ranks' pieces end to end, in order of rank. They must have the same length.
    pub fn all_gather<T: Element>(&self, name: &str, piece: &[T]) -> Result<Vec<T>> {
        let mut all = self.room_for_all(name, piece)?;
        self.all_gather_in_place(name, &mut all).map(|()| all)
    }

    /// An [`all_gather`](Self::all_gather) for any tensor, such as one on a GPU. `all` has one equal
    /// piece per rank; this rank's is read, and the others are written.
    pub fn all_gather_in_place(&self, name: &str, all: &mut (impl Tensor + ?Sized)) -> Result<()> {
        self.run(Call::named(name, Rule::Gather)?, all.memory()).map(drop)
    }

    /// Returns when every rank has called it. It does not wait for other operations.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::BARRIER, Ok(Memory::host::<u8>(&mut []))).map(drop)
    }

    /// Starts a [`push_pull`](Self::push_pull), which goes on in the background and gives the
    /// tensor back at its end.
    #[doc(alias = "all_reduce_async", alias = "allreduce_async")]
    pub fn push_pull_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        op: impl Into<Reduction>,
    ) -> Result<Pending<B>> {
        self.spawn(Call::push_pull(name, op.into()), tensor, B::memory)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn broadcast_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        root: usize,
    ) -> Result<Pending<B>> {
        self.spawn(Call::broadcast(name, root, self.size()), tensor, B::memory)
    }

    /// Starts an [`all_gather`](Self::all_gather).
    pub fn all_gather_async<T: Element>(&self, name: &str, piece: &[T]) -> Result<Pending<Vec<T>>> {
        self.all_gather_in_place_async(name, self.room_for_all(name, piece)?)
    }

    /// Starts an [`all_gather_in_place`](Self::all_gather_in_place).
    pub fn all_gather_in_place_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        all: B,
    ) -> Result<Pending<B>> {
        self.spawn(Call::named(name, Rule::Gather), all, B::memory)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Result<Pending<()>> {
        self.spawn(Ok(Call::BARRIER), (), |()| Ok(Memory::host::<u8>(&mut [])))
    }

    /// The result of a gather, with this rank's piece in place.
    fn room_for_all<T: Element>(&self, name: &str, piece: &[T]) -> Result<Vec<T>> {
        let len = piece.len().saturating_mul(self.size());
        let too_large = |()| {
            Error::input(format_args!(
                "no memory for the {len} elements of {name:?}; {MEMORY_ADVICE}"
            ))
        };
        let mut all = bytemuck::try_zeroed_vec(len).map_err(too_large)?;
        all[self.rank() * piece.len()..][..piece.len()].copy_from_slice(piece);
        Ok(all)
    }

    /// Whoever submits the result must keep the tensor borrowed until its ticket is done.
    pub(crate) fn prepare(&self, call: Call<'_>, memory: Result<Memory<'_>>) -> Result<Submission> {
        self.prepare_as(self.name_entry(call.name)?, call, memory)
    }

    fn prepare_as(
        &self,
        name_entry: Arc<NameEntry>,
        call: Call<'_>,
        memory: Result<Memory<'_>>,
    ) -> Result<Submission> {
        let (Call { name, rule, weighting, priority, coding }, memory) =
            (call, memory.map_err(|e| self.escalate(e))?);
        let (bytes, dtype) = (memory.bytes(), memory.dtype);
        if bytes as u64 > TENSOR_BYTES_MAX {
            return Err(Error::input(format_args!("{name:?} is larger than the limit of 1 TiB")));
        }
        let pieces = if rule == Rule::Gather { self.size() } else { 1 };
        if !bytes.is_multiple_of(pieces * dtype.size()) {
            let len = bytes / dtype.size();
            return Err(Error::input(format_args!(
                "{name:?} has {len} elements, which are not {pieces} equal pieces"
            )));
        }
        let signature = Signature::new((bytes / pieces) as u64, dtype, rule);
        let mut submission = Submission {
            name_entry,
            signature,
            source: memory.host.into(),
            destination: memory.host,
            device: memory.device,
            weighting,
            priority,
            extras: None,
            compressor: None,
            completer: Completer::NOBODY,
        };
        self.compress(&mut submission, coding)?;
        Ok(submission)
    }

    fn run(&self, call: Call<'_>, memory: Result<Memory<'_>>) -> Result<Outcome> {
        self.submit_and_wait(self.prepare(call, memory)?)
    }

    /// Submits, and returns when the operation has ended.
    pub(super) fn submit_and_wait(&self, mut submission: Submission) -> Result<Outcome> {
        let completion = Completion::default();
        // SAFETY: `submit` drops the stub if it fails, and otherwise `wait` outlasts the operation.
        submission.completer = unsafe { Completer::lend(&completion) };
        wait(self.submit([submission], true)?, &completion)
    }

    /// Starts an asynchronous call. If that fails, the error carries the tensor.
    fn spawn<B: Send + 'static>(
        &self,
        call: Result<Call<'_>>,
        tensor: B,
        memory_of: fn(&mut B) -> Result<Memory<'_>>,
    ) -> Result<Pending<B>> {
        let (name_entry, call) = match call.and_then(|call| Ok((self.name_entry(call.name)?, call)))
        {
            Ok(checked) => checked,
            Err(error) => return Err(error.returning(tensor)),
        };
        let home = CallState::find(&name_entry);
        let mut at_home = lock(&home.tensor);
        let memory = memory_of(at_home.insert(tensor));
        // In a job of one the tensor already is the result, so there is nothing to order.
        let is_in_stream =
            self.size() > 1 && memory.as_ref().is_ok_and(|memory| memory.is_in_stream);
        let prepared = self.prepare_as(name_entry.clone(), call, memory);
        drop(at_home);
        let give_back = |error| home.return_tensor(error);
        let mut submission = prepared.map_err(give_back)?;
        submission.completer = Completer::Kept(home.clone());

        let signature = submission.signature;
        let must_wait = is_in_stream && !self.hold_stream(&mut submission).map_err(give_back)?;
        let progress = self.submit([submission], must_wait).map_err(give_back)?.cloned();
        let pending = Pending {
            progress,
            name_entry,
            home,
            leave: CallState::leave,
            return_tensor: CallState::return_tensor,
        };
        if must_wait {
            if pending.join().is_err() {
                return Err(pending.wait().err().unwrap_or_else(Error::shut_down));
            }
            *lock(&pending.name_entry.warmed_up) = Some(signature);
        }
        Ok(pending)
    }

    /// Returns whether the caller's stream now waits for the operation.
    fn hold_stream(&self, submission: &mut Submission) -> Result<bool> {
        match submission.device.as_mut().and_then(|on_device| on_device.fence.as_mut()) {
            Some(fence)
                if *lock(&submission.name_entry.warmed_up) == Some(submission.signature) =>
            {
                fence.hold_stream().map_err(|error| self.escalate(error))
            }
            _ => Ok(false),
        }
    }
}
