//! A model that is a list of vectors, and helpers for the tests.

use byteps_core::{
    DistributedTrainer, Element, Error, ErrorKind, Model, Parameter, Result, Runtime, Values,
    ValuesMut,
};

/// A model of named vectors. The one named `table` is a matrix with rows of two.
#[derive(Clone, Debug, PartialEq)]
pub struct Toy<T = f32>(pub Vec<(&'static str, Vec<T>)>);

/// Gradients by name. A parameter that is not listed has no gradient.
pub type Gradients<T = f32> = Vec<(&'static str, Vec<T>)>;

pub type Trainer<T = f32> = DistributedTrainer<Toy<T>>;

impl<T: Element> Toy<T> {
    pub fn new(tensors: &[(&'static str, &[T])]) -> Self {
        Self(named(tensors))
    }

    pub fn get(&self, name: &str) -> &[T] {
        &self.0.iter().find(|tensor| tensor.0 == name).unwrap().1
    }

    pub fn get_mut(&mut self, name: &str) -> &mut Vec<T> {
        &mut self.0.iter_mut().find(|tensor| tensor.0 == name).unwrap().1
    }
}

impl<T: Element> Model for Toy<T> {
    type Gradients = Gradients<T>;
    type Array = std::convert::Infallible;

    fn parameters(&self) -> Vec<Parameter> {
        let shape = |name: &str, len| if name == "table" { vec![len / 2, 2] } else { vec![len] };
        let parameter = |(name, values): &(&str, Vec<T>)| {
            Parameter::new(*name, T::DTYPE, &shape(name, values.len()))
        };
        self.0.iter().map(parameter).collect()
    }

    fn visit_values(&mut self, index: usize, visit: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        visit(ValuesMut::new(&mut self.0[index].1));
        Ok(())
    }

    fn visit_gradient(
        &self,
        gradients: &Gradients<T>,
        index: usize,
        visit: impl FnOnce(Values<'_>),
    ) -> Result<()> {
        if let Some((_, gradient)) = gradients.iter().find(|(name, _)| *name == self.0[index].0) {
            visit(Values::new(gradient));
        }
        Ok(())
    }

    fn collect_gradients<'a>(
        &self,
        averaged: impl Iterator<Item = (usize, Values<'a>)>,
    ) -> Result<Gradients<T>> {
        Ok(averaged
            .map(|(at, values)| (self.0[at].0, values.as_slice().unwrap().to_vec()))
            .collect())
    }
}

pub fn named<T: Element>(tensors: &[(&'static str, &[T])]) -> Gradients<T> {
    tensors.iter().map(|&(name, values)| (name, values.to_vec())).collect()
}

/// A model, or with `.0` its gradients, of the one number `w`.
pub fn scalar<T: Element>(w: T) -> Toy<T> {
    Toy::new(&[("w", &[w])])
}

pub fn is(name: &str) -> impl Fn(&Parameter) -> bool {
    move |parameter| parameter.name() == name
}

/// Runs a job in which every rank must succeed.
pub fn job<R: Send>(size: usize, rank: impl Fn(Runtime) -> Result<R> + Sync) -> Vec<R> {
    Runtime::threads(size, rank).unwrap().into_iter().map(Result::unwrap).collect()
}

/// Runs a job in which all ranks must return the same value.
pub fn agreed<R>(size: usize, rank: impl Fn(Runtime) -> Result<R> + Sync) -> R
where
    R: Send + PartialEq + std::fmt::Debug,
{
    let mut results = job(size, rank);
    assert!(results.iter().all(|result| *result == results[0]), "the ranks differ: {results:?}");
    results.swap_remove(0)
}

/// Runs a job that must end with the same error on all ranks.
pub fn verdict(size: usize, rank: impl Fn(Runtime) -> Result<()> + Sync) -> Error {
    agreed(size, |bps| Ok(rank(bps).expect_err("the rank succeeded")))
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, phrases: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}

#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32]) {
    let close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-5);
    assert!(close && got.len() == want.len(), "{got:?} is not {want:?}");
}
