//! The program's side of a queue pair: its states, and the posting of work.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};

use crate::completions::CompletionQueue;
use crate::memory::Domain;
use crate::sys::*;
use crate::wire::{Address, Request, Wire};
use crate::{Object, refuse, require, violation};

pub struct QueuePair {
    pub address: Address,
    pub domain: Arc<Domain>,
    pub send_completions: Arc<CompletionQueue>,
    pub receive_completions: Arc<CompletionQueue>,
    /// How many places of each queue are occupied.
    pub sends: Arc<AtomicU32>,
    pub receives: Arc<AtomicU32>,
    limits: ibv_qp_cap,
    pub state: Mutex<State>,
    pub has_changed: Condvar,
    pub wire: Wire,
}

#[derive(Default)]
pub struct State {
    /// One of `IBV_QPS_*`, where 0 is the first.
    pub phase: u32,
    pub has_failed: bool,
    pub is_destroyed: bool,
    pub allows_writes: bool,
    pub peer: Address,
    pub mtu: u32,
    pub send_sequence: u32,
    pub receive_sequence: u32,
    pub requests: VecDeque<Request>,
    /// The ids of the receive requests.
    pub receive_ids: VecDeque<u64>,
}

impl Object for QueuePair {
    type Public = ibv_qp;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attributes: &ibv_qp_init_attr) -> *mut ibv_qp {
    require(attributes.qp_type == IBV_QPT_RC, "only reliable connections are simulated");
    // SAFETY: the domain and the completion queues are alive.
    let (domain, [send_completions, receive_completions]) = unsafe {
        (Domain::of(pd), [attributes.send_cq, attributes.recv_cq].map(|cq| CompletionQueue::of(cq)))
    };
    let address = Address { gid: domain.context.gid(), number: fastrand::u64(1..1 << 24) };
    let Ok(wire) = Wire::listen(address) else { return refuse(libc::EMFILE) };
    let pair = Arc::new(QueuePair {
        address,
        domain,
        send_completions,
        receive_completions,
        sends: Arc::default(),
        receives: Arc::default(),
        limits: attributes.cap,
        state: Mutex::default(),
        has_changed: Condvar::new(),
        wire,
    });
    Wire::start(&pair);
    pair.export(ibv_qp { qp_num: address.number as u32, ..Default::default() })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(
    pair: *mut ibv_qp,
    attributes: &ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the queue pair is alive.
    let pair = unsafe { QueuePair::of(pair) };
    let mut state = pair.state.lock().unwrap();
    require(attributes.qp_state == state.phase + 1, "a state is skipped");
    let required = match attributes.qp_state {
        IBV_QPS_INIT => {
            require(attributes.port_num == 1, "an unknown port");
            state.allows_writes = attributes.qp_access_flags & IBV_ACCESS_REMOTE_WRITE != 0;
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
        }
        IBV_QPS_RTR => {
            let ibv_ah_attr { grh, is_global, port_num, .. } = attributes.ah_attr;
            let context = &pair.domain.context;
            require((is_global, port_num) == (1, 1), "a bad route");
            if grh.sgid_index != context.gid_index.load(Relaxed) {
                return libc::ENODATA;
            }
            if !context.has_resolved_an_address.swap(true, Relaxed) {
                return libc::ETIMEDOUT;
            }
            require(attributes.path_mtu <= context.mtu(), "an MTU beyond the port's");
            state.peer = Address { gid: grh.dgid, number: attributes.dest_qp_num.into() };
            state.mtu = attributes.path_mtu;
            state.receive_sequence = attributes.rq_psn;
            let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
            path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
        }
        IBV_QPS_RTS => {
            state.send_sequence = attributes.sq_psn;
            let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
            retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC
        }
        _ => violation("a state that is not simulated"),
    };
    require(mask == required | IBV_QP_STATE, "a change of state has the wrong attributes");
    state.phase = attributes.qp_state;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(handle: *mut ibv_qp) -> c_int {
    // SAFETY: the queue pair is alive until it is taken back.
    unsafe {
        Wire::stop(&QueuePair::of(handle));
        QueuePair::take_back(handle);
    }
    0
}

pub unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    request: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair and the request are valid.
    let (pair, request) = unsafe { (QueuePair::of(pair), *request) };
    require(request.num_sge as u32 <= pair.limits.max_send_sge, "too many ranges");
    let is_simulated = request.next.is_null() && request.send_flags == IBV_SEND_SIGNALED;
    require(is_simulated, "only single, signalled requests are simulated");
    require(pair.sends.fetch_add(1, Relaxed) < pair.limits.max_send_wr, "a send queue overflows");
    // SAFETY: the request's list has so many ranges.
    let ranges = (0..request.num_sge as usize).map(|index| unsafe { *request.sg_list.add(index) });
    let mut state = pair.state.lock().unwrap();
    require(state.phase == IBV_QPS_RTS, "sending before the queue pair is ready to");
    state.requests.push_back(Request::new(&request, ranges.collect()));
    pair.has_changed.notify_all();
    0
}

pub unsafe extern "C" fn post_receive(
    pair: *mut ibv_qp,
    request: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair and the request are valid.
    let (pair, request) = unsafe { (QueuePair::of(pair), *request) };
    require(request.next.is_null() && request.num_sge == 0, "only empty receives are simulated");
    require(
        pair.receives.fetch_add(1, Relaxed) < pair.limits.max_recv_wr,
        "a receive queue overflows",
    );
    let mut state = pair.state.lock().unwrap();
    require(state.phase >= IBV_QPS_INIT, "receiving before the queue pair is initialised");
    state.receive_ids.push_back(request.wr_id);
    0
}
