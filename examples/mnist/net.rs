//! The networks: convolutions, if any, and then two dense layers.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Init, Linear, VarBuilder, VarMap};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Distribution, StandardNormal};

use crate::data::{CLASSES, MNIST_SIDE};

const KERNEL: usize = 5;
/// The name and the number of filters of each convolution.
const CONVOLUTIONS: [(&str, usize); 2] = [("conv1", 20), ("conv2", 50)];

pub struct Net {
    convolutions: Vec<Convolution>,
    hidden: Linear,
    output: Linear,
}

impl Net {
    /// Builds the classic net for MNIST's images. Smaller images have no room for its convolutions,
    /// and get its dense layers alone.
    pub fn new(varmap: &VarMap, mut side: usize, seed: u64, device: &Device) -> Result<Self> {
        let mut layers = Layers::new(varmap, seed, device);
        let mut convolutions = Vec::new();
        let mut channels = 1;
        if side == MNIST_SIDE {
            for (name, filters) in CONVOLUTIONS {
                let filter = layers.dense(name, KERNEL * KERNEL * channels, filters)?;
                convolutions.push(Convolution::new(filter, side)?);
                side = pooled_side(side);
                channels = filters;
            }
        }
        let hidden = layers.dense("hidden", side * side * channels, 512)?;
        Ok(Self { convolutions, hidden, output: layers.dense("output", 512, CLASSES)? })
    }

    /// Builds the same net, with its weights from `vb`.
    pub fn with_weights(&self, vb: &VarBuilder<'_>) -> Result<Self> {
        let dense = |name, like: &Linear| {
            let (outputs, inputs) = like.weight().dims2()?;
            candle_nn::linear(inputs, outputs, vb.pp(name))
        };
        let convolutions = self.convolutions.iter().zip(CONVOLUTIONS).map(|(like, (name, _))| {
            Ok(Convolution { filter: dense(name, &like.filter)?, patches: like.patches.clone() })
        });
        Ok(Self {
            convolutions: convolutions.collect::<Result<_>>()?,
            hidden: dense("hidden", &self.hidden)?,
            output: dense("output", &self.output)?,
        })
    }
}

impl Module for Net {
    /// Maps images of shape `[batch, pixels]` to a score for each class.
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let mut features = images.unsqueeze(2)?;
        for convolution in &self.convolutions {
            features = convolution.forward(&features)?;
        }
        features.flatten_from(1)?.apply(&self.hidden)?.relu()?.apply(&self.output)
    }
}

/// Makes layers from a seed, which candle's own generator for the CPU does not take.
struct Layers {
    varmap: VarMap,
    random: StdRng,
    device: Device,
}

impl Layers {
    fn new(varmap: &VarMap, seed: u64, device: &Device) -> Self {
        Self { varmap: varmap.clone(), random: StdRng::seed_from_u64(seed), device: device.clone() }
    }

    /// Makes a dense layer with He's initialisation.
    fn dense(&mut self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let zeros = |part: &str, shape: &[usize]| {
            let path = format!("{name}.{part}");
            self.varmap.get(shape, &path, Init::Const(0.0), DType::F32, &self.device)
        };
        let (weight, bias) = (zeros("weight", &[outputs, inputs])?, zeros("bias", &[outputs])?);
        let normal = StandardNormal.sample_iter(&mut self.random).take(outputs * inputs);
        let normal = Tensor::from_vec::<_, f32>(normal.collect(), weight.shape(), &self.device)?;
        self.varmap.set_one(format!("{name}.weight"), (normal * (2.0 / inputs as f64).sqrt())?)?;
        Ok(Linear::new(weight, Some(bias)))
    }
}

/// A 5×5 convolution, ReLU and 2×2 max-pooling, on `[batch, pixels, channels]`.
///
/// It gathers the patches and multiplies them by the filters, in place of candle's `conv2d` and
/// `max_pool2d`. In candle 0.11 the backward pass of the first is slow on a CPU, and that of the
/// second gives a quarter of the true gradient.
struct Convolution {
    filter: Linear,
    /// The pixels of every patch, ordered by the patch's corner in its pooling window, then by window.
    patches: Tensor,
}

fn pooled_side(side: usize) -> usize {
    (side + 1 - KERNEL) / 2
}

impl Convolution {
    fn new(filter: Linear, side: usize) -> Result<Self> {
        let grid = |n: usize, step: usize| (0..n * n).map(move |i| (i / n * side + i % n) * step);
        let starts =
            grid(2, 1).flat_map(|corner| grid(pooled_side(side), 2).map(move |w| corner + w));
        let pixels = starts.flat_map(|start| grid(KERNEL, 1).map(move |at| (start + at) as u32));
        Ok(Self { patches: Tensor::from_iter(pixels, filter.weight().device())?, filter })
    }

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let (batch, _, channels) = images.dims3()?;
        let patches = images.index_select(&self.patches, 1)?;
        let responses = patches.reshape(((), KERNEL * KERNEL * channels))?.apply(&self.filter)?;
        let filters = responses.dim(1)?;
        // Pooling takes the larger of two halves, twice: over the window's rows, then over its
        // columns.
        let mut pooled = responses.reshape((batch, ()))?;
        for _ in 0..2 {
            let halves = pooled.chunk(2, 1)?;
            pooled = halves[0].maximum(&halves[1])?;
        }
        pooled.relu()?.reshape((batch, (), filters))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_convolution_equals_candles_own() -> Result<()> {
        let mut layers = Layers::new(&VarMap::new(), 1, &Device::Cpu);
        let filter = layers.dense("conv", KERNEL * KERNEL * 3, 4)?;
        let images = Tensor::arange(0_f32, 2.0 * 144.0 * 3.0, &Device::Cpu)?.sqr()?.sin()?;

        let kernel = filter.weight().reshape((4, KERNEL, KERNEL, 3))?.permute((0, 3, 1, 2))?;
        let planes = images.reshape((2, 12, 12, 3))?.permute((0, 3, 1, 2))?.contiguous()?;
        let want = planes.conv2d(&kernel.contiguous()?, 0, 1, 1, 1)?.relu()?.max_pool2d(2)?;
        let got = Convolution::new(filter, 12)?.forward(&images.reshape((2, 144, 3))?)?;

        let difference = (got - want.flatten_from(2)?.transpose(1, 2)?)?;
        assert!(difference.abs()?.max_all()?.to_scalar::<f32>()? < 1e-5);
        Ok(())
    }
}
