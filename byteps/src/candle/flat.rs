//! The trainer's arithmetic as candle's tensor operations, which are the same on any device.

use candle_core::{Device, Tensor};

use super::storage;
use crate::array::{Array, Elementwise};
use crate::{DType, Error, Memory, Result, Values};

/// The length of the rows that a long sum is split into, because on a GPU candle gives each sum one
/// block of threads.
const ROW_LEN: usize = 4096;

/// A candle tensor as an [`Array`]: contiguous, of one dimension, and outside the backward pass.
#[derive(Debug)]
pub struct Flat {
    tensor: Tensor,
    dtype: DType,
    /// Whether another tensor may have the same storage.
    is_shared: bool,
    /// The description of the GPU memory that was lent to the last exchange.
    #[cfg(feature = "candle-cuda")]
    lent: Option<crate::cuda::RawTensor>,
}

impl Flat {
    /// Makes a flat view of `tensor`, which is copied only if it is strided.
    pub(super) fn view(tensor: &Tensor) -> candle_core::Result<Self> {
        Ok(Self { is_shared: true, ..Self::own(tensor.detach().contiguous()?.flatten_all()?)? })
    }

    /// Wraps the result of an operation on flat tensors, whose storage no other tensor has.
    fn own(tensor: Tensor) -> candle_core::Result<Self> {
        Ok(Self {
            dtype: storage::from_candle(tensor.dtype())?,
            tensor,
            is_shared: false,
            #[cfg(feature = "candle-cuda")]
            lent: None,
        })
    }

    /// Converts to a tensor of shape `dims`. It consumes the array, because the result shares its
    /// storage.
    pub(super) fn into_shape(self, dims: &[usize]) -> candle_core::Result<Tensor> {
        self.tensor.reshape(dims)
    }

    pub(super) fn copy_into(&self, var: &candle_core::Var) -> candle_core::Result<()> {
        var.set(&self.tensor.reshape(var.shape())?)
    }

    fn apply(&self, operation: Elementwise<'_, Self>) -> candle_core::Result<Tensor> {
        let x = &self.tensor;
        match operation {
            Elementwise::Zero(dtype) => {
                Tensor::zeros(x.shape(), storage::to_candle(dtype)?, x.device())
            }
            Elementwise::Convert(dtype) if dtype != self.dtype => {
                x.to_dtype(storage::to_candle(dtype)?)
            }
            Elementwise::Convert(_) => x.force_contiguous(),
            Elementwise::Affine { factor, offset } => x.affine(factor, offset),
            Elementwise::Add(y) => x.add(&y.tensor),
            Elementwise::Multiply(y) => x.mul(&y.tensor),
            Elementwise::Divide(y) => x.div(&y.tensor),
            Elementwise::Sqrt => x.sqrt(),
            Elementwise::Limit(limit) => x.clamp(-limit, limit),
            Elementwise::KeepWhereEqual { pair: [a, b], otherwise } => {
                a.tensor.eq(&b.tensor)?.where_cond(x, &otherwise.tensor)
            }
            unknown => Err(candle_core::Error::msg(format!("there is no {unknown:?}"))),
        }
    }

    /// Returns the sum of the squares as a tensor of one element, on the same device.
    fn sum_of_squares(&self) -> candle_core::Result<Tensor> {
        let mut terms = self.tensor.to_dtype(candle_core::DType::F64)?.sqr()?;
        while terms.elem_count() > ROW_LEN {
            let rows = terms.elem_count() / ROW_LEN;
            let rest = terms.elem_count() % ROW_LEN;
            let sums = terms.narrow(0, 0, rows * ROW_LEN)?.reshape((rows, ROW_LEN))?.sum(1)?;
            terms = match rest {
                0 => sums,
                _ => Tensor::cat(&[sums, terms.narrow(0, rows * ROW_LEN, rest)?], 0)?,
            };
        }
        terms.sum_keepdim(0)
    }
}

impl Array for Flat {
    fn layout(&self) -> (DType, usize) {
        (self.dtype, self.tensor.elem_count())
    }

    fn compute(&self, operation: Elementwise<'_, Self>) -> Result<Self> {
        self.apply(operation).and_then(Self::own).map_err(device_error)
    }

    fn sums_of_squares(arrays: &[&Self]) -> Result<Vec<f64>> {
        let sums: candle_core::Result<Vec<_>> = arrays.iter().map(|a| a.sum_of_squares()).collect();
        sums.and_then(|sums| Tensor::cat(&sums, 0)?.to_vec1()).map_err(device_error)
    }

    fn download<R>(&self, visit: impl FnOnce(Values<'_>) -> R) -> Result<R> {
        let on_host = self.tensor.to_device(&Device::Cpu);
        on_host.and_then(|on_host| storage::read(&on_host, visit)).map_err(device_error)
    }

    fn upload(&self, values: Values<'_>) -> Result<Self> {
        let like = &self.tensor;
        Tensor::from_raw_buffer(values.as_bytes(), like.dtype(), like.dims(), like.device())
            .and_then(Self::own)
            .map_err(device_error)
    }
}

impl crate::Tensor for Flat {
    fn memory(&mut self) -> Result<Memory<'_>> {
        if self.is_shared {
            *self = self.compute(Elementwise::Convert(self.dtype))?;
        }
        #[cfg(feature = "candle-cuda")]
        if self.tensor.device().is_cuda() {
            // SAFETY: no other tensor has this storage, and the memory keeps `self` borrowed.
            let raw = unsafe { super::cuda::describe(&self.tensor, self.dtype) };
            return self.lent.insert(raw.map_err(device_error)?).memory();
        }
        // SAFETY: no other tensor has this storage, and the memory keeps `self` borrowed.
        unsafe { storage::lend(&self.tensor) }.map_err(device_error)
    }
}

/// Reports a failed candle operation as a device error. Shapes and types have been checked, so the
/// cause is the device: usually its memory is full.
pub(super) fn device_error(cause: candle_core::Error) -> Error {
    // The lines after the first are a backtrace, which does not belong in a verdict.
    let cause = cause.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    Error::device(format_args!("a candle operation of the trainer failed: {cause}"))
}
