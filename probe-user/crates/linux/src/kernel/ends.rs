//! Between the programs' ends and socket addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use probe_ebpf::Endpoint;
use probe_model::event::{Protocol, Tuple};

pub fn protocol(end: &Endpoint) -> Protocol {
    if end.protocol == u16::from(probe_ebpf::UDP) { Protocol::Udp } else { Protocol::Tcp }
}

pub fn ip(words: [u32; 4]) -> IpAddr {
    Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(words)).to_canonical()
}

pub fn address(end: &Endpoint) -> SocketAddr {
    SocketAddr::new(ip(end.address), end.port)
}

pub fn tuple(source: &Endpoint, destination: &Endpoint) -> Tuple {
    Tuple { source: address(source), destination: address(destination) }
}

pub fn end(address: SocketAddr, protocol: Protocol) -> Endpoint {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    Endpoint {
        address: bytemuck::cast(ip.octets()),
        port: address.port(),
        protocol: protocol.number().into(),
    }
}
