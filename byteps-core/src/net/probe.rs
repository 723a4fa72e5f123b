//! Measures a link: at start-up, so that chunks and lanes can suit it, and for `byteps doctor`.
//!
//! One end sends blocks of doubling size, and the other acknowledges each. That ends when blocks take
//! long enough to be timed, or are large.

use std::io::{self, Read};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use crate::sys::sockets::{KeepWaiting, Socket, is_passing};

const BLOCK_BYTES_MIN: usize = 16 << 10;

/// When a measurement ends.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    block_bytes_max: usize,
    /// A block is slow if it takes this long, and several round trips.
    slow: Duration,
}

/// Some 40 ms on a slow link, and less on a fast one.
pub(crate) const BRIEF: Effort =
    Effort { block_bytes_max: 2 << 20, slow: Duration::from_millis(8) };

/// Ten times that, which outlasts a switch's burst and TCP's slow start.
pub(crate) const THOROUGH: Effort =
    Effort { block_bytes_max: 64 << 20, slow: Duration::from_millis(80) };

pub(crate) struct Reading {
    /// In bytes a second.
    pub rate: f64,
    pub round_trip: Duration,
}

/// How often a wait looks whether the job has ended.
const PATIENCE: Duration = Duration::from_millis(50);

struct End<'a> {
    socket: &'a Socket,
    keep_waiting: KeepWaiting<'a>,
}

/// The other end must call `answer`.
pub(crate) fn measure(
    socket: &Socket,
    Effort { block_bytes_max, slow }: Effort,
    silence_max: Duration,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<Reading> {
    let (end, mut block) =
        (End::new(socket, silence_max, keep_waiting)?, vec![0; 8 + block_bytes_max]);
    let mut time = |bytes: usize| {
        let start = Instant::now();
        block[..8].copy_from_slice(&bytes.to_le_bytes());
        end.send(&block[..8 + bytes])?;
        end.receive(&mut [0]).map(|()| start.elapsed())
    };
    let round_trip = time(0)?.min(time(0)?).min(time(0)?);
    let mut bytes = BLOCK_BYTES_MIN;
    loop {
        let is_last = |took| bytes == block_bytes_max || took >= slow.max(4 * round_trip);
        let mut took = time(bytes)?;
        if is_last(took) {
            // One delay may be chance, and would cost for as long as the job runs.
            took = took.min(time(bytes)?);
        }
        if is_last(took) {
            socket.shutdown(Shutdown::Write)?;
            let rate = bytes as f64 / took.saturating_sub(round_trip).max(took / 8).as_secs_f64();
            return Ok(Reading { rate, round_trip });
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
        self.repeat(bytes.len(), |done| Read::read(&mut &**self.socket, &mut bytes[done..]))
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
