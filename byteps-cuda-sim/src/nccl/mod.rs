//! The functions of `libnccl`, with the signatures and codes of `nccl.h`. This file has those that
//! make and end a communicator.

mod arithmetic;
mod board;
mod calls;
mod collective;
mod communicator;

use std::ffi::c_char;
use std::process;

pub(crate) use self::collective::Group;
pub(crate) use self::communicator::Communicator;
use crate::machine::{Out, enter, machine, require, wait_until};

/// A `ncclResult_t`.
type Code = u32;
type Outcome = Result<(), Code>;

const SUCCESS: Code = 0;
const UNHANDLED_CUDA_ERROR: Code = 1;
const SYSTEM_ERROR: Code = 2;
const REMOTE_ERROR: Code = 6;
const IN_PROGRESS: Code = 7;

/// A `ncclUniqueId`. Its ends are marked, to show that all of it has arrived.
#[repr(C)]
struct UniqueId([[u8; 16]; 8]);

const ID_MARK: [u8; 16] = *b"a simulated id..";

/// The start of a `ncclConfig_t`, which is the same in every version.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

fn call(function: &'static str, body: impl FnOnce() -> Outcome) -> Code {
    call_or_fail(function, |fails| if fails { Err(SYSTEM_ERROR) } else { body() })
}

/// Runs a function's body, which is told whether an error is injected. This is for calls that have
/// something to do even then.
fn call_or_fail(function: &'static str, body: impl FnOnce(bool) -> Outcome) -> Code {
    body(enter(function)).err().unwrap_or(SUCCESS)
}

/// Returns the result of a call that has just given a communicator work. A blocking communicator
/// first waits for the call to finish.
fn finish_call(comm: usize) -> Outcome {
    let mut outcome = Ok(());
    wait_until(|machine| {
        outcome = machine.poll(comm);
        outcome != Err(IN_PROGRESS) || !machine.communicator(comm).is_blocking
    });
    outcome
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<i32>) -> Code {
    call("ncclGetVersion", || version.set(machine().settings.nccl_version))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    enter("ncclGetErrorString");
    let text = match code {
        SUCCESS => c"no error",
        UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"an injected system error",
        REMOTE_ERROR => c"an injected remote error",
        IN_PROGRESS => c"NCCL operation in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    enter("ncclGetLastError");
    c"this NCCL is a simulation".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Code {
    call("ncclGetUniqueId", || {
        let mut parts = [ID_MARK; 8];
        parts[1] = (u128::from(process::id()) << 64 | machine().new_handle() as u128).to_ne_bytes();
        id.set(UniqueId(parts))
    })
}

fn init(comm: Out<usize>, size: i32, id: UniqueId, rank: i32, is_blocking: bool) -> Outcome {
    require!((0..size).contains(&rank) && size < 256, "rank {rank} of {size}");
    require!([id.0[0], id.0[7]] == [ID_MARK; 2], "the id is not from ncclGetUniqueId");
    require!(!calls::is_in_group(), "joining inside a group is not simulated");
    if machine().has_sticky_error {
        return Err(UNHANDLED_CUDA_ERROR);
    }
    let id = u128::from_ne_bytes(id.0[1]);
    let handle = machine().join(id, rank as usize, size as u8, is_blocking);
    comm.set(handle).and_then(|()| finish_call(handle))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(comm: Out<usize>, size: i32, id: UniqueId, rank: i32) -> Code {
    call("ncclCommInitRank", || init(comm, size, id, rank, true))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: Out<usize>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> Code {
    call("ncclCommInitRankConfig", || {
        let is_sound = |config: &Config| {
            (config.magic == 0xcafe_beef && config.version >= 21400)
                && (config.size >= size_of::<Config>()
                    && matches!(config.blocking, i32::MIN | 0 | 1))
        };
        require!(config.is_none_or(is_sound), "the configuration is not initialised");
        init(comm, size, id, rank, config.is_none_or(|config| config.blocking != 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: usize, state: Out<Code>) -> Code {
    call("ncclCommGetAsyncError", || state.set(machine().poll(comm).err().unwrap_or(SUCCESS)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: usize) -> Code {
    call_or_fail("ncclCommAbort", |fails| {
        require!(!calls::is_in_group(), "a group is still open");
        if comm != 0 {
            let mut machine = machine();
            machine.communicator(comm).flush();
            machine.communicators.remove(&comm);
        }
        if fails { Err(SYSTEM_ERROR) } else { Ok(()) }
    })
}
