//! Loads libibverbs at run time, and owns the objects that it makes.

use std::error::Error;
use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use libloading::Library;

use super::sys::{Functions, IBV_TRANSPORT_IB, ibv_context, ibv_device};
use crate::sys::fork::ForkGuard;

const LIBRARY: &str = "libibverbs.so.1";

/// Returns libibverbs's functions, or says why it cannot be loaded. It is loaded once, and for good.
pub(super) fn verbs() -> Result<&'static Functions, String> {
    static LOADED: LazyLock<Result<Functions, String>> = LazyLock::new(|| {
        load().map_err(|error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            format!("{LIBRARY} cannot be loaded ({cause}); install rdma-core 32 or later")
        })
    });
    LOADED.as_ref().map_err(Clone::clone)
}

fn load() -> Result<Functions, libloading::Error> {
    // SAFETY: libibverbs may be loaded at any time. It is never unloaded, so its functions stay valid.
    unsafe {
        let library = Box::leak(Box::new(Library::new(LIBRARY)?));
        let functions = Functions::find(|name| library.get::<*const c_void>(name).map(|at| *at))?;
        // Before Linux 5.12, a fork would otherwise take the adapter's queues from this process. The call
        // fails only if other code has registered memory already, and then nothing can be done.
        (functions.ibv_fork_init)();
        Ok(functions)
    }
}

/// Turns the result of a call that returns an error number, or zero, into an `io::Result`.
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        // Some drivers return -1 and set `errno`.
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code)),
    }
}

/// An object of libibverbs, which is destroyed when this is dropped.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    fork_guard: ForkGuard,
}

// SAFETY: libibverbs is thread-safe, and does not change the fields that `sys` declares.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of the call that has just made an object. A null pointer gives that call's error.
    ///
    /// # Safety
    /// `destroy` must be the function for this object. The objects that it was made from must outlive it.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy, fork_guard: ForkGuard::here() })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    pub fn fields(&self) -> &T {
        // SAFETY: the object is alive, and libibverbs does not change the fields that are read.
        unsafe { self.object.as_ref() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy its parent's object.
        if !self.fork_guard.is_elsewhere() {
            // SAFETY: `new` requires that this is the object's function, and it is called once.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// A device's name, and the device if it could be opened.
pub(super) type OpenedDevice = (String, io::Result<Owned<ibv_context>>);

/// Opens the InfiniBand and RoCE devices whose name `is_wanted`. Other kinds, such as iWARP and EFA, make
/// their connections in another way.
pub(super) fn open_devices(
    verbs: &Functions,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<OpenedDevice> {
    let mut count = 0;
    let mut opened = Vec::new();
    // SAFETY: the list has `count` devices, each with a name, and they are valid until it is freed. A device
    // that has been opened stays valid after that.
    unsafe {
        let list: *mut *mut ibv_device = (verbs.ibv_get_device_list)(&mut count);
        // There is no list if the kernel has no RDMA module loaded.
        if list.is_null() {
            return opened;
        }
        for &device in std::slice::from_raw_parts(list, count as usize) {
            let name = CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_string_lossy();
            if (*device).transport_type == IBV_TRANSPORT_IB && is_wanted(&name) {
                let context = Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device);
                opened.push((name.into_owned(), context));
            }
        }
        (verbs.ibv_free_device_list)(list);
    }
    opened
}
