//! Parses IP, TCP and UDP, and one layer of tunnel or ICMP around them.

use bytemuck::Pod;
use probe_ebpf::{
    Endpoint, PortUse, TCP, UDP,
    records::{self, Headers, Packet, fragment, method},
};

use super::{config::port_has, kernel::mapped, verifier::hide_bounds};

pub const SYN: u16 = 0x02;
pub const ACK: u16 = 0x10;

pub const ETH_P_IP: u16 = 0x0800;
pub const ETH_P_IPV6: u16 = 0x86dd;
/// The first byte of an IPv4 header without options.
pub const PLAIN_IPV4: u8 = 0x45;
// In the second word of an IPv4 header.
pub const IPV4_OFFSET: u32 = 0x1fff;
const IPV4_MORE_FRAGMENTS: u32 = 0x2000;

const ICMP: u8 = 1;
const IP_IN_IP: u8 = 4;
const IPV6_IN_IP: u8 = 41;
const ICMP6: u8 = 58;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSION_HEADERS: usize = 6;

pub const ETHERNET_HEADER: u32 = 14;

/// The bytes of a packet, counted from its outermost IP header.
pub trait Bytes {
    fn read<T: Pod>(&self, offset: u32) -> Option<T>;
}

/// The common shape of a DNS message, in one read: UDP that is no tunnel, in IPv4 without options. Gives the
/// first word of its payload.
#[inline(always)]
pub fn parse_plain_datagram(bytes: &impl Bytes, headers: &mut Headers) -> Option<u32> {
    let words: [u32; 8] = bytes.read(0)?;
    let [first, second, third, ports] = [0, 1, 2, 5].map(|index| u32::from_be(words[index]));
    let is_plain = (first >> 24) as u8 == PLAIN_IPV4
        && second & (IPV4_OFFSET | IPV4_MORE_FRAGMENTS) == 0
        && (third >> 16) as u8 == UDP;
    if !is_plain || port_has(ports as u16, PortUse::TUNNEL) {
        return None;
    }
    let end = |address, port| Endpoint { address: mapped(address), port, protocol: UDP.into() };
    (headers.source, headers.destination) =
        (end(words[3], (ports >> 16) as u16), end(words[4], ports as u16));
    (headers.length, headers.header_length, headers.offset) = (first & 0xffff, 28, 0);
    (headers.ttl, headers.control, headers.fragment) = ((third >> 24) as u16, 0, 0);
    Some(u32::from_be(words[7]))
}

/// Fills `headers` from the IP header at `offset`. A later fragment has no ports, and gets zeros.
#[inline(never)]
pub fn parse(bytes: &impl Bytes, offset: u32, headers: &mut Headers) -> Option<()> {
    // One read covers all that is needed of most packets: plain IPv4 and both ports.
    let words: [u32; 7] = bytes.read(offset).or_else(|| {
        // The last fragment may hold a single byte.
        let [a, b, c, d, e] = bytes.read::<[u32; 5]>(offset)?;
        (u32::from_be(a) >> 28 == 4 && u32::from_be(b) & IPV4_OFFSET != 0).then_some([a, b, c, d, e, 0, 0])
    })?;
    let first = u32::from_be(words[0]);
    let (protocol, network_length) = match first >> 28 {
        4 => {
            let (second, third) = (u32::from_be(words[1]), u32::from_be(words[2]));
            let place = (second & IPV4_OFFSET) << 3 | (second & IPV4_MORE_FRAGMENTS) >> 13;
            headers.fragment = if place == 0 { 0 } else { second & 0xffff_0000 | place };
            headers.length = first & 0xffff;
            headers.ttl = (third >> 24) as u16;
            headers.source.address = mapped(words[3]);
            headers.destination.address = mapped(words[4]);
            ((third >> 16) as u8, (first >> 24 & 0xf) * 4)
        }
        6 => {
            let second = u32::from_be(words[1]);
            headers.length = 40 + (second >> 16);
            headers.ttl = (second & 0xff) as u16;
            headers.source.address = [words[2], words[3], words[4], words[5]];
            headers.destination.address = bytes.read(offset + 24)?;
            headers.fragment = 0;
            skip_extensions(bytes, offset, (second >> 8) as u8, headers)?
        }
        _ => return None,
    };
    let (protocol, network_length) = (hide_bounds(protocol.into()) as u8, hide_bounds(network_length));
    let ports = match network_length {
        _ if hide_bounds(headers.fragment & fragment::OFFSET) != 0 => 0,
        20 => words[5],
        _ => bytes.read(offset + network_length)?,
    };
    let ports = u32::from_be(ports);
    headers.offset = offset;
    headers.control = 0;
    headers.header_length = network_length;
    headers.source.protocol = u16::from(protocol);
    headers.destination.protocol = u16::from(protocol);
    headers.source.port = (ports >> 16) as u16;
    headers.destination.port = ports as u16;
    Some(())
}

#[inline(always)]
fn skip_extensions(
    bytes: &impl Bytes,
    offset: u32,
    mut next: u8,
    headers: &mut Headers,
) -> Option<(u8, u32)> {
    let mut length = 40;
    for _ in 0..MAX_EXTENSION_HEADERS {
        if !matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS) {
            break;
        }
        let word = u32::from_be(bytes.read(offset + length)?);
        let units = word >> 16 & 0xff;
        let size = match next {
            // What follows it in a later fragment is no header, and in a first one is all but always the last.
            FRAGMENT => {
                let (id, place) = (
                    u32::from_be(bytes.read(offset + length + 4)?),
                    word & (fragment::OFFSET | fragment::MORE),
                );
                headers.fragment = if place == 0 { 0 } else { id << 16 | place };
                return Some(((word >> 24) as u8, length + 8));
            }
            AUTHENTICATION => (units + 2) * 4,
            _ => (units + 1) * 8,
        };
        length = hide_bounds(length + size);
        next = (word >> 24) as u8;
    }
    Some((next, length))
}

/// If `outer` carries another IP packet: where that starts, and the flag that says how.
#[inline(always)]
pub fn inner_packet(bytes: &impl Bytes, outer: &mut Headers) -> Option<(u32, u32)> {
    let transport = outer.header_length;
    // In ICMP, the type and the code stand where TCP has its source port.
    let icmp_type = outer.source.port >> 8;
    match outer.source.protocol as u8 {
        UDP if port_has(outer.destination.port, PortUse::TUNNEL) => {
            // Geneve has its options' length here. VXLAN has flags, and 0 where Geneve has a protocol.
            let word = u32::from_be(bytes.read(transport + 8)?);
            let options = if word & 0xffff == 0x6558 { (word >> 24 & 0x3f) * 4 } else { 0 };
            Some((transport + 16 + options + ETHERNET_HEADER, records::TUNNELLED))
        }
        IP_IN_IP | IPV6_IN_IP => Some((transport, records::TUNNELLED)),
        ICMP if icmp_type == 3 || icmp_type == 11 => Some((transport + 8, records::QUOTED)),
        ICMP6 if (1..=3).contains(&icmp_type) => Some((transport + 8, records::QUOTED)),
        _ => None,
    }
    .inspect(|_| outer.control = outer.source.port)
    .map(|(offset, wrapping)| (hide_bounds(offset), hide_bounds(wrapping)))
}

/// Adds the rest of the transport header. An ICMP error may quote only its first eight bytes.
#[inline(always)]
pub fn parse_transport(bytes: &impl Bytes, headers: &mut Headers) {
    let start = headers.offset + headers.header_length;
    if headers.source.protocol != u16::from(TCP) {
        headers.header_length += 8;
        return;
    }
    headers.seq = u32::from_be(bytes.read(start + 4).unwrap_or(0));
    if let Some([ack, control]) = bytes.read::<[u32; 2]>(start + 8) {
        headers.ack = u32::from_be(ack);
        headers.control = (u32::from_be(control) >> 16 & 0xff) as u16;
        headers.header_length += (u32::from_be(control) >> 28) * 4;
    }
}

/// Reduces the start of an HTTP message to its method or its status code.
#[inline(always)]
pub fn summarise_http(bytes: &impl Bytes, packet: &mut Packet) {
    let Some(start) = bytes.read::<[u32; 3]>(packet.headers.offset + packet.headers.header_length) else {
        return;
    };
    let [_, hundreds, tens, ones] = start[2].to_ne_bytes().map(|digit| u16::from(digit & 0xf));
    packet.code = match &start[0].to_ne_bytes() {
        b"HTTP" => hundreds * 100 + tens * 10 + ones,
        b"GET " => method::GET,
        b"PUT " => method::PUT,
        _ => 0,
    };
}
