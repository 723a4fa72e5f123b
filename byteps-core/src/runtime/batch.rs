//! `Batch`: many operations on borrowed tensors, submitted together.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use super::calls::CallArgs;
use super::handle::Runtime;
use super::op::{Outcome, Reduction};
use super::pending::wait;
use crate::engine::{Completer, Completion, Submission, complete_jointly};
use crate::error::Result;
use crate::tensor::memory::Tensor;

/// A group of operations that start together and overlap, which is much faster than running them
/// one after another. Nothing is sent before [`run`](Self::run). Other ranks need not group their
/// calls in the same way.
///
/// ```
/// # use byteps_core::{Config, Op, Runtime};
/// # let bps = Runtime::start(Config::new())?;
/// let (mut weights, mut bias) = (vec![0.5_f32; 1000], [0.1_f32; 10]);
/// let mut batch = bps.batch();
/// batch.push_pull("weights", &mut weights, Op::Average)?;
/// batch.push_pull("bias", &mut bias, Op::Average.priority(1))?;
/// assert_eq!(batch.run()?.len(), 2);
/// # Ok::<(), byteps_core::Error>(())
/// ```
#[must_use = "nothing is sent before `run`"]
pub struct Batch<'a> {
    pub(crate) runtime: &'a Runtime,
    pub(crate) submissions: Vec<Submission>,
    /// The calls that consist of several of the `submissions`, in order.
    pub(super) joint_calls: Vec<Range<usize>>,
    tensors: PhantomData<&'a mut [u8]>,
}

impl Runtime {
    /// Makes an empty [`Batch`].
    pub fn batch(&self) -> Batch<'_> {
        Batch {
            runtime: self,
            submissions: self.swap_spare_list(Vec::new()),
            joint_calls: Vec::new(),
            tensors: PhantomData,
        }
    }
}

impl<'a> Batch<'a> {
    /// Adds an all-reduce, as [`Runtime::push_pull`] describes it.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if an argument is refused, as by `Runtime::push_pull`.
    /// The batch keeps its other operations.
    pub fn push_pull(
        &mut self,
        name: &str,
        tensor: &'a mut (impl Tensor + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.add(CallArgs::push_pull(name, op.into())?, tensor)
    }

    /// Adds a broadcast, as [`Runtime::broadcast`] describes it.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if an argument is refused, as by `Runtime::broadcast`.
    /// The batch keeps its other operations.
    pub fn broadcast(
        &mut self,
        name: &str,
        tensor: &'a mut (impl Tensor + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.add(CallArgs::broadcast(name, root, self.runtime.size())?, tensor)
    }

    fn add(&mut self, call: CallArgs<'_>, tensor: &'a mut (impl Tensor + ?Sized)) -> Result<()> {
        self.submissions.push(self.runtime.prepare(call, tensor.memory())?);
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.submissions.is_empty()
    }

    /// Runs the operations, and returns their outcomes in the order in which they were added.
    ///
    /// # Errors
    ///
    /// Fails if the job has ended, or ends before all the operations have. What their tensors hold
    /// is then unspecified.
    pub fn run(mut self) -> Result<Vec<Outcome>> {
        let further: usize = self.joint_calls.iter().map(|call| call.len() - 1).sum();
        let calls = self.submissions.len() - further;
        let completions: Vec<_> = (0..calls).map(|_| Completion::default()).collect();
        let mut joint_calls = self.joint_calls.iter().peekable();
        let mut start = 0;
        for completion in &completions {
            let end =
                joint_calls.next_if(|call| call.start == start).map_or(start + 1, |call| call.end);
            // SAFETY: `Completer::lend` requires each `Completion` to stay in place until it has
            // its result or its `Completer` is dropped. `submit` drops the completers if it fails,
            // and otherwise this function waits for every operation before it drops `completions`.
            let completer = unsafe { Completer::lend(completion) };
            complete_jointly(&mut self.submissions[start..end], completer);
            start = end;
        }
        let progress = self.runtime.submit(self.submissions.drain(..), !completions.is_empty())?;
        self.runtime.swap_spare_list(self.submissions);
        // Every operation is waited for, even after an error, because the tensors are only
        // borrowed. The last one added tends to end last, so it is waited for first: the other
        // waits then usually return at once.
        let results: Vec<_> =
            completions.iter().rev().map(|completion| wait(progress, completion)).collect();
        results.into_iter().rev().collect()
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("operations", &self.submissions.len()).finish_non_exhaustive()
    }
}
