//! Element types, and the memory that operations work on.

pub mod array;
pub(crate) mod copier;
pub mod device;
pub(crate) mod device_values;
pub(crate) mod divided;
pub(crate) mod mapping;
pub(crate) mod memory;
pub(crate) mod on_device;
pub(crate) mod readable;
pub(crate) mod registrable;
pub(crate) mod values;

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
// The discriminants are those of BytePS, which has no bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    U8 = 3,
    I32 = 4,
    I8 = 5,
    I64 = 6,
    BF16 = 7,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a 16-bit float, on which arithmetic is done in f32.
    pub(crate) fn is_narrow(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        use DType::*;
        [F32, F64, F16, U8, I32, I8, I64, BF16].get(usize::from(code)).copied()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A number that tensors can hold: `f32`, `f64`, [`f16`](struct@f16), [`bf16`], `u8`, `i8`, `i32`
/// or `i64`.
pub trait Element: sealed::Element + bytemuck::Pod + Send + Sync {
    /// The [`DType`] that stands for this type at run time.
    const DTYPE: DType;
}

mod sealed {
    pub trait Element {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Element for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, u8 => U8, i8 => I8, i32 => I32, i64 => I64);

/// Bytes that something else owns: a caller's tensor, a shared-memory ring buffer or a pooled
/// buffer.
///
/// A span is only an address and a length. Whoever reads or writes through one must know that the
/// memory is alive and that no one else uses it meanwhile.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a `Span` is only an address and a length. Every access through it is `unsafe`, and the
// code that makes the access must rule out races.
unsafe impl Send for Span {}

/// The address of a [`Span`] whose length is known from another span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpanStart(*mut u8);

// SAFETY: a `SpanStart` is only an address. Every access through it is `unsafe`, and the code that
// makes the access must rule out races.
unsafe impl Send for SpanStart {}

impl SpanStart {
    pub fn with_len(self, len: usize) -> Span {
        Span::new(self.0, len)
    }
}

impl From<Span> for SpanStart {
    fn from(span: Span) -> Self {
        Self(span.start)
    }
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn of(bytes: &mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len())
    }

    /// Makes a span of `bytes` that must only be read.
    pub fn read_only(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr().cast_mut(), bytes.len())
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        Self::new(self.start.wrapping_add(range.start), range.len())
    }

    /// Borrows the bytes for reading.
    ///
    /// # Safety
    /// The memory must be alive, and not written, for `'a`.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: `Span::bytes` requires the memory to be alive, and not written, for `'a`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Borrows the bytes for writing.
    ///
    /// # Safety
    /// The memory must be alive, and neither read nor written otherwise, for `'a`.
    pub unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: `Span::bytes_mut` requires the memory to be alive, and otherwise unused, for
        // `'a`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Copies the bytes of `source`, which must have the same length, into this span. Does nothing
    /// if both start at the same address.
    ///
    /// # Safety
    /// Both spans must be alive and not in use elsewhere; they are the same or do not overlap.
    #[inline]
    pub unsafe fn copy_from(self, source: Span) {
        assert_eq!(self.len, source.len);
        if self.start != source.start && self.len > 0 {
            // SAFETY: `copy_from` requires both spans to be alive, otherwise unused, and either the
            // same or disjoint. They are not the same here, and their lengths are equal.
            unsafe { std::ptr::copy_nonoverlapping(source.start, self.start, self.len) }
        }
    }
}
