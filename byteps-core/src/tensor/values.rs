//! Elements on the host whose type is known only at run time.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::{DType, Element, Span};
use crate::error::{Error, MEMORY_ADVICE, Result};

/// A dtype and a number of elements.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub len: usize,
}

impl Layout {
    pub fn of_bytes(dtype: DType, bytes: usize) -> Self {
        Self { dtype, len: bytes / dtype.size() }
    }

    /// The layout of a counter, such as the number of updates: one `i64`.
    pub const COUNT: Self = Self { dtype: DType::I64, len: 1 };

    pub fn bytes(self) -> usize {
        self.len.saturating_mul(self.dtype.size())
    }

    /// Returns this layout with the dtype that arithmetic is done in: f32 for f16 and bf16, and
    /// otherwise the same dtype.
    pub fn widened(self) -> Self {
        Self { dtype: if self.dtype.is_narrow() { DType::F32 } else { self.dtype }, ..self }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements of {}", self.len, self.dtype)
    }
}

/// Borrowed elements of any one type, in row-major order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Values<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Values<'a> {
    /// Borrows a slice.
    pub fn new<T: Element>(elements: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice(elements) }
    }

    /// Borrows `bytes`, which must be whole, aligned elements of `dtype`.
    pub(crate) fn of_bytes(dtype: DType, bytes: &'a [u8]) -> Self {
        Self { dtype, bytes }
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(self) -> Option<&'a [T]> {
        (self.dtype == T::DTYPE).then(|| bytemuck::cast_slice(self.bytes))
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub(crate) fn layout(self) -> Layout {
        Layout::of_bytes(self.dtype, self.bytes.len())
    }
}

impl fmt::Debug for Values<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Values({})", self.layout())
    }
}

/// [`Values`] that the trainer may change.
pub struct ValuesMut<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> ValuesMut<'a> {
    /// Borrows a slice.
    pub fn new<T: Element>(elements: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice_mut(elements) }
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout::of_bytes(self.dtype, self.bytes.len())
    }

    pub(crate) fn into_bytes(self) -> &'a mut [u8] {
        self.bytes
    }
}

impl fmt::Debug for ValuesMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ValuesMut({})", self.layout())
    }
}

/// [`Values`] with memory of their own. The type is not `Clone`, because a copy can fail for lack
/// of memory.
pub(crate) struct OwnedValues {
    layout: Layout,
    /// The bytes, kept as words so that the elements are aligned whatever their type.
    words: Vec<u64>,
}

impl OwnedValues {
    pub const EMPTY: Self = Self { layout: Layout { dtype: DType::U8, len: 0 }, words: Vec::new() };

    pub fn new(values: Values<'_>) -> Result<Self> {
        let mut copy = Self::zeros(values.layout())?;
        copy.bytes_mut().copy_from_slice(values.bytes);
        Ok(copy)
    }

    pub fn copy(&self) -> Result<Self> {
        Self::new(self.as_values())
    }

    pub fn copy_all(all: &[Self]) -> Result<Vec<Self>> {
        all.iter().map(Self::copy).collect()
    }

    pub fn zeros(layout: Layout) -> Result<Self> {
        let words = bytemuck::try_zeroed_vec(layout.bytes().div_ceil(8));
        let no_memory =
            |()| Error::input(format_args!("there is no memory for {layout}; {MEMORY_ADVICE}"));
        Ok(Self { layout, words: words.map_err(no_memory)? })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.layout.bytes()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.layout.bytes()]
    }

    pub fn span(&mut self) -> Span {
        Span::of(self.bytes_mut())
    }

    pub fn as_values(&self) -> Values<'_> {
        Values::of_bytes(self.layout.dtype, self.bytes())
    }

    /// Converts the numbers from 16 bits to f32, or back, unless they have `dtype` already.
    pub fn converted(self, dtype: DType) -> Result<Self> {
        if dtype == self.layout.dtype {
            return Ok(self);
        }
        let mut new = Self::zeros(Layout { dtype, ..self.layout })?;
        if dtype.is_narrow() {
            narrow(bytemuck::cast_slice(self.bytes()), dtype, new.bytes_mut());
        } else {
            widen(self.as_values(), bytemuck::cast_slice_mut(new.bytes_mut()));
        }
        Ok(new)
    }

    /// Converts the values to the type that arithmetic on them is done in.
    ///
    /// `master` holds the more precise f32 copies that an optimizer keeps of 16-bit elements. An
    /// element is replaced by its copy if that copy rounds to the element. Otherwise the program
    /// has set the element since the copy was made, and the element's own value is used.
    pub fn widened(self, master: Option<Values<'_>>) -> Result<Self> {
        let wide_dtype = self.layout.widened().dtype;
        let Some(master) = master else { return self.converted(wide_dtype) };
        let mut wide = self.copy()?.converted(wide_dtype)?;
        let rounded = Self::new(master)?.converted(self.layout.dtype)?;
        let is_kept = rounded.bytes().chunks(2).zip(self.bytes().chunks(2)).map(|(a, b)| a == b);
        let pairs = wide.bytes_mut().chunks_mut(4).zip(master.bytes.chunks(4)).zip(is_kept);
        for ((element, master), is_kept) in pairs {
            if is_kept {
                element.copy_from_slice(master);
            }
        }
        Ok(wide)
    }
}

/// A tensor's elements in host memory: borrowed if they were there already, or else copied from a
/// device.
pub(crate) enum OnHost<'a> {
    Borrowed(Values<'a>),
    Owned(OwnedValues),
}

impl OnHost<'_> {
    pub fn as_values(&self) -> Values<'_> {
        match self {
            Self::Borrowed(values) => *values,
            Self::Owned(values) => values.as_values(),
        }
    }

    pub fn into_owned(self) -> Result<OwnedValues> {
        match self {
            Self::Borrowed(values) => OwnedValues::new(values),
            Self::Owned(values) => Ok(values),
        }
    }
}

/// Converts f16 or bf16 elements to f32. Both sides have the same number of elements.
pub(crate) fn widen(from: Values<'_>, to: &mut [f32]) {
    match from.dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(from.bytes).convert_to_f32_slice(to),
        _ => bytemuck::cast_slice::<_, bf16>(from.bytes).convert_to_f32_slice(to),
    }
}

/// Rounds f32 elements to `dtype`, which is f16 or bf16. Both sides have the same number of
/// elements.
pub(crate) fn narrow(from: &[f32], dtype: DType, to: &mut [u8]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice_mut::<_, f16>(to).convert_from_f32_slice(from),
        _ => bytemuck::cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(from),
    }
}
