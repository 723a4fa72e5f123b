//! An exchange on a new socket, in which each end sends the other one short value.

use std::io;

use bytemuck::Pod;

use super::peer_socket::PeerSocket;

/// The other end's value, as far as it has come.
pub(crate) struct Swap<T> {
    theirs: T,
    filled: usize,
}

impl<T: Pod> Swap<T> {
    /// Sends this end's value.
    pub fn start(socket: &PeerSocket, own: T) -> io::Result<Self> {
        socket.send_short(bytemuck::bytes_of(&own))?;
        Ok(Self { theirs: T::zeroed(), filled: 0 })
    }

    /// Returns the other end's value once it has come. It does not wait, and reads no byte beyond the value.
    pub fn advance(&mut self, socket: &PeerSocket) -> io::Result<Option<T>> {
        while self.filled < size_of::<T>() {
            match socket.receive(&mut bytemuck::bytes_of_mut(&mut self.theirs)[self.filled..])? {
                0 => return Ok(None),
                count => self.filled += count,
            }
        }
        Ok(Some(self.theirs))
    }
}
