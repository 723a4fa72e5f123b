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
/// # Errors
/// Returns the first error of `forward`, of candle or of the trainer. An error in the forward pass
/// leaves no trace of the batch. After one in the backward pass, the gradients that have been pushed
/// cannot be taken back, and the trainer refuses another batch.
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
    // SAFETY: the `'static` borrow exists only in the `SharedPass`, where it is used under the lock and
    // never copied. `PassGuard` takes it out before this function returns or unwinds.
    let trainer = unsafe { &mut *std::ptr::from_mut(trainer) };
    let pass = Pass { trainer, copies: HashMap::new(), is_backward: false, error: None };
    let guard = PassGuard(SharedPass(Arc::new(Mutex::new(Some(pass)))));
    let shared = &guard.0;

    let passes = || {
        let loss = forward(VarBuilder::from_backend(Box::new(shared.clone()), dtype, device))?;
        shared.with(|pass| pass.begin_backward(&loss, samples))?;
        loss.backward().map(|gradients| (loss, gradients))
    };
    passes().map_err(|cause| {
        let own = shared.lock().as_mut().and_then(|pass| pass.error.take());
        own.unwrap_or_else(|| Error::input(super::without_backtrace(cause)))
    })
}

/// The state of one batch's forward and backward passes.
struct Pass {
    trainer: &'static mut Trainer,
    /// What the forward pass was given for each variable, with that variable's index.
    copies: HashMap<TensorId, (usize, Tensor)>,
    is_backward: bool,
    /// The trainer's error, which would lose its kind on the way through candle.
    error: Option<Error>,
}

/// The handle by which candle's operations reach the [`Pass`]. They may outlive the pass, and then
/// find none.
#[derive(Clone)]
struct SharedPass(Arc<Mutex<Option<Pass>>>);

/// Takes the [`Pass`] out of its shared handle when dropped.
struct PassGuard(SharedPass);

impl Drop for PassGuard {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

impl SharedPass {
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
    /// Keeps the trainer's error, if there is one, and turns it into an error of candle.
    fn keep_error(&mut self, result: Result<()>) -> candle_core::Result<()> {
        result.map_err(|error| candle_core::Error::msg(self.error.insert(error)))
    }

    /// Returns the tensor that the forward pass uses for the variable `name`.
    fn weight(&mut self, name: &str, shared: &SharedPass) -> candle_core::Result<Tensor> {
        let model = self.trainer.model();
        let Some(&index) = model.indices.get(name) else {
            bail!("the trainer has no variable {name:?}; create all layers before the trainer")
        };
        let (parameter, var) = &model.vars[index];
        if let Some((_, copy)) = self.copies.get(&var.id()) {
            return Ok(copy.clone());
        }
        let name = parameter.name().to_owned();
        let var = var.clone();
        let is_on_device = parameter.is_on_device();
        let waited = self.trainer.wait(&name);
        self.keep_error(waited)?;
        // These get no copy: the forward pass must change a buffer in place, and a GPU cannot copy
        // an empty tensor.
        if !self.trainer.trains(&name) || var.elem_count() == 0 {
            return Ok(var.into_inner());
        }
        // candle differentiates only what depends on a variable. A stand-in keeps the real one out
        // of the graph, so that any other use of it shows there.
        let stand_in = Var::zeros((), DType::F32, var.device())?;
        let hook = PushOp { shared: shared.clone(), name, is_on_device };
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
        self.keep_error(begun)
    }

    fn push(&mut self, hook: &PushOp, gradient: &Tensor) -> candle_core::Result<()> {
        if !self.is_backward {
            bail!("byteps::candle::overlap calls backward itself; give it only the forward pass")
        }
        let pushed = if hook.is_on_device {
            self.trainer.push_array(&hook.name, Flat::view(gradient)?)
        } else {
            storage::read(gradient, |values| self.trainer.push(&hook.name, values))?
        };
        self.keep_error(pushed)
    }
}

impl SimpleBackend for SharedPass {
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

/// A candle operation whose backward pass pushes the gradient. Its forward pass copies the first
/// argument, a variable's values, which fill their storage in row-major order.
struct PushOp {
    shared: SharedPass,
    name: String,
    is_on_device: bool,
}

impl CustomOp2 for PushOp {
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
        self.shared.with(|pass| pass.push(self, gradient))?;
        Ok((None, None))
    }
}
