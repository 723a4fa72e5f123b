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

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, InplaceOp1, Layout, Storage, Tensor, Var};
use candle_nn::VarMap;

use crate::{DType, Error, IntoModel, Model, Parameter, Result, Values, ValuesMut};

/// What candle's BatchNorm calls its statistics, and the count that PyTorch's checkpoints add.
const BUFFER_NAMES: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// Named candle variables on the CPU, which the trainer reads and updates in place.
///
/// Those whose names end in the component `running_mean`, `running_var` or `num_batches_tracked`
/// are [buffers](Parameter::buffer).
#[derive(Clone, Debug)]
pub struct Vars(Vec<(Parameter, Var)>);

impl Vars {
    /// For variables that are not in a [`VarMap`]. A variable with several names, as with tied
    /// weights, is trained once, under the name that sorts first.
    pub fn new(vars: impl IntoIterator<Item = (impl Into<String>, Var)>) -> Result<Self> {
        let mut vars: Vec<(String, Var)> =
            vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        vars.sort_by(|a, b| a.0.cmp(&b.0));
        let mut seen = HashSet::new();
        vars.retain(|(_, var)| seen.insert(var.id()));
        let described = vars.into_iter().map(|(name, var)| Ok((describe(name, &var)?, var)));
        described.collect::<Result<_>>().map(Self)
    }

    fn get(&self, index: usize) -> Result<&(Parameter, Var)> {
        self.0.get(index).ok_or_else(|| Error::input(format_args!("there is no variable {index}")))
    }
}

impl IntoModel<Vars> for &VarMap {
    fn into_model(self) -> Result<Vars> {
        Vars::new(self.data().lock().unwrap_or_else(PoisonError::into_inner).clone())
    }
}

/// Calls `$visit` with `$view` of the elements of `$storage` that `$layout` covers.
macro_rules! visit_storage {
    ($storage:expr, $layout:expr, $get:ident, $view:ident, $visit:expr) => {
        visit_storage!($storage, $layout, $get, $view, $visit, F32 F64 F16 BF16 U8 I32 I64)
    };
    ($storage:expr, $layout:expr, $get:ident, $view:ident, $visit:expr, $($dtype:ident)*) => {
        match ($storage, $layout.contiguous_offsets()) {
            $((CpuStorage::$dtype(all), Some((start, end))) => all.$get(start..end).map($view::new),)*
            _ => None,
        }
        .map($visit)
        .ok_or_else(|| candle_core::Error::msg("its type or layout is not supported"))
    };
}

impl Model for Vars {
    type Gradients = GradStore;

    fn parameters(&self) -> Vec<Parameter> {
        self.0.iter().map(|(parameter, _)| parameter.clone()).collect()
    }

    fn visit_values(&mut self, index: usize, visit: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
        let (parameter, var) = self.get(index)?;
        var.inplace_op1(&InPlace(Cell::new(Some(visit)))).map_err(failed("reach", parameter))
    }

    fn visit_gradient(
        &self,
        gradients: &GradStore,
        index: usize,
        visit: impl FnOnce(Values<'_>),
    ) -> Result<()> {
        let (parameter, var) = self.get(index)?;
        let Some(gradient) = gradients.get(var) else { return Ok(()) };
        read(gradient, var, visit).map_err(failed("read the gradient of", parameter))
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
}

fn describe(name: String, var: &Var) -> Result<Parameter> {
    let refuse = |problem| Err(Error::input(format_args!("variable {name:?} {problem}")));
    let dtype = match var.dtype() {
        candle_core::DType::F32 => DType::F32,
        candle_core::DType::F64 => DType::F64,
        candle_core::DType::F16 => DType::F16,
        candle_core::DType::BF16 => DType::BF16,
        candle_core::DType::U8 => DType::U8,
        candle_core::DType::I32 => DType::I32,
        candle_core::DType::I64 => DType::I64,
        other => return refuse(format!("is of type {}, which byteps lacks", other.as_str())),
    };
    if !var.device().is_cpu() {
        return refuse(format!("is on {:?}, not on the CPU", var.device().location()));
    }
    let is_buffer = name.rsplit('.').next().is_some_and(|last| BUFFER_NAMES.contains(&last));
    let parameter = Parameter::new(name, dtype, var.dims());
    Ok(if is_buffer { parameter.buffer() } else { parameter })
}

/// Copies only a gradient that is strided, which those from `backward` are not.
fn read(gradient: &Tensor, var: &Var, visit: impl FnOnce(Values<'_>)) -> candle_core::Result<()> {
    if gradient.dims() != var.dims() {
        let shapes = format!("its shape is {:?}, not {:?}", gradient.dims(), var.dims());
        return Err(candle_core::Error::msg(shapes));
    }
    let gradient = gradient.contiguous()?;
    let (storage, layout) = gradient.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => visit_storage!(storage, layout, get, Values, visit),
        _ => Err(candle_core::Error::msg("it is not on the CPU")),
    }
}

/// The one way in which candle lends a tensor's memory for writing.
struct InPlace<F>(Cell<Option<F>>);

impl<F: FnOnce(ValuesMut<'_>)> InplaceOp1 for InPlace<F> {
    fn name(&self) -> &'static str {
        "byteps"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        let Some(visit) = self.0.take() else { return Ok(()) };
        visit_storage!(storage, layout, get_mut, ValuesMut, visit)
    }
}

fn failed(action: &str, parameter: &Parameter) -> impl FnOnce(candle_core::Error) -> Error {
    move |cause| Error::input(format_args!("cannot {action} {:?}: {cause}", parameter.name()))
}
