//! The TCP and abstract Unix sockets with which processes connect at start-up, and pass
//! descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Type};

use super::fork::CloseOnFork;

pub(crate) type Socket = CloseOnFork<socket2::Socket>;

const BACKLOG: i32 = 4096;

/// A function that a blocking call runs now and then. The call gives up if the function fails.
pub(crate) type KeepWaiting<'a> = &'a dyn Fn() -> io::Result<()>;

/// Draws a cryptographically secure random number from the kernel.
pub(crate) fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_ne_bytes(bytes))
}

fn local_address(name: u128) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0byteps-{name:032x}"))
}

fn new_socket(domain: Domain, kind: Type) -> io::Result<Socket> {
    socket2::Socket::new(domain, kind, None).map(CloseOnFork::new)
}

/// Opens a listener that does not block. A listener on IPv6 accepts IPv4 too.
pub(crate) fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = new_socket(address.domain(), Type::STREAM)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    if !address.is_unix() {
        socket.set_reuse_address(true)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Listens on the abstract Unix socket that has this random `name`.
pub(crate) fn listen_local(name: u128) -> io::Result<Socket> {
    listen(&local_address(name)?)
}

pub(crate) fn listen_tcp(address: SocketAddr) -> io::Result<CloseOnFork<TcpListener>> {
    Ok(listen(&address.into())?.map(Into::into))
}

/// Removes the brackets around an IPv6 address, if it has any.
pub(crate) fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// Listens on every address of this host: those of both families if it has IPv6, and otherwise
/// those of IPv4.
pub(crate) fn listen_everywhere(port: u16) -> io::Result<CloseOnFork<TcpListener>> {
    match listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            listen_tcp((Ipv4Addr::UNSPECIFIED, port).into())
        }
        listening => listening,
    }
}

/// Listens on the first of `ports` that is not in use, by calling `listen` with each in turn.
pub(crate) fn listen_on_any(
    ports: impl IntoIterator<Item = u16>,
    listen: impl Fn(u16) -> io::Result<CloseOnFork<TcpListener>>,
) -> io::Result<CloseOnFork<TcpListener>> {
    let is_taken = |tried: &io::Result<_>| {
        tried.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let found = ports.into_iter().map(listen).find(|tried| !is_taken(tried));
    found.unwrap_or_else(|| Err(io::Error::from_raw_os_error(libc::EADDRINUSE)))
}

/// Connects to the abstract Unix socket `name`. This succeeds only if the listener is in the same
/// network namespace and runs as the same user, which is how byteps defines a host.
pub(crate) fn connect_local(name: u128) -> io::Result<Socket> {
    let socket = new_socket(Domain::UNIX, Type::STREAM)?;
    socket.connect(&local_address(name)?)?;
    if is_own_user(&socket) { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Returns the credentials of the other end of a Unix socket. The pid is 0 if the other process is
/// not visible in this process's pid namespace. This calls libc, because rustix's type cannot hold
/// such a pid.
pub(crate) fn peer_of(socket: RawFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `getsockopt` writes at most `len` bytes, which is the size of `peer`, and both
    // outlive the call. An invalid descriptor only makes the call fail.
    let code = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (code == 0).then_some(peer)
}

/// Whether the other end of a Unix socket runs as this process's user.
pub(crate) fn is_own_user(socket: &socket2::Socket) -> bool {
    peer_of(socket.as_raw_fd()).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// Starts to connect to `address`, and returns a socket that does not block.
pub(crate) fn start_connecting(address: SocketAddr) -> io::Result<Socket> {
    let socket = new_socket(Domain::for_address(address), Type::STREAM.nonblocking())?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Fails if `socket`, which has called `address`, has that address itself. If the kernel picks the
/// destination port as the socket's own port, TCP connects the socket to itself. Nothing listens
/// there, so that is a refusal.
pub(crate) fn refuse_own_echo(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    if socket.local_addr()?.as_socket() == Some(address) {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(())
}

/// Connects to `address` within `timeout`, and returns a blocking socket.
pub(crate) fn connect_tcp(
    address: SocketAddr,
    timeout: Duration,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<Socket> {
    let socket = start_connecting(address)?;
    let begun = Instant::now();
    while !poll_briefly(&mut [PollFd::new(&socket, PollFlags::OUT)])? {
        keep_waiting()?;
        if begun.elapsed() >= timeout {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the connection timed out"));
        }
    }
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    socket.set_nonblocking(false)?;
    refuse_own_echo(&socket, address)?;
    Ok(socket)
}

/// Writes some of the bytes without waiting, and without raising SIGPIPE. Returns how many, which is 0 if
/// there is no room.
pub(crate) fn send_now(socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let send = || rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags);
    match rustix::io::retry_on_intr(send) {
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Reads into the `outputs` in turn, without waiting. Returns 0 if nothing has come, and fails if the
/// connection has ended.
pub(crate) fn receive_now(socket: &Socket, outputs: [&mut [u8]; 2]) -> io::Result<usize> {
    let mut outputs = outputs.map(IoSliceMut::new);
    let mut no_control = RecvAncillaryBuffer::default();
    let read = || rustix::net::recvmsg(socket, &mut outputs, &mut no_control, RecvFlags::DONTWAIT);
    match rustix::io::retry_on_intr(read).map(|message| message.bytes) {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(0),
        count => Ok(count?),
    }
}

/// Waits up to 50 ms for one of `sockets` to be readable. Returns whether one is.
pub(crate) fn poll_readable<'a>(
    sockets: impl Iterator<Item = &'a (impl AsFd + 'a)>,
) -> io::Result<bool> {
    poll_briefly(&mut Vec::from_iter(sockets.map(|socket| PollFd::new(socket, PollFlags::IN))))
}

fn poll_briefly(watched: &mut [PollFd<'_>]) -> io::Result<bool> {
    let moment = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    Ok(rustix::io::retry_on_intr(|| rustix::event::poll(watched, Some(&moment)))? > 0)
}

/// Whether an error of `accept` or `read` says only to try again later.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), WouldBlock | Interrupted | ConnectionAborted)
}

/// Passes descriptors over a Unix socket, and returns once the receiver has closed its end. The
/// kernel limits how many descriptors one user may have in transit, so a host's ranks must get
/// theirs one after another.
pub(crate) fn send_descriptors(
    socket: &Socket,
    descriptors: &[OwnedFd],
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<()> {
    descriptors.iter().try_for_each(|descriptor| send_descriptor(socket, descriptor))?;
    wait_until_readable(socket, keep_waiting)
}

fn wait_until_readable(socket: &Socket, keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
    while !poll_readable([socket].into_iter())? {
        keep_waiting()?;
    }
    Ok(())
}

fn send_descriptor(socket: &Socket, descriptor: &OwnedFd) -> io::Result<()> {
    let descriptors = [descriptor.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&descriptors));
    let byte = [IoSlice::new(&[0])];
    let send = || rustix::net::sendmsg(socket, &byte, &mut rights, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send).map(drop)?)
}

/// Waits for one descriptor that `send_descriptors` has passed.
pub(crate) fn receive_descriptor(
    socket: &Socket,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<OwnedFd> {
    wait_until_readable(socket, keep_waiting)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let got = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut rights, flags)?;
    if got.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let descriptor = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| io::Error::other("no descriptor arrived"))
}
