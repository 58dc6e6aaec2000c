//! Failing flows as pcapng. A recording holds no packets, so their headers are rebuilt from what it knows.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufWriter, Write},
    net::IpAddr,
    path::Path,
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result};
use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};
use probe_core::join::{Joined, Side};
use probe_model::{
    event::{Message, Packet, Protocol, Sighting},
    text::printable,
};

const MAX_FLOWS: usize = 1000;
const MARK: &str = "rebuilt by probe from a recording; not a captured packet";

/// Its headers, and the length that it has with its payload.
fn rebuild(packet: &Packet) -> Option<(Vec<u8>, usize)> {
    const DNS_HEADER: usize = 12;
    let (source, destination) = (packet.tuple.source, packet.tuple.destination);
    let ip: PacketBuilderStep<_> = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), packet.ttl),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), packet.ttl),
        _ => return None,
    };
    let (mut bytes, mut payload, mut known) = (Vec::new(), vec![0; packet.payload.min(65_000) as usize], 0);
    if let Some(Message::Dns { id, rcode }) = packet.message {
        payload.resize(payload.len().max(DNS_HEADER), 0);
        payload[..4].copy_from_slice(&[id.to_be_bytes(), [u8::from(packet.reply) << 7, rcode]].concat());
        known = 4;
    }
    if packet.protocol == Protocol::Udp {
        ip.udp(source.port(), destination.port()).write(&mut bytes, &payload).ok()?;
    } else {
        let mut tcp = TcpHeader::new(source.port(), destination.port(), packet.seq, u16::MAX);
        [tcp.fin, tcp.syn, tcp.rst, tcp.psh, tcp.ack] = [0, 1, 2, 3, 4].map(|bit| packet.has(1 << bit));
        tcp.acknowledgment_number = packet.ack;
        ip.tcp_header(tcp).write(&mut bytes, &payload).ok()?;
    }
    let length = bytes.len();
    bytes.truncate(length - payload.len() + known);
    Some((bytes, length))
}

fn comment(packet: &Packet, cause: Option<&str>) -> String {
    let parts = [
        packet.drop_site().map(|site| format!("DROP: {site}")),
        cause.map(|cause| format!("cause: {cause}")),
        packet.tunnel().map(|outer| format!("inside the tunnel {outer}")),
        Some(MARK.to_owned()),
    ];
    printable(&parts.into_iter().flatten().collect::<Vec<_>>().join("; ")).chars().take(1000).collect()
}

pub fn write(path: &Path, sides: &[Side], joined: &[Joined]) -> Result<()> {
    write_to(File::create(path).map(BufWriter::new), sides, joined)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_to(file: std::io::Result<BufWriter<File>>, sides: &[Side], joined: &[Joined]) -> Result<()> {
    let (mut writer, mut interfaces) = (PcapNgWriter::new(file?)?, HashMap::new());
    if joined.is_empty() || joined.len() > MAX_FLOWS {
        tracing::warn!("{} flows failed, and the capture has {}", joined.len(), joined.len().min(MAX_FLOWS));
    }
    for Joined { seen_by, failure, other_end, .. } in joined.iter().take(MAX_FLOWS) {
        let ends = other_end.iter().map(|(side, failure)| (*side, failure)).chain([(*seen_by, failure)]);
        let sightings = ends.flat_map(|(side, failure)| {
            failure
                .connection
                .passage
                .iter()
                .flat_map(move |passage| passage.packets.iter().map(move |seen| (side, seen)))
        });
        for (side, Sighting { at, namespace, packet }) in sightings {
            let Some((bytes, length)) = rebuild(packet) else { continue };
            let next = interfaces.len() as u32;
            let interface_id = *interfaces.entry((side, *namespace, packet.device)).or_insert(next);
            if interface_id == next {
                let name =
                    printable(&format!("{} netns {} {}", sides[side].name, namespace.0, packet.device_name))
                        .chars()
                        .take(400)
                        .collect::<String>();
                let options = vec![InterfaceDescriptionOption::IfName(name.trim().into())];
                writer.write_pcapng_block(InterfaceDescriptionBlock {
                    linktype: DataLink::RAW,
                    snaplen: 0,
                    options,
                })?;
            }
            let since_1970 =
                sides[side].time_of_day(*at).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            let comment = comment(packet, failure.connection.cause.map(|cause| cause.id()));
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id,
                timestamp: since_1970.unwrap_or(at.since(Default::default())),
                original_len: length as u32,
                data: bytes.into(),
                options: vec![EnhancedPacketOption::Common(CommonOption::Comment(comment.into()))],
            })?;
        }
    }
    Ok(writer.into_inner().flush()?)
}
