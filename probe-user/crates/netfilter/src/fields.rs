//! What a chain sees of the packet. `None` is unknown.

use std::net::SocketAddr;

use crate::{
    chains::{Act, BaseChain, Discovery, Interface, Subject},
    mark::Mark,
    packet::{Entry, Protocol, Tracking, Tuple, ip_from, octets},
    rule::{Field, Test},
};

pub const INVALID: u16 = 1;
pub const ESTABLISHED: u16 = 1 << 1;
pub const NEW: u16 = 1 << 3;
pub const NFT_UNTRACKED: u16 = 1 << 6;
pub const XT_SNAT: u16 = 1 << 6;
pub const XT_DNAT: u16 = 1 << 7;
pub const XT_UNTRACKED: u16 = 1 << 8;
const ICMP6: u8 = 58;
const ARPHRD_ETHER: u16 = 1;
const RTN_UNICAST: u32 = 1;
const RTN_LOCAL: u32 = 2;

pub type Bytes = Vec<Option<u8>>;

fn known(bytes: impl IntoIterator<Item = u8>) -> Bytes {
    bytes.into_iter().map(Some).collect()
}

fn maybe<const N: usize>(bytes: Option<[u8; N]>) -> Bytes {
    bytes.map_or(vec![None; N], known)
}

fn end(tuple: Tuple, source: bool) -> SocketAddr {
    if source { tuple.source } else { tuple.destination }
}

/// The subject as it was when one base chain ran. It was dropped later, maybe after NAT.
pub struct View<'a> {
    subject: &'a Subject,
    pub tuple: Tuple,
    tracking: Tracking,
    network: Bytes,
    transport: Bytes,
}

impl<'a> View<'a> {
    pub fn new(subject: &'a Subject, base: &BaseChain) -> Self {
        let (tuple, mut tracking) = (subject.tuple_at(base), subject.tracking);
        if base.precedes_conntrack() && tracking.entry().is_some() {
            tracking = Tracking::Absent;
        }
        let (network, transport) = headers(subject, tuple);
        Self { subject, tuple, tracking, network, transport }
    }

    pub fn is_ipv4(&self) -> bool {
        self.tuple.source.is_ipv4()
    }

    pub fn protocol(&self) -> Protocol {
        self.subject.protocol
    }

    /// ARP has none.
    fn protocol_number(&self) -> Option<u8> {
        match self.subject.discovery {
            None => Some(self.subject.protocol.number()),
            Some(_) => (!self.is_ipv4()).then_some(ICMP6),
        }
    }

    /// What writing `bytes` to `field` does. `None` if the packet has them there already.
    pub fn stored(&self, field: &Field, bytes: &[Option<u8>]) -> Option<Act> {
        let (header, offset, length) = match *field {
            Field::Zone => {
                return Some(Act::Zone(
                    bytes
                        .first()
                        .copied()
                        .flatten()
                        .zip(bytes.get(1).copied().flatten())
                        .map(|pair| u16::from_ne_bytes(pair.into())),
                ));
            }
            _ if self.subject.is_arp() => return Some(Act::Field),
            Field::Network { offset, length } => (&self.network, offset, length),
            Field::Transport { offset, length } => (&self.transport, offset, length),
            _ => return Some(Act::Field),
        };
        let written = offset..offset.saturating_add(length);
        // The outer `None` is a field that stays as it is.
        let new = |start: usize, width: usize| {
            let byte =
                |at: usize| if written.contains(&at) { *bytes.get(at - offset)? } else { *header.get(at)? };
            let is_changed = (start..start + width)
                .any(|at| written.contains(&at) && (byte(at).is_none() || Some(&byte(at)) != header.get(at)));
            is_changed.then(|| (start..start + width).map(byte).collect::<Option<Vec<u8>>>())
        };
        let is_transport = matches!(field, Field::Transport { .. });
        let (ttl_at, source_at, width) = if self.is_ipv4() { (8, 12, 4) } else { (7, 8, 16) };
        let by_side = |source: bool| match is_transport {
            true => new(if source { 0 } else { 2 }, 2).map(|to| Act::Port {
                source,
                to: to.and_then(|to| Some(u16::from_be_bytes(*to.first_chunk()?))),
            }),
            false => new(source_at + if source { 0 } else { width }, width)
                .map(|to| Act::Address { source, to: to.as_deref().and_then(ip_from) }),
        };
        let ttl = || new(ttl_at, 1).filter(|_| !is_transport).map(|to| Act::Ttl(to.map(|to| to[0])));
        // The first bytes of an IP header hold the DSCP.
        let other = if !is_transport && offset < 2 { Act::Other } else { Act::Field };
        by_side(true)
            .or_else(|| by_side(false))
            .or_else(ttl)
            .or_else(|| new(offset, length.min(64)).map(|_| other))
    }

    fn interface(&self, output: bool) -> Option<&Interface> {
        if output { self.subject.output.as_ref() } else { self.subject.input.as_ref() }
    }

    fn address_type(&self, source: bool) -> u32 {
        let local = if source { self.subject.source_is_local } else { self.subject.destination_is_local };
        if local { RTN_LOCAL } else { RTN_UNICAST }
    }

    fn state(&self, untracked: u16) -> Option<u16> {
        match self.tracking {
            Tracking::Unknown => None,
            Tracking::Absent => Some(INVALID),
            Tracking::Untracked => Some(untracked),
            Tracking::Entry(entry) => {
                Some(if self.subject.reply || entry.has(Entry::SEEN_REPLY) { ESTABLISHED } else { NEW })
            }
        }
    }

    /// `None` if the packet has no such thing, which ends the rule.
    pub fn load(&self, field: &Field, mark: Mark) -> Option<Bytes> {
        const WIDEST: usize = 16;
        let slice = |header: &Bytes, offset: usize, length: usize| {
            (0..length.min(4 * WIDEST)).map(|index| *header.get(offset.checked_add(index)?)?).collect()
        };
        let entry_end = |reply, source| {
            self.tracking.entry().map(|entry| end(if reply { entry.reply } else { entry.original }, source))
        };
        Some(match *field {
            Field::Network { offset, length } => slice(&self.network, offset, length),
            Field::Transport { offset, length } => slice(&self.transport, offset, length),
            Field::Length => maybe(self.subject.length.map(u32::to_ne_bytes)),
            Field::EtherType if self.subject.is_arp() => known([0x08, 0x06]),
            Field::EtherType => known(if self.is_ipv4() { [0x08, 0x00] } else { [0x86, 0xdd] }),
            Field::InputType => maybe(self.subject.is_arp().then(|| ARPHRD_ETHER.to_ne_bytes())),
            Field::Family => known([if self.is_ipv4() { 2 } else { 10 }]),
            Field::Protocol => known([self.protocol_number()?]),
            Field::Mark => mark.bytes(),
            Field::InterfaceIndex { output } => {
                maybe(self.interface(output).map(|interface| interface.index.to_ne_bytes()))
            }
            Field::InterfaceName { output } => maybe(self.interface(output).map(padded_name)),
            Field::AddressType { source } => known(self.address_type(source).to_ne_bytes()),
            Field::State => maybe(self.state(NFT_UNTRACKED).map(|state| u32::from(state).to_ne_bytes())),
            Field::Constant(ref value) => known(value.iter().copied()),
            Field::Opaque(_) | Field::Zone => vec![None; WIDEST],
            _ if self.tracking == Tracking::Unknown => vec![None; WIDEST],
            Field::Status => known(self.tracking.entry()?.status.to_ne_bytes()),
            Field::Direction => known([self.tracking.entry().map(|_| self.subject.reply.into())?]),
            Field::EntryAddress { reply, source } => known(octets(entry_end(reply, source)?.ip())),
            Field::EntryPort { reply, source } => known(entry_end(reply, source)?.port().to_be_bytes()),
        })
    }

    pub fn passes(&self, test: &Test, mark: Mark) -> Option<bool> {
        Some(match *test {
            Test::Address { source, ref address, ref mask } => {
                let actual = octets(end(self.tuple, source).ip());
                actual.iter().zip(address).zip(mask).all(|((byte, wanted), mask)| (byte ^ wanted) & mask == 0)
            }
            Test::Interface { output, ref prefix } => {
                padded_name(self.interface(output)?).starts_with(prefix)
            }
            Test::Protocol(number) => self.protocol_number() == Some(number),
            Test::Fragment => false,
            Test::Ports { source, destination, ref ranges } => {
                let within =
                    |end: SocketAddr| ranges.iter().any(|(low, high)| (*low..=*high).contains(&end.port()));
                (source && within(self.tuple.source)) || (destination && within(self.tuple.destination))
            }
            Test::TcpFlags { mask, value } => self.subject.tcp_flags & mask == value,
            Test::Mark { value, mask } => mark.equals(value, mask)?,
            Test::State(wanted) => {
                let bit = |translated: fn(&Entry) -> Option<SocketAddr>, bit| {
                    self.tracking.entry().and_then(translated).map_or(0, |_| bit)
                };
                (self.state(XT_UNTRACKED)? | bit(Entry::snat, XT_SNAT) | bit(Entry::dnat, XT_DNAT)) & wanted
                    != 0
            }
            Test::AddressType { source, mask } => mask >> self.address_type(source) & 1 == 1,
            Test::Length(low, high) => (low.into()..=high.into()).contains(&self.subject.length?),
            Test::Ttl(low, high) => (low..=high).contains(&self.subject.ttl?),
        })
    }
}

fn padded_name(interface: &Interface) -> [u8; 16] {
    std::array::from_fn(|index| interface.name.as_bytes().get(index).copied().unwrap_or(0))
}

/// Rebuilds the bytes of the IP and transport headers, as far as they are known.
fn headers(subject: &Subject, tuple: Tuple) -> (Bytes, Bytes) {
    if let Some(discovery) = subject.discovery {
        return discovery_headers(tuple, discovery == Discovery::Answer);
    }
    let (protocol, ttl) = (Some(subject.protocol.number()), subject.ttl);
    let length =
        |less: u32| maybe(subject.length.map(|length| (length.saturating_sub(less) as u16).to_be_bytes()));
    let fixed = if tuple.source.is_ipv4() {
        [vec![None; 2], length(0), vec![None, None, None, Some(0), ttl, protocol, None, None]].concat()
    } else {
        [vec![None; 4], length(40), vec![protocol, ttl]].concat()
    };
    let mut transport =
        known([tuple.source, tuple.destination].into_iter().flat_map(|end| end.port().to_be_bytes()));
    if subject.protocol == Protocol::Tcp {
        transport.resize(13, None);
        transport.push(Some(subject.tcp_flags));
    }
    ([fixed, known(octets(tuple.source.ip())), known(octets(tuple.destination.ip()))].concat(), transport)
}

fn discovery_headers(tuple: Tuple, is_answer: bool) -> (Bytes, Bytes) {
    const NEIGHBOUR_SOLICITATION: u8 = 135;
    let (source, destination) = (known(octets(tuple.source.ip())), known(octets(tuple.destination.ip())));
    if tuple.source.is_ipv4() {
        let fixed = known([0, 1, 8, 0, 6, 4, 0, 1 + u8::from(is_answer)]);
        return ([fixed, vec![None; 6], source, vec![None; 6], destination].concat(), Vec::new());
    }
    (
        [vec![None; 6], known([ICMP6, u8::MAX]), source, destination].concat(),
        known([NEIGHBOUR_SOLICITATION + u8::from(is_answer), 0]),
    )
}
