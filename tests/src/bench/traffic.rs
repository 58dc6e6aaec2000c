//! The traffic that nodes carry. One thread plays both ends, so no wake-up is timed.

use std::{
    fs::File,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicU16, Ordering},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sched::{CloneFlags, CpuSet, sched_setaffinity, setns},
    unistd::Pid,
};
use socket2::{Domain, SockRef, Socket, Type};

use crate::{
    guest::is_guest,
    lab::{Lab, Target, rules::Rule, within},
};

const BATCHES: usize = 50;

#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// A small UDP packet from the pod to a host in the VPC, and one back.
    RoundTrip,
    /// A small segment to that host's port 443, which is the API's too, and one back.
    Https,
    /// A query to cluster DNS, and its answer.
    Query,
    /// A TCP connection to that host, opened and reset.
    Connection,
    /// The same from that host to the pod.
    Arrival,
    /// A UDP packet that the node's firewall drops.
    Drop,
}

pub struct Traffic {
    near: UdpSocket,
    far: UdpSocket,
    listener: TcpListener,
    pods_listener: TcpListener,
    /// The namespace in which an arrival's socket is made, and that of the others.
    namespaces: [File; 2],
    stream: [TcpStream; 2],
    /// Not `near`: `trace` follows whatever a socket sends after it has used a target.
    asker: UdpSocket,
    resolver: UdpSocket,
    dns: SocketAddr,
    id: AtomicU16,
    served: SocketAddr,
    blocked: SocketAddr,
}

impl Traffic {
    pub fn new(lab: &Lab) -> Result<Self> {
        let (served, blocked) =
            (SocketAddr::new(lab.at.api_server().ip(), 9000), SocketAddr::new(lab.at.vpc(99), 9));
        let only_udp = Rule::new("filter", "forward").with(format!("-d {}", blocked.ip()), "");
        lab.rule("node", &only_udp.drop())?;
        let (far, listener) = within("vpc", || Ok((UdpSocket::bind(served)?, TcpListener::bind(served)?)))?;
        let unbound = || within("pod", || Ok(UdpSocket::bind("0.0.0.0:0")?));
        let (near, asker) = (unbound()?, unbound()?);
        let (https, resolver) = (SocketAddr::new(served.ip(), 443), SocketAddr::new(served.ip(), 53));
        lab.dns_endpoint(resolver)?;
        let (server, resolver) =
            within("vpc", || Ok((TcpListener::bind(https)?, UdpSocket::bind(resolver)?)))?;
        let stream = [within("pod", || Ok(TcpStream::connect(https)?))?, server.accept()?.0];
        stream.iter().try_for_each(|end| end.set_nodelay(true))?;
        [&near, &far, &asker, &resolver]
            .iter()
            .try_for_each(|socket| socket.set_read_timeout(Some(Duration::from_secs(2))))?;
        lab.vpc("ip route add $POD via $NODE")?;
        let in_pod = SocketAddr::new(lab.client.ip, 9000);
        Ok(Self {
            near,
            far,
            listener,
            pods_listener: within("pod", || Ok(TcpListener::bind(in_pod)?))?,
            namespaces: [File::open("/run/netns/vpc")?, File::open("/run/netns/pod")?],
            stream,
            asker,
            resolver,
            dns: lab.address(Target::Dns),
            id: AtomicU16::new(0),
            served,
            blocked,
        })
    }

    fn once(&self, load: Load) -> Result<()> {
        let mut payload = [0; 18];
        match load {
            Load::RoundTrip => {
                self.near.send_to(&payload, self.served)?;
                let (_, peer) = self.far.recv_from(&mut payload)?;
                self.far.send_to(&payload, peer)?;
                self.near.recv(&mut payload)?;
            }
            Load::Https => {
                let [client, server] = &self.stream;
                for (mut from, mut to) in [(client, server), (server, client)] {
                    from.write_all(&payload)?;
                    to.read_exact(&mut payload)?;
                }
            }
            Load::Query => {
                payload[..2].copy_from_slice(&self.id.fetch_add(1, Ordering::Relaxed).to_be_bytes());
                self.asker.send_to(&payload, self.dns)?;
                let (_, peer) = self.resolver.recv_from(&mut payload)?;
                payload[2] = 0x80;
                self.resolver.send_to(&payload, peer)?;
                self.asker.recv(&mut payload)?;
            }
            Load::Connection => {
                let stream = TcpStream::connect(self.served)?;
                let _accepted = self.listener.accept()?;
                // A reset leaves no TIME_WAIT, which would slow each round more than the last.
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                drop(stream);
            }
            Load::Arrival => {
                let [outside, inside] = &self.namespaces;
                setns(outside, CloneFlags::CLONE_NEWNET)?;
                let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
                setns(inside, CloneFlags::CLONE_NEWNET)?;
                socket.connect(&self.pods_listener.local_addr()?.into())?;
                let _accepted = self.pods_listener.accept()?;
                socket.set_linger(Some(Duration::ZERO))?;
                drop(socket);
            }
            Load::Drop => _ = self.near.send_to(&payload, self.blocked)?,
        }
        Ok(())
    }

    pub fn pace(&self, load: Load, per_second: u32, span: Duration) -> Result<()> {
        within("pod", || {
            let started = Instant::now();
            for count in 0..per_second * span.as_secs() as u32 {
                std::thread::sleep(
                    (Duration::from_secs(1) * count / per_second).saturating_sub(started.elapsed()),
                );
                self.once(load)?;
            }
            Ok(())
        })
    }

    /// Nanoseconds for one, in the quietest batches: on a shared machine the rest measure the neighbours.
    pub fn time(&self, load: Load) -> Result<f64> {
        let each = if matches!(load, Load::Connection | Load::Arrival) { 8 } else { 40 }
            / if is_guest() { 8 } else { 1 };
        within("pod", || {
            let mut first = CpuSet::new();
            first.set(0)?;
            sched_setaffinity(Pid::from_raw(0), &first)?;
            let mut batches = Vec::new();
            for _ in 0..BATCHES {
                let started = Instant::now();
                (0..each).try_for_each(|_| self.once(load))?;
                batches.push(started.elapsed().as_nanos() as f64 / f64::from(each));
            }
            batches.sort_unstable_by(f64::total_cmp);
            Ok(batches[BATCHES / 10])
        })
    }
}
