//! Mutations of the two ends, and a server on the node that can be given a flaw.

use std::{
    io::Write,
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::libc;
use socket2::{Domain, SockFilter, Socket, Type};

use super::{Change, Edit, Stage, mutations};
use crate::lab::{Lab, set_option, within};

mutations!(
    every_source_port_is_reserved,
    the_server_listens_on_loopback,
    the_server_is_bound_to_another_device,
    the_server_has_stopped_accepting,
    the_server_listens_on_another_port,
    the_server_listens_in_the_other_family,
    the_server_demands_a_high_ttl,
    the_server_has_a_filter,
    the_server_sets_its_own_ttl,
    the_servers_socket_is_connected_elsewhere,
    the_server_has_stopped_reading,
);

#[derive(Clone, Copy)]
pub enum Flaw {
    At(SocketAddr),
    OnLoopbackDevice,
    Full,
    Unread,
    MinimumTtl,
    Filter,
    LowTtl,
    ConnectedTo(SocketAddr),
    SignedBy(IpAddr),
    Marked(u32),
}

/// In the namespace `server`. On port 53 it answers queries, and on any other it greets each connection.
pub struct Server {
    socket: Arc<Socket>,
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    /// Those that fill its queue.
    clients: Vec<TcpStream>,
}

fn serve_one(socket: &Socket, is_udp: bool) -> std::io::Result<()> {
    const ANSWER: &[u8] = b"\x12\x34\x81\x80\0\0\0\0\0\0\0\0";
    if is_udp {
        socket.send_to(ANSWER, &socket.recv_from(&mut [MaybeUninit::uninit(); 512])?.1).map(drop)
    } else {
        TcpStream::from(socket.accept()?.0).write_all(b"hello")
    }
}

impl Server {
    pub fn start(address: SocketAddr) -> Result<Self> {
        Self::open(address, address.port() == 53)
    }

    fn open(address: SocketAddr, is_udp: bool) -> Result<Self> {
        let kind = if is_udp { Type::DGRAM } else { Type::STREAM };
        let socket =
            Arc::new(within("server", || Ok(Socket::new(Domain::for_address(address), kind, None)?))?);
        address.is_ipv6().then(|| socket.set_only_v6(true)).transpose()?;
        socket.set_reuse_address(true)?;
        socket.set_read_timeout(Some(Duration::from_millis(20)))?;
        socket.bind(&address.into())?;
        (!is_udp).then(|| socket.listen(1)).transpose()?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (own, stop) = (socket.clone(), is_stopped.clone());
        let thread = thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                // It times out to look at `stop`, and a mutation may have taken its way back.
                _ = serve_one(&own, is_udp);
            }
        });
        Ok(Self { socket, address, is_stopped, thread: Some(thread), clients: Vec::new() })
    }

    fn stop(&mut self) -> Result<()> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.take().context("it has stopped")?.join().ok().context("the server panicked")
    }

    pub fn with(mut self, flaw: Flaw, lab: &Lab) -> Result<Self> {
        let (socket, address) = (self.socket.clone(), self.address);
        match flaw {
            Flaw::At(other) => {
                self.stop()?;
                drop((self, socket));
                return Self::open(other, address.port() == 53);
            }
            Flaw::OnLoopbackDevice => socket.bind_device(Some(b"lo"))?,
            Flaw::Full => {
                self.stop()?;
                self.clients = within("server", || {
                    Ok(vec![TcpStream::connect(address)?, TcpStream::connect(address)?])
                })?;
            }
            Flaw::Unread => self.stop()?,
            Flaw::MinimumTtl => {
                let (level, name) = if lab.variant.ipv6 {
                    (libc::SOL_IPV6, libc::IPV6_MINHOPCOUNT)
                } else {
                    (libc::SOL_IP, libc::IP_MINTTL)
                };
                set_option(&socket, level, name, &255_i32.to_ne_bytes())?;
            }
            Flaw::Filter => {
                socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)])?
            }
            Flaw::LowTtl if lab.variant.ipv6 => socket.set_unicast_hops_v6(1)?,
            Flaw::LowTtl => socket.set_ttl_v4(1)?,
            Flaw::ConnectedTo(peer) => socket.connect(&peer.into())?,
            Flaw::Marked(mark) => socket.set_mark(mark)?,
            Flaw::SignedBy(peer) => {
                // `struct tcp_md5sig`: the peer's socket address, and at 130 the key's length.
                let mut option = [0_u8; 216];
                let (family, at, octets) = match peer {
                    IpAddr::V4(ip) => (libc::AF_INET, 4, ip.octets().to_vec()),
                    IpAddr::V6(ip) => (libc::AF_INET6, 8, ip.octets().to_vec()),
                };
                option[..2].copy_from_slice(&(family as u16).to_ne_bytes());
                option[at..at + octets.len()].copy_from_slice(&octets);
                option[130..132].copy_from_slice(&8_u16.to_ne_bytes());
                set_option(&socket, libc::SOL_TCP, libc::TCP_MD5SIG, &option)?;
            }
        }
        Ok(self)
    }
}

pub fn flawed(stage: &Stage, flaw: Flaw, marks: &[&str]) -> Option<Change> {
    Change::new(Edit::Server(flaw), marks).filter(|_| stage.is_local)
}

fn moved(stage: &Stage, ip: IpAddr, port: u16) -> Option<Change> {
    let address = SocketAddr::new(ip, port);
    flawed(stage, Flaw::At(address), &[&address.to_string()])
}

fn every_source_port_is_reserved(stage: &mut Stage) -> Option<Change> {
    // A UDP client fails in `bind`, before it has named a destination.
    Change::script(
        stage.client(),
        "sysctl -qw net.ipv4.ip_local_reserved_ports=32768-60999",
        &["ip_local_reserved_ports"],
    )
    .filter(|_| !stage.is_udp())
}

fn the_server_listens_on_loopback(stage: &mut Stage) -> Option<Change> {
    let loopback = if stage.variant.ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    moved(stage, loopback, stage.server.port())
}

fn the_server_is_bound_to_another_device(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::OnLoopbackDevice, &["bound to the device lo|bound to lo"])
}

fn the_server_has_stopped_accepting(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::Full, &["accept queue"]).filter(|_| !stage.is_udp())
}

fn the_server_listens_on_another_port(stage: &mut Stage) -> Option<Change> {
    moved(stage, stage.server.ip(), 4711)
}

fn the_server_listens_in_the_other_family(stage: &mut Stage) -> Option<Change> {
    let any = if stage.variant.ipv6 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    moved(stage, any, stage.server.port())
}

fn the_server_demands_a_high_ttl(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::MinimumTtl, &["minttl"]).filter(|_| !stage.is_udp())
}

fn the_server_has_a_filter(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::Filter, &["socket_filter|socket's filter"])
}

fn the_server_sets_its_own_ttl(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::LowTtl, &["ip_ttl"]).filter(|_| stage.has_pod() && stage.is_routed())
}

fn the_servers_socket_is_connected_elsewhere(stage: &mut Stage) -> Option<Change> {
    let peer = SocketAddr::new(stage.nobody(), 4711);
    flawed(stage, Flaw::ConnectedTo(peer), &[&peer.to_string()]).filter(|_| stage.is_udp())
}

fn the_server_has_stopped_reading(stage: &mut Stage) -> Option<Change> {
    flawed(stage, Flaw::Unread, &["receive buffer|unread"]).filter(|_| stage.is_udp())
}
