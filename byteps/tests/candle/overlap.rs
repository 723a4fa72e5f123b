//! `byteps::candle::overlap`.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use byteps::candle::{Vars, overlap};
use byteps::{AdamW, DistributedTrainer, ErrorKind, Op, Runtime, Sgd};
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, ModuleT, Shape, Tensor, Var};
use candle_nn::{VarBuilder, VarMap, batch_norm, linear};

use crate::{Result, job, noise, part};

/// It has buffers, a layer that is used three times, a weight on the left of a product, and a layer
/// that some batches leave out.
fn loss(vb: VarBuilder<'_>, samples: Range<usize>) -> candle_core::Result<Tensor> {
    let x = noise(4 * samples.start..4 * samples.end).unwrap().reshape(((), 4))?;
    let x = x.to_dtype(vb.dtype())?;
    let mut h = x.apply(&linear(4, 8, vb.pp("input"))?)?;
    // candle's BatchNorm cannot train in 16 bits.
    if vb.dtype() == DType::F32 {
        h = batch_norm(8, 1e-2, vb.pp("norm"))?.forward_t(&h, true)?;
    }
    for _ in 0..3 {
        h = (h.apply(&linear(8, 8, vb.pp("again"))?)?.tanh()? + h)?;
    }
    if samples.start.is_multiple_of(3) {
        h = h.apply(&linear(8, 8, vb.pp("rare"))?)?;
    }
    h = h.apply(&linear(8, 8, vb.pp("frozen"))?)?;
    let y = vb.get((1, 8), "left")?.matmul(&h.t()?)?.t()?;
    candle_nn::loss::mse(&y, &x.mean_keepdim(1)?)
}

/// `layer_by_layer` is `None` for no overlap. Returns the hashes before and after.
fn train(ranks: usize, dtype: DType, on_device: bool, layer_by_layer: Option<bool>) -> [u64; 2] {
    job(ranks, |bps| {
        let varmap = VarMap::new();
        let vb = VarBuilder::from_varmap(&varmap, dtype, &Device::Cpu);
        loss(vb.clone(), 0..4)?;
        let vars = varmap.data().lock().unwrap().clone();
        for var in vars.values() {
            let values = (noise(0..var.elem_count())?.abs()? * 0.2)?;
            var.set(&values.reshape(var.shape())?.to_dtype(dtype)?)?;
        }
        let vars = Vars::new(vars)?.as_if_on_device(|_| on_device);
        let mut trainer = DistributedTrainer::builder(&bps, vars)
            .freeze(|parameter| parameter.name().starts_with("frozen"))
            .layer_by_layer(layer_by_layer == Some(true))
            .build(AdamW::new(0.01))?;
        let before = trainer.parameter_hash()?;
        for step in 0..6 + bps.rank() {
            let samples = part(step, &bps);
            let samples = samples.start..samples.end + 1;
            let gradients = match layer_by_layer {
                None => loss(vb.clone(), samples.clone())?.backward()?,
                Some(_) => overlap(&mut trainer, samples.len(), |vb| loss(vb, samples.clone()))?.1,
            };
            trainer.step(gradients, samples.len())?;
        }
        trainer.finish_epoch()?;
        assert_eq!(trainer.skipped_steps(), 0);
        Ok([before, trainer.parameter_hash()?])
    })
}

#[test]
fn overlap_gives_the_bits_of_plain_steps() {
    for (ranks, dtype) in [(1, DType::F32), (2, DType::F32), (3, DType::F32), (2, DType::F16)] {
        for on_device in [false, true] {
            let run = |layer_by_layer| train(ranks, dtype, on_device, layer_by_layer);
            let plain = run(None);
            assert_ne!(plain[0], plain[1]);
            assert_eq!([run(Some(false)), run(Some(true))], [plain; 2], "{ranks} of {dtype:?}");
        }
    }
}

/// An identity whose backward pass waits for a message.
struct Gate(Mutex<Receiver<()>>);

impl CustomOp1 for Gate {
    fn name(&self) -> &'static str {
        "gate"
    }

    fn cpu_fwd(&self, x: &CpuStorage, at: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((x.clone(), at.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, slope: &Tensor) -> candle_core::Result<Option<Tensor>> {
        let opened = self.0.lock().unwrap().recv_timeout(Duration::from_secs(60));
        opened.map(|()| Some(slope.clone())).map_err(candle_core::Error::msg)
    }
}

fn scalars(names: &[&str]) -> Result<Vec<(String, Var)>> {
    names.iter().map(|&name| Ok((name.into(), Var::new(&[2_f32], &Device::Cpu)?))).collect()
}

/// Rank 1 joins the last layer's exchange by its name. Only when that has ended does it let rank 0's
/// backward pass go on to the first layer.
#[test]
fn the_last_layers_exchange_ends_before_backward_reaches_the_first() {
    let (open, gate) = channel();
    let gate = Mutex::new(Some(Gate(Mutex::new(gate))));
    let run = |bps: Runtime| -> Result<f32> {
        let vars = Vars::new(scalars(&["first", "last"])?)?;
        let mut trainer = DistributedTrainer::new(&bps, vars, Sgd::new(1.0))?;
        let mut gradient = 10_f32;
        if bps.rank() == 0 {
            let gate = gate.lock().unwrap().take().unwrap();
            overlap(&mut trainer, 1, |vb| {
                vb.get(1, "first")?.apply_op1(gate)? * vb.get(1, "last")?
            })?;
        } else {
            let names = bps.namespace("trainer").namespace("0");
            names.push_pull("gradient.last", &mut gradient, Op::Average)?;
            open.send(())?;
            names.push_pull("gradient.first", &mut 0_f32, Op::Average)?;
        }
        Ok(gradient)
    };
    let seen: Result<Vec<_>> = Runtime::threads(2, run).unwrap().into_iter().collect();
    assert_eq!(seen.unwrap()[1], 6.0);
}

#[test]
fn tied_names_share_one_push_and_a_variable_outside_the_builder_is_left_to_the_step() {
    let values = job(2, |bps| {
        let mut vars = scalars(&["input", "outside"])?;
        let (tied, outside) = (vars[0].1.clone(), vars[1].1.clone());
        vars.push(("output".into(), tied.clone()));
        let mut trainer = DistributedTrainer::new(&bps, Vars::new(vars)?, Sgd::new(1.0))?;
        let (loss, gradients) = overlap(&mut trainer, 1, |vb| {
            vb.get(1, "output")?.mul(&vb.get(1, "input")?)?.mul(&outside)
        })?;
        trainer.step(gradients, 1)?;
        Ok([loss.to_vec1::<f32>()?, tied.to_vec1()?, outside.to_vec1()?].concat())
    });
    assert_eq!(values, [8.0, -6.0, -2.0]);
}

#[test]
fn a_forward_pass_that_would_push_a_wrong_gradient_is_refused_and_leaves_no_trace() {
    type Forward<'a> = &'a dyn Fn(VarBuilder<'_>) -> candle_core::Result<Tensor>;
    let value = job(2, |bps| {
        let vars = scalars(&["w"])?;
        let w = vars[0].1.clone();
        let mut trainer = DistributedTrainer::new(&bps, Vars::new(vars)?, Sgd::new(1.0))?;
        let (old, gradients) = overlap(&mut trainer, 1, |vb| vb.get(1, "w"))?;
        trainer.step(gradients, 1)?;
        assert!(old.backward().unwrap_err().to_string().contains("only during that call"));
        let refused: [(Forward<'_>, &str); 4] = [
            (&|vb| vb.get(1, "w")?.mul(&w), "\"w\" both from the builder and directly"),
            (&|vb| vb.get(1, "v"), "no variable \"v\""),
            (&|vb| vb.get(3, "w"), "has the shape [1], not [3]"),
            (&|vb| vb.get(1, "w")?.backward().and(vb.get(1, "w")), "calls backward itself"),
        ];
        for (forward, phrase) in refused {
            let error = overlap(&mut trainer, 5, forward).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Input && error.to_string().contains(phrase),
                "{error}"
            );
        }
        let (_, gradients) = overlap(&mut trainer, 1, |vb| vb.get(1, "w")? * 4.0)?;
        trainer.step(gradients, 1)?;
        Ok(w.to_vec1::<f32>()?)
    });
    assert_eq!(value, [-3.0]);
}

#[test]
fn a_verdict_keeps_its_kind_on_the_way_through_candle() {
    job(1, |bps| {
        let mut trainer =
            DistributedTrainer::new(&bps, Vars::new(scalars(&["w"])?)?, Sgd::new(1.0))?;
        let verdict = bps.abort("enough");
        assert_eq!(overlap(&mut trainer, 1, |vb| vb.get(1, "w")).unwrap_err(), verdict);
        Ok(())
    });
}
