//! The path of variables on a GPU, run on the CPU: against PyTorch, and against the path of slices.

use byteps::candle::Vars;
use byteps::{
    AdamW, DistributedTrainer, ErrorKind, Optimizer, Parameter, Runtime, Sgd, Step, Update, Values,
};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};

use crate::{Result, assert_close, job, noise, oracle};

/// Selects the variables that are treated as if they were on a GPU.
type Path = fn(&Parameter) -> bool;
const SLICES: Path = |_| false;
const OPERATIONS: Path = |_| true;
const BOTH: Path = |parameter| parameter.name().len() % 2 == 0;

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

fn gradient_of(var: &Var, gradient: Tensor) -> GradStore {
    let mut gradients = GradStore::default();
    gradients.insert(var, gradient);
    gradients
}

fn one_variable(var: &Var, path: Path) -> Result<Vars> {
    Ok(Vars::new([("w", var.clone())])?.as_if_on_device(path))
}

#[test]
fn optimizers_match_pytorch() {
    for dtype in [DType::F32, DType::F64] {
        let tensor = |numbers: &[f64]| Tensor::new(numbers, &Device::Cpu)?.to_dtype(dtype);
        job(2, |bps| {
            for case in oracle::cases() {
                let var = Var::from_tensor(&tensor(&case.weights)?)?;
                let vars = one_variable(&var, OPERATIONS)?;
                let mut trainer = DistributedTrainer::new(&bps, vars, case.optimizer)?;
                for step in case.steps {
                    step.rate.map(|rate| trainer.set_learning_rate(rate)).transpose()?;
                    trainer.step(gradient_of(&var, tensor(&step.gradient)?), 1)?;
                    step.assert_weights(var.to_dtype(DType::F64)?.to_vec1()?);
                }
            }
            Ok(())
        });
    }
}

/// Variables of every kind, whose gradients are made up.
struct Zoo(Vec<(&'static str, Var)>);

impl Zoo {
    fn new(rank: usize, dtype: DType) -> Result<Self> {
        // The longest is summed as rows and a rest.
        let shapes: [(_, &[usize]); 8] = [
            ("matrix", &[3, 4]),
            ("longest", &[9000]),
            ("scalar", &[]),
            ("empty", &[0, 2]),
            ("rare", &[5]),
            ("never", &[2]),
            ("frozen", &[2]),
            ("running_var", &[3]),
        ];
        let mut vars = vec![("num_batches_tracked", Var::new(rank as i64, &Device::Cpu)?)];
        for (name, shape) in shapes {
            let values = noise(rank..rank + shape.iter().product::<usize>())?;
            vars.push((name, Var::from_tensor(&values.reshape(shape)?.to_dtype(dtype)?)?));
        }
        Ok(Self(vars))
    }

    fn vars(&self, path: Path) -> Result<Vars> {
        Ok(Vars::new(self.0.clone())?.as_if_on_device(path))
    }

    /// Changes the buffers as a forward pass would. Batch 3 of rank 1 overflows.
    fn backward(&self, rank: usize, batch: usize) -> Result<GradStore> {
        let mut gradients = GradStore::default();
        for (name, var) in &self.0 {
            let scale = match *name {
                "running_var" | "num_batches_tracked" => {
                    var.set(&var.affine(1.0, 1.0 + rank as f64)?)?;
                    continue;
                }
                "never" => continue,
                "rare" if (rank + batch) % 7 != 2 => continue,
                "matrix" if (rank, batch) == (1, 3) => f64::INFINITY,
                _ => 1.0 / (1 + batch) as f64,
            };
            let first = 100 * batch + 10 * rank;
            let gradient = (noise(first..first + var.elem_count())? * scale)?;
            gradients.insert(var, gradient.reshape(var.shape())?.to_dtype(var.dtype())?);
        }
        Ok(gradients)
    }

    fn values(&self) -> Result<Vec<f32>> {
        let values =
            self.0.iter().map(|(_, var)| var.flatten_all()?.to_dtype(DType::F32)?.to_vec1());
        Ok(values.collect::<candle_core::Result<Vec<Vec<f32>>>>()?.concat())
    }
}

#[derive(Debug, PartialEq)]
struct Trained {
    values: Vec<f32>,
    hash: u64,
    state: Vec<(String, Vec<u8>)>,
    /// The gradient's norm in the first step.
    norm: f32,
}

/// Two epochs on three ranks that differ in their numbers of batches and of samples.
fn train_zoo(path: Path, dtype: DType, optimizer: &Optimizer, norm_max: f64) -> Trained {
    job(3, |bps| {
        let (rank, zoo) = (bps.rank(), Zoo::new(bps.rank(), dtype)?);
        let mut trainer = DistributedTrainer::builder(&bps, zoo.vars(path)?)
            .freeze(|parameter| parameter.name() == "frozen")
            .group("plain", |parameter| parameter.name() == "scalar", Sgd::new(0.2))
            .accumulate(2)
            .clip_norm(norm_max)
            .drift_check_interval(1)
            .build(optimizer.clone())?;
        let mut steps = Vec::new();
        for _ in 0..2 {
            for batch in 0..5 + 2 * rank {
                steps.push(trainer.step(zoo.backward(rank, batch)?, (rank + 2 * batch) % 5)?);
            }
            trainer.finish_epoch()?;
            // A master copy must follow the weights that this changes, and only those.
            let (_, longest) = &zoo.0[2];
            longest.set(&longest.clamp(-0.5, 0.5)?)?;
        }
        assert_eq!((trainer.steps(), trainer.skipped_steps(), steps[3]), (10, 2, Step::Skipped));
        let Step::Applied { gradient_norm, .. } = steps[1] else { panic!("{steps:?}") };
        let (hash, state) = (trainer.parameter_hash()?, trainer.optimizer_state()?);
        let state = state.iter().map(|(name, values)| (name.into(), values.as_bytes().to_vec()));
        Ok(Trained {
            values: zoo.values()?,
            hash,
            state: state.collect(),
            norm: gradient_norm as f32,
        })
    })
}

#[test]
fn sgd_gives_the_bits_of_the_slice_path_in_every_situation() {
    let sgd = Sgd::new(0.1).momentum(0.9).weight_decay(0.01);
    for (dtype, sgd) in
        FLOATS.into_iter().zip([sgd.clone().nesterov(true), sgd.dampening(0.3)].iter().cycle())
    {
        let train = |path| train_zoo(path, dtype, &sgd.clone().into(), f64::INFINITY);
        let want = train(SLICES);
        assert!(train(OPERATIONS) == want, "{dtype:?}");
        assert!(train(BOTH) == want, "{dtype:?}, on both paths");
    }
}

#[test]
fn clipped_adam_comes_within_rounding_of_the_slice_path() {
    // For 16 bits, one unit in the last place of a weight above 1.
    for (dtype, tolerance) in FLOATS.into_iter().zip([1e-6, 1e-7, 1e-3, 8e-3]) {
        // A large epsilon lets the gradient's scale, and so the clipping, show in Adam's step.
        let train = |path| train_zoo(path, dtype, &AdamW::new(0.05).epsilon(0.01).into(), 2.0);
        let (got, want) = (train(OPERATIONS), train(SLICES));
        assert!(got.norm == want.norm && got.norm > 2.0, "{}, not {}", got.norm, want.norm);
        assert_close(&got.values, &want.values, tolerance);
    }
}

#[test]
fn a_saved_state_resumes_with_the_same_bits_on_either_path() {
    job(2, |bps| {
        let start = |zoo: &Zoo, path| -> Result<_> {
            Ok(DistributedTrainer::new(&bps, zoo.vars(path)?, Sgd::new(0.01).momentum(0.9))?)
        };
        for (from, to) in [(OPERATIONS, OPERATIONS), (OPERATIONS, SLICES), (SLICES, OPERATIONS)] {
            let (old, new) = (Zoo::new(0, DType::BF16)?, Zoo::new(0, DType::BF16)?);
            let mut unbroken = start(&old, from)?;
            for batch in 0..3 {
                unbroken.step(old.backward(bps.rank(), batch)?, 1)?;
            }
            for ((_, new), (_, old)) in new.0.iter().zip(&old.0) {
                new.set(old)?;
            }
            let mut resumed = start(&new, to)?;
            let saved = unbroken.optimizer_state()?;
            let short = saved.iter().chain([("parameter/rare/master", Values::new(&[0_f32]))]);
            let error = resumed.restore_optimizer_state(short).unwrap_err();
            assert!(error.to_string().contains("1 elements of f32, not 5"), "{error}");
            resumed.restore_optimizer_state(saved.iter())?;
            for batch in 4..7 {
                unbroken.step(old.backward(bps.rank(), batch)?, 1)?;
                resumed.step(new.backward(bps.rank(), batch)?, 1)?;
            }
            assert_eq!(resumed.parameter_hash()?, unbroken.parameter_hash()?);
            assert_eq!(resumed.optimizer_state()?, unbroken.optimizer_state()?);
        }
        Ok(())
    });
}

#[test]
fn no_tensor_that_the_user_holds_is_overwritten_by_an_exchange() {
    for dtype in FLOATS {
        let pair =
            |scale| Tensor::new(&[[3.0 * scale], [4.0 * scale]], &Device::Cpu)?.to_dtype(dtype);
        let held = job(2, |bps| {
            let var = Var::zeros((2, 1), dtype, &Device::Cpu)?;
            let builder = DistributedTrainer::builder(&bps, one_variable(&var, OPERATIONS)?);
            let mut trainer = builder.clip_norm(10.0).build_external(1.0)?;
            let mut averages = Vec::new();
            let mut keep = |update: Update<'_, Vars>| -> Result<()> {
                averages.extend(update.gradients.get(&var).cloned());
                Ok(())
            };
            for scale in [1.0, 4.0].into_iter().take(1 + bps.rank()) {
                let own = pair(scale * bps.rank() as f64)?;
                trainer.step_with(gradient_of(&var, own.clone()), 1, &mut keep)?;
                let change = (own - pair(scale * bps.rank() as f64)?)?.to_dtype(DType::F32)?;
                assert_eq!(change.to_vec2::<f32>()?, [[0.0]; 2]);
            }
            trainer.finish_epoch_with(keep)?;
            Ok(Tensor::cat(&averages, 1)?.to_dtype(DType::F32)?.to_vec2::<f32>()?)
        });
        // The second is rank 1's alone, clipped to half its length.
        assert_eq!(held, [[1.5, 6.0], [2.0, 8.0]]);
    }
}

#[test]
fn a_gradient_whose_squares_overflow_f32_is_clipped_and_not_skipped() {
    let after = job(2, |bps| {
        let var = Var::zeros(4, DType::F32, &Device::Cpu)?;
        let builder = DistributedTrainer::builder(&bps, one_variable(&var, OPERATIONS)?);
        let mut trainer = builder.clip_norm(1.0).build(Sgd::new(1.0))?;
        let error = trainer.step(gradient_of(&var, var.to_dtype(DType::F64)?), 1).unwrap_err();
        assert!(
            error.to_string().contains("has 4 elements of f64, not 4 elements of f32"),
            "{error}"
        );
        trainer.step(gradient_of(&var, Tensor::full(1e30_f32, 4, &Device::Cpu)?), 1)?;
        Ok(var.to_vec1::<f32>()?)
    });
    assert_close(&after, &[-0.5; 4], 1e-6);
}

#[test]
fn replicas_that_drift_or_lie_in_different_places_get_a_verdict() -> Result<()> {
    for (paths, phrase) in [
        ([OPERATIONS; 2], "parameter 'w' is not the same on rank 1"),
        ([OPERATIONS, SLICES], "f32[2] on a device on rank 0, f32[2] on rank 1"),
    ] {
        let results = Runtime::threads(2, |bps| -> Result<()> {
            let var = Var::zeros(2, DType::F32, &Device::Cpu)?;
            let vars = one_variable(&var, paths[bps.rank()])?;
            let mut trainer = DistributedTrainer::new(&bps, vars, Sgd::new(1.0))?;
            var.set(&var.affine(1.0, bps.rank() as f64)?)?;
            Ok(trainer.finish_epoch()?)
        })?;
        for result in results {
            let error = result.unwrap_err().downcast::<byteps::Error>()?;
            assert!(
                error.kind() == ErrorKind::Mismatch && error.to_string().contains(phrase),
                "{error}"
            );
        }
    }
    Ok(())
}
