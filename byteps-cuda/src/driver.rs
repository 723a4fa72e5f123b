//! Finding the driver, and turning its codes into errors.

use std::ffi::c_int;
use std::sync::{LazyLock, OnceLock};

use byteps_core::{Error, Result};
use cudarc::driver::sys::{self, CUresult};

/// CUDA 12.0, in the driver's numbering.
const VERSION_MIN: c_int = 12_000;

/// The driver's functions that this crate calls. cudarc panics on a missing library or symbol, so
/// they are looked for first.
const SYMBOLS: &str = "cuInit cuDriverGetVersion cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceGetPCIBusId cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 \
    cuCtxPopCurrent_v2 cuCtxGetStreamPriorityRange cuPointerGetAttribute cuStreamCreateWithPriority \
    cuStreamSynchronize cuStreamDestroy_v2 cuStreamWaitValue32_v2 cuEventCreate cuEventRecord \
    cuEventQuery cuEventDestroy_v2 cuMemHostRegister_v2 cuMemHostUnregister \
    cuMemHostGetDevicePointer_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuMemsetD8Async";

type WaitValue = unsafe extern "C" fn(sys::CUstream, u64, u32, u32) -> CUresult;

/// `cuStreamWaitValue32_v2`, which cudarc leaves out when it is built beside a toolkit older than
/// 11.7.
static WAIT_VALUE: OnceLock<WaitValue> = OnceLock::new();

/// Makes `stream` wait until the counter at `address` is at least `value`.
///
/// # Errors
/// Fails if the driver is not loaded, or refuses the call.
///
/// # Safety
/// The stream must be alive and of the current context, and the counter mapped for ever.
pub unsafe fn wait_for_counter(stream: sys::CUstream, address: u64, value: u32) -> Result<()> {
    let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
    let wait = WAIT_VALUE.get().ok_or_else(|| Error::device("the CUDA driver is not loaded"))?;
    // SAFETY: the caller's promise.
    check("cuStreamWaitValue32_v2", unsafe { wait(stream, address, value, at_least) })
}

/// Returns the dynamic loader's own message, which `libloading` keeps as the source of its error.
pub(crate) fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Calls the driver, and names the function in the error.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use cuda;

pub(crate) fn check(function: &str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::device(format_args!("{function} failed with {code:?}"))),
    }
}

/// Returns the number of GPUs that this process may use, which `CUDA_VISIBLE_DEVICES` limits. It is
/// never zero. No CUDA context is created.
///
/// Call it before any function of cudarc, which panics where there is no driver.
///
/// # Errors
/// Fails if there is no driver, if it is older than CUDA 12.0 or does not start, or if it finds no
/// GPU. The error says which, in one line.
pub fn devices() -> Result<usize> {
    static DEVICES: LazyLock<Result<usize>> = LazyLock::new(probe);
    DEVICES.clone()
}

fn probe() -> Result<usize> {
    // These are the first and the last of the names that cudarc tries, so that both find the same
    // file.
    // SAFETY: loading the driver runs only its own initialisers.
    let open = |name: &str| unsafe { libloading::Library::new(name) };
    let library = open("libcuda.so").or_else(|_| open("libcuda.so.1"));
    let library = library
        .map_err(|error| Error::device(format_args!("no CUDA driver: {}", cause(&error))))?;
    // The driver does not survive being unloaded.
    let library = std::mem::ManuallyDrop::new(library);
    let too_old =
        |sign: &str| Error::device(format_args!("the CUDA driver is older than 12.0: {sign}"));
    for name in SYMBOLS.split(' ') {
        // SAFETY: the symbol is only looked up, never used.
        unsafe { library.get::<*const ()>(name) }
            .map_err(|_| too_old(&format!("it has no {name}")))?;
    }

    // SAFETY: that is the function's signature in `cuda.h`, and the library stays loaded.
    if let Ok(wait) = unsafe { library.get::<WaitValue>("cuStreamWaitValue32_v2") } {
        WAIT_VALUE.get_or_init(|| *wait);
    }

    let (mut version, mut count) = (0, 0);
    // SAFETY: the library and the symbols are there, and the pointers are to live integers.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => {}
            code => {
                let broken =
                    |error| Error::device(format_args!("the CUDA driver does not start: {error}"));
                check("cuInit", code).map_err(broken)?;
                cuda!(cuDriverGetVersion(&mut version))?;
                cuda!(cuDeviceGetCount(&mut count))?;
            }
        }
    }
    match (count, std::env::var_os("CUDA_VISIBLE_DEVICES")) {
        (..=0, None) => Err(Error::device("the CUDA driver finds no GPU")),
        (..=0, Some(visible)) => Err(Error::device(format_args!(
            "the CUDA driver finds no GPU with CUDA_VISIBLE_DEVICES={visible:?}"
        ))),
        _ if version < VERSION_MIN => Err(too_old(&format!("its version is {version}"))),
        _ => Ok(count as usize),
    }
}
