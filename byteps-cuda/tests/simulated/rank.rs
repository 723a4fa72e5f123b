//! A rank's side of a test.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs, process};

use byteps_core::{Config, DType, Element, Runtime};
use byteps_cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, result};
use byteps_cuda::{Gpu, RawTensor};
use byteps_cuda_sim::Simulation;

use crate::cases::Place;
use crate::job::{DEVICE, DIRECTORY, SEED};

pub fn number(variable: &str) -> usize {
    env::var(variable).unwrap().parse().unwrap()
}

/// In a rank's process, joins the job, runs `work`, leaves its answer and exits. In the test's own
/// process it does nothing, so a test begins with it and goes on to start jobs.
pub fn as_process(work: impl FnOnce(Runtime) -> String) {
    if Simulation::is_inside() {
        let bps = Runtime::start(Config::from_env().unwrap()).unwrap();
        let path = PathBuf::from(env::var(DIRECTORY).unwrap());
        fs::write(path.join(format!("{}.answer", bps.rank())), work(bps)).unwrap();
        process::exit(0);
    }
}

/// The same, for a rank that opens its GPU and must end without a verdict.
pub fn as_rank(work: impl FnOnce(&Runtime, &Device)) {
    as_process(|bps| {
        work(&bps, &Device::open());
        bps.shutdown().unwrap();
        String::new()
    });
}

pub fn seed() -> u64 {
    number(SEED) as u64
}

/// A rank's GPU.
pub struct Device {
    /// By seed, one of the three kinds of stream that a caller can have.
    pub stream: Arc<CudaStream>,
    /// Waits for no other stream, so it shows what has really been done.
    pub observer: Arc<CudaStream>,
}

impl Device {
    pub fn open() -> Self {
        Self::with_ordinal(number(DEVICE))
    }

    pub fn with_ordinal(ordinal: usize) -> Self {
        let context = CudaContext::new(ordinal).unwrap();
        let stream = match seed() % 3 {
            0 => context.new_stream().unwrap(),
            1 => context.default_stream(),
            _ => context.per_thread_stream(),
        };
        Self { stream, observer: context.new_stream().unwrap() }
    }

    /// Memory that cudarc does not track. The values are only on their way, on the caller's stream.
    pub fn raw(&self, values: &[f32]) -> Raw<'_> {
        self.stream.context().bind_to_thread().unwrap();
        // SAFETY: the memory is written before it is read.
        let address = unsafe { result::malloc_sync(size_of_val(values)) }.unwrap();
        let raw = Raw { device: self, address, len: values.len() };
        raw.write(values);
        raw
    }
}

/// The values are only on their way when `put` returns, and `take` waits for no stream.
impl<T: Element + DeviceRepr> Place<T> for Device {
    type Tensor = Gpu<CudaSlice<T>>;

    fn put(&self, values: Vec<T>) -> Self::Tensor {
        Gpu(self.stream.clone_htod(&values).unwrap())
    }

    fn take(&self, tensor: Self::Tensor) -> Vec<T> {
        self.observer.clone_dtoh(&tensor.0).unwrap()
    }
}

/// Some `f32` on a GPU.
pub struct Raw<'a> {
    device: &'a Device,
    pub address: u64,
    len: usize,
}

impl Raw<'_> {
    pub fn tensor(&self) -> RawTensor {
        self.tensor_on(&self.device.stream)
    }

    pub fn tensor_on(&self, stream: &CudaStream) -> RawTensor {
        let ordinal = stream.context().ordinal();
        // SAFETY: the stream outlives the tensor, and the simulation checks each use of the memory.
        unsafe { RawTensor::new(ordinal, self.address, self.len, DType::F32, stream.cu_stream()) }
    }

    /// Puts a write on the caller's stream.
    pub fn write(&self, values: &[f32]) {
        let stream = self.device.stream.cu_stream();
        // SAFETY: the simulation checks the range, and reads pageable memory during the call.
        unsafe { result::memcpy_htod_async(self.address, values, stream) }.unwrap();
    }

    /// Puts a copy from `other` on the caller's stream.
    pub fn copy_from(&self, other: &Self) {
        let stream = self.device.stream.cu_stream();
        // SAFETY: the simulation checks both ranges.
        unsafe { result::memcpy_dtod_async(self.address, other.address, 4 * self.len, stream) }
            .unwrap();
    }

    /// What is there now, whatever is pending on the caller's stream.
    pub fn peek(&self) -> Vec<f32> {
        self.read_on(&self.device.observer)
    }

    /// What is there once the caller's stream has run.
    pub fn read(&self) -> Vec<f32> {
        self.read_on(&self.device.stream)
    }

    fn read_on(&self, stream: &CudaStream) -> Vec<f32> {
        let mut values = vec![0.0; self.len];
        // SAFETY: a copy to pageable memory is over when it returns.
        unsafe { result::memcpy_dtoh_async(&mut values, self.address, stream.cu_stream()) }
            .unwrap();
        values
    }
}
