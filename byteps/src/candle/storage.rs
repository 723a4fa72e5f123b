//! The elements of candle's tensors on the CPU, as slices.

use std::cell::Cell;

use candle_core::{CpuStorage, Error, InplaceOp1, Layout, Result, Storage, Tensor};

use crate::{DType, Values, ValuesMut};

/// Calls a macro with the names of the types that both candle and byteps have.
macro_rules! with_dtypes {
    ($apply:ident!($($argument:tt)*)) => {
        $apply!($($argument)* F32 F64 F16 BF16 U8 I32 I64)
    };
}

macro_rules! translate {
    ($dtype:expr, $from:ty, $to:ty, $($name:ident)*) => {
        match $dtype {
            $(<$from>::$name => Ok(<$to>::$name),)*
            other => Err(other),
        }
    };
}

pub(super) fn from_candle(dtype: candle_core::DType) -> Result<DType> {
    with_dtypes!(translate!(dtype, candle_core::DType, DType,))
        .map_err(|other| Error::msg(format!("byteps lacks the type {}", other.as_str())))
}

pub(super) fn to_candle(dtype: DType) -> Result<candle_core::DType> {
    with_dtypes!(translate!(dtype, DType, candle_core::DType,))
        .map_err(|other| Error::msg(format!("candle lacks the type {other}")))
}

/// Applies `$view` to the elements of `$storage` that `$layout` covers.
macro_rules! view {
    ($storage:expr, $layout:expr, $get:ident, $view:expr, $($dtype:ident)*) => {
        match ($storage, $layout.contiguous_offsets()) {
            $((CpuStorage::$dtype(all), Some((start, end))) => all.$get(start..end).map($view),)*
            _ => None,
        }
        .ok_or_else(|| Error::msg("its type or layout is not supported"))
    };
}

/// Calls `visit` with a CPU tensor's elements. They are copied only if the tensor is strided, which
/// gradients from `backward` are not.
pub(super) fn read<R>(tensor: &Tensor, visit: impl FnOnce(Values<'_>) -> R) -> Result<R> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err(Error::msg("it is not on the CPU")) };
    with_dtypes!(view!(storage, layout, get, Values::new,)).map(visit)
}

pub(super) fn write(tensor: &Tensor, visit: impl FnOnce(ValuesMut<'_>)) -> Result<()> {
    in_place(tensor, |storage, layout| {
        with_dtypes!(view!(storage, layout, get_mut, ValuesMut::new,)).map(visit)
    })
}

/// Lends a CPU tensor's elements to an operation.
///
/// # Safety
/// For `'a`, the tensor must live, and its storage must not be used through any tensor.
pub(super) unsafe fn lend<'a>(tensor: &Tensor) -> Result<crate::Memory<'a>> {
    in_place(tensor, |storage, layout| {
        // SAFETY: the borrow outlives candle's lock on the storage, but the caller promises that
        // nothing else uses it.
        let storage: &'a mut CpuStorage = unsafe { &mut *std::ptr::from_mut(storage) };
        with_dtypes!(view!(storage, layout, get_mut, crate::Memory::host,))
    })
}

/// Calls `visit` with a tensor's storage. A custom in-place operation is the only way in which
/// candle lends memory for writing.
fn in_place<R>(
    tensor: &Tensor,
    visit: impl FnOnce(&mut CpuStorage, &Layout) -> Result<R>,
) -> Result<R> {
    let operation = InPlace { visit: Cell::new(Some(visit)), result: Cell::new(None) };
    tensor.inplace_op1(&operation)?;
    operation.result.take().ok_or_else(|| Error::msg("candle did not lend its memory"))
}

struct InPlace<F, R> {
    visit: Cell<Option<F>>,
    result: Cell<Option<R>>,
}

impl<F: FnOnce(&mut CpuStorage, &Layout) -> Result<R>, R> InplaceOp1 for InPlace<F, R> {
    fn name(&self) -> &'static str {
        "byteps"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.result.set(self.visit.take().map(|visit| visit(storage, layout)).transpose()?);
        Ok(())
    }
}
