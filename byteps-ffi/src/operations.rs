//! Operations, and the handles of those that go on in the background.

use std::ffi::{c_char, c_int};

use byteps::internal::foreign::Foreign;
use byteps::{Error, Op, Pending, Pull, Reduction, Result};

use crate::arguments::{byteps_tensor, checked, index, text};
use crate::job::runtime;
use crate::status::status_of;
use crate::table::Table;

/// The sum over all ranks.
pub const BYTEPS_SUM: c_int = 0;
/// Their average, by weight.
pub const BYTEPS_AVERAGE: c_int = 1;
/// Their least, element by element.
pub const BYTEPS_MIN: c_int = 2;
/// Their greatest.
pub const BYTEPS_MAX: c_int = 3;

/// How ranks' tensors are combined. Get one from byteps_reduce_by, and change what you need.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct byteps_reduction {
    op: c_int,
    /// Higher goes first. It starts as 0.
    priority: c_int,
    /// This rank's share of an average, such as its samples; with 0 its data is not read. It starts as 1.
    weight: f64,
    /// A codec for the links between hosts, such as "topk:0.01". It starts as NULL, for none.
    compression: *const c_char,
}

/// `op` is BYTEPS_SUM, BYTEPS_AVERAGE, BYTEPS_MIN or BYTEPS_MAX.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_reduce_by(op: c_int) -> byteps_reduction {
    byteps_reduction { op, priority: 0, weight: 1.0, compression: std::ptr::null() }
}

impl byteps_reduction {
    /// `compression` must be null or a string.
    unsafe fn read(self) -> Result<Reduction> {
        let op = [Op::Sum, Op::Average, Op::Min, Op::Max].get(self.op as usize).copied();
        let op = op.ok_or_else(|| {
            Error::input(format_args!("the op is {}, but must be from 0 to 3", self.op))
        })?;
        let how = op.weight(self.weight).priority(self.priority);
        if self.compression.is_null() {
            return Ok(how);
        }
        // SAFETY: the caller's promise.
        Ok(how.compression(unsafe { text("compression", self.compression)? }.parse()?))
    }
}

/// An operation under way. It is never 0, and byteps_wait uses it up.
pub type byteps_handle = u64;

pub(crate) enum Underway {
    Tensor(Pending<Foreign>),
    Barrier(Pending<()>),
    Pull(Pull, Vec<Foreign>),
}

static UNDERWAY: Table<Underway> = Table::new("handle");

/// Starts nothing unless `handle` may be written to, which it must be if it is not refused.
pub(crate) unsafe fn start(
    handle: *mut byteps_handle,
    start: impl FnOnce() -> Result<Underway>,
) -> c_int {
    status_of(|| {
        let handle = checked("handle", handle)?;
        let started = start().map(|underway| UNDERWAY.insert(underway));
        // SAFETY: the caller's promise.
        unsafe { handle.write(*started.as_ref().unwrap_or(&0)) };
        started.map(drop)
    })
}

/// Replaces the tensor with the combination of all ranks' tensors of this name. Operations match by name,
/// and never by the order of calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_push_pull(
    name: *const c_char,
    tensor: byteps_tensor,
    how: byteps_reduction,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        runtime()?.push_pull(text("name", name)?, &mut tensor.lend()?, how.read()?).map(drop)
    })
}

/// Replaces the tensor with that of rank `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_broadcast(
    name: *const c_char,
    tensor: byteps_tensor,
    root: c_int,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        runtime()?.broadcast(text("name", name)?, &mut tensor.lend()?, index("root", root)?)
    })
}

/// `all` has an equal piece for each rank. This rank's is read, and the others are written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_all_gather(name: *const c_char, all: byteps_tensor) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe { runtime()?.all_gather_in_place(text("name", name)?, &mut all.lend()?) })
}

/// Returns when every rank has called it. It does not wait for other operations.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_barrier() -> c_int {
    status_of(|| runtime()?.barrier())
}

/// Starts a byteps_push_pull. If it fails, the handle is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_push_pull_async(
    name: *const c_char,
    tensor: byteps_tensor,
    how: byteps_reduction,
    handle: *mut byteps_handle,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    unsafe {
        start(handle, || {
            runtime()?
                .push_pull_async(text("name", name)?, tensor.lend()?, how.read()?)
                .map(Underway::Tensor)
        })
    }
}

/// Starts a byteps_broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_broadcast_async(
    name: *const c_char,
    tensor: byteps_tensor,
    root: c_int,
    handle: *mut byteps_handle,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    unsafe {
        start(handle, || {
            runtime()?
                .broadcast_async(text("name", name)?, tensor.lend()?, index("root", root)?)
                .map(Underway::Tensor)
        })
    }
}

/// Starts a byteps_all_gather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_all_gather_async(
    name: *const c_char,
    all: byteps_tensor,
    handle: *mut byteps_handle,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    unsafe {
        start(handle, || {
            runtime()?
                .all_gather_in_place_async(text("name", name)?, all.lend()?)
                .map(Underway::Tensor)
        })
    }
}

/// Starts a byteps_barrier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_barrier_async(handle: *mut byteps_handle) -> c_int {
    // SAFETY: the argument is what the header says.
    unsafe { start(handle, || runtime()?.barrier_async().map(Underway::Barrier)) }
}

/// Sets `is_done` to 1 if byteps_wait would not wait for other ranks, and else to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_poll(handle: byteps_handle, is_done: *mut c_int) -> c_int {
    status_of(|| {
        let answer = UNDERWAY.look(handle, |underway| match underway {
            Underway::Tensor(pending) => pending.is_done(),
            Underway::Barrier(pending) => pending.is_done(),
            Underway::Pull(pull, _) => pull.is_done(),
        })?;
        // SAFETY: unless it is refused, it points to an int.
        checked("answer", is_done).map(|is_done| unsafe { is_done.write(answer.into()) })
    })
}

/// Blocks until the operation has ended, and returns its status. Whatever that is, the tensors are then
/// yours again. Call it once for every handle.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_wait(handle: byteps_handle) -> c_int {
    status_of(|| match UNDERWAY.remove(handle)? {
        Underway::Tensor(pending) => pending.wait().map(drop),
        Underway::Barrier(pending) => pending.wait().map(drop),
        Underway::Pull(pull, mut outputs) => pull.wait(Vec::from_iter(&mut outputs)),
    })
}
