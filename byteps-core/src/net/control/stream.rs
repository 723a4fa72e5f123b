//! The stream of bytes between a member and the coordinator, which outlives its sockets.
//!
//! It holds messages, and between them *acknowledgements*, which say how many bytes have come the
//! other way. A member sends one with each heartbeat, and the coordinator answers with its own.

use std::io::{self, IoSlice};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::net::peer_socket::PeerSocket;
use crate::wire::control::{self, MalformedMessage};

/// What an acknowledgement has in place of a message's length. No message is that long.
const ACKNOWLEDGEMENT: [u8; 4] = [0xff; 4];

/// What the coordinator sends in place of a position to a process that is not one of its members.
pub(super) const NO_POSITION: u64 = u64::MAX;

/// One item of the stream.
pub(super) enum Item<T> {
    Message(T),
    /// The other end has received this many bytes.
    Acknowledgement(u64),
}

/// Removes the first item from `bytes` and returns it, or returns `None` if some of it has yet to
/// arrive.
pub(super) fn decode<T: DeserializeOwned>(
    bytes: &mut Vec<u8>,
    len_max: usize,
) -> Result<Option<Item<T>>, MalformedMessage> {
    let Some(rest) = bytes.strip_prefix(&ACKNOWLEDGEMENT) else {
        return Ok(control::decode(bytes, len_max)?.map(Item::Message));
    };
    let Some(&position) = rest.first_chunk() else { return Ok(None) };
    bytes.drain(..ACKNOWLEDGEMENT.len() + position.len());
    Ok(Some(Item::Acknowledgement(u64::from_le_bytes(position))))
}

/// The bytes of an outgoing stream that the other end has not acknowledged.
#[derive(Default)]
pub(super) struct SendLog {
    bytes: Vec<u8>,
    /// The stream's position at the start of `bytes`.
    start: u64,
    /// How many of `bytes` have been written.
    written: usize,
}

impl SendLog {
    /// Makes the log of a stream whose first `start` bytes have been delivered.
    pub fn starting_at(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn push(&mut self, message: &impl Serialize) {
        control::encode(message, &mut self.bytes);
    }

    /// Appends an acknowledgement, which says that this end has `received` so many bytes.
    pub fn push_acknowledgement(&mut self, received: u64) {
        self.bytes.extend(ACKNOWLEDGEMENT);
        self.bytes.extend(received.to_le_bytes());
    }

    pub fn has_unwritten(&self) -> bool {
        self.written < self.bytes.len()
    }

    /// Writes as much as the socket takes without waiting.
    pub fn flush(&mut self, socket: &PeerSocket) -> io::Result<()> {
        while self.has_unwritten() {
            match socket.send(&[IoSlice::new(&self.bytes[self.written..])])? {
                0 => break,
                count => self.written += count,
            }
        }
        socket.flush().map(drop)
    }

    /// Forgets the stream's first `received` bytes, which the other end has. Fails if it claims more
    /// than was written.
    pub fn acknowledge(&mut self, received: u64) -> Result<(), MalformedMessage> {
        let count = received.saturating_sub(self.start);
        if count > self.written as u64 {
            return Err(MalformedMessage);
        }
        self.forget(count as usize);
        Ok(())
    }

    /// Forgets all that has been written, for a stream that will never be resumed.
    pub fn forget_written(&mut self) {
        self.forget(self.written);
    }

    fn forget(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.start += count as u64;
        self.written -= count;
    }

    /// Makes the next write start after the `received` bytes that the other end has. Fails if that
    /// position is not in the log.
    pub fn rewind(&mut self, received: u64) -> Result<(), MalformedMessage> {
        if received < self.start {
            return Err(MalformedMessage);
        }
        self.acknowledge(received)?;
        self.written = 0;
        Ok(())
    }
}
