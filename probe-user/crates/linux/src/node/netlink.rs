//! Asks netlink questions.
//!
//! Only the attributes that are asked for are read, so one that is new or has changed does no harm.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::sys::{
    socket::{
        AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, setsockopt, socket, sockopt,
    },
    time::TimeVal,
};
use probe_netfilter::decode::bytes::native;

pub const HEADER: usize = 16;
const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const DUMP_INTERRUPTED: u16 = 0x10;
const DUMP: u16 = 0x300;
const ERROR: u16 = 2;
const DONE: u16 = 3;

// The sizes of the structs that messages start with.
pub const NFGENMSG: usize = probe_netfilter::decode::nftables::HEADER_BYTES;
pub const IFINFOMSG: usize = 16;
pub const IFADDRMSG: usize = 8;
/// A neighbour's and a policy rule's header have this size too.
pub const RTMSG: usize = 12;
pub const TCMSG: usize = 20;

enum Extent {
    Whole,
    /// The table changed meanwhile, so entries may be missing or there twice.
    Interrupted,
    Cut,
}

pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    /// For a notice: it answers a process's request. The others may come from a timer or a packet, on any task's time.
    pub is_requested: bool,
    pub body: &'a [u8],
}

/// Those of one datagram. A message that does not fit it is the last, and an error.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = io::Result<Message<'_>>> {
    std::iter::from_fn(move || {
        let (length, own) = (native(bytes, 0)? as usize, std::mem::take(&mut bytes));
        let Some(body) = own.get(HEADER..length) else { return Some(Err(io::ErrorKind::InvalidData.into())) };
        let half = |at: usize| u16::from_ne_bytes([own[at], own[at + 1]]);
        bytes = own.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(Ok(Message { kind: half(4), flags: half(6), is_requested: native(own, 12)? != 0, body }))
    })
}

pub struct Netlink(OwnedFd);

impl Netlink {
    /// Speaks to the network namespace that this thread is in now.
    pub fn open(protocol: SockProtocol) -> io::Result<Self> {
        let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
        Ok(Self(socket))
    }

    /// The reply is empty where the kernel only acknowledges.
    pub fn get(&self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.exchange(kind, REQUEST | ACKNOWLEDGE, body, |message| {
            reply = message.to_vec();
            true
        })?;
        Ok(reply)
    }

    /// Collects what `parse` makes of each message. Fails if there are over `most`, or if the table keeps changing.
    pub fn dump<T>(
        self,
        kind: u16,
        body: &[u8],
        most: usize,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        const TRIES: usize = 8;
        for _ in 0..TRIES {
            match self.dump_once(kind, body, most, &mut parse)? {
                (_, Extent::Cut) => return Err(io::Error::other(format!("it has over {most} entries"))),
                (items, Extent::Whole) => return Ok(items),
                (_, Extent::Interrupted) => {}
            }
        }
        Err(io::Error::other("it kept changing while it was read"))
    }

    /// The same for a table in which finding something is enough. Also says whether that was all of it.
    pub fn sample<T>(
        self,
        kind: u16,
        body: &[u8],
        most: usize,
        parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<(Vec<T>, bool)> {
        self.dump_once(kind, body, most, parse)
            .map(|(items, extent)| (items, matches!(extent, Extent::Whole)))
    }

    /// After one that was cut, the socket is of no further use.
    fn dump_once<T>(
        &self,
        kind: u16,
        body: &[u8],
        most: usize,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<(Vec<T>, Extent)> {
        let (mut items, mut seen) = (Vec::new(), 0);
        let extent = self.exchange(kind, REQUEST | DUMP, body, |message| {
            items.extend(parse(message));
            seen += 1;
            seen <= most
        })?;
        Ok((items, extent))
    }

    fn exchange(
        &self,
        kind: u16,
        flags: u16,
        body: &[u8],
        mut wants_more: impl FnMut(&[u8]) -> bool,
    ) -> io::Result<Extent> {
        let length = (HEADER + body.len()) as u32;
        let request =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        send(self.0.as_raw_fd(), &request, MsgFlags::empty())?;
        let (mut buffer, mut extent) = (vec![0; 32 << 10], Extent::Whole);
        loop {
            let received = match recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Err(nix::Error::EINTR) => continue,
                other => other?,
            };
            for message in messages(&buffer[..received]) {
                let Message { kind, flags, body, .. } = message?;
                if flags & DUMP_INTERRUPTED != 0 {
                    extent = Extent::Interrupted;
                }
                if matches!(kind, ERROR | DONE) {
                    let errno = (native(body, 0).unwrap_or(0) as i32).wrapping_neg();
                    return if errno > 0 { Err(io::Error::from_raw_os_error(errno)) } else { Ok(extent) };
                }
                if !wants_more(body) {
                    return Ok(Extent::Cut);
                }
            }
        }
    }
}

pub fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { AddressFamily::Inet as u8 } else { AddressFamily::Inet6 as u8 }
}
