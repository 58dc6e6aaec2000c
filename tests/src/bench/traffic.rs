//! Traffic that has nothing to do with the targets. One thread plays both ends, so no wake-up is timed.

use std::{
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use socket2::SockRef;

use crate::lab::{Lab, rules::Rule, within};

const BATCHES: usize = 200;

#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// A small UDP packet from the pod to a host in the VPC, and one back.
    RoundTrip,
    /// A TCP connection to that host, opened and reset.
    Connection,
    /// A UDP packet that the node's firewall drops.
    Drop,
}

pub struct Traffic {
    near: UdpSocket,
    far: UdpSocket,
    listener: TcpListener,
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
        let near = within("pod", || Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        [&near, &far].iter().try_for_each(|socket| socket.set_read_timeout(Some(Duration::from_secs(2))))?;
        Ok(Self { near, far, listener, served, blocked })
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
            Load::Connection => {
                let stream = TcpStream::connect(self.served)?;
                let _accepted = self.listener.accept()?;
                // A reset leaves no TIME_WAIT, which would slow each round more than the last.
                SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                drop(stream);
            }
            Load::Drop => _ = self.near.send_to(&payload, self.blocked)?,
        }
        Ok(())
    }

    /// Nanoseconds for one, in the quietest batches: on a shared machine the rest measure the neighbours.
    pub fn time(&self, load: Load) -> Result<f64> {
        let each = if matches!(load, Load::Connection) { 8 } else { 40 };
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
            Ok(batches[BATCHES / 50])
        })
    }
}
