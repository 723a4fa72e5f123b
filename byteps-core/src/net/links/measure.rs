//! Measures a link: at start-up, so that the chunk size and the number of lanes can suit its speed,
//! and for `byteps doctor`.
//!
//! One end sends test messages of doubling size, and the other end acknowledges each. The doubling
//! stops when a message takes long enough to be timed, or has the largest size allowed.

use std::io;
use std::net::Shutdown;
use std::time::Instant;

use super::Channel;
use crate::net::fabric::Effort;
use crate::plan::LinkSpeed;
use crate::sys::sockets::KeepWaiting;

const BLOCK_BYTES_MIN: usize = 16 << 10;

/// Measures the rate and the round trip of a link. The other end must call `answer`.
pub(in crate::net) fn measure(
    mut channel: Channel,
    Effort { block_bytes_max, slow }: Effort,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<LinkSpeed> {
    let mut block = vec![0; 8 + block_bytes_max];
    let mut time = |bytes: usize| {
        let start = Instant::now();
        block[..8].copy_from_slice(&bytes.to_le_bytes());
        channel.send_all(&block[..8 + bytes], keep_waiting)?;
        channel.receive_all(&mut [0], keep_waiting).map(|()| start.elapsed())
    };
    let round_trip = time(0)?.min(time(0)?).min(time(0)?);
    let mut bytes = BLOCK_BYTES_MIN;
    loop {
        let is_last = |took| bytes == block_bytes_max || took >= slow.max(4 * round_trip);
        let mut took = time(bytes)?;
        if is_last(took) {
            // One message may be slow by chance, and a wrong rate would give the job a poor chunk
            // size for as long as it runs. So time this size again.
            took = took.min(time(bytes)?);
        }
        if is_last(took) {
            channel.socket.shutdown(Shutdown::Write)?;
            let rate = bytes as f64 / took.saturating_sub(round_trip).max(took / 8).as_secs_f64();
            let tolerates_loss = !channel.is_rdma()
                && channel.socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr"));
            return Ok(LinkSpeed { bytes_per_second: rate, round_trip, tolerates_loss });
        }
        bytes *= 2;
    }
}

/// Acknowledges each test message that `measure` sends, until the other end closes the link.
pub(in crate::net) fn answer(
    mut channel: Channel,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<()> {
    let mut block = vec![0; 256 << 10];
    let mut len = [0; 8];
    loop {
        match channel.receive_all(&mut len, keep_waiting) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        }
        let mut left = usize::from_le_bytes(len);
        while left > 0 {
            let next = left.min(block.len());
            channel.receive_all(&mut block[..next], keep_waiting)?;
            left -= next;
        }
        channel.send_all(&[0], keep_waiting)?;
    }
}
