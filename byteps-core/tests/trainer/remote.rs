//! A model on a device, whose arrays count their reads and can fail. They compute on the host. The
//! tests on the simulated driver use it too.

use std::cell::Cell;

use byteps_core::array::{Array, Elementwise};
use byteps_core::{DType, Error, Memory, Model, Parameter, Result, Tensor, Values, ValuesMut};

thread_local! {
    /// How often this rank has read sums of squares, and how often whole arrays.
    pub static READS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
    /// How many more results this rank's device has room for.
    pub static ROOM: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Where an array's elements lie.
pub trait Store: Tensor + Send + 'static {
    fn read(&self) -> Vec<f32>;

    /// Puts `values` into a new store on the same device.
    fn beside(&self, values: Vec<f32>) -> Self;
}

impl Store for Vec<f32> {
    fn read(&self) -> Vec<f32> {
        self.clone()
    }

    fn beside(&self, values: Vec<f32>) -> Self {
        values
    }
}

pub struct Remote<S>(pub S);

impl<S: Store> Clone for Remote<S> {
    fn clone(&self) -> Self {
        Self(self.0.beside(self.0.read()))
    }
}

impl<S: Store> Tensor for Remote<S> {
    fn memory(&mut self) -> Result<Memory<'_>> {
        self.0.memory()
    }
}

impl<S: Store> Array for Remote<S> {
    fn layout(&self) -> (DType, usize) {
        (DType::F32, self.0.read().len())
    }

    fn compute(&self, operation: Elementwise<'_, Self>) -> Result<Self> {
        ROOM.set(ROOM.get().checked_sub(1).ok_or_else(|| Error::device("out of memory"))?);
        let y = match operation {
            Elementwise::Add(y) | Elementwise::Multiply(y) | Elementwise::Divide(y) => y.0.read(),
            _ => Vec::new(),
        };
        let element = |(at, x): (usize, f32)| match operation {
            Elementwise::Zero(_) => 0.0,
            Elementwise::Convert(_) => x,
            Elementwise::Affine { factor, offset } => x * factor as f32 + offset as f32,
            Elementwise::Add(_) => x + y[at],
            Elementwise::Multiply(_) => x * y[at],
            Elementwise::Divide(_) => x / y[at],
            Elementwise::Sqrt => x.sqrt(),
            Elementwise::Limit(limit) => x.clamp(-limit as f32, limit as f32),
            _ => panic!("f32 needs no master copy"),
        };
        Ok(Self(self.0.beside(self.0.read().into_iter().enumerate().map(element).collect())))
    }

    fn sums_of_squares(arrays: &[&Self]) -> Result<Vec<f64>> {
        READS.set([READS.get()[0] + 1, READS.get()[1]]);
        Ok(arrays
            .iter()
            .map(|array| array.0.read().iter().map(|&x| f64::from(x).powi(2)).sum())
            .collect())
    }

    fn download<R>(&self, visit: impl FnOnce(Values<'_>) -> R) -> Result<R> {
        READS.set([READS.get()[0], READS.get()[1] + 1]);
        Ok(visit(Values::new(&self.0.read())))
    }

    fn upload(&self, values: Values<'_>) -> Result<Self> {
        Ok(Self(self.0.beside(values.as_slice().unwrap().into())))
    }
}

/// A model of two parameters and a buffer. All have the same gradient, or none.
pub struct OnDevice<S>(pub [Remote<S>; 3]);

impl<S: Store> Model for OnDevice<S> {
    type Gradients = Option<Remote<S>>;
    type Array = Remote<S>;

    fn parameters(&self) -> Vec<Parameter> {
        let tensor = |name| Parameter::new(name, DType::F32, &[self.0[0].layout().1]).on_device();
        vec![tensor("a"), tensor("b"), tensor("statistics").buffer()]
    }

    fn visit_values(&mut self, index: usize, _: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        panic!("tensor {index} is not on the host")
    }

    fn visit_gradient(
        &self,
        _: &Self::Gradients,
        index: usize,
        _: impl FnOnce(Values<'_>),
    ) -> Result<()> {
        panic!("gradient {index} is not on the host")
    }

    fn collect_gradients<'a>(
        &self,
        _: impl Iterator<Item = (usize, Values<'a>)>,
    ) -> Result<Self::Gradients> {
        panic!("the optimizer is built in")
    }

    fn array(&self, index: usize) -> Result<Remote<S>> {
        Ok(self.0[index].clone())
    }

    fn set_array(&mut self, index: usize, values: &Remote<S>) -> Result<()> {
        self.0[index] = values.clone();
        Ok(())
    }

    fn gradient_array(&self, gradients: &Self::Gradients, _: usize) -> Result<Option<Remote<S>>> {
        Ok(gradients.clone())
    }
}
