//! Fits a small burn module to a curve, with the samples spread over the ranks.
//!
//! ```sh
//! cargo build --release -p byteps --features burn,burn/flex --bin byteps --example burn
//! target/release/byteps run -n 2 target/release/examples/burn
//! ```

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor, TensorData};
use byteps::burn::Params;
use byteps::{DistributedTrainer, Result, Runtime, Sgd};

const SAMPLES: usize = 25;
const STEPS: usize = 200;
const RATE: f64 = 0.1;

#[derive(Debug, Module)]
struct Net {
    layers: Vec<Linear>,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            layers: [(1, 16), (16, 1)]
                .map(|(from, to)| LinearConfig::new(from, to).init(device))
                .into(),
        }
    }

    /// The mean squared error over the samples `x`.
    fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        let guess = self.layers[1].forward(self.layers[0].forward(x.clone()).tanh());
        (guess - (x * 2.0).sin()).square().mean()
    }
}

/// Returns a rank's samples: every `size`-th point from -1 to 1, starting at `rank`.
fn share(rank: usize, size: usize, device: &Device) -> Tensor<2> {
    let points: Vec<_> = (rank..SAMPLES)
        .step_by(size)
        .map(|at| 2.0 * at as f32 / (SAMPLES - 1) as f32 - 1.0)
        .collect();
    let shape = [points.len(), 1];
    Tensor::from_data(TensorData::new(points, shape), device)
}

/// Trains the net. Whatever weights each rank's `net` has, all ranks start from rank 0's.
fn train(bps: &Runtime, net: Net, device: &Device) -> Result<Net> {
    let (params, x) = (Params::new(net)?, share(bps.rank(), bps.size(), device));
    let mut trainer = DistributedTrainer::new(bps, params.clone(), Sgd::new(RATE))?;
    for _ in 0..STEPS {
        let loss = params.module().loss(x.clone());
        trainer.step(params.gradients(loss.backward()), x.dims()[0])?;
    }
    trainer.finish_epoch().map(|()| params.module())
}

fn main() -> Result<()> {
    let (bps, device) = (byteps::init()?, Device::flex().autodiff());
    let net = train(&bps, Net::new(&device), &device)?;
    let loss: f32 = net.loss(share(0, 1, &device)).into_scalar();
    println!("rank {}: the loss on all samples is {loss:.6}", bps.rank());
    Ok(())
}

#[cfg(test)]
mod tests {
    use burn::nn::{BatchNorm, BatchNormConfig};
    use burn::optim::{GradientsParams, SgdConfig};
    use byteps::Update;

    use super::*;

    fn numbers<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
        tensor.into_data().as_slice().unwrap().into()
    }

    #[track_caller]
    fn assert_close(got: &[f32], want: &[f32]) {
        assert!(
            got.len() == want.len()
                && got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5),
            "{got:?}, not {want:?}"
        );
    }

    #[test]
    fn ranks_match_one_process_with_burns_optimizer_on_the_whole_batch() {
        let device = Device::flex().autodiff();
        let weights = |net: Net| {
            net.layers.iter().flat_map(|layer| numbers(layer.weight.val())).collect::<Vec<_>>()
        };
        let (start, mut sgd) = (Net::new(&device), SgdConfig::new().init());
        let mut alone = start.clone();
        for _ in 0..STEPS {
            let gradients =
                GradientsParams::from_grads(alone.loss(share(0, 1, &device)).backward(), &alone);
            alone = sgd.step(RATE, alone, gradients);
        }
        let want = weights(alone);
        assert_ne!(want, weights(start.clone()));

        let own = |bps: &Runtime| if bps.rank() == 0 { start.clone() } else { Net::new(&device) };
        let with_burns_optimizer = |bps: &Runtime| -> Result<Net> {
            let (params, x, mut sgd) =
                (Params::new(own(bps))?, share(bps.rank(), 3, &device), SgdConfig::new().init());
            let mut trainer =
                DistributedTrainer::builder(bps, params.clone()).build_external(RATE)?;
            let mut optimize = |update: Update<'_, Params<Net>>| {
                params.replace(sgd.step(update.learning_rate, params.module(), update.gradients))
            };
            for _ in 0..STEPS {
                let loss = params.module().loss(x.clone());
                trainer.step_with(params.gradients(loss.backward()), x.dims()[0], &mut optimize)?;
            }
            trainer.finish_epoch_with(optimize).map(|()| params.module())
        };
        let both = |bps| {
            [train(&bps, own(&bps), &device), with_burns_optimizer(&bps)]
                .map(|net| weights(net.unwrap()))
        };
        Runtime::threads(3, both).unwrap().concat().iter().for_each(|got| assert_close(got, &want));
    }

    #[test]
    fn a_layer_with_no_gradient_is_named_and_a_late_one_is_refused() {
        let device = Device::flex().autodiff();
        let with_spare_layer = |mut net: Net| {
            net.layers.push(LinearConfig::new(1, 1).init(&device));
            net
        };
        let rank = |bps: Runtime| {
            let params = Params::new(with_spare_layer(Net::new(&device))).unwrap();
            let mut trainer =
                DistributedTrainer::new(&bps, params.clone(), Sgd::new(RATE)).unwrap();
            let loss = params.module().loss(share(0, 1, &device));
            trainer.step(params.gradients(loss.backward()), SAMPLES).unwrap();
            assert_eq!(trainer.parameters_without_gradient(), ["layers.2.bias", "layers.2.weight"]);

            let error = params.replace(with_spare_layer(params.module())).unwrap_err();
            assert!(error.to_string().contains("has other tensors"), "{error}");
        };
        Runtime::threads(2, rank).unwrap();
    }

    #[derive(Debug, Module)]
    struct Odd {
        tied: [Linear; 2],
        norm: BatchNorm,
    }

    #[test]
    fn tied_weights_stay_one_and_statistics_follow_the_root() {
        let device = Device::flex().autodiff();
        let rank = |bps: Runtime| {
            let layer = LinearConfig::new(1, 1).with_bias(false).init(&device);
            let first = numbers(layer.weight.val())[0];
            let params = Params::new(Odd {
                tied: [layer.clone(), layer],
                norm: BatchNormConfig::new(1).init(&device),
            })
            .unwrap();
            let mut trainer = DistributedTrainer::new(&bps, params.clone(), Sgd::new(1.0)).unwrap();
            for _ in 0..2 {
                let (odd, x) = (params.module(), Tensor::<2>::ones([2, 1], &device));
                drop(odd.norm.forward(x.clone() * (10.0 + bps.rank() as f64)));
                let loss = (odd.tied[0].forward(x.clone()) + odd.tied[1].forward(x)).mean();
                trainer.step(params.gradients(loss.backward()), 2).unwrap();
            }
            let odd = params.module();
            (
                first,
                [numbers(odd.tied[1].weight.val()), numbers(odd.norm.running_mean.value_sync())]
                    .concat(),
            )
        };
        let ranks = Runtime::threads(2, rank).unwrap();
        ranks.iter().for_each(|(_, got)| assert_close(got, &[ranks[0].0 - 4.0, 1.9]));
        assert!(Params::new(Net::new(&Device::flex())).is_err());
    }
}
