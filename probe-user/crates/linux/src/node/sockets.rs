//! The sockets of the namespace that this thread is in, and its netfilter queues.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::SocketAddr,
};

use nix::{libc, sys::socket::SockProtocol};
use probe_model::{
    event::Protocol,
    network::{BoundSocket, SocketOptions, SourcePorts},
};
use probe_netfilter::{
    decode::bytes::{Attributes, native},
    packet::ip_from,
};

use super::{modules, netlink::Netlink};

const MAX_LISTENERS: usize = 256;
const MAX_SOCKETS: usize = 1 << 20;
/// The state of a TCP listener, and of a UDP socket that is not connected.
const LISTEN: u8 = 10;
const CLOSE: u8 = 7;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_MARK: u16 = 15;
/// What a socket that is there can refuse.
const ERRORS: [&str; 9] = [
    "ListenOverflows",
    "ListenDrops",
    "TCPReqQFullDrop",
    "TCPMD5NotFound",
    "TCPMD5Failure",
    "TCPMinTTLDrop",
    "PAWSActive",
    "RcvbufErrors",
    "Udp6RcvbufErrors",
];

/// Gives `take` each socket with its state, for as long as it wants more of that family's.
fn each_socket(protocol: Protocol, mut take: impl FnMut(u8, BoundSocket) -> bool) -> io::Result<()> {
    let row = |line: &str| {
        let [_, local, peer, state, queues, _, _, _, _, inode] =
            line.split_whitespace().take(10).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let socket = BoundSocket {
            address: address(local)?,
            peer: address(peer).filter(|peer| peer.port() != 0),
            inode: inode.parse().ok()?,
            queued: u32::from_str_radix(queues.split_once(':')?.1, 16).ok()?,
            options: None,
        };
        Some((u8::from_str_radix(state, 16).ok()?, socket))
    };
    for suffix in ["", "6"] {
        let file = match File::open(format!("/proc/thread-self/net/{}{suffix}", protocol.name())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for (number, line) in BufReader::new(file).lines().skip(1).enumerate() {
            if number >= MAX_SOCKETS {
                return Err(io::Error::other("there are too many"));
            }
            if row(&line?).is_some_and(|(state, socket)| !take(state, socket)) {
                break;
            }
        }
    }
    Ok(())
}

/// TCP's listeners and UDP's sockets, as far as `is_wanted`.
fn bound(protocol: Protocol, is_wanted: impl Fn(u8, &BoundSocket) -> bool) -> io::Result<Vec<BoundSocket>> {
    let mut found = Vec::new();
    each_socket(protocol, |state, socket| {
        // TCP's listeners come first, and the rest may be very many.
        let is_bound = protocol == Protocol::Udp || state == LISTEN;
        found.extend((is_bound && is_wanted(state, &socket)).then_some(socket));
        is_bound && found.len() <= MAX_LISTENERS
    })?;
    if found.len() > MAX_LISTENERS { Err(io::Error::other("there are too many")) } else { Ok(found) }
}

/// The local addresses of the sockets that wait for clients.
pub fn listeners(protocol: Protocol) -> io::Result<Vec<SocketAddr>> {
    let waiting = bound(protocol, |state, _| matches!(state, LISTEN | CLOSE))?;
    Ok(Vec::from_iter(waiting.iter().map(|socket| socket.address).collect::<BTreeSet<_>>()))
}

pub fn on_port(protocol: Protocol, port: u16) -> io::Result<Vec<BoundSocket>> {
    let mut sockets = bound(protocol, |_, socket| socket.address.port() == port)?;
    let module = if protocol == Protocol::Tcp { &modules::TCP_DIAG } else { &modules::UDP_DIAG };
    if !sockets.is_empty() && module.is_present() {
        let options: HashMap<_, _> = [libc::AF_INET, libc::AF_INET6]
            .into_iter()
            .flat_map(|family| options(family as u8, protocol, port).unwrap_or_default())
            .collect();
        sockets.iter_mut().for_each(|socket| socket.options = options.get(&socket.inode).copied());
    }
    Ok(sockets)
}

/// By inode. `tcp_info` is not asked for, since TCP-MD5 keys would come with it.
fn options(family: u8, protocol: Protocol, port: u16) -> io::Result<Vec<(u64, SocketOptions)>> {
    let states = if protocol == Protocol::Tcp { 1_u32 << LISTEN } else { u32::MAX };
    // The offsets are those of `struct inet_diag_req_v2` and `struct inet_diag_msg`.
    let request = [
        &[family, protocol.number(), 1 << (INET_DIAG_SKMEMINFO - 1), 0][..],
        &states.to_ne_bytes(),
        &port.to_be_bytes(),
        &[0; 46],
    ]
    .concat();
    Netlink::open(SockProtocol::NetlinkSockDiag)?.dump(
        SOCK_DIAG_BY_FAMILY,
        &request,
        MAX_LISTENERS,
        |message| {
            let attributes = Attributes::after(message, 72);
            let limit = match protocol {
                Protocol::Tcp => native(message, 60)?,
                Protocol::Udp => native(attributes.get(INET_DIAG_SKMEMINFO)?, 4)?,
            };
            let (device, only_ipv6) = (
                native(message, 40).filter(|index| *index != 0),
                attributes.big(INET_DIAG_SKV6ONLY) == Some(1),
            );
            let mark = attributes.native(INET_DIAG_MARK).unwrap_or(0);
            Some((native(message, 68)?.into(), SocketOptions { limit, device, only_ipv6, mark }))
        },
    )
}

pub fn source_ports(protocol: Protocol, destination: SocketAddr) -> io::Result<SourcePorts> {
    let read =
        |name| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).map(|text| text.trim().to_owned());
    let ends = |text: &str| {
        let mut numbers =
            text.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u16>().ok());
        numbers.next().map(|first| (first, numbers.next().unwrap_or(first)))
    };
    let (range, reserved) = (
        ends(&read("ip_local_port_range")?).ok_or(io::ErrorKind::InvalidData)?,
        read("ip_local_reserved_ports")?,
    );
    let mut free: BTreeSet<u16> = (range.0..=range.1).collect();
    reserved
        .split(',')
        .filter_map(ends)
        .flat_map(|(first, last)| first..=last)
        .for_each(|port| _ = free.remove(&port));
    let usable = free.len() as u32;
    each_socket(protocol, |state, socket| {
        // TCP uses a port again for another destination.
        if protocol == Protocol::Udp || state == LISTEN || socket.peer == Some(destination) {
            free.remove(&socket.address.port());
        }
        true
    })?;
    Ok(SourcePorts { range, reserved, usable, taken: usable - free.len() as u32 })
}

pub fn errors() -> io::Result<BTreeMap<String, u64>> {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let (tables, list) = (read("netstat")? + &read("snmp")?, read("snmp6").unwrap_or_default());
    // A line of names is followed by a line of their values.
    let lines: Vec<&str> = tables.lines().collect();
    let pairs =
        lines.as_chunks().0.iter().flat_map(|[names, values]| names.split(' ').zip(values.split(' ')));
    let pairs = pairs.chain(list.lines().filter_map(|line| line.split_once(char::is_whitespace)));
    let known = pairs.filter(|(name, _)| ERRORS.contains(name));
    Ok(known
        .filter_map(|(name, value)| {
            Some((name.to_owned(), value.trim().parse().ok().filter(|count| *count > 0)?))
        })
        .collect())
}

/// The address is printed as words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |start| Some(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    Some(SocketAddr::new(ip_from(&bytes)?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Each queue's number, and how many packets wait in it.
pub fn queues() -> io::Result<Vec<(u16, u32)>> {
    let row = |line: &str| {
        let mut columns = line.split_whitespace();
        Some((columns.next()?.parse().ok()?, columns.nth(1)?.parse().ok()?))
    };
    Ok(fs::read_to_string("/proc/thread-self/net/netfilter/nfnetlink_queue")?
        .lines()
        .filter_map(row)
        .collect())
}
