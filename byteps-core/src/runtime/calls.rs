//! The operations.

use std::sync::Arc;

use super::handle::Runtime;
use super::op::{Coding, Outcome, Reduction};
use super::pending::{Home, Pending, wait};
use crate::compute::kernels::Share;
use crate::engine::{Label, Stub, Submission, Ticket};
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
    pub share: Share,
    pub priority: i32,
    coding: Coding,
}

impl<'a> Call<'a> {
    const BARRIER: Self = Self {
        name: "",
        rule: Rule::Barrier,
        share: Share { weight: 0.0, contributors: 0, weighted: false },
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
            share: Share { contributors: 1, ..Share::default() },
            ..Self::BARRIER
        })
    }

    pub fn push_pull(name: &'a str, op: Reduction) -> Result<Self> {
        let (share, priority, coding) = (op.share(name)?, op.priority, op.coding);
        Ok(Self { share, priority, coding, ..Self::named(name, op.rule())? })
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
    pub fn push_pull_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        op: impl Into<Reduction>,
    ) -> Result<Pending<B>> {
        self.spawn(Call::push_pull(name, op.into())?, tensor, B::memory)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn broadcast_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        root: usize,
    ) -> Result<Pending<B>> {
        self.spawn(Call::broadcast(name, root, self.size())?, tensor, B::memory)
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
        self.spawn(Call::named(name, Rule::Gather)?, all, B::memory)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Result<Pending<()>> {
        self.spawn(Call::BARRIER, (), |()| Ok(Memory::host::<u8>(&mut [])))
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
        self.prepare_as(self.label(call.name)?, call, memory)
    }

    fn prepare_as(
        &self,
        label: Arc<Label>,
        call: Call<'_>,
        memory: Result<Memory<'_>>,
    ) -> Result<Submission> {
        let (Call { name, rule, share, priority, coding }, memory) =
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
        let (data, device) = (memory.host, memory.device);
        let (extras, coder, ticket) = Default::default();
        let mut submission =
            Submission { label, signature, data, device, share, priority, extras, coder, ticket };
        self.compress(&mut submission, coding)?;
        Ok(submission)
    }

    fn run(&self, call: Call<'_>, memory: Result<Memory<'_>>) -> Result<Outcome> {
        self.see_through(self.prepare(call, memory)?)
    }

    /// Submits, and returns when the operation has ended.
    pub(super) fn see_through(&self, mut submission: Submission) -> Result<Outcome> {
        let ticket = Ticket::default();
        // SAFETY: `submit` drops the stub if it fails, and otherwise `wait` outlasts the operation.
        submission.ticket = Some(unsafe { Stub::lend(&ticket) });
        wait(self.submit([submission], true)?, &ticket)
    }

    fn spawn<B: Send + 'static>(
        &self,
        call: Call<'_>,
        tensor: B,
        memory_of: fn(&mut B) -> Result<Memory<'_>>,
    ) -> Result<Pending<B>> {
        let label = self.label(call.name)?;
        let home = Home::find(&label);
        let mut at_home = lock(&home.tensor);
        let memory = memory_of(at_home.insert(tensor));
        // In a job of one the tensor already is the result, so there is nothing to order.
        let is_in_stream =
            self.size() > 1 && memory.as_ref().is_ok_and(|memory| memory.is_in_stream);
        let mut submission = self.prepare_as(label.clone(), call, memory)?;
        drop(at_home);
        submission.ticket = Some(Stub::Kept(home.clone()));

        let signature = submission.signature;
        let must_wait = is_in_stream && !self.hold_stream(&mut submission)?;
        let seat = self.submit([submission], must_wait)?;
        if must_wait {
            wait(seat, &home.ticket)?;
            *lock(&label.rehearsed) = Some(signature);
        }
        Ok(Pending { seat: seat.cloned(), label, home, leave: Home::leave })
    }

    /// Returns whether the caller's stream now waits for the operation.
    fn hold_stream(&self, submission: &mut Submission) -> Result<bool> {
        match submission.device.as_mut().and_then(|on_device| on_device.fence.as_mut()) {
            Some(fence) if *lock(&submission.label.rehearsed) == Some(submission.signature) => {
                fence.hold_stream().map_err(|error| self.escalate(error))
            }
            _ => Ok(false),
        }
    }
}
