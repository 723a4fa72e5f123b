//! Completion queues, and the channels that announce their entries.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::devices::Context;
use crate::sys::*;
use crate::{Object, refuse, require};

/// A channel for one completion queue. Each event is a byte in the pipe.
struct Channel {
    _context: Arc<Context>,
    pipe: (PipeReader, PipeWriter),
    queue: AtomicPtr<ibv_cq>,
}

impl Object for Channel {
    type Public = ibv_comp_channel;
}

pub struct CompletionQueue {
    channel: Arc<Channel>,
    capacity: usize,
    state: Mutex<State>,
    unacknowledged_events: AtomicU32,
}

#[derive(Default)]
struct State {
    /// Each entry, with the count of its queue's occupied places. A place is freed only by polling.
    entries: VecDeque<(ibv_wc, Arc<AtomicU32>)>,
    is_armed: bool,
}

impl Object for CompletionQueue {
    type Public = ibv_cq;
}

impl CompletionQueue {
    pub fn push(&self, entry: ibv_wc, occupied: &Arc<AtomicU32>) {
        let mut state = self.state.lock().unwrap();
        state.entries.push_back((entry, occupied.clone()));
        require(state.entries.len() <= self.capacity, "a completion queue overflows");
        if std::mem::take(&mut state.is_armed) {
            (&self.channel.pipe.1).write_all(&[0]).unwrap();
        }
    }
}

pub unsafe extern "C" fn poll(queue: *mut ibv_cq, room: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is alive, and the caller has room for so many entries.
    let (queue, places) = unsafe {
        (CompletionQueue::of(queue), std::slice::from_raw_parts_mut(entries, room as usize))
    };
    let mut state = queue.state.lock().unwrap();
    let count = state.entries.len().min(places.len());
    for (place, (entry, occupied)) in places.iter_mut().zip(state.entries.drain(..count)) {
        *place = entry;
        occupied.fetch_sub(1, Relaxed);
    }
    count as c_int
}

pub unsafe extern "C" fn arm(queue: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the queue is alive.
    unsafe { CompletionQueue::of(queue) }.state.lock().unwrap().is_armed = solicited_only == 0;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    let Ok(pipe) = std::io::pipe() else { return refuse(libc::EMFILE) };
    let public = ibv_comp_channel { context, fd: pipe.0.as_raw_fd(), refcnt: 0 };
    // SAFETY: the context is open.
    let _context = unsafe { Context::of(context) };
    Arc::new(Channel { _context, pipe, queue: AtomicPtr::default() }).export(public)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the channel is alive.
    unsafe { Channel::take_back(channel) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    capacity: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    _vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the channel is alive.
    let channel = unsafe { Channel::of(channel) };
    let queue = Arc::new(CompletionQueue {
        channel: channel.clone(),
        capacity: capacity as usize,
        state: Mutex::default(),
        unacknowledged_events: AtomicU32::new(0),
    });
    let queue = queue.export(ibv_cq { context });
    channel.queue.store(queue, Relaxed);
    queue
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int {
    // SAFETY: the queue is alive.
    let events = unsafe { CompletionQueue::take_back(queue) }.unacknowledged_events.into_inner();
    require(events == 0, "destroying a queue with unacknowledged events blocks for ever");
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    queue: &mut *mut ibv_cq,
    _: &mut *mut c_void,
) -> c_int {
    // SAFETY: the channel is alive.
    let channel = unsafe { Channel::of(channel) };
    if (&channel.pipe.0).read(&mut [0]).is_err() {
        return -1;
    }
    *queue = channel.queue.load(Relaxed);
    // SAFETY: the program asks for events only while the channel's queue is alive.
    unsafe { CompletionQueue::of(*queue) }.unacknowledged_events.fetch_add(1, Relaxed);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) {
    // SAFETY: the queue is alive.
    unsafe { CompletionQueue::of(queue) }.unacknowledged_events.fetch_sub(count, Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(status: c_uint) -> *const c_char {
    let is_lost = status == IBV_WC_RETRY_EXC_ERR;
    if is_lost { c"transport retry counter exceeded" } else { c"general error" }.as_ptr()
}
