//! A reliable connection (RC) queue pair, with the completion queue and the descriptor that report on it.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::adapter::Adapter;
use super::library::{Owned, check};
use super::ports::Port;
use super::sys::*;
use crate::sys::sockets::random;

/// The most ranges of memory that one write gathers. Two are enough for a header and its payload.
pub(super) const RANGES_MAX: usize = 2;

/// The adapter waits 4.096 µs times 2 to this power for an acknowledgement, and tries 8 times. So a dead
/// path fails after about 4 s.
const TIMEOUT_EXPONENT: u8 = 17;
const RETRIES: u8 = 7;

/// The code for a pause of 0.64 ms when the receiver is not ready. With credits that should never happen.
const NOT_READY_PAUSE: u8 = 12;

/// Packet sequence numbers have 24 bits.
const SEQUENCE_MASK: u32 = (1 << 24) - 1;

/// The ids of work requests, which tell their completions apart.
const SEND: u64 = 0;
const RECEIVE: u64 = 1;

/// What the other end must know to connect to a queue pair.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct QueuePairAddress {
    gid: [u64; 2],
    number: u32,
    first_sequence_number: u32,
    mtu: u32,
    lid: u16,
    is_ethernet: u16,
}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RemoteMemory {
    pub address: u64,
    pub key: u32,
    pub padding: u32,
}

pub(super) enum Completion {
    /// The oldest of this end's writes and notes has reached the peer, and its memory is not read again.
    Sent,
    /// A write of the peer has arrived with its `immediate` value. A note has no `bytes`.
    Received { bytes: usize, immediate: u32 },
}

/// A queue pair. Dropping it ends all of the adapter's work on its behalf.
pub(super) struct QueuePair {
    /// The fields are dropped in this order, each before those that it was made from.
    pair: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    events: Owned<ibv_comp_channel>,
    adapter: Arc<Adapter>,
    /// The port as it was when the queue pair was made.
    port: Port,
    calls: Calls,
    first_sequence_number: u32,
}

/// The driver's functions that need no system call on real hardware.
#[derive(Clone, Copy)]
struct Calls {
    poll: PollCq,
    request_event: RequestNotify,
    post_send: Post<ibv_send_wr>,
    post_receive: Post<ibv_recv_wr>,
}

impl Calls {
    fn of(context: &ibv_context) -> Option<Self> {
        Some(Self {
            poll: context.poll_cq?,
            request_event: context.req_notify_cq?,
            post_send: context.post_send?,
            post_receive: context.post_recv?,
        })
    }
}

/// The descriptor becomes readable when there are completions. Call `rearm` then.
impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as `events` is alive.
        unsafe { BorrowedFd::borrow_raw(self.events.fields().fd) }
    }
}

impl QueuePair {
    /// Makes a queue pair that can have `sends` writes and notes under way, and can take `receives` of the
    /// peer's between two calls of `poll`.
    pub fn new(adapter: Arc<Adapter>, sends: usize, receives: usize) -> io::Result<Self> {
        let made =
            Self::make(adapter.clone(), adapter.current_port()?, sends as u32, receives as u32);
        let pair = made.map_err(|cause| adapter.refusal("make a queue pair", &cause))?;
        rustix::io::ioctl_fionbio(&pair, true)?;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: adapter.port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        pair.modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        (0..receives).try_for_each(|_| pair.post_receive())?;
        pair.rearm()?;
        Ok(pair)
    }

    fn make(adapter: Arc<Adapter>, port: Port, sends: u32, receives: u32) -> io::Result<Self> {
        let (verbs, context) = (adapter.verbs, adapter.context.as_ptr());
        let calls = Calls::of(adapter.context.fields()).ok_or(io::ErrorKind::Unsupported)?;
        let first_sequence_number = random()? as u32 & SEQUENCE_MASK;
        // SAFETY: each object is made from live ones. Both the fields and these variables are dropped in an
        // order that destroys an object before those that it was made from.
        unsafe {
            let events = (verbs.ibv_create_comp_channel)(context);
            let events = Owned::new(events, verbs.ibv_destroy_comp_channel)?;
            let entries = (sends + receives) as c_int;
            let completions =
                (verbs.ibv_create_cq)(context, entries, null_mut(), events.as_ptr(), 0);
            let completions = Owned::new(completions, verbs.ibv_destroy_cq)?;
            let mut attributes = ibv_qp_init_attr {
                send_cq: completions.as_ptr(),
                recv_cq: completions.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: sends,
                    max_recv_wr: receives,
                    max_send_sge: RANGES_MAX as u32,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            let pair = (verbs.ibv_create_qp)(adapter.domain.as_ptr(), &mut attributes);
            let pair = Owned::new(pair, verbs.ibv_destroy_qp)?;
            Ok(Self { pair, completions, events, adapter, port, calls, first_sequence_number })
        }
    }

    pub fn address(&self) -> QueuePairAddress {
        let port = &self.port;
        QueuePairAddress {
            gid: port.gid.map_or([0; 2], |gid| bytemuck::cast(gid.address.octets())),
            number: self.pair.fields().qp_num,
            first_sequence_number: self.first_sequence_number,
            mtu: port.mtu.ilog2() - 7,
            lid: port.lid,
            is_ethernet: port.is_ethernet.into(),
        }
    }

    /// Connects to the `peer`'s queue pair. Nothing may be sent until the peer has done so too.
    ///
    /// On RoCE it waits for the peer's Ethernet address to be resolved. If that times out, it may be called again.
    pub fn connect(&self, peer: &QueuePairAddress) -> io::Result<()> {
        let (own, port) = (self.address(), &self.port);
        if peer.is_ethernet != own.is_ethernet {
            let advice = "choose ports of one kind with BYTEPS_RDMA_DEVICE";
            return Err(self.failure(&format!("cannot join InfiniBand and RoCE; {advice}")));
        }
        // RoCE needs a global route, and InfiniBand accepts one.
        let grh = ibv_global_route {
            dgid: peer.gid,
            flow_label: 0,
            sgid_index: port.gid.map_or(0, |gid| gid.index),
            hop_limit: u8::MAX,
            traffic_class: self.adapter.settings.traffic_class,
        };
        let (dlid, port_num) = (peer.lid, port.number);
        let ready_to_receive = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: ibv_ah_attr { grh, dlid, is_global: 1, port_num, ..Default::default() },
            path_mtu: peer.mtu.clamp(IBV_MTU_256, own.mtu),
            dest_qp_num: peer.number,
            rq_psn: peer.first_sequence_number & SEQUENCE_MASK,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_PAUSE,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(ready_to_receive, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        let ready_to_send = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            timeout: TIMEOUT_EXPONENT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            sq_psn: self.first_sequence_number,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(ready_to_send, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves the queue pair to a new state, and sets the attributes in `mask`.
    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.adapter.verbs.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { modify(self.pair.as_ptr(), &mut attributes, mask | IBV_QP_STATE) })
            .map_err(|cause| io::Error::new(cause.kind(), self.unreachable(&cause.to_string())))
    }

    /// Starts to write the `ranges`, one after another, to the peer's memory at `target`. Without any range
    /// it sends a *note*, which carries only the `immediate` value.
    ///
    /// # Safety
    /// Each range must be registered under its key, and stay so and unwritten until `poll` has reported this
    /// write as `Sent`, or the queue pair has been dropped.
    pub unsafe fn post(
        &self,
        ranges: &mut [ibv_sge],
        target: RemoteMemory,
        immediate: u32,
    ) -> io::Result<()> {
        let mut request = ibv_send_wr {
            wr_id: SEND,
            sg_list: ranges.as_mut_ptr(),
            num_sge: ranges.len() as c_int,
            opcode: if ranges.is_empty() {
                IBV_WR_SEND_WITH_IMM
            } else {
                IBV_WR_RDMA_WRITE_WITH_IMM
            },
            send_flags: IBV_SEND_SIGNALED,
            imm_data: immediate.to_be(),
            remote_addr: target.address,
            rkey: target.key,
            ..Default::default()
        };
        // SAFETY: the driver copies the request and its list. The caller vouches for the memory.
        check(unsafe { (self.calls.post_send)(self.pair.as_ptr(), &mut request, &mut null_mut()) })
            .map_err(|cause| self.failure(&format!("cannot send: {cause}")))
    }

    /// Lets one more write or note of the peer arrive.
    fn post_receive(&self) -> io::Result<()> {
        let mut request = ibv_recv_wr { wr_id: RECEIVE, ..Default::default() };
        // SAFETY: the driver copies the request, which names no memory.
        check(unsafe {
            (self.calls.post_receive)(self.pair.as_ptr(), &mut request, &mut null_mut())
        })
        .map_err(|cause| self.failure(&format!("cannot receive: {cause}")))
    }

    /// Empties the descriptor, and has it report the next completion. Those that have come before are not
    /// reported, so `poll` must follow.
    pub fn rearm(&self) -> io::Result<()> {
        let (verbs, completions) = (self.adapter.verbs, self.completions.as_ptr());
        // SAFETY: the objects are alive, the descriptor does not block, and each event is acknowledged once.
        let armed = unsafe {
            while (verbs.ibv_get_cq_event)(self.events.as_ptr(), &mut null_mut(), &mut null_mut())
                == 0
            {
                (verbs.ibv_ack_cq_events)(completions, 1);
            }
            (self.calls.request_event)(completions, 0)
        };
        check(armed).map_err(|cause| self.failure(&format!("cannot wait: {cause}")))
    }

    /// Gives all completions to `handle`, and fails at the first that reports an error.
    pub fn poll(&self, mut handle: impl FnMut(Completion) -> io::Result<()>) -> io::Result<()> {
        const BATCH: usize = 16;
        let mut batch = [ibv_wc::default(); BATCH];
        loop {
            // SAFETY: the completion queue is alive, and `batch` has room for so many entries.
            let count = unsafe {
                (self.calls.poll)(self.completions.as_ptr(), BATCH as c_int, batch.as_mut_ptr())
            };
            let count = usize::try_from(count).map_err(|_| self.failure("cannot poll"))?;
            for completion in batch.iter().take(count) {
                handle(self.interpret(completion)?)?;
            }
            if count < BATCH {
                return Ok(());
            }
        }
    }

    fn interpret(&self, completion: &ibv_wc) -> io::Result<Completion> {
        let &ibv_wc { wr_id, status, opcode, vendor_err, byte_len, imm_data, .. } = completion;
        if status != IBV_WC_SUCCESS {
            // SAFETY: the function returns a static string for any status.
            let name = unsafe { CStr::from_ptr((self.adapter.verbs.ibv_wc_status_str)(status)) };
            let cause = format!("{}, vendor error {vendor_err}", name.to_string_lossy());
            return Err(match status {
                IBV_WC_RETRY_EXC_ERR => self.unreachable(&cause),
                _ => self.failure(&format!("has failed ({cause})")),
            });
        }
        if wr_id == SEND {
            return Ok(Completion::Sent);
        }
        self.post_receive()?;
        let bytes = if opcode == IBV_WC_RECV { 0 } else { byte_len as usize };
        Ok(Completion::Received { bytes, immediate: u32::from_be(imm_data) })
    }

    fn unreachable(&self, cause: &str) -> io::Error {
        let what = format!(
            "does not reach the peer ({cause}); check BYTEPS_RDMA_DEVICE and BYTEPS_RDMA_GID_INDEX on both hosts"
        );
        self.adapter.current_port().err().unwrap_or_else(|| self.failure(&what))
    }

    /// The error for a queue pair that cannot go on. `what` continues a sentence about it.
    pub fn failure(&self, what: &str) -> io::Error {
        io::Error::other(format!("RDMA on {} {what}", self.port))
    }
}
