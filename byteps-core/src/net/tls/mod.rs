//! One end of a TLS session, over a socket on which it never waits.

mod config;

use std::io::{self, IoSlice, Read, Write};
use std::net::Ipv4Addr;
use std::ops::Range;

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};

use self::config::configs;
use crate::sys::sockets::{Socket, receive_now, send_now};
use crate::wire::handshake::{Binding, Role};

/// The most bytes that are encrypted at once. They stay in a core's cache until they are written.
const SEND_BYTES_MAX: usize = 128 << 10;

/// The buffer for what is read starts small, since most connections carry little. It doubles whenever a
/// read fills it.
const READ_BYTES_MIN: usize = 2 << 10;
const READ_BYTES_MAX: usize = 128 << 10;

const EXPORTER_LABEL: &[u8] = b"EXPORTER-byteps-token-proof";

pub(super) struct TlsSession {
    connection: Connection,
    /// What has been read from the socket. rustls has yet to take the bytes in `unread`.
    buffer: Vec<u8>,
    unread: Range<usize>,
}

/// A socket as a `Write` that does not wait.
struct Writer<'a>(&'a Socket);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match send_now(self.0, slices)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The error for bytes that TLS refuses. It breaks the connection as a reset would.
fn damaged(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("its bytes were changed on the way ({cause})"))
}

impl TlsSession {
    pub fn new(role: Role) -> io::Result<Self> {
        let configs = configs()?;
        // A name that is an address is not sent.
        let name = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let connection = match role {
            Role::Caller => ClientConnection::new(configs.caller.clone(), name).map(Into::into),
            Role::Listener => ServerConnection::new(configs.listener.clone()).map(Into::into),
        };
        let mut connection: Connection = connection.map_err(io::Error::other)?;
        connection.set_buffer_limit(Some(SEND_BYTES_MAX));
        Ok(Self { connection, buffer: vec![0; READ_BYTES_MIN], unread: 0..0 })
    }

    /// Takes TLS's own handshake as far as it can go without waiting. Once that has ended, it returns a
    /// value that only the session's two ends know.
    pub fn advance_handshake(&mut self, socket: &Socket) -> io::Result<Option<Binding>> {
        loop {
            self.flush(socket)?;
            if !self.connection.is_handshaking() {
                let binding = self.connection.export_keying_material([0; 32], EXPORTER_LABEL, None);
                return binding.map(Some).map_err(io::Error::other);
            }
            if self.unread.is_empty() && !self.read_socket(socket)? {
                return Ok(None);
            }
            self.decrypt_some()?;
        }
    }

    /// Writes what has been encrypted, and returns whether the socket has taken all of it.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while self.connection.wants_write() {
            match self.connection.write_tls(&mut Writer(socket)) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                written => written?,
            };
        }
        Ok(true)
    }

    pub fn has_unsent(&self) -> bool {
        self.connection.wants_write()
    }

    /// Encrypts some of the bytes, unless earlier ones still wait for the socket, and returns how many.
    pub fn send(&mut self, socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.flush(socket)? {
            return Ok(0);
        }
        let count = self.connection.writer().write_vectored(slices)?;
        self.flush(socket).map(|_| count)
    }

    /// Whether `receive` may return bytes although the socket has none.
    pub fn has_buffered(&self) -> bool {
        !self.unread.is_empty() || !self.connection.wants_read()
    }

    /// Fills the `outputs` in turn, as far as that needs no wait, and returns the number of bytes. That is 0
    /// only if the socket is empty.
    pub fn receive(&mut self, socket: &Socket, outputs: [&mut [u8]; 2]) -> io::Result<usize> {
        let mut count = 0;
        for mut output in outputs {
            while !output.is_empty() {
                match self.connection.reader().read(output) {
                    Ok(0) => return Err(damaged("the other end has ended TLS")),
                    Ok(more) => {
                        count += more;
                        output = &mut output[more..];
                        continue;
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                    Err(cause) => return Err(cause),
                }
                // The kernel reports a socket's error only once, so bytes must not hide it.
                if self.unread.is_empty() && (count > 0 || !self.read_socket(socket)?) {
                    return Ok(count);
                }
                self.decrypt_some()?;
            }
        }
        Ok(count)
    }

    /// Reads the socket once, and returns whether it had any bytes. `unread` must be empty.
    fn read_socket(&mut self, socket: &Socket) -> io::Result<bool> {
        if self.unread.end == self.buffer.len() && self.buffer.len() < READ_BYTES_MAX {
            self.buffer = vec![0; 2 * self.buffer.len()];
        }
        self.unread = 0..0;
        self.unread.end = receive_now(socket, [&mut self.buffer, &mut []])?;
        Ok(!self.unread.is_empty())
    }

    fn decrypt_some(&mut self) -> io::Result<()> {
        let taken = self.connection.read_tls(&mut &self.buffer[self.unread.clone()]);
        self.unread.start += taken.map_err(damaged)?;
        self.connection.process_new_packets().map(drop).map_err(damaged)
    }
}
