//! A server that takes its time, and a client that waits for it.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Result;
use nix::{
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    time::{ClockId, clock_gettime},
};
use socket2::{Domain, SockRef, Socket, Type};

use super::{scaled, within};

/// The milliseconds that it waits before each step.
#[derive(Clone, Copy, Default)]
pub struct Delays {
    pub accept: u64,
    pub read: u64,
    pub answer: u64,
}

/// Answers each line of each connection.
pub struct Tardy(Arc<Mutex<Delays>>);

fn pause(milliseconds: u64) {
    thread::sleep(scaled(Duration::from_millis(milliseconds)));
}

impl Tardy {
    pub fn start(namespace: &str, address: SocketAddr) -> Result<Self> {
        let (listener, delays) =
            (within(namespace, || Ok(TcpListener::bind(address)?))?, Arc::<Mutex<Delays>>::default());
        let own = delays.clone();
        let now = move || *own.lock().unwrap_or_else(PoisonError::into_inner);
        thread::spawn(move || {
            let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            while poll(&mut waiting, PollTimeout::NONE).is_ok() {
                pause(now().accept);
                let (Ok((stream, _)), now) = (listener.accept(), now.clone()) else { continue };
                thread::spawn(move || {
                    pause(now().read);
                    for _ in BufReader::new(&stream).split(b'\n').map_while(Result::ok) {
                        pause(now().answer);
                        _ = (&stream).write_all(b"k");
                    }
                });
            }
        });
        Ok(Self(delays))
    }

    pub fn set(&self, delays: Delays) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = delays;
    }
}

pub fn connect(namespace: &str, address: SocketAddr) -> Result<TcpStream> {
    let stream =
        within(namespace, || Ok(TcpStream::connect_timeout(&address, scaled(Duration::from_millis(2500)))?))?;
    stream.set_read_timeout(Some(scaled(Duration::from_secs(5))))?;
    // It does not pace, so a backlog lies in the qdisc.
    SockRef::from(&stream).set_tcp_congestion(b"reno")?;
    Ok(stream)
}

/// Starts to connect from a port that other sockets have too, as a busy client's do.
pub fn dial_from_shared_port(namespace: &str, address: SocketAddr) -> Result<Socket> {
    /// Below the ephemeral range, so the kernel gives it to no other socket.
    const PORT: u16 = 20_404;
    let socket = within(namespace, || Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SocketAddr::from(([0; 4], PORT)).into())?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
        _ => Ok(socket),
    }
}

/// Sends a line of so many bytes, and waits for its answer.
pub fn ask(mut stream: &TcpStream, bytes: usize) -> Result<()> {
    stream.write_all(&[vec![b'x'; bytes - 1], vec![b'\n']].concat())?;
    Ok(stream.read_exact(&mut [0])?)
}

/// Joins a cgroup, and spends a fifth of a second of CPU time on each line.
pub fn spin(address: SocketAddr, procs: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    std::fs::write(procs, "0")?;
    let spent = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
    for stream in listener.incoming().flatten() {
        for _ in BufReader::new(&stream).split(b'\n').map_while(Result::ok) {
            let until = spent()? + Duration::from_millis(200);
            while spent()? < until {}
            (&stream).write_all(b"k")?;
        }
    }
    Ok(())
}
