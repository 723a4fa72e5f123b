//! The parts of `<infiniband/verbs.h>` that byteps uses, under their C names.
//!
//! The tests in `layout_tests.rs` compare every field, constant and function here with the real header. The
//! crate `byteps-verbs-sim` includes this file too, so it must not refer to the rest of this crate.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Declares C structs. A field that lies in a union gives its path in C, and one whose name starts with `_`
/// is only a filler. A `partial` struct need not have the size that it has in C.
macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(in $path:literal)?: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are numbers, raw pointers and optional functions, which may be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// Each field's struct, path in C, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name),
            [$($path,)? stringify!($field)][0],
            std::mem::offset_of!($name, $field),
            size_of::<$type>(),
        ),)*)*];

        /// Each struct's name, its size, and whether it is `whole` or `partial`.
        #[cfg(test)]
        pub const STRUCTS: &[(&str, usize, &str)] =
            &[$((stringify!($name), size_of::<$name>(), stringify!($extent))),*];
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The functions that the library exports.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// Looks every function up by its name.
            ///
            /// # Safety
            /// `find` must return the address of libibverbs's function, and the library must stay loaded.
            pub unsafe fn find<E>(find: impl Fn(&str) -> Result<*const c_void, E>) -> Result<Self, E> {
                Ok(Self {$(
                    // SAFETY: the address is that of a function with this signature.
                    $name: unsafe {
                        type Function = unsafe extern "C" fn($($argument),*) -> $result;
                        std::mem::transmute::<*const c_void, Function>(find(stringify!($name))?)
                    },
                )*})
            }
        }

        /// Each function's name, result and arguments, as they are written in Rust.
        #[cfg(test)]
        pub const FUNCTIONS: &[(&str, &str, &[&str])] =
            &[$((stringify!($name), stringify!($result), &[$(stringify!($argument)),*])),*];
    };
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_MTU_256: u32 = 1;
    IBV_MTU_4096: u32 = 5;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    IBV_ACCESS_REMOTE_WRITE: c_int = 2;
    IBV_QPT_RC: u32 = 2;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QP_STATE: c_int = 1 << 0;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    IBV_WR_SEND_WITH_IMM: u32 = 3;
    IBV_SEND_SIGNALED: c_uint = 1 << 1;
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
    IBV_WC_RECV: u32 = 1 << 7;
}

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type RequestNotify = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type Post<Request> =
    unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

structs! {
    partial ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int }

    // The calls that move data are inline functions in C, which go through these pointers.
    partial ibv_context {
        device: *mut ibv_device,
        _before_poll: [usize; 11],
        poll_cq in "ops.poll_cq": Option<PollCq>,
        req_notify_cq in "ops.req_notify_cq": Option<RequestNotify>,
        _before_post: [usize; 12],
        post_send in "ops.post_send": Option<Post<ibv_send_wr>>,
        post_recv in "ops.post_recv": Option<Post<ibv_recv_wr>>,
    }

    // Later headers have more fields, for which the filler leaves room.
    partial ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        _counts: [u32; 5],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet: [u8; 7],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        _later: [u8; 81],
    }

    whole ibv_gid_entry {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    partial ibv_pd { context: *mut ibv_context }

    whole ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    whole ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int }

    partial ibv_cq { context: *mut ibv_context }

    whole ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        _source: [u32; 5],
    }

    partial ibv_qp { context: *mut ibv_context, _owners: [usize; 5], handle: u32, qp_num: u32 }

    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    whole ibv_global_route {
        dgid: [u64; 2],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    whole ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_int,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    whole ibv_sge { addr: u64, length: u32, lkey: u32 }

    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: c_uint,
        imm_data: u32,
        remote_addr in "wr.rdma.remote_addr": u64,
        rkey in "wr.rdma.rkey": u32,
        _other_opcodes: [u32; 19],
    }

    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
}

functions! {
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device) -> ();
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint) -> ();
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(c_uint) -> *const c_char;
}
