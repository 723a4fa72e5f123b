//! The list of devices, their ports and their addresses.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::sys::*;
use crate::{Object, completions, queue_pair, require};

#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    Sound,
    Roce,
    Flaky,
    Dying,
    Down,
    Unplugged,
    Tight,
}

const DEVICES: [(&CStr, Behaviour); 7] = [
    (c"down", Behaviour::Down),
    (c"dying", Behaviour::Dying),
    (c"flaky", Behaviour::Flaky),
    (c"roce", Behaviour::Roce),
    (c"sound", Behaviour::Sound),
    (c"tight", Behaviour::Tight),
    (c"unplugged", Behaviour::Unplugged),
];

/// The first index of each port's only GID. A program that assumes index 0 is caught.
const GID_INDEX: u8 = 3;

struct Device {
    name: &'static CStr,
    behaviour: Behaviour,
}

impl Object for Device {
    type Public = ibv_device;
}

pub struct Context {
    pub behaviour: Behaviour,
    /// The GID moves whenever a queue pair fails, as it can when a port goes down and comes back.
    pub gid_index: AtomicU8,
    pub has_resolved_an_address: AtomicBool,
    pub is_down: AtomicBool,
}

impl Object for Context {
    type Public = ibv_context;
}

impl Context {
    pub fn mtu(&self) -> u32 {
        if self.behaviour == Behaviour::Roce { IBV_MTU_256 + 2 } else { IBV_MTU_4096 }
    }

    /// The port's address. Each process has its own, as if it were on a host of its own.
    pub fn gid(&self) -> [u64; 2] {
        let prefix = if self.behaviour == Behaviour::Roce { [0xfe, 0x80] } else { [0xfd, 0] };
        [u16::from_ne_bytes(prefix).into(), std::process::id().into()]
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: &mut c_int) -> *mut *mut ibv_device {
    *count = DEVICES.len() as c_int;
    let export =
        |(name, behaviour)| Arc::new(Device { name, behaviour }).export(Default::default());
    Box::into_raw(Box::new(DEVICES.map(export))).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut [*mut ibv_device; DEVICES.len()]) {
    // SAFETY: the list and its devices come from `ibv_get_device_list`.
    unsafe { Box::from_raw(list).iter().for_each(|&device| _ = Device::take_back(device)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the device is in a list that has not been freed.
    unsafe { Device::of(device) }.name.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the device is in a list that has not been freed.
    let behaviour = unsafe { Device::of(device) }.behaviour;
    let context = Context {
        behaviour,
        gid_index: GID_INDEX.into(),
        has_resolved_an_address: (behaviour != Behaviour::Roce).into(),
        is_down: (behaviour == Behaviour::Down).into(),
    };
    Arc::new(context).export(ibv_context {
        poll_cq: Some(completions::poll),
        req_notify_cq: Some(completions::arm),
        post_send: Some(queue_pair::post_send),
        post_recv: Some(queue_pair::post_receive),
        ..Default::default()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the context is open.
    unsafe { Context::take_back(context) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    number: u8,
    attributes: &mut ibv_port_attr,
) -> c_int {
    if number != 1 {
        return libc::EINVAL;
    }
    // SAFETY: the context is open.
    let context = unsafe { Context::of(context) };
    let is_infiniband = matches!(context.behaviour, Behaviour::Sound | Behaviour::Down);
    *attributes = ibv_port_attr {
        state: if context.is_down.load(Relaxed) { 1 } else { IBV_PORT_ACTIVE },
        active_mtu: context.mtu(),
        active_width: 2,
        active_speed: 32,
        link_layer: if is_infiniband { 1 } else { IBV_LINK_LAYER_ETHERNET },
        ..Default::default()
    };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    first: &mut ibv_gid_entry,
    entries_max: usize,
    flags: u32,
    entry_bytes: usize,
) -> isize {
    require(entries_max > 0 && flags == 0 && entry_bytes == size_of_val(first), "a bad GID query");
    // SAFETY: the context is open.
    let context = unsafe { Context::of(context) };
    *first = ibv_gid_entry {
        gid: context.gid(),
        gid_index: context.gid_index.load(Relaxed).into(),
        port_num: 1,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: 0,
    };
    1
}
