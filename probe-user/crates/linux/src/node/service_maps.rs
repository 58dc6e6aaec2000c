//! The backends of Services in the maps that an eBPF dataplane has pinned. They are only looked up, never written.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError, lpm_trie::Key};
use probe_model::{
    dataplane::{Dataplane, Services},
    event::Protocol,
};

/// The second is the host's, from a container that shares its processes.
const FOLDERS: [&str; 2] = ["/sys/fs/bpf/tc/globals", "/proc/1/root/sys/fs/bpf/tc/globals"];
const MAX_BACKENDS: u32 = 1024;

/// Each of the Service's backends; `None` if the maps have no such Service.
type Backends = io::Result<Option<Vec<SocketAddr>>>;

/// Fails if the maps are not there, or have other sizes than the expected ones.
pub fn backends(dataplane: Dataplane, protocol: Protocol, service: SocketAddr) -> Backends {
    match (dataplane.profile().services, service.is_ipv4()) {
        (Services::CiliumMaps, true) => cilium::<12>(4, protocol, service),
        (Services::CiliumMaps, false) => cilium::<24>(6, protocol, service),
        (Services::CalicoMaps, true) => calico::<12, 8>(4, protocol, service),
        (Services::CalicoMaps, false) => calico::<36, 20>(6, protocol, service),
        _ => Err(io::Error::other("this dataplane keeps none")),
    }
}

fn open<T: TryFrom<Map, Error = MapError>>(name: &str) -> io::Result<T> {
    let pin = FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists());
    let pin = pin.ok_or_else(|| io::Error::other(format!("{name} is not pinned")))?;
    let map = MapData::from_pin(pin).and_then(Map::from_map_data).and_then(T::try_from);
    map.map_err(|error| io::Error::other(format!("{name} is not as expected: {error}")))
}

fn found<T>(result: Result<T, MapError>) -> io::Result<Option<T>> {
    match result {
        Err(MapError::KeyNotFound) => Ok(None),
        other => other.map(Some).map_err(io::Error::other),
    }
}

/// An entry that another one names is missing only while the agent rewrites them.
fn named<T>(result: Result<T, MapError>) -> io::Result<T> {
    found(result)?.ok_or_else(|| io::Error::other("they changed while they were read"))
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// `parts`, and then zeros.
fn packed<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let bytes = parts.concat();
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// A value that starts with an address of the family of `like`, and the two bytes of a port.
fn endpoint(value: &[u8], like: SocketAddr, port: fn([u8; 2]) -> u16) -> SocketAddr {
    let (ip, length): (IpAddr, _) =
        if like.is_ipv4() { (packed::<4>(&[value]).into(), 4) } else { (packed::<16>(&[value]).into(), 16) };
    SocketAddr::new(ip, port(packed(&[&value[length..]])))
}

/// A Service's key is its address, its port, a slot and its protocol. Slot 0 has the number of the others, and each of
/// those has a backend's id. Keys and backends both have `N` bytes.
fn cilium<const N: usize>(version: u8, protocol: Protocol, service: SocketAddr) -> Backends {
    /// Older releases do not tell TCP from UDP.
    const ANY_PROTOCOL: u8 = 0;
    let services: HashMap<_, [u8; N], [u8; 12]> = open(&format!("cilium_lb{version}_services_v2"))?;
    let backends: HashMap<_, [u8; 4], [u8; N]> = open(&format!("cilium_lb{version}_backends_v3"))?;
    for protocol in [protocol.number(), ANY_PROTOCOL] {
        let slot = |slot: u16| {
            services.get(
                &packed(&[
                    &octets(service.ip()),
                    &service.port().to_be_bytes(),
                    &slot.to_ne_bytes(),
                    &[protocol],
                ]),
                0,
            )
        };
        let Some(head) = found(slot(0))? else { continue };
        let count = u16::from_ne_bytes([head[4], head[5]]).min(MAX_BACKENDS as u16);
        let backend = |number| {
            let id = packed(&[&named(slot(number))?]);
            Ok(endpoint(&named(backends.get(&id, 0))?, service, u16::from_be_bytes))
        };
        return (1..=count).map(backend).collect::<io::Result<_>>().map(Some);
    }
    Ok(None)
}

/// A frontend's key is its address, port and protocol, and then a range of sources. It gives an id and a count, and a
/// backend's key is that id and an ordinal. Ports are in the machine's own order.
fn calico<const KEY: usize, const BACKEND: usize>(
    version: u8,
    protocol: Protocol,
    service: SocketAddr,
) -> Backends {
    let frontends: LpmTrie<_, [u8; KEY], [u8; 20]> = open(&format!("cali_v{version}_nat_fe3"))?;
    let backends: HashMap<_, [u8; 8], [u8; BACKEND]> = open(&format!("cali_v{version}_nat_be"))?;
    let key = packed(&[&octets(service.ip()), &service.port().to_ne_bytes(), &[protocol.number()]]);
    let Some(frontend) = found(frontends.get(&Key::new(8 * (KEY as u32 - 1), key), 0))? else {
        return Ok(None);
    };
    let count = u32::from_ne_bytes(packed(&[&frontend[4..]]));
    if count == u32::MAX {
        return Err(io::Error::other("the Service's backends depend on the source"));
    }
    let backend = |ordinal: u32| {
        let value = named(backends.get(&packed(&[&frontend[..4], &ordinal.to_ne_bytes()]), 0))?;
        Ok(endpoint(&value, service, u16::from_ne_bytes))
    };
    (0..count.min(MAX_BACKENDS)).map(backend).collect::<io::Result<_>>().map(Some)
}
