//! The driver's functions for devices and contexts.

use super::{Code, INVALID_DEVICE, call, device_call};
use crate::machine::{CURRENT, Out, machine, require, violation, wait_until};

const CONTEXT_BASE: usize = 0xc0_0001;
const MEMORY_BYTES: usize = 16 << 30;

fn handle_of(context: usize) -> usize {
    CONTEXT_BASE + context
}

fn context_of(handle: usize) -> usize {
    let context = handle.wrapping_sub(CONTEXT_BASE);
    machine().require_alive(context);
    context
}

/// Maps a visible device's ordinal to its number on the machine.
fn gpu(device: i32) -> Result<u8, Code> {
    machine().devices.get(device as usize).map(|device| device.gpu).ok_or(INVALID_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    device_call("cuDeviceGetCount", || count.set(machine().devices.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    device_call("cuDeviceGet", || gpu(ordinal).and_then(|_| device.set(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<[u8; 14]>, room: i32, device: i32) -> Code {
    device_call("cuDeviceGetName", || {
        require!(room >= 14, "{room} bytes are too few for a name");
        gpu(device).and_then(|_| name.set(*b"Simulated GPU\0"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Code {
    cuDeviceGetUuid_v2(uuid, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Code {
    device_call("cuDeviceGetUuid_v2", || {
        let mut bytes = *b"simulated gpu # ";
        bytes[15] = gpu(device)?;
        uuid.set(bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(id: Out<[u8; 13]>, room: i32, device: i32) -> Code {
    device_call("cuDeviceGetPCIBusId", || {
        require!(room >= 13, "{room} bytes are too few for a bus id");
        let mut bytes = [0; 13];
        bytes[..12].copy_from_slice(format!("0000:{:02x}:00.0", gpu(device)?).as_bytes());
        id.set(bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Code {
    device_call("cuDeviceTotalMem_v2", || gpu(device).and_then(|_| bytes.set(MEMORY_BYTES)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Code {
    const CAN_MAP_HOST_MEMORY: u32 = 19;
    const COMPUTE_MODE: u32 = 20;
    const UNIFIED_ADDRESSING: u32 = 41;
    const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    const COMPUTE_CAPABILITY_MINOR: u32 = 76;
    const MEMORY_POOLS_SUPPORTED: u32 = 115;
    device_call("cuDeviceGetAttribute", || {
        gpu(device)?;
        value.set(match attribute {
            CAN_MAP_HOST_MEMORY | UNIFIED_ADDRESSING | MEMORY_POOLS_SUPPORTED => 1,
            COMPUTE_CAPABILITY_MAJOR => 9,
            COMPUTE_CAPABILITY_MINOR | COMPUTE_MODE => 0,
            _ => violation!("attribute {attribute} is not simulated"),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> Code {
    device_call("cuDevicePrimaryCtxRetain", || {
        gpu(device)?;
        machine().retain(device as usize);
        context.set(handle_of(device as usize))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    device_call("cuDevicePrimaryCtxRelease_v2", || {
        gpu(device).map(|_| machine().release(device as usize))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Code {
    device_call("cuCtxGetCurrent", || context.set(CURRENT.get().top().map_or(0, handle_of)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Code {
    device_call("cuCtxGetDevice", || device.set(machine().current() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Code {
    device_call("cuCtxSetCurrent", || {
        let below = CURRENT.get().popped();
        CURRENT.set(if context == 0 { below } else { below.pushed(context_of(context)) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Code {
    device_call("cuCtxPushCurrent_v2", || {
        CURRENT.set(CURRENT.get().pushed(context_of(context)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(popped: Out<usize>) -> Code {
    device_call("cuCtxPopCurrent_v2", || {
        let Some(context) = CURRENT.get().top() else { violation!("no context is current") };
        CURRENT.set(CURRENT.get().popped());
        if popped.is_wanted() { popped.set(handle_of(context)) } else { Ok(()) }
    })
}

/// A device-wide sync. It cannot be refused outright, because cudarc calls it before it makes its
/// first stream.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    call("cuCtxSynchronize", || {
        let mut marks = Vec::new();
        let mut machine = machine();
        for index in 0..machine.streams.len() {
            let stream = &machine.streams[index];
            if stream.context == machine.current() && stream.is_busy() {
                require!(!stream.has_priority, "a device-wide sync waits for a priority stream");
                marks.push(machine.mark(index));
            }
        }
        drop(machine);
        wait_until(|machine| marks.iter().all(|&mark| machine.reach(mark)));
        Ok(())
    })
}
