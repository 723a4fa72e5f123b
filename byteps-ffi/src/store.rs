//! The KVStore.

use std::ffi::{c_char, c_int};

use byteps::internal::foreign::{self, Foreign};
use byteps::{KVStore, Optimizer, Result, RowSparse, StoreKey, StoreOptions, StoreType};

use crate::arguments::{byteps_tensor, checked, list, text};
use crate::job::runtime;
use crate::operations::{Underway, byteps_handle, start};
use crate::status::status_of;
use crate::table::Table;

/// Values under keys, as in MXNet's KVStore. It is never 0.
pub type byteps_store = u64;

/// A string or, if that is NULL, an integer.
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

static STORES: Table<KVStore> = Table::new("store");

fn find(store: byteps_store) -> Result<KVStore> {
    STORES.look(store, KVStore::clone)
}

impl byteps_key {
    /// `name` must be null or a string.
    unsafe fn read(self) -> Result<StoreKey> {
        if self.name.is_null() {
            return Ok(self.number.into());
        }
        // SAFETY: the caller's promise.
        unsafe { text("key", self.name) }.map(Into::into)
    }
}

/// They must be what the header says.
unsafe fn lend(tensors: *const byteps_tensor, count: usize) -> Result<Vec<Foreign>> {
    // SAFETY: the caller's promise.
    unsafe { list("tensors", tensors, count)?.iter().map(|tensor| tensor.lend()).collect() }
}

/// `kind` is "local", "dist_sync" or "dist_async". For the last, `staleness` bounds by how many pushes a
/// worker may be ahead; -1 is no bound. Ranks match their stores by the order in which they create them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_create(
    kind: *const c_char,
    staleness: i64,
    store: *mut byteps_store,
) -> c_int {
    status_of(|| {
        // SAFETY: it is a string for the length of the call.
        let options =
            StoreOptions::from(unsafe { text("kind of store", kind)? }.parse::<StoreType>()?);
        let options = u64::try_from(staleness).into_iter().fold(options, StoreOptions::staleness);
        let (store, kv) = (checked("store", store)?, KVStore::new(&runtime()?, options)?);
        // SAFETY: unless it was refused, it points to a store's number.
        unsafe { store.write(STORES.insert(kv)) };
        Ok(())
    })
}

/// Frees this rank's side of it. The owners keep its values until the job ends.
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

/// Sums `count` values, one for each device, and starts to push a copy of that.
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

/// Starts a byteps_store_pull. It is byteps_wait that writes the outputs.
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
            Ok(Underway::Pull(find(store)?.priority(priority).pull_async(key.read()?)?, outputs))
        })
    }
}

/// A push and a pull in one trip, with `count` values and as many outputs, which may be the same.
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

/// Pulls some rows to the front of `output`, sorted and each once.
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

/// Makes later pushes gradients for MXNet's "sgd", "nag", "adam", "adagrad" or "rmsprop". All ranks call it.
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

/// It applies from this rank's next push.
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
    // SAFETY: it is a string for the length of the call.
    status_of(|| find(store)?.set_gradient_compression(unsafe { text("codec", codec)? }.parse()?))
}

/// Waits for this rank's pushes, and then for all ranks.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_store_barrier(store: byteps_store) -> c_int {
    status_of(|| find(store)?.barrier())
}

/// Rank 0 writes the values and the optimizer's state to a safetensors file. All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_save(store: byteps_store, path: *const c_char) -> c_int {
    // SAFETY: it is a string for the length of the call.
    status_of(|| find(store)?.save(unsafe { text("path", path)? }))
}

/// Restores them, once the keys and the optimizer are as they were. All ranks call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_store_load(store: byteps_store, path: *const c_char) -> c_int {
    // SAFETY: it is a string for the length of the call.
    status_of(|| find(store)?.load(unsafe { text("path", path)? }))
}
