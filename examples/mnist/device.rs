//! The choice between the CPU and a GPU.

use anyhow::{Context, Result};
use candle_core::Device;
use clap::ValueEnum;

/// What `--device` asks for.
#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceChoice {
    /// A GPU if this build can use one and there is one, else the CPU
    Auto,
    /// The CPU
    Cpu,
    /// A GPU, or else an error
    Cuda,
}

/// Where a host's ranks train.
#[derive(Debug)]
pub enum Hardware {
    Cpu { why: String },
    Gpus { visible: usize },
}

impl DeviceChoice {
    /// Decides between the CPU and the GPUs, without opening any GPU.
    pub fn resolve(self) -> Result<Hardware> {
        self.resolve_with(|| {
            #[cfg(not(feature = "cuda"))]
            anyhow::bail!("this build has no CUDA support; build it with --features cuda");
            #[cfg(feature = "cuda")]
            Ok(byteps::cuda::devices()?)
        })
    }

    fn resolve_with(self, count_gpus: impl FnOnce() -> Result<usize>) -> Result<Hardware> {
        let gpus = || count_gpus().map(|visible| Hardware::Gpus { visible });
        match self {
            Self::Auto => Ok(gpus().unwrap_or_else(|why| Hardware::Cpu { why: why.to_string() })),
            Self::Cpu => Ok(Hardware::Cpu { why: "--device cpu".to_owned() }),
            Self::Cuda => gpus().context("--device cuda"),
        }
    }
}

impl Hardware {
    /// The GPU that a rank takes, or why it takes none.
    fn gpu(&self, local_rank: usize) -> Result<usize, &str> {
        match self {
            Self::Cpu { why } => Err(why),
            Self::Gpus { visible } => Ok(local_rank % visible),
        }
    }

    /// Opens this rank's device, and no other.
    pub fn open(&self, local_rank: usize) -> Result<Device> {
        let Ok(gpu) = self.gpu(local_rank) else { return Ok(Device::Cpu) };
        Device::new_cuda(gpu).with_context(|| format!("cannot open GPU {gpu}"))
    }

    pub fn describe(&self, local_rank: usize) -> String {
        self.gpu(local_rank).map_or_else(|why| format!("cpu ({why})"), |gpu| format!("cuda:{gpu}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_visible_gpus_in_turn() -> Result<()> {
        for choice in [DeviceChoice::Auto, DeviceChoice::Cuda] {
            let hardware = choice.resolve_with(|| Ok(3))?;
            assert_eq!([0, 1, 2, 3, 4].map(|rank| hardware.gpu(rank)), [0, 1, 2, 0, 1].map(Ok));
            assert_eq!(hardware.describe(4), "cuda:1");
        }
        assert_eq!(DeviceChoice::Cpu.resolve_with(|| Ok(3))?.gpu(0), Err("--device cpu"));
        Ok(())
    }

    #[test]
    fn without_a_gpu_auto_takes_the_cpu_and_cuda_fails_and_both_say_why() -> Result<()> {
        let none = || anyhow::bail!("no driver");
        assert_eq!(DeviceChoice::Auto.resolve_with(none)?.describe(0), "cpu (no driver)");
        let error = DeviceChoice::Cuda.resolve_with(none).unwrap_err();
        assert_eq!(format!("{error:#}"), "--device cuda: no driver");
        Ok(())
    }

    #[test]
    #[cfg(not(feature = "cuda"))]
    fn a_build_without_cuda_names_the_feature() {
        let error = format!("{:#}", DeviceChoice::Cuda.resolve().unwrap_err());
        assert!(error.contains("--features cuda") && !error.contains('\n'), "{error}");
    }
}
