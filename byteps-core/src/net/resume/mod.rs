//! What data links and control connections share for going on after a TCP connection has broken.
//!
//! Each direction is one stream of bytes that outlives its sockets. A *position* is a count of the
//! stream's bytes from its start. A sender keeps what it has written until the receiver has
//! acknowledged its position. After a break, the end that made the connection calls again (`Dial`).
//! Each end then says how much it has received, and the other writes on from there. So no byte is
//! lost or repeated, and a reader goes on in the middle of a message as if nothing had happened.

mod dial;

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::TcpKeepalive;

pub(crate) use self::dial::{Dial, DialTarget, is_refusal};
use crate::net::swap::Swap;
use crate::sys::sockets::Socket;

/// How long a connection may go without an acknowledgement from the other kernel before it counts as
/// broken. TCP doubles its pauses between retransmissions, and would sleep through the end of a long
/// outage. A new connection is tried several times a second, and so finds that end at once.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// Makes the kernel break a connection whose other end acknowledges nothing for `timeout`. An idle
/// connection is probed every second, so that this end also learns of a reset that it has missed.
pub(crate) fn break_when_silent(socket: &socket2::Socket, timeout: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(timeout))
}

/// Makes the closing of `socket` a reset. An orderly close would tell the other end that this
/// process has ended.
pub(crate) fn reset_on_close(socket: &socket2::Socket) {
    // This can fail only for a descriptor that is no socket.
    let _ = socket.set_linger(Some(Duration::ZERO));
}

/// Returns the shortest round-trip time that the kernel has lately seen on a connection.
pub(crate) fn round_trip_of(socket: &Socket) -> Option<Duration> {
    // This is `struct tcp_info` as far as `tcpi_min_rtt`, which is in microseconds.
    let mut info = [u32::MAX; 38];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let socket = socket.as_raw_fd();
    let place = info.as_mut_ptr().cast();
    // SAFETY: `getsockopt` writes at most `len` bytes, which is the size of `info`. A field
    // that it does not write stays `u32::MAX`, which means "unknown".
    unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) };
    (info[37] != u32::MAX).then(|| Duration::from_micros(info[37].into()))
}

/// The first exchange on a newly authenticated socket, in which each end says how many bytes of the
/// stream it has received.
pub(crate) type PositionExchange = Swap<u64>;
