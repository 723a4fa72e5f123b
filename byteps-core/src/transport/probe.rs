//! Measures a link at start-up, so that chunks and lanes can suit it.
//!
//! One end sends blocks of doubling size, and the other acknowledges each. That ends when blocks take
//! long enough to be timed, or are large: some 40 ms on a slow link, and less on a fast one.

use std::io::{self, Read};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::rendezvous::{KeepWaiting, is_passing};

const BLOCK_BYTES_MIN: usize = 16 << 10;
const BLOCK_BYTES_MAX: usize = 2 << 20;

/// A block is slow if it takes this long, and several round trips.
const SLOW: Duration = Duration::from_millis(8);

/// How often a wait looks whether the job has ended.
const PATIENCE: Duration = Duration::from_millis(50);

struct End<'a> {
    socket: &'a Socket,
    keep_waiting: KeepWaiting<'a>,
}

/// Returns the rate in bytes a second. The other end must call `answer`.
pub(crate) fn measure(
    socket: &Socket,
    silence_max: Duration,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<f64> {
    let (end, mut block) =
        (End::new(socket, silence_max, keep_waiting)?, vec![0; 8 + BLOCK_BYTES_MAX]);
    let mut time = |bytes: usize| {
        let start = Instant::now();
        block[..8].copy_from_slice(&bytes.to_le_bytes());
        end.send(&block[..8 + bytes])?;
        end.receive(&mut [0]).map(|()| start.elapsed())
    };
    let round_trip = time(0)?.min(time(0)?).min(time(0)?);
    let mut bytes = BLOCK_BYTES_MIN;
    loop {
        let is_last = |took| bytes == BLOCK_BYTES_MAX || took >= SLOW.max(4 * round_trip);
        let mut took = time(bytes)?;
        if is_last(took) {
            // One delay may be chance, and would cost for as long as the job runs.
            took = took.min(time(bytes)?);
        }
        if is_last(took) {
            socket.shutdown(Shutdown::Write)?;
            return Ok(bytes as f64 / took.saturating_sub(round_trip).max(took / 8).as_secs_f64());
        }
        bytes *= 2;
    }
}

pub(crate) fn answer(
    socket: &Socket,
    silence_max: Duration,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<()> {
    let (end, mut block, mut len) =
        (End::new(socket, silence_max, keep_waiting)?, vec![0; 256 << 10], [0; 8]);
    loop {
        match end.receive(&mut len) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        }
        let mut left = usize::from_le_bytes(len);
        while left > 0 {
            let next = left.min(block.len());
            end.receive(&mut block[..next])?;
            left -= next;
        }
        end.send(&[0])?;
    }
}

impl<'a> End<'a> {
    fn new(
        socket: &'a Socket,
        silence_max: Duration,
        keep_waiting: KeepWaiting<'a>,
    ) -> io::Result<Self> {
        super::tcp::tune(socket, silence_max)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { socket, keep_waiting })
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let flags = rustix::net::SendFlags::NOSIGNAL.bits() as i32;
        self.repeat(bytes.len(), |done| self.socket.send_with_flags(&bytes[done..], flags))
    }

    fn receive(&self, bytes: &mut [u8]) -> io::Result<()> {
        self.repeat(bytes.len(), |done| Read::read(&mut { self.socket }, &mut bytes[done..]))
    }

    fn repeat(
        &self,
        len: usize,
        mut step: impl FnMut(usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            (self.keep_waiting)()?;
            match step(done) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(error) if is_passing(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
