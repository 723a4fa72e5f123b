//! A framework's tensors on a device, which the trainer computes with but does not look into.
//!
//! A [`Model`](crate::Model) whose tensors are on a GPU presents them as [`Array`]s. The trainer
//! then keeps their gradients and optimizer state in arrays too, and has the framework do the
//! arithmetic.

use std::convert::Infallible;

use super::values::Layout;
use crate::{DType, Memory, Result, Tensor, Values};

/// A flat tensor that belongs to a machine-learning framework, usually on a GPU.
///
/// The methods report a failure with [`Error::device`](crate::Error::device). That error ends the
/// job, and every rank gets it as the verdict.
///
/// Only results of [`compute`](Self::compute) and [`upload`](Self::upload) are passed to a
/// collective. Equal inputs must give equal bits on all ranks, or the replicas drift apart.
pub trait Array: Tensor + Send + Sized + 'static {
    /// The type and the number of the elements.
    fn layout(&self) -> (DType, usize);

    /// Applies `operation` to each element. The result is a new array of the same length, on the
    /// same device, that shares its memory with no other. The call should not wait for the device.
    ///
    /// # Errors
    /// Fails if the framework does, or if it does not know the operation.
    fn compute(&self, operation: Elementwise<'_, Self>) -> Result<Self>;

    /// Returns, for each array, the sum of its elements' squares, computed in `f64`. There is at
    /// least one array. A training step usually reads nothing else from the device, so this call
    /// should wait for the device only once.
    ///
    /// # Errors
    /// Fails if the framework does.
    fn sums_of_squares(arrays: &[&Self]) -> Result<Vec<f64>>;

    /// Calls `visit` with a copy of the elements on the host.
    ///
    /// # Errors
    /// Fails if the elements cannot be copied.
    fn download<R>(&self, visit: impl FnOnce(Values<'_>) -> R) -> Result<R>;

    /// Makes a new array on the same device from `values`, which have this array's type and length.
    ///
    /// # Errors
    /// Fails if the array cannot be allocated or filled.
    fn upload(&self, values: Values<'_>) -> Result<Self>;
}

/// An operation on each element `x` of an [`Array`].
///
/// Any array that a variant holds has the same length as the array of `x`. Arithmetic is only ever
/// between arrays of one type, `f32` or `f64`. Return an error for a variant that you do not know:
/// a variant that is added later is used only by the features that are added with it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Elementwise<'a, A> {
    /// Zero, in the given dtype.
    Zero(DType),
    /// `x` converted to the given dtype, rounded to the nearest. That dtype may be the one that `x`
    /// has.
    Convert(DType),
    /// `x * factor + offset`.
    Affine {
        /// The factor that multiplies `x`.
        factor: f64,
        /// The term that is added to the product.
        offset: f64,
    },
    /// `x + y`, where `y` is the matching element of this array.
    Add(&'a A),
    /// `x * y`, where `y` is the matching element of this array.
    Multiply(&'a A),
    /// `x / y`, where `y` is the matching element of this array.
    Divide(&'a A),
    /// The square root of `x`.
    Sqrt,
    /// `x` clamped to the range from minus this limit to this limit.
    Limit(f64),
    /// `x` where the two arrays of `pair` are equal, and elsewhere `otherwise`.
    KeepWhereEqual {
        /// The arrays to compare. They have one type, which need not be that of `x`.
        pair: [&'a A; 2],
        /// The elements to take where the pair differs. They have the type of `x`.
        otherwise: &'a A,
    },
}

impl Layout {
    pub(crate) fn of(array: &impl Array) -> Self {
        let (dtype, len) = array.layout();
        Self { dtype, len }
    }
}

/// Shorthands for the array operations that optimizers and the trainer use.
pub(crate) trait Arithmetic: Array {
    fn dtype(&self) -> DType {
        self.layout().0
    }

    fn converted(&self, dtype: DType) -> Result<Self> {
        self.compute(Elementwise::Convert(dtype))
    }

    fn times(&self, factor: f64) -> Result<Self> {
        // Negative zero is the only offset that changes no product, not even the sign of a zero.
        self.compute(Elementwise::Affine { factor, offset: -0.0 })
    }

    /// `keep * self + take * other`. It skips a multiplication by 1, and `other` if `take` is 0.
    fn mix(&self, keep: f64, take: f64, other: &Self) -> Result<Self> {
        if take == 0.0 {
            return self.times(keep);
        }
        let scaled = |array: &Self, by: f64| (by != 1.0).then(|| array.times(by)).transpose();
        let (kept, taken) = (scaled(self, keep)?, scaled(other, take)?);
        kept.as_ref().unwrap_or(self).compute(Elementwise::Add(taken.as_ref().unwrap_or(other)))
    }
}

impl<A: Array> Arithmetic for A {}

/// A placeholder `Array` type, which has no values, for a model whose tensors are all in CPU
/// memory.
impl Array for Infallible {
    fn layout(&self) -> (DType, usize) {
        match *self {}
    }

    fn compute(&self, _: Elementwise<'_, Self>) -> Result<Self> {
        match *self {}
    }

    fn sums_of_squares(arrays: &[&Self]) -> Result<Vec<f64>> {
        arrays.iter().map(|&&never| match never {}).collect()
    }

    fn download<R>(&self, _: impl FnOnce(Values<'_>) -> R) -> Result<R> {
        match *self {}
    }

    fn upload(&self, _: Values<'_>) -> Result<Self> {
        match *self {}
    }
}

impl Tensor for Infallible {
    fn memory(&mut self) -> Result<Memory<'_>> {
        match *self {}
    }
}
