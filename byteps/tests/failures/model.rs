//! A model that is a list of vectors, which the trainer finds on the CPU or on a simulated GPU.

use byteps::cuda::Gpu;
use byteps::{DType, DistributedTrainer, Model, Parameter, Result, Values, ValuesMut};

use crate::rank::{Held, Place};
use crate::remote::{Remote, Store};

pub type Trainer = DistributedTrainer<Net>;

/// The gradients, by name. A parameter that is not among them has no gradient.
pub type Tensors = Vec<(&'static str, Vec<f32>)>;

pub struct Net {
    pub tensors: Tensors,
    place: Place,
}

impl Net {
    pub fn new(place: &Place, tensors: Tensors) -> Self {
        Self { tensors, place: place.clone() }
    }

    fn gradient<'a>(&self, gradients: &'a Tensors, index: usize) -> Option<&'a Vec<f32>> {
        gradients.iter().find(|(name, _)| *name == self.tensors[index].0).map(|(_, values)| values)
    }
}

impl Store for Held<f32> {
    fn read(&self) -> Vec<f32> {
        self.get()
    }

    fn beside(&self, values: Vec<f32>) -> Self {
        let stream =
            if let Self::Gpu(Gpu(slice)) = self { Some(slice.stream().clone()) } else { None };
        Place(stream).put(values)
    }
}

impl Model for Net {
    type Gradients = Tensors;
    type Array = Remote<Held<f32>>;

    fn parameters(&self) -> Vec<Parameter> {
        let parameter = |(name, values): &(&str, Vec<f32>)| {
            let parameter = Parameter::new(*name, DType::F32, &[values.len()]);
            if self.place.0.is_some() && !values.is_empty() {
                parameter.on_device()
            } else {
                parameter
            }
        };
        self.tensors.iter().map(parameter).collect()
    }

    fn visit_values(&mut self, index: usize, visit: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        visit(ValuesMut::new(&mut self.tensors[index].1));
        Ok(())
    }

    fn visit_gradient(
        &self,
        gradients: &Tensors,
        index: usize,
        visit: impl FnOnce(Values<'_>),
    ) -> Result<()> {
        if let Some(gradient) = self.gradient(gradients, index) {
            visit(Values::new(gradient));
        }
        Ok(())
    }

    fn collect_gradients<'a>(
        &self,
        _: impl Iterator<Item = (usize, Values<'a>)>,
    ) -> Result<Tensors> {
        panic!("the optimizer is built in")
    }

    fn array(&self, index: usize) -> Result<Self::Array> {
        Ok(Remote(self.place.put(self.tensors[index].1.clone())))
    }

    fn set_array(&mut self, index: usize, values: &Self::Array) -> Result<()> {
        self.tensors[index].1 = values.0.get();
        Ok(())
    }

    fn gradient_array(&self, gradients: &Tensors, index: usize) -> Result<Option<Self::Array>> {
        Ok(self.gradient(gradients, index).map(|gradient| Remote(self.place.put(gradient.clone()))))
    }
}
