//! What a trainer with DiLoCo adds to a checkpoint. The parameters' own names have the shared weights.

use std::sync::Mutex;

use bytemuck::cast_slice;

use super::StrategyRestore;
use crate::diloco::{OuterOptimizer, OuterProgress};
use crate::state::{Checkpoint, CheckpointWriter, PREFIX, Scope};
use crate::tensor::values::{Layout, OwnedValues};
use crate::trainer::model_tensor::TensorRole;
use crate::trainer::{Model, Replica};
use crate::{DType, Result, Values, lock};

fn name_of(part: &str) -> String {
    format!("{PREFIX}diloco/{part}")
}

pub(super) fn save<M: Model>(
    outer: &mut OuterOptimizer,
    replica: &mut Replica<M>,
    writer: &mut CheckpointWriter<'_>,
) -> Result<()> {
    // A rank that has run out of batches may be an outer step behind the ranks that save.
    outer.catch_up(replica)?;
    replica.save_tensors(writer, Scope::PerRank, |_| true)?;
    replica.save_optimizer_states(writer, Scope::PerRank)?;
    let scope = Scope::Replicated;
    for (at, trained) in replica.trained.iter().enumerate() {
        let (parameter, name) = (&trained.tensor.parameter, trained.name());
        let elements = outer.elements_of(at..at + 1);
        let shared = Values::new(&outer.shared_weights()[elements.clone()]);
        if parameter.dtype().is_narrow() {
            writer.add_flat(scope, &name_of(&format!("weights/{name}")), shared)?;
        }
        writer.add(scope, name, parameter.dtype(), parameter.shape(), |sink| {
            sink(OwnedValues::new(shared)?.converted(parameter.dtype())?.bytes())
        })?;
        let momentum = Values::new(&outer.momentum()[elements]);
        writer.add_flat(scope, &name_of(&format!("momentum/{name}")), momentum)?;
    }
    let OuterProgress { counts, average, samples } = outer.progress(&replica.bps)?;
    writer.add_flat(scope, &name_of("counts"), Values::new(&counts))?;
    writer.add_flat(scope, &name_of("average"), Values::new(&average))?;
    writer.add_flat(
        Scope::PerRank,
        &name_of("samples"),
        Values::new(&samples.unwrap_or_default()),
    )?;
    outer.residuals(&replica.bps).iter().try_for_each(|(name, one)| writer.add_residuals(name, one))
}

pub(super) fn load<'a, M: Model>(
    outer: &'a Mutex<OuterOptimizer>,
    replica: &Replica<M>,
    checkpoint: &mut Checkpoint,
) -> Result<StrategyRestore<'a, M>> {
    let (scope, mut weights, mut momenta) = (Scope::Replicated, Vec::new(), Vec::new());
    for (at, saved) in replica.take_tensors(checkpoint, scope, TensorRole::is_trained)? {
        let (name, wide) = (replica.tensors[at].parameter.name(), saved.layout.widened());
        momenta.push(checkpoint.take_flat(scope, &name_of(&format!("momentum/{name}")), wide)?);
        weights.push(match saved.layout.dtype.is_narrow() {
            true => checkpoint.take_flat(scope, &name_of(&format!("weights/{name}")), wide)?,
            false => saved,
        });
    }
    let counts =
        checkpoint.take_flat(scope, &name_of("counts"), Layout { dtype: DType::I64, len: 4 })?;
    let len = checkpoint.shape_of(scope, &name_of("average")).and_then(<[usize]>::first).copied();
    let layout = Layout { dtype: DType::F32, len: len.unwrap_or(0) };
    let average = checkpoint.take_flat(scope, &name_of("average"), layout)?;
    let mut residuals = Vec::new();
    for (name, own) in lock(outer).residuals(&replica.bps) {
        residuals.push(checkpoint.take_residuals(&name, &own)?);
    }
    let mut own_state = None;
    if checkpoint.saved_ranks() == replica.bps.size() {
        let layout = Layout { dtype: DType::F64, len: replica.trained.len() };
        own_state = Some((
            replica.take_tensors(checkpoint, Scope::PerRank, |_| true)?,
            replica.take_optimizer_states(checkpoint, Scope::PerRank)?,
            checkpoint.take_flat(Scope::PerRank, &name_of("samples"), layout)?,
        ));
    }
    let restart_note = own_state
        .is_none()
        .then_some(" from the shared weights, with a fresh inner optimizer, and");
    let apply = move |replica: &mut Replica<M>, checkpoint: &Checkpoint| {
        let read_all = |tensors: &[_]| -> Result<Vec<f32>> {
            let mut all = Vec::new();
            for saved in tensors {
                all.extend_from_slice(cast_slice(checkpoint.read(saved)?.bytes()));
            }
            Ok(all)
        };
        let samples =
            own_state.as_ref().map(|(_, _, samples)| checkpoint.read(samples)).transpose()?;
        let progress = OuterProgress {
            counts: bytemuck::pod_read_unaligned(checkpoint.read(&counts)?.bytes()),
            average: read_all(&[average])?,
            samples: samples.map(|samples| cast_slice(samples.bytes()).to_vec()),
        };
        let mut outer = lock(outer);
        outer.restore(&replica.bps, &read_all(&weights)?, &read_all(&momenta)?, progress);
        for ((_, own), saved) in outer.residuals(&replica.bps).iter().zip(&residuals) {
            checkpoint.restore_residuals(saved, own)?;
        }
        let Some((tensors, states, _)) = own_state else {
            replica.reset_optimizer_states()?;
            return outer.adopt_shared(replica);
        };
        replica.restore_tensors(checkpoint, &tensors)?;
        replica.restore_optimizer_states(checkpoint, &states)
    };
    Ok(StrategyRestore { apply: Box::new(apply), restart_note })
}
