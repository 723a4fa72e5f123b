//! Checks the arguments that C passes, as far as they can be checked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use byteps::internal::foreign::Foreign;
use byteps::{DType, Error, Result};

/// The types of elements have BytePS's numbers. This is `float`.
pub const BYTEPS_FLOAT32: c_int = 0;
/// `double`
pub const BYTEPS_FLOAT64: c_int = 1;
/// IEEE half precision
pub const BYTEPS_FLOAT16: c_int = 2;
/// `uint8_t`
pub const BYTEPS_UINT8: c_int = 3;
/// `int32_t`
pub const BYTEPS_INT32: c_int = 4;
/// `int8_t`
pub const BYTEPS_INT8: c_int = 5;
/// `int64_t`
pub const BYTEPS_INT64: c_int = 6;
/// The upper half of a `float`, which BytePS does not have
pub const BYTEPS_BFLOAT16: c_int = 7;

/// Contiguous elements, aligned for their type. From the call until its operation has ended they must
/// stay allocated, and in no other use. Make one with byteps_host_tensor or byteps_gpu_tensor.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct byteps_tensor {
    data: *mut c_void,
    count: usize,
    dtype: c_int,
    is_on_gpu: c_int,
    gpu: c_int,
    stream: *mut c_void,
}

/// Describes `count` elements in ordinary memory.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_host_tensor(
    data: *mut c_void,
    count: usize,
    dtype: c_int,
) -> byteps_tensor {
    byteps_tensor { data, count, dtype, is_on_gpu: 0, gpu: 0, stream: null_mut() }
}

/// Describes `count` elements on the GPU with the ordinal `gpu`. An operation starts once `stream`,
/// a `cudaStream_t` of the GPU's primary context, has done what was put on it before the call. When
/// the operation has ended, every stream sees the result.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_gpu_tensor(
    data: *mut c_void,
    count: usize,
    dtype: c_int,
    gpu: c_int,
    stream: *mut c_void,
) -> byteps_tensor {
    byteps_tensor { data, count, dtype, is_on_gpu: 1, gpu, stream }
}

impl byteps_tensor {
    /// Checks the description, and lends the elements to an operation.
    ///
    /// # Safety
    /// The elements must be as the comment on [`byteps_tensor`] requires.
    pub(crate) unsafe fn lend(self) -> Result<Foreign> {
        let dtype = u8::try_from(self.dtype).ok().and_then(DType::from_code);
        let dtype = dtype.ok_or_else(|| {
            Error::input(format_args!("the dtype is {}, but must be from 0 to 7", self.dtype))
        })?;
        let gpu = if self.is_on_gpu == 0 {
            None
        } else {
            Some((index("GPU's ordinal", self.gpu)?, self.stream))
        };
        // SAFETY: the caller's promise.
        unsafe { Foreign::new(self.data, self.count, dtype, gpu) }
    }
}

pub(crate) fn index(what: &str, number: c_int) -> Result<usize> {
    usize::try_from(number)
        .map_err(|_| Error::input(format_args!("the {what} is {number}, but must not be negative")))
}

pub(crate) fn checked<T>(what: &str, pointer: *const T) -> Result<NonNull<T>> {
    let pointer = NonNull::new(pointer.cast_mut()).filter(|pointer| pointer.is_aligned());
    pointer.ok_or_else(|| {
        Error::input(format_args!("the pointer to the {what} is null or not aligned"))
    })
}

/// Borrows a C string as UTF-8. `what` names it in errors.
///
/// # Safety
/// Unless it is null, `text` must be a C string that outlives `'a`.
pub(crate) unsafe fn text<'a>(what: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(checked(what, text)?.as_ptr()) };
    text.to_str().map_err(|_| Error::input(format_args!("the {what} {text:?} is not UTF-8")))
}

/// Borrows a C array. `what` names its items in errors.
///
/// # Safety
/// Unless it is null or misaligned, `start` must point to `count` items that outlive `'a`.
pub(crate) unsafe fn list<'a, T>(what: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Error::input(format_args!("{count} {what} are more than any memory holds")));
    }
    let start = if count == 0 { NonNull::dangling() } else { checked(what, start)? };
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), count) })
}
