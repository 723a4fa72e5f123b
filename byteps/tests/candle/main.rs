//! The trainer on candle models, with real ranks as threads.
#![cfg(feature = "candle")]

mod operations;
#[path = "../../../byteps-core/tests/trainer/oracle.rs"]
mod oracle;
mod overlap;

use std::fmt::Debug;
use std::ops::Range;

use byteps::candle::Vars;
use byteps::{
    AdamW, DistributedTrainer, Elastic, ErrorKind, IntoModel, KVStore, Runtime, Sgd, StoreType,
    Update,
};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_nn::{BatchNorm, Linear, Optimizer, VarBuilder, VarMap};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Two dense layers, with or without BatchNorm between them.
struct Net {
    varmap: VarMap,
    dtype: DType,
    hidden: Linear,
    norm: Option<BatchNorm>,
    output: Linear,
}

impl Net {
    /// The root's weights are always the same. The other ranks' are random.
    fn new(rank: usize, dtype: DType, with_norm: bool) -> Result<Self> {
        let varmap = VarMap::new();
        let vb = VarBuilder::from_varmap(&varmap, dtype, &Device::Cpu);
        let hidden = candle_nn::linear(4, 8, vb.pp("hidden"))?;
        let output = candle_nn::linear(8, 1, vb.pp("output"))?;
        for var in varmap.all_vars().into_iter().filter(|_| rank == 0) {
            let values = (noise(0..var.elem_count())? * 0.4)?;
            var.set(&values.reshape(var.shape())?.to_dtype(dtype)?)?;
        }
        let norm = with_norm.then(|| candle_nn::batch_norm(8, 1e-5, vb.pp("norm"))).transpose()?;
        Ok(Self { varmap, dtype, hidden, norm, output })
    }

    fn loss(&self, samples: Range<usize>) -> Result<Tensor> {
        let x =
            noise(4 * samples.start..4 * samples.end)?.reshape(((), 4))?.to_dtype(self.dtype)?;
        let mut hidden = x.apply(&self.hidden)?;
        if let Some(norm) = &self.norm {
            hidden = norm.forward_t(&hidden, true)?;
        }
        Ok(candle_nn::loss::mse(&hidden.tanh()?.apply(&self.output)?, &x.mean_keepdim(1)?)?)
    }

    fn vars(&self, as_if_on_device: bool) -> Result<Vars> {
        Ok(self.varmap.into_model()?.as_if_on_device(|_| as_if_on_device))
    }

    fn backward(&self, samples: Range<usize>) -> Result<GradStore> {
        Ok(self.loss(samples)?.backward()?)
    }

    /// All variables, in the order of their names.
    fn values(&self) -> Result<Vec<f32>> {
        let mut vars: Vec<_> = self.varmap.data().lock().unwrap().clone().into_iter().collect();
        vars.sort_by(|a, b| a.0.cmp(&b.0));
        let flat: Vec<_> = vars.iter().map(|(_, var)| var.flatten_all().unwrap()).collect();
        Ok(Tensor::cat(&flat, 0)?.to_dtype(DType::F32)?.to_vec1()?)
    }
}

fn noise(range: Range<usize>) -> Result<Tensor> {
    Ok(Tensor::from_iter(range.map(|at| ((at * at + 1) as f32).sin()), &Device::Cpu)?)
}

/// Runs a job whose ranks must all return the same values.
fn job<R: Send + PartialEq + Debug>(size: usize, rank: impl Fn(Runtime) -> Result<R> + Sync) -> R {
    let mut all: Vec<_> =
        Runtime::threads(size, rank).unwrap().into_iter().map(Result::unwrap).collect();
    all.dedup();
    assert_eq!(all.len(), 1, "the ranks differ: {all:?}");
    all.remove(0)
}

/// A rank's part of the 16 samples of a step. The parts differ in size.
fn part(step: usize, bps: &Runtime) -> Range<usize> {
    let edge = |rank: usize| 16 * step + 16 * rank.pow(2) / bps.size().pow(2);
    edge(bps.rank())..edge(bps.rank() + 1)
}

/// Twenty steps of candle's own AdamW, with no trainer.
fn one_process() -> Result<Vec<f32>> {
    let net = Net::new(0, DType::F32, false)?;
    let mut optimizer = candle_nn::AdamW::new_lr(net.varmap.all_vars(), 0.01)?;
    for step in 0..20 {
        optimizer.step(&net.backward(16 * step..16 * (step + 1))?)?;
    }
    net.values()
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    let close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance);
    assert!(close && got.len() == want.len(), "{got:?} is not {want:?}");
}

fn train_built_in(workers: usize, dtype: DType, as_if_on_device: bool) -> Vec<f32> {
    job(workers, |bps| {
        let net = Net::new(bps.rank(), dtype, false)?;
        let mut trainer =
            DistributedTrainer::new(&bps, net.vars(as_if_on_device)?, AdamW::new(0.01))?;
        for samples in (0..20).map(|step| part(step, &bps)) {
            trainer.step(net.backward(samples.clone())?, samples.len())?;
        }
        trainer.finish_epoch()?;
        net.values()
    })
}

#[test]
fn workers_with_uneven_batches_match_plain_candle_on_the_whole_batch() -> Result<()> {
    let want = one_process()?;
    for as_if_on_device in [false, true] {
        for workers in 1..=3 {
            assert_close(&train_built_in(workers, DType::F32, as_if_on_device), &want, 1e-5);
        }
        assert_close(&train_built_in(2, DType::F64, as_if_on_device), &want, 1e-5);
        assert_close(&train_built_in(2, DType::F16, as_if_on_device), &want, 5e-3);
    }
    Ok(())
}

#[test]
fn candles_own_optimizer_takes_the_averaged_gradients() -> Result<()> {
    let train = |as_if_on_device| {
        job(3, |bps| {
            let net = Net::new(bps.rank(), DType::F32, false)?;
            let mut trainer = DistributedTrainer::builder(&bps, net.vars(as_if_on_device)?)
                .build_external(0.01)?;
            let mut optimizer = candle_nn::AdamW::new_lr(net.varmap.all_vars(), 0.0)?;
            let mut optimize = |update: Update<'_, Vars>| {
                optimizer.set_learning_rate(update.learning_rate);
                optimizer.step(&update.gradients)
            };
            for samples in (0..20).map(|step| part(step, &bps)) {
                trainer.step_with(net.backward(samples.clone())?, samples.len(), &mut optimize)?;
            }
            trainer.finish_epoch_with(optimize)?;
            net.values()
        })
    };
    assert_close(&train(false), &one_process()?, 1e-5);
    assert_eq!(train(true), train(false));
    Ok(())
}

#[test]
fn a_batch_norm_model_trains_without_a_false_drift_alarm() {
    let train = |as_if_on_device| {
        job(3, |bps| {
            let net = Net::new(bps.rank(), DType::F32, true)?;
            let builder = DistributedTrainer::builder(&bps, net.vars(as_if_on_device)?)
                .drift_check_interval(1);
            let mut trainer = builder.build(Sgd::new(0.05).momentum(0.5))?;
            let before = net.loss(0..64)?.to_scalar::<f32>()?;
            for _ in 0..5 {
                // The root runs out first.
                for batch in 0..3 + bps.rank() {
                    let first = 16 * (3 * batch + bps.rank());
                    trainer.step(net.backward(first..first + 16)?, 16)?;
                }
                trainer.finish_epoch()?;
            }
            let values = net.values()?;
            assert_ne!(net.norm.as_ref().unwrap().running_var().to_vec1::<f32>()?, [1.0; 8]);
            assert!(net.loss(0..64)?.to_scalar::<f32>()? < before / 4.0);
            Ok(values)
        })
    };
    assert_eq!(train(true), train(false));
}

#[test]
fn tied_weights_step_once_and_gradients_may_be_views() {
    let train = |as_if_on_device| {
        job(2, |bps| {
            let var = Var::zeros((2, 2), DType::F32, &Device::Cpu)?;
            let vars = Vars::new([("input", var.clone()), ("output", var.clone())])?;
            let vars = vars.as_if_on_device(|_| as_if_on_device);
            let mut trainer = DistributedTrainer::new(&bps, vars, Sgd::new(1.0))?;
            let mut step = |gradient| {
                let mut gradients = GradStore::default();
                gradients.insert(&var, gradient);
                trainer.step(gradients, 1)
            };
            let rows = Tensor::new(&[[9_f32, 9.0], [1.0, 2.0], [3.0, 4.0]], &Device::Cpu)?;
            let square = rows.narrow(0, 1, 2)?;
            let error = step(square.flatten_all()?).unwrap_err();
            assert!(
                error.to_string().contains("\"input\": its shape is [4], not [2, 2]"),
                "{error}"
            );
            step(square.t()?)?;
            step(square)?;
            Ok(var.flatten_all()?.to_vec1::<f32>()?)
        })
    };
    assert_eq!([false, true].map(train), [[-2.0, -5.0, -5.0, -8.0]; 2]);
}

#[test]
fn a_variable_of_an_unknown_type_is_refused_by_name() -> Result<()> {
    let error = Vars::new([("ids", Var::zeros(2, DType::U32, &Device::Cpu)?)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains("\"ids\" is of type u32"), "{error}");
    Ok(())
}

#[test]
fn a_variable_that_is_made_after_its_trainer_is_an_error() {
    for name in ["late.weight", "output.bias"] {
        job(2, |bps| {
            let net = Net::new(bps.rank(), DType::F32, false)?;
            let mut trainer = DistributedTrainer::new(&bps, &net.varmap, Sgd::new(0.1))?;
            // Another name for a variable that the trainer has is no new variable.
            let tied = net.varmap.all_vars().remove(0);
            net.varmap.data().lock().unwrap().insert("tied".into(), tied);
            trainer.step(net.backward(0..4)?, 4)?;

            let late = Var::zeros(1, DType::F32, &Device::Cpu)?;
            net.varmap.data().lock().unwrap().insert(name.into(), late);
            let plain = trainer.step(net.backward(0..4)?, 4).unwrap_err();
            assert_eq!(trainer.begin_backward(4), Err(plain.clone()));
            assert_eq!((plain.kind(), trainer.steps()), (ErrorKind::Input, 1));
            assert!(plain.to_string().contains(&format!("{name:?} was added to the")), "{plain}");
            Ok(())
        });
    }
}

#[test]
fn candle_itself_reads_the_trained_model_from_a_checkpoint() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (dtype, as_if_on_device) in [(DType::F32, false), (DType::F16, true)] {
        for is_elastic in [false, true] {
            job(2, |bps| {
                let net = Net::new(bps.rank(), dtype, dtype == DType::F32)?;
                let builder = DistributedTrainer::builder(&bps, net.vars(as_if_on_device)?);
                let builder = match is_elastic {
                    true => builder.elastic(Elastic::eamsgd().period(2)),
                    false => builder.kvstore(&KVStore::new(&bps, StoreType::DistSync)?),
                };
                let (mut trainer, before) = (builder.build(Sgd::new(0.01))?, net.values()?);
                for samples in (0..6).map(|step| part(step, &bps)) {
                    trainer.step(net.backward(samples.clone())?, samples.len())?;
                }
                trainer.finish_training().and_then(|()| trainer.save(file.path()))?;
                let mut fresh = Net::new(1, dtype, dtype == DType::F32)?;
                fresh.varmap.load(file.path())?;
                assert!(fresh.values()? == net.values()? && net.values()? != before);
                net.values()
            });
        }
    }
    Ok(())
}
