//! Lets a formula be written once, and run on each element of slices or on whole arrays.

use std::rc::Rc;

use super::{MOMENTS_MAX, Real};
use crate::tensor::array::{Arithmetic, Array, Elementwise};
use crate::{Error, Result};

/// What a formula computes with.
pub(super) trait Operand: Clone {
    /// `keep * self + take * other`.
    fn mix(&self, keep: f64, take: f64, other: &Self) -> Self;
    fn times(&self, factor: f64) -> Self;
    fn plus(&self, offset: f64) -> Self;
    fn squared(&self) -> Self;
    fn over(&self, divisor: &Self) -> Self;
    fn root(&self) -> Self;
    /// No further from zero than `limit`, which may be infinite.
    fn within(&self, limit: f64) -> Self;
}

/// The weights, gradient and moments that a formula is to run on.
pub(super) trait Operands {
    type X: Operand;
    type Output;

    /// `formula` takes a weight, its gradient and its moments, and returns the new weight.
    fn run<const N: usize>(
        self,
        formula: impl Fn(Self::X, Self::X, &mut [Self::X; N]) -> Self::X,
    ) -> Self::Output;
}

impl<R: Real> Operand for R {
    fn mix(&self, keep: f64, take: f64, other: &Self) -> Self {
        R::of(keep) * *self + R::of(take) * *other
    }

    fn times(&self, factor: f64) -> Self {
        R::of(factor) * *self
    }

    fn plus(&self, offset: f64) -> Self {
        *self + R::of(offset)
    }

    fn squared(&self) -> Self {
        *self * *self
    }

    fn over(&self, divisor: &Self) -> Self {
        *self / *divisor
    }

    fn root(&self) -> Self {
        self.sqrt()
    }

    fn within(&self, limit: f64) -> Self {
        // A NaN passes both comparisons.
        let limit = R::of(limit);
        let below = if *self > limit { limit } else { *self };
        if below < -limit { -limit } else { below }
    }
}

pub(super) struct Slices<'a, 'b, R> {
    pub weights: &'a mut [R],
    pub gradient: &'a [R],
    pub moments: [&'b mut [R]; MOMENTS_MAX],
}

impl<R: Real> Operands for Slices<'_, '_, R> {
    type X = R;
    type Output = ();

    #[inline]
    fn run<const N: usize>(self, formula: impl Fn(R, R, &mut [R; N]) -> R) {
        // With lengths that are plainly equal, the loop needs no checks and can use SIMD.
        let (len, mut all) = (self.weights.len(), self.moments.into_iter());
        let gradient = &self.gradient[..len];
        let moments: [_; N] = std::array::from_fn(|_| &mut all.next().unwrap_or_default()[..len]);
        for at in 0..len {
            let mut own = std::array::from_fn(|moment| moments[moment][at]);
            self.weights[at] = formula(self.weights[at], gradient[at], &mut own);
            (0..N).for_each(|moment| moments[moment][at] = own[moment]);
        }
    }
}

pub(super) struct Arrays<'a, A> {
    pub weights: &'a A,
    pub gradient: &'a A,
    pub moments: &'a [(&'static str, A)],
}

/// An array within a formula, or the first failure on the way to it.
pub(super) enum Term<'a, A> {
    Given(&'a A),
    Made(Rc<A>),
    Failed(Error),
}

impl<A> Clone for Term<'_, A> {
    fn clone(&self) -> Self {
        match self {
            Self::Given(array) => Self::Given(array),
            Self::Made(array) => Self::Made(array.clone()),
            Self::Failed(error) => Self::Failed(error.clone()),
        }
    }
}

impl<A: Array> Term<'_, A> {
    fn array(&self) -> Result<&A> {
        match self {
            Self::Given(array) => Ok(array),
            Self::Made(array) => Ok(array),
            Self::Failed(error) => Err(error.clone()),
        }
    }

    fn then(&self, compute: impl FnOnce(&A) -> Result<A>) -> Self {
        self.array().and_then(compute).map_or_else(Self::Failed, |array| Self::Made(array.into()))
    }

    fn into_array(self) -> Result<A> {
        let copy = |array: &A| array.converted(array.dtype());
        match self {
            Self::Made(array) => Rc::try_unwrap(array).or_else(|shared| copy(&shared)),
            other => copy(other.array()?),
        }
    }
}

impl<A: Array> Operand for Term<'_, A> {
    fn mix(&self, keep: f64, take: f64, other: &Self) -> Self {
        match take {
            0.0 => self.times(keep),
            _ => self.then(|x| x.mix(keep, take, other.array()?)),
        }
    }

    fn times(&self, factor: f64) -> Self {
        if factor == 1.0 { self.clone() } else { self.then(|x| x.times(factor)) }
    }

    fn plus(&self, offset: f64) -> Self {
        self.then(|x| x.compute(Elementwise::Affine { factor: 1.0, offset }))
    }

    fn squared(&self) -> Self {
        self.then(|x| x.compute(Elementwise::Multiply(x)))
    }

    fn over(&self, divisor: &Self) -> Self {
        self.then(|x| x.compute(Elementwise::Divide(divisor.array()?)))
    }

    fn root(&self) -> Self {
        self.then(|x| x.compute(Elementwise::Sqrt))
    }

    fn within(&self, limit: f64) -> Self {
        match limit {
            f64::INFINITY => self.clone(),
            _ => self.then(|x| x.compute(Elementwise::Limit(limit))),
        }
    }
}

impl<'a, A: Array> Operands for Arrays<'a, A> {
    type X = Term<'a, A>;
    /// The new weights and moments.
    type Output = Result<(A, Vec<A>)>;

    fn run<const N: usize>(
        self,
        formula: impl Fn(Self::X, Self::X, &mut [Self::X; N]) -> Self::X,
    ) -> Self::Output {
        let mut moments = std::array::from_fn(|moment| Term::Given(&self.moments[moment].1));
        let weights = formula(Term::Given(self.weights), Term::Given(self.gradient), &mut moments);
        Ok((
            weights.into_array()?,
            moments.into_iter().map(Term::into_array).collect::<Result<_>>()?,
        ))
    }
}
