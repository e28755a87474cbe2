//! Sockets with the options that meshd needs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use meshd_core::model::{BYPASS_MARK, INTERFACE};

use crate::host::underlay::underlay_link;

/// With these, a connection whose other end has vanished fails within 35 s.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(20);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 3;
/// This holds about 3 ms of traffic at the highest rate. That is enough for a worker to lose its
/// core briefly, and too little for a standing queue.
const PACKET_BUFFER: usize = 2 << 20;

fn tcp_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }
}

/// Opens a connection with the bypass mark, so that it is never routed into the mesh.
pub(crate) async fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    open_on_underlay(bypass_socket(to)?, to).await
}

/// Opens a connection as [`connect`] does, from the given source port.
pub(crate) async fn connect_from_port(port: u16, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = bypass_socket(to)?;
    let any: IpAddr = if to.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    socket.set_reuseaddr(true)?;
    socket.bind((any, port).into())?;
    open_on_underlay(socket, to).await
}

/// A plain route into the mesh can appear while a socket that is bound to no link waits. Its next
/// SYN then takes that route, and the answer says nothing about the underlay.
async fn open_on_underlay(socket: TcpSocket, to: SocketAddr) -> io::Result<TcpStream> {
    let stream = open(socket, to).await?;
    if SockRef::from(&stream).device()?.is_none() && underlay_link(to.ip())?.is_some() {
        return Err(io::ErrorKind::TimedOut.into());
    }
    Ok(stream)
}

fn bypass_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = tcp_socket(address)?;
    bypass_mesh(&SockRef::from(&socket), address.ip())?;
    Ok(socket)
}

/// Keeps a socket's packets for this address on the underlay.
pub(crate) fn bypass_mesh(socket: &Socket, to: IpAddr) -> io::Result<()> {
    if let Some(link) = underlay_link(to)? {
        socket.bind_device(Some(link.as_bytes()))?;
    }
    socket.set_mark(BYPASS_MARK)
}

/// Returns the source address that routing gives meshd's own packets. It sends nothing.
pub(crate) fn routed_source(to: SocketAddr) -> io::Result<IpAddr> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    socket.set_mark(BYPASS_MARK)?;
    socket.connect(&to.into())?;
    Ok(std::net::UdpSocket::from(socket).local_addr()?.ip())
}

pub(crate) fn enlarge_buffers(socket: &Socket) {
    let _ = set_receive_buffer(socket, PACKET_BUFFER);
    let _ = set_send_buffer(socket, PACKET_BUFFER);
}

/// Exceeds the host's limit, except inside a user namespace, where that is not allowed.
pub(crate) fn set_receive_buffer(socket: &impl AsFd, bytes: usize) -> nix::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &bytes))
}

/// Exceeds the host's limit as [`set_receive_buffer`] does.
pub(crate) fn set_send_buffer(socket: &impl AsFd, bytes: usize) -> nix::Result<()> {
    setsockopt(socket, sockopt::SndBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &bytes))
}

/// Opens a connection from this node's overlay address. It is bound to the mesh interface, so it
/// cannot leave by the underlay even while the peer has no route.
pub(crate) async fn connect_in_mesh(source: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = tcp_socket(to)?;
    if to.ip() != source {
        socket.bind_device(Some(INTERFACE.as_bytes()))?;
    }
    socket.bind((source, 0).into())?;
    open(socket, to).await
}

async fn open(socket: TcpSocket, to: SocketAddr) -> io::Result<TcpStream> {
    let options = SockRef::from(&socket);
    let keepalive = TcpKeepalive::new()
        .with_time(KEEPALIVE_IDLE)
        .with_interval(KEEPALIVE_INTERVAL);
    options.set_tcp_nodelay(true)?;
    options.set_tcp_keepalive(&keepalive.with_retries(KEEPALIVE_PROBES))?;
    options.set_tcp_user_timeout(Some(KEEPALIVE_IDLE + KEEPALIVE_INTERVAL * KEEPALIVE_PROBES))?;
    socket.connect(to).await
}

/// Listens on an address that the node may not hold yet (IP_FREEBIND).
pub(crate) fn listen_freebind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = tcp_socket(address)?;
    socket.set_reuseaddr(true)?;
    SockRef::from(&socket).set_freebind_v4(true)?;
    socket.bind(address)?;
    socket.listen(128)
}

/// Listens on every address of the host.
pub(crate) fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    let (socket, any) = dual_stack(Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Accepts a connection, and retries after a failure. The likely cause is a lack of file
/// descriptors, which passes as other connections time out.
pub(crate) async fn next_client<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(client) => return client,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Returns an unbound socket with the bypass mark, and the wildcard address to bind it to. It
/// serves both IP families if the kernel has both.
pub(crate) fn dual_stack(kind: Type) -> io::Result<(Socket, IpAddr)> {
    let (socket, any) = match Socket::new(Domain::IPV6, kind, None) {
        Ok(socket) => socket
            .set_only_v6(false)
            .map(|()| (socket, Ipv6Addr::UNSPECIFIED.into()))?,
        Err(_) => (
            Socket::new(Domain::IPV4, kind, None)?,
            Ipv4Addr::UNSPECIFIED.into(),
        ),
    };
    socket.set_nonblocking(true)?;
    socket.set_mark(BYPASS_MARK)?;
    Ok((socket, any))
}
