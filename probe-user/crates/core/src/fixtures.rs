//! A node with one routed pod, and its packets, for tests.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use probe_model::{
    event::{Namespace, Packet, Protocol, Tracking, Tuple},
    network::{Link, MAIN_TABLE, Mac, Neighbour, NeighbourState, Network, Route},
    node::{Attachment, Place},
};

pub const NODE: Namespace = Namespace(1);
pub const POD: Namespace = Namespace(2);
pub const UPLINK: u32 = 2;
pub const VETH: u32 = 3;
pub const ETH0: u32 = 4;

pub const NODE_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 10));
pub const POD_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 7));
pub const CLUSTER_IP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), 443);
pub const ENDPOINT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 20)), 6443);

/// As it leaves by the uplink. Its port serves as its sequence number.
pub fn syn(tuple: Tuple) -> Packet {
    Packet {
        ttl: 64,
        seq: tuple.source.port().into(),
        length: 60,
        device: UPLINK,
        device_name: "ens5".to_owned(),
        routed_to: UPLINK,
        tracking: Tracking::Absent,
        own_socket: true,
        ..Packet::bare(Protocol::Tcp, tuple)
    }
}

pub fn link(index: u32, name: &str, kind: &str, address: Option<&str>) -> Link {
    let (name, kind, mac) = (name.to_owned(), kind.to_owned(), Some(Mac([2, 0, 0, 0, 0, index as u8])));
    let addresses = Vec::from_iter(address.map(|text| text.parse().unwrap()));
    Link { index, name, kind, mac, up: true, mtu: 1500, addresses, ..Link::default() }
}

pub fn route(destination: &str, device: u32, gateway: Option<[u8; 4]>) -> Route {
    let (destination, gateway) = (destination.parse().unwrap(), gateway.map(IpAddr::from));
    Route::new(destination, MAIN_TABLE, device, gateway)
}

pub fn node() -> Network {
    Network {
        links: vec![link(UPLINK, "ens5", "", Some("192.0.2.10/25")), link(VETH, "eni1", "veth", None)],
        routes: vec![
            route("0.0.0.0/0", UPLINK, Some([192, 0, 2, 1])),
            route("192.0.2.0/25", UPLINK, None),
            route("198.51.100.7/32", VETH, None),
        ],
        ..Network::default()
    }
}

pub fn pod() -> Network {
    let (gateway, mac) = ([198, 51, 100, 1], node().link(VETH).unwrap().mac);
    Network {
        links: vec![link(ETH0, "eth0", "veth", Some("198.51.100.7/32"))],
        routes: vec![route("0.0.0.0/0", ETH0, Some(gateway))],
        neighbours: vec![Neighbour {
            device: ETH0,
            address: gateway.into(),
            mac,
            state: NeighbourState::Permanent,
        }],
        ..Network::default()
    }
}

pub fn place_of_pod() -> Arc<Place> {
    let handle = "/run/netns/pod".to_owned();
    let veth =
        Attachment { namespace: POD, handle, device: ETH0, parent: NODE, parent_device: VETH, shared: false };
    Arc::new(Place {
        namespace: POD,
        attachments: vec![veth],
        pod: Some("shop/web".into()),
        addresses: vec![POD_IP],
    })
}
