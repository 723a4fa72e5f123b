//! Pushes each gradient while candle's backward pass goes on.
//!
//! candle has no backward hook. So the forward pass gets a copy of each variable, made by a custom
//! operation whose derivative is the push. candle visits a node once, after all that use it, so one
//! copy per variable sees the whole gradient, summed in the order that the variable's would be.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, Shape, Tensor, TensorId, Var, bail,
};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::{Flat, Vars, storage};
use crate::{DistributedTrainer, Error, Result};

type Trainer = DistributedTrainer<Vars>;

/// Runs the forward and the backward pass of a batch of `samples`, and
/// [pushes](DistributedTrainer::push) each gradient as soon as it is whole. Returns the loss, and
/// the gradients that are left, which go to the trainer's step. The bits are those of a plain step.
///
/// `forward` makes its layers from the builder that it is given, which has the trainer's variables,
/// and returns the loss. The builder [waits](DistributedTrainer::wait) for each variable and copies
/// it; so to go [layer by layer](crate::TrainerBuilder::layer_by_layer), make each layer just before
/// its use. A variable may be taken many times, but not also used in another way.
///
/// ```
/// use byteps::{DistributedTrainer, Sgd};
/// use candle_core::{DType, Device, Tensor};
/// use candle_nn::{VarBuilder, VarMap, linear, loss::mse};
///
/// let bps = byteps::init()?;
/// let varmap = VarMap::new();
/// let layer = linear(1, 1, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
/// let mut trainer = DistributedTrainer::new(&bps, &varmap, Sgd::new(0.1).momentum(0.5))?;
///
/// let x = Tensor::new(&[[-1_f32], [0.0], [1.0]], &Device::Cpu)?;
/// let y = x.affine(2.0, 1.0)?;
/// for _ in 0..100 {
///     let forward = |vb: VarBuilder| mse(&x.apply(&linear(1, 1, vb)?)?, &y);
///     let (_loss, gradients) = byteps::candle::overlap(&mut trainer, 3, forward)?;
///     trainer.step(gradients, 3)?;
/// }
/// trainer.finish_epoch()?;
/// assert!((layer.weight().to_vec2::<f32>()?[0][0] - 2.0).abs() < 1e-3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// An error in the forward pass leaves no trace of the batch. After one in the backward pass, the
/// gradients that have been pushed cannot be taken back, and the trainer refuses another batch.
pub fn overlap(
    trainer: &mut Trainer,
    samples: usize,
    forward: impl FnOnce(VarBuilder<'_>) -> candle_core::Result<Tensor>,
) -> Result<(Tensor, GradStore)> {
    let vars = trainer.model().vars.iter();
    let first = vars.filter(|(parameter, _)| trainer.trains(parameter.name())).map(|(_, var)| var);
    let (dtype, device) = first
        .min_by_key(|var| var.device().is_cpu())
        .map_or((DType::F32, Device::Cpu), |var| (var.dtype(), var.device().clone()));
    // SAFETY: the longer borrow lies only in the loan, where it is used under the lock and never
    // copied. `Lender` takes it out before this function returns or unwinds.
    let trainer = unsafe { &mut *std::ptr::from_mut(trainer) };
    let pass = Pass { trainer, copies: HashMap::new(), is_backward: false, error: None };
    let lender = Lender(Loan(Arc::new(Mutex::new(Some(pass)))));
    let loan = &lender.0;

    let passes = || {
        let loss = forward(VarBuilder::from_backend(Box::new(loan.clone()), dtype, device))?;
        loan.with(|pass| pass.begin_backward(&loss, samples))?;
        loss.backward().map(|gradients| (loss, gradients))
    };
    passes().map_err(|cause| {
        let own = loan.lock().as_mut().and_then(|pass| pass.error.take());
        own.unwrap_or_else(|| Error::input(super::untraced(cause)))
    })
}

/// One batch's two passes.
struct Pass {
    trainer: &'static mut Trainer,
    /// What the forward pass was given for each variable, with that variable's index.
    copies: HashMap<TensorId, (usize, Tensor)>,
    is_backward: bool,
    /// The trainer's error, which would lose its kind on the way through candle.
    error: Option<Error>,
}

/// The pass, for candle's operations, which may outlive it.
#[derive(Clone)]
struct Loan(Arc<Mutex<Option<Pass>>>);

/// Ends the loan when it is dropped.
struct Lender(Loan);

impl Drop for Lender {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

impl Loan {
    fn lock(&self) -> MutexGuard<'_, Option<Pass>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<R>(
        &self,
        work: impl FnOnce(&mut Pass) -> candle_core::Result<R>,
    ) -> candle_core::Result<R> {
        match &mut *self.lock() {
            Some(pass) => work(pass),
            None => bail!("the weights from byteps::candle::overlap serve only during that call"),
        }
    }
}

impl Pass {
    fn note(&mut self, result: Result<()>) -> candle_core::Result<()> {
        result.map_err(|error| candle_core::Error::msg(self.error.insert(error)))
    }

    fn weight(&mut self, name: &str, loan: &Loan) -> candle_core::Result<Tensor> {
        let model = self.trainer.model();
        let Some(&index) = model.indices.get(name) else {
            bail!("the trainer has no variable {name:?}; create all layers before the trainer")
        };
        let (parameter, var) = &model.vars[index];
        if let Some((_, copy)) = self.copies.get(&var.id()) {
            return Ok(copy.clone());
        }
        let (name, var) = (parameter.name().to_owned(), var.clone());
        let is_on_device = parameter.is_on_device();
        let waited = self.trainer.wait(&name);
        self.note(waited)?;
        // The forward pass must change a buffer itself, and a GPU cannot copy no elements.
        if !self.trainer.trains(&name) || var.elem_count() == 0 {
            return Ok(var.into_inner());
        }
        // candle differentiates only what depends on a variable. A stand-in keeps the real one out
        // of the graph, so that any other use of it shows there.
        let stand_in = Var::zeros((), DType::F32, var.device())?;
        let hook = Hook { loan: loan.clone(), name, is_on_device };
        let copy = var.as_detached_tensor().apply_op2(&stand_in, hook)?;
        self.copies.insert(var.id(), (index, copy.clone()));
        Ok(copy)
    }

    fn begin_backward(&mut self, loss: &Tensor, samples: usize) -> candle_core::Result<()> {
        let nodes = loss.sorted_nodes();
        if let Some(&(index, _)) = nodes.iter().find_map(|node| self.copies.get(&node.id())) {
            bail!(
                "the loss uses variable {:?} both from the builder and directly, so only a part of \
                 its gradient would be pushed; take it from the builder each time",
                self.trainer.model().vars[index].0.name()
            )
        }
        self.is_backward = true;
        let begun = self.trainer.begin_backward(samples);
        self.note(begun)
    }

    fn push(&mut self, hook: &Hook, gradient: &Tensor) -> candle_core::Result<()> {
        if !self.is_backward {
            bail!("byteps::candle::overlap calls backward itself; give it only the forward pass")
        }
        let pushed = match hook.is_on_device {
            true => self.trainer.push_array(&hook.name, Flat::view(gradient)?),
            false => storage::read(gradient, |values| self.trainer.push(&hook.name, values))?,
        };
        self.note(pushed)
    }
}

impl SimpleBackend for Loan {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let weight = self.get_unchecked(name, dtype, device)?;
        if *weight.shape() != shape {
            bail!("variable {name:?} has the shape {:?}, not {shape:?}", weight.shape())
        }
        Ok(weight)
    }

    /// As with a `VarMap`, a variable that exists keeps its own type and device.
    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        self.with(|pass| pass.weight(name, self))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.lock().as_ref().is_some_and(|pass| pass.trainer.model().indices.contains_key(name))
    }
}

/// Copies its first argument, a variable's values, which fill their storage in row-major order.
struct Hook {
    loan: Loan,
    name: String,
    is_on_device: bool,
}

impl CustomOp2 for Hook {
    fn name(&self) -> &'static str {
        "byteps-push"
    }

    fn cpu_fwd(
        &self,
        values: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((values.try_clone(layout)?, layout.shape().clone()))
    }

    fn cuda_fwd(
        &self,
        values: &CudaStorage,
        layout: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((values.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        self.loan.with(|pass| pass.push(self, gradient)).map(|()| (None, None))
    }
}
