//! What operations accept: contiguous elements, on the host or on a device.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::device::{Device, Fence};
use crate::error::Result;
use crate::tensor::{DType, Element, Span};

/// Contiguous elements that an operation can work on in place: one [`Element`]; a slice, array,
/// `Vec` or boxed slice of them; or a tensor on a [device](crate::device).
pub trait Tensor {
    /// Lends the elements to one operation. It is called on the thread that starts the operation.
    fn memory(&mut self) -> Result<Memory<'_>>;
}

/// A tensor's elements, lent to an operation.
pub struct Memory<'a> {
    pub(crate) dtype: DType,
    /// Empty if the elements are on a device.
    pub(crate) host: Span,
    pub(crate) device: Option<Box<OnDevice>>,
    pub(crate) is_in_stream: bool,
    lent: PhantomData<&'a mut [u8]>,
}

pub(crate) struct OnDevice {
    pub device: Arc<dyn Device>,
    pub address: u64,
    pub bytes: usize,
    /// Taken away when the caller's stream must be let go before the operation has ended.
    pub fence: Option<Box<dyn Fence>>,
}

impl<'a> Memory<'a> {
    /// Elements in ordinary memory.
    pub fn host<T: Element>(elements: &'a mut [T]) -> Self {
        let host = Span::of(bytemuck::cast_slice_mut(elements));
        Self { dtype: T::DTYPE, host, device: None, is_in_stream: false, lent: PhantomData }
    }

    /// `len` elements at `address` on `device`, which the operation touches once `fence` is passed.
    ///
    /// # Safety
    /// The elements must stay allocated for `'a`, and work that does not precede the fence must
    /// leave them alone meanwhile.
    pub unsafe fn device(
        device: Arc<dyn Device>,
        address: u64,
        len: usize,
        dtype: DType,
        fence: Box<dyn Fence>,
    ) -> Self {
        let bytes = len.saturating_mul(dtype.size());
        let device = Some(Box::new(OnDevice { device, address, bytes, fence: Some(fence) }));
        Self { dtype, host: Span::EMPTY, device, is_in_stream: false, lent: PhantomData }
    }

    /// Makes an asynchronous call order the caller's later work on the device after the result,
    /// with [`Fence::hold_stream`].
    ///
    /// The call waits on the host instead if the device cannot do that, and on a name's first use
    /// with this length, dtype, operation and root: that may load kernels or allocate, which can wait for the very stream that is held.
    pub fn in_stream(self) -> Self {
        Self { is_in_stream: true, ..self }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.device.as_ref().map_or(self.host.len(), |device| device.bytes)
    }
}

impl fmt::Debug for Memory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut memory = f.debug_struct("Memory");
        memory.field("dtype", &self.dtype).field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}

macro_rules! tensors {
    ($([$($generics:tt)*] $tensor:ty => $as_slice:expr;)*) => {$(
        impl<$($generics)*> Tensor for $tensor {
            fn memory(&mut self) -> Result<Memory<'_>> {
                Ok(Memory::host::<T>($as_slice(self)))
            }
        }
    )*};
}
tensors! {
    [T: Element] T => std::slice::from_mut;
    [T: Element] [T] => AsMut::as_mut;
    [T: Element, const N: usize] [T; N] => AsMut::as_mut;
    [T: Element] Vec<T> => AsMut::as_mut;
    [T: Element] Box<[T]> => AsMut::as_mut;
}
