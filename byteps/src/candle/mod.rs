//! Lets a [`DistributedTrainer`](crate::DistributedTrainer) train [candle](candle_core) models.
//!
//! Pass the model's [`VarMap`] once all its layers exist, and then what `backward` returns:
//!
//! ```
//! use byteps::{DistributedTrainer, Sgd};
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//!
//! let bps = byteps::init()?;
//! let varmap = VarMap::new();
//! let model = candle_nn::linear(1, 1, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
//! let mut trainer = DistributedTrainer::new(&bps, &varmap, Sgd::new(0.1).momentum(0.5))?;
//!
//! let x = Tensor::new(&[[-1_f32], [0.0], [1.0]], &Device::Cpu)?;
//! let y = x.affine(2.0, 1.0)?;
//! for _ in 0..100 {
//!     let loss = candle_nn::loss::mse(&model.forward(&x)?, &y)?;
//!     trainer.step(loss.backward()?, x.dim(0)?)?;
//! }
//! trainer.finish_epoch()?;
//! assert!((model.weight().to_vec2::<f32>()?[0][0] - 2.0).abs() < 1e-3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`overlap`] exchanges the gradients during the backward pass.
//!
//! With the feature `candle-cuda` the variables may be on a GPU, where their gradients and the
//! optimizer's state then stay. Call the trainer on the thread that runs the model: candle's default
//! stream is per thread, and nothing orders one thread's work after another's.

#[cfg(feature = "candle-cuda")]
mod cuda;
mod flat;
mod overlap;
mod source_map;
mod storage;

use std::collections::HashMap;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Device, DeviceLocation, Tensor, Var};
use candle_nn::VarMap;
pub use flat::Flat;
use flat::device_error;
pub use overlap::overlap;
use source_map::SourceMap;

use crate::{Error, IntoModel, Model, Parameter, Result, Values, ValuesMut};

/// What candle's BatchNorm calls its statistics, and the count that PyTorch's checkpoints add.
const BUFFER_NAMES: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// Named candle variables, on the CPU or on one GPU, which the trainer reads and updates in place.
///
/// Those whose names end in the component `running_mean`, `running_var` or `num_batches_tracked`
/// are [buffers](Parameter::buffer).
#[derive(Clone, Debug)]
pub struct Vars {
    vars: Vec<(Parameter, Var)>,
    /// The index in `vars` of each name, including the further names of tied variables.
    indices: HashMap<String, usize>,
    source_map: Option<SourceMap>,
}

impl Vars {
    /// Takes variables that are not in a [`VarMap`]. A variable with several names, as with tied
    /// weights, is trained once, under the name that sorts first.
    ///
    /// # Errors
    /// Fails if a variable has a type that byteps lacks or is on a device that this build cannot
    /// use, or if the variables are on more than one GPU.
    pub fn new(vars: impl IntoIterator<Item = (impl Into<String>, Var)>) -> Result<Self> {
        let mut vars: Vec<(String, Var)> =
            vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        vars.sort_by(|a, b| a.0.cmp(&b.0));
        let mut by_id = HashMap::new();
        let mut indices = HashMap::new();
        vars.retain(|(name, var)| {
            let next = by_id.len();
            let index = *by_id.entry(var.id()).or_insert(next);
            indices.insert(name.clone(), index);
            index == next
        });
        check_one_gpu(&vars)?;
        let described = vars.into_iter().map(|(name, var)| Ok((describe(name, &var)?, var)));
        Ok(Self { vars: described.collect::<Result<_>>()?, indices, source_map: None })
    }

    /// Trains the selected variables as if they were on a GPU, with candle's tensor operations. It
    /// lets tests run that path where there is none.
    #[doc(hidden)]
    #[must_use]
    pub fn as_if_on_device(mut self, select: impl Fn(&Parameter) -> bool) -> Self {
        for (parameter, var) in &mut self.vars {
            if select(parameter) && var.elem_count() > 0 {
                *parameter = parameter.clone().on_device();
            }
        }
        self
    }

    /// Passes a variable's gradient, if it has one, to `read`.
    fn read_gradient<R>(
        &self,
        gradients: &GradStore,
        index: usize,
        read: impl FnOnce(&Tensor) -> candle_core::Result<R>,
    ) -> Result<Option<R>> {
        let (parameter, var) = self.get(index)?;
        let result = gradients.get(var).map(|gradient| {
            let (found, wanted) = (gradient.device().location(), var.device().location());
            if gradient.dims() != var.dims() {
                let shapes = format!("its shape is {:?}, not {:?}", gradient.dims(), var.dims());
                return Err(candle_core::Error::msg(shapes));
            }
            if found != wanted {
                return Err(candle_core::Error::msg(format!("it is on {found:?}, not {wanted:?}")));
            }
            read(gradient)
        });
        result.transpose().map_err(failed("read the gradient of", parameter))
    }

    fn get(&self, index: usize) -> Result<&(Parameter, Var)> {
        self.vars
            .get(index)
            .ok_or_else(|| Error::input(format_args!("there is no variable {index}")))
    }
}

impl IntoModel<Vars> for &VarMap {
    fn into_model(self) -> Result<Vars> {
        let vars = self.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let vars = Vars::new(vars)?;
        Ok(Vars { source_map: Some(SourceMap::new(self, &vars)), ..vars })
    }
}

impl Model for Vars {
    type Gradients = GradStore;
    type Array = Flat;

    const NO_GRADIENT_ADVICE: &'static str = "The likely cause is a fused operation of candle, \
        which has no backward pass and so passes no gradient to anything before it: LayerNorm, \
        RmsNorm, softmax_last_dim, rope or sdpa. In their place use candle_nn::ops::layer_norm_slow, \
        rms_norm_slow or softmax, or candle_nn::rotary_emb::rope_slow.";

    fn parameters(&self) -> Vec<Parameter> {
        self.vars.iter().map(|(parameter, _)| parameter.clone()).collect()
    }

    fn check_for_new_parameters(&self) -> Result<()> {
        self.source_map.as_ref().map_or(Ok(()), SourceMap::check_for_new_variables)
    }

    fn visit_values(&mut self, index: usize, visit: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        let (parameter, var) = self.get(index)?;
        let written = on_host(var).and_then(|tensor| storage::write(&tensor, visit));
        written.map_err(failed("reach", parameter))
    }

    fn visit_gradient(
        &self,
        gradients: &GradStore,
        index: usize,
        visit: impl FnOnce(Values<'_>),
    ) -> Result<()> {
        self.read_gradient(gradients, index, |gradient| storage::read(&on_host(gradient)?, visit))
            .map(drop)
    }

    fn collect_gradients<'a>(
        &self,
        averaged: impl Iterator<Item = (usize, Values<'a>)>,
    ) -> Result<GradStore> {
        let mut gradients = GradStore::default();
        for (index, values) in averaged {
            let (parameter, var) = self.get(index)?;
            let bytes = values.as_bytes();
            let gradient = Tensor::from_raw_buffer(bytes, var.dtype(), var.dims(), var.device());
            gradients.insert(var, gradient.map_err(failed("make the gradient of", parameter))?);
        }
        Ok(gradients)
    }

    fn array(&self, index: usize) -> Result<Flat> {
        Flat::view(&self.get(index)?.1).map_err(device_error)
    }

    fn set_array(&mut self, index: usize, values: &Flat) -> Result<()> {
        values.copy_into(&self.get(index)?.1).map_err(device_error)
    }

    fn gradient_array(&self, gradients: &GradStore, index: usize) -> Result<Option<Flat>> {
        self.read_gradient(gradients, index, Flat::view)
    }

    fn insert_gradient_array(
        &self,
        gradients: &mut GradStore,
        index: usize,
        averaged: Flat,
    ) -> Result<()> {
        let (_, var) = self.get(index)?;
        gradients.insert(var, averaged.into_shape(var.dims()).map_err(device_error)?);
        Ok(())
    }
}

/// Returns `tensor`, or an empty CPU tensor if it has no elements. An empty tensor counts as being
/// on the host wherever it is, because a GPU refuses to launch a kernel for it.
fn on_host(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match tensor.elem_count() {
        0 => Tensor::zeros(0, tensor.dtype(), &Device::Cpu),
        _ => Ok(tensor.clone()),
    }
}

fn check_one_gpu(vars: &[(String, Var)]) -> Result<()> {
    let places = vars.iter().map(|(name, var)| (name, var.device().location()));
    let mut places = places.filter(|(_, place)| *place != DeviceLocation::Cpu);
    let Some((first, here)) = places.next() else { return Ok(()) };
    let Some((other, there)) = places.find(|(_, place)| *place != here) else { return Ok(()) };
    Err(Error::input(format_args!(
        "variable {first:?} is on {here:?} and {other:?} on {there:?}; a rank trains on one GPU"
    )))
}

fn describe(name: String, var: &Var) -> Result<Parameter> {
    let refuse = |problem: &str| Err(Error::input(format_args!("variable {name:?} {problem}")));
    let Ok(dtype) = storage::from_candle(var.dtype()) else {
        return refuse(&format!("is of type {}, which byteps lacks", var.dtype().as_str()));
    };
    let is_on_device = match var.device() {
        Device::Cpu => false,
        Device::Cuda(_) if cfg!(feature = "candle-cuda") => var.elem_count() > 0,
        Device::Cuda(_) => return refuse("is on a GPU; turn on the feature candle-cuda of byteps"),
        Device::Metal(_) => return refuse("is on a Metal device, which byteps cannot use"),
    };
    let is_buffer = name.rsplit('.').next().is_some_and(|last| BUFFER_NAMES.contains(&last));
    let parameter = Parameter::new(name, dtype, var.dims());
    let parameter = if is_on_device { parameter.on_device() } else { parameter };
    Ok(if is_buffer { parameter.buffer() } else { parameter })
}

fn failed(action: &str, parameter: &Parameter) -> impl FnOnce(candle_core::Error) -> Error {
    move |cause| {
        Error::input(format_args!(
            "cannot {action} {:?}: {}",
            parameter.name(),
            without_backtrace(cause)
        ))
    }
}

/// Strips the backtrace that candle adds under `RUST_BACKTRACE`, which does not belong in a
/// message.
fn without_backtrace(cause: candle_core::Error) -> candle_core::Error {
    match cause {
        candle_core::Error::WithBacktrace { inner, .. } => without_backtrace(*inner),
        plain => plain,
    }
}
