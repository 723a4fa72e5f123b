//! The operations.

use std::sync::{Arc, Mutex};

use super::handle::Runtime;
use super::op::{Outcome, Reduction};
use super::pending::Pending;
use crate::error::{Error, Result};
use crate::kernels::Share;
use crate::lock;
use crate::pipeline::Submission;
use crate::plan::{Rule, Signature, TENSOR_BYTES_MAX};
use crate::tensor::{DType, Element, Span, Tensor};

const NAME_BYTES_MAX: usize = 4096;

/// An operation whose arguments have been checked, without its tensor.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    name: &'a str,
    rule: Rule,
    share: Share,
    priority: i32,
}

impl<'a> Call<'a> {
    const BARRIER: Self = Self {
        name: "",
        rule: Rule::Barrier,
        share: Share { weight: 0.0, contributors: 0, weighted: false },
        priority: 0,
    };

    /// A copy, which always has one contributor.
    fn named(name: &'a str, rule: Rule) -> Result<Self> {
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            let len = name.len();
            return Err(Error::input(format_args!(
                "a tensor's name must have from 1 to {NAME_BYTES_MAX} bytes, but has {len}"
            )));
        }
        Ok(Self { name, rule, share: Share { contributors: 1, ..Share::default() }, priority: 0 })
    }

    pub fn push_pull(name: &'a str, op: Reduction) -> Result<Self> {
        Ok(Self { share: op.share(name)?, priority: op.priority, ..Self::named(name, op.rule())? })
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
        self.run(Call::push_pull(name, op.into())?, tensor.raw_mut())
    }

    /// Replaces `tensor` with the bits of the one on rank `root`.
    pub fn broadcast(
        &self,
        name: &str,
        tensor: &mut (impl Tensor + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Call::broadcast(name, root, self.size())?, tensor.raw_mut()).map(drop)
    }

    /// Returns all ranks' pieces end to end, in order of rank. They must have the same length.
    pub fn all_gather<T: Element>(&self, name: &str, piece: &[T]) -> Result<Vec<T>> {
        let (call, mut all) = (Call::named(name, Rule::Gather)?, self.room_for_all(name, piece)?);
        self.run(call, (T::DTYPE, bytemuck::cast_slice_mut(&mut all)))?;
        Ok(all)
    }

    /// Returns when every rank has called it. It does not wait for other operations.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::BARRIER, (DType::U8, &mut [])).map(drop)
    }

    /// Starts a [`push_pull`](Self::push_pull), which goes on in the background and gives the
    /// tensor back at its end.
    pub fn push_pull_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        op: impl Into<Reduction>,
    ) -> Result<Pending<B>> {
        self.spawn(Call::push_pull(name, op.into())?, tensor, B::raw_mut)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn broadcast_async<B: Tensor + Send + 'static>(
        &self,
        name: &str,
        tensor: B,
        root: usize,
    ) -> Result<Pending<B>> {
        self.spawn(Call::broadcast(name, root, self.size())?, tensor, B::raw_mut)
    }

    /// Starts an [`all_gather`](Self::all_gather).
    pub fn all_gather_async<T: Element>(&self, name: &str, piece: &[T]) -> Result<Pending<Vec<T>>> {
        let (call, all) = (Call::named(name, Rule::Gather)?, self.room_for_all(name, piece)?);
        self.spawn(call, all, |all| (T::DTYPE, bytemuck::cast_slice_mut(all)))
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Result<Pending<()>> {
        self.spawn(Call::BARRIER, (), |()| (DType::U8, &mut []))
    }

    /// The result of a gather, with this rank's piece in place.
    fn room_for_all<T: Element>(&self, name: &str, piece: &[T]) -> Result<Vec<T>> {
        let len = piece.len().saturating_mul(self.size());
        let too_large =
            |()| Error::input(format_args!("no memory for the {len} elements of {name:?}"));
        let mut all = bytemuck::try_zeroed_vec(len).map_err(too_large)?;
        all[self.rank() * piece.len()..][..piece.len()].copy_from_slice(piece);
        Ok(all)
    }

    /// Whoever submits the result must keep `bytes` borrowed until its ticket is done.
    pub(super) fn prepare(
        &self,
        call: Call<'_>,
        (dtype, bytes): (DType, &mut [u8]),
    ) -> Result<Submission> {
        let Call { name, rule, share, priority } = call;
        if bytes.len() as u64 > TENSOR_BYTES_MAX {
            return Err(Error::input(format_args!("{name:?} is larger than the limit of 1 TiB")));
        }
        let pieces = if rule == Rule::Gather { self.size() } else { 1 };
        let signature = Signature { bytes: (bytes.len() / pieces) as u64, dtype, rule };
        let (label, data, ticket) = (self.label(name), Span::of(bytes), Arc::default());
        Ok(Submission { label, signature, data, share, priority, ticket, keeper: None })
    }

    fn run(&self, call: Call<'_>, tensor: (DType, &mut [u8])) -> Result<Outcome> {
        let submission = self.prepare(call, tensor)?;
        let ticket = submission.ticket.clone();
        super::pending::wait(self.submit([submission], true)?, &ticket)
    }

    fn spawn<B: Send + 'static>(
        &self,
        call: Call<'_>,
        tensor: B,
        bytes_of: fn(&mut B) -> (DType, &mut [u8]),
    ) -> Result<Pending<B>> {
        // The tensor goes to the heap first, since its elements may lie in the value itself.
        let home = Arc::new(Mutex::new(None));
        let mut submission = self.prepare(call, bytes_of(lock(&home).insert(tensor)))?;
        submission.keeper = Some(home.clone());
        let ticket = submission.ticket.clone();
        Ok(Pending::new(self.submit([submission], false)?.cloned(), ticket, home))
    }
}
