//! The C interface of the KVStore.

use std::ffi::{c_char, c_int};

use byteps::internal::foreign::{self, Foreign};
use byteps::{KVStore, Optimizer, Result, RowSparse, StoreKey, StoreOptions, StoreType};

use crate::arguments::{byteps_tensor, checked, list, text};
use crate::handles::{InFlight, byteps_handle, start};
use crate::job::runtime;
use crate::status::status_of;
use crate::table::HandleTable;

/// The number of a store, which holds values under keys as MXNet's KVStore does. It is never 0.
pub type byteps_store = u64;

/// A store's key: the string `name` or, if that is NULL, the integer `number`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct byteps_key {
    name: *const c_char,
    number: i64,
}

/// A setting of an optimizer, under MXNet's name.
#[repr(C)]
pub struct byteps_setting {
    name: *const c_char,
    value: f64,
}

static STORES: HandleTable<KVStore> = HandleTable::new("store");

fn find(store: byteps_store) -> Result<KVStore> {
    STORES.with_entry(store, KVStore::clone)
}

impl byteps_key {
    /// Checks and converts the key.
    ///
    /// # Safety
    /// `name` must be null or a C string.
    unsafe fn read(self) -> Result<StoreKey> {
        if self.name.is_null() {
            return Ok(self.number.into());
        }
        // SAFETY: the caller's promise.
        unsafe { text("key", self.name) }.map(Into::into)
    }
}

/// Lends each of an array of tensors.
///
/// # Safety
/// The array and its tensors must be as the header requires.
unsafe fn lend(tensors: *const byteps_tensor, count: usize) -> Result<Vec<Foreign>> {
    // SAFETY: the caller's promise.
    unsafe { list("tensors", tensors, count)?.iter().map(|tensor| tensor.lend()).collect() }
}

/// Creates a store. `kind` is "local", "dist_sync" or "dist_async". For the last, `staleness`
/// bounds by how many pushes a worker may be ahead; -1 is no bound. Ranks match their stores by the
/// order in which they create them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_create(
    kind: *const c_char,
    staleness: i64,
    store: *mut byteps_store,
) -> c_int {
    status_of(|| {
        // SAFETY: `kind` is null or a C string that outlives the call.
        let kind = unsafe { text("kind of store", kind)? };
        let mut options = StoreOptions::from(kind.parse::<StoreType>()?);
        if let Ok(staleness) = u64::try_from(staleness) {
            options = options.staleness(staleness);
        }
        let store = checked("store", store)?;
        let kv = KVStore::new(&runtime()?, options)?;
        // SAFETY: the header requires a pointer that is not null to point to a `byteps_store`.
        unsafe { store.write(STORES.insert(kv)) };
        Ok(())
    })
}

/// Frees this rank's side of the store. The owners keep its values until the job ends.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_store_destroy(store: byteps_store) -> c_int {
    status_of(|| STORES.remove(store).map(drop))
}

/// Creates a key with rank 0's value. All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_init(
    store: byteps_store,
    key: byteps_key,
    value: byteps_tensor,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe { find(store)?.init(key.read()?, &mut value.lend()?) })
}

/// Sums `count` values, one for each device, and starts to push a copy of the sum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_push(
    store: byteps_store,
    key: byteps_key,
    values: *const byteps_tensor,
    count: usize,
    priority: c_int,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        find(store)?.priority(priority).push(key.read()?, Vec::from_iter(&mut lend(values, count)?))
    })
}

/// Copies the key's value, with this rank's earlier pushes, into each of `count` outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_pull(
    store: byteps_store,
    key: byteps_key,
    outputs: *const byteps_tensor,
    count: usize,
    priority: c_int,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        find(store)?
            .priority(priority)
            .pull(key.read()?, Vec::from_iter(&mut lend(outputs, count)?))
    })
}

/// Starts a byteps_store_pull. The outputs are not written until byteps_wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_pull_async(
    store: byteps_store,
    key: byteps_key,
    outputs: *const byteps_tensor,
    count: usize,
    priority: c_int,
    handle: *mut byteps_handle,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    unsafe {
        start(handle, || {
            let outputs = lend(outputs, count)?;
            let pull = find(store)?.priority(priority).pull_async(key.read()?)?;
            Ok(InFlight::Pull(pull.into(), outputs))
        })
    }
}

/// Pushes and pulls in one round trip, with `count` values and as many outputs, which may be the
/// same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_pushpull(
    store: byteps_store,
    key: byteps_key,
    values: *const byteps_tensor,
    outputs: *const byteps_tensor,
    count: usize,
    priority: c_int,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        foreign::pushpull(
            &find(store)?.priority(priority),
            key.read()?,
            &mut lend(values, count)?,
            &mut lend(outputs, count)?,
        )
    })
}

/// Pushes `count` rows of a value that is taken as rows of `row_len` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_push_rows(
    store: byteps_store,
    key: byteps_key,
    rows: *const usize,
    count: usize,
    row_len: usize,
    values: byteps_tensor,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        find(store)?.push(
            key.read()?,
            RowSparse::new(list("rows", rows, count)?, row_len, &mut values.lend()?),
        )
    })
}

/// Pulls the given rows to the front of `output`, in sorted order and each once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_pull_rows(
    store: byteps_store,
    key: byteps_key,
    rows: *const usize,
    count: usize,
    row_len: usize,
    output: byteps_tensor,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        find(store)?
            .row_sparse_pull(key.read()?, list("rows", rows, count)?, row_len, &mut output.lend()?)
            .map(drop)
    })
}

/// Sets the optimizer, for which later pushes are gradients: MXNet's "sgd", "nag", "adam",
/// "adagrad" or "rmsprop". All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_set_optimizer(
    store: byteps_store,
    name: *const c_char,
    settings: *const byteps_setting,
    count: usize,
) -> c_int {
    // SAFETY: the arguments are what the header says.
    status_of(|| unsafe {
        let settings = list("settings", settings, count)?
            .iter()
            .map(|one| Ok((text("setting's name", one.name)?, one.value)));
        let optimizer = Optimizer::mxnet(
            text("optimizer's name", name)?,
            &settings.collect::<Result<Vec<_>>>()?,
        )?;
        find(store)?.set_optimizer(optimizer)
    })
}

/// Sets the optimizer's learning rate, from this rank's next push on.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_store_set_learning_rate(store: byteps_store, rate: f64) -> c_int {
    status_of(|| find(store)?.set_learning_rate(rate))
}

/// Compresses later pushes with a codec such as "2bit:0.5". All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_set_compression(
    store: byteps_store,
    codec: *const c_char,
) -> c_int {
    // SAFETY: `codec` is null or a C string that outlives the call.
    status_of(|| find(store)?.set_gradient_compression(unsafe { text("codec", codec)? }.parse()?))
}

/// Writes to `count` how many times this rank has pushed the key. On a synchronous store, a joiner
/// starts from the number of rounds that the key has had.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_pushes(
    store: byteps_store,
    key: byteps_key,
    count: *mut u64,
) -> c_int {
    status_of(|| {
        let count = checked("count", count)?;
        // SAFETY: the key's name is null or a C string, and `count` points to a number that the call
        // may write.
        unsafe { count.write(find(store)?.pushes(key.read()?)?) };
        Ok(())
    })
}

/// Waits for this rank's pushes, and then for all ranks.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_store_barrier(store: byteps_store) -> c_int {
    status_of(|| find(store)?.barrier())
}

/// Saves the values and the optimizer's state to a safetensors file, which rank 0 writes. All ranks
/// call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_save(store: byteps_store, path: *const c_char) -> c_int {
    // SAFETY: `path` is null or a C string that outlives the call.
    status_of(|| find(store)?.save(unsafe { text("path", path)? }))
}

/// Restores what byteps_store_save wrote. The keys and the optimizer must first be set up as they
/// were. All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_load(store: byteps_store, path: *const c_char) -> c_int {
    // SAFETY: `path` is null or a C string that outlives the call.
    status_of(|| find(store)?.load(unsafe { text("path", path)? }))
}
