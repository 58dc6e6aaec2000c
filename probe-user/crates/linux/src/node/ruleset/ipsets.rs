//! Asks the kernel whether an ipset holds a packet. That costs the same however large the set is.

use std::io;

use nix::sys::socket::SockProtocol;
use probe_model::event::{Protocol, Tuple};
use probe_netfilter::{
    decode::bytes::{Attributes, NESTED, attribute, text_attribute},
    packet::octets,
};

use crate::node::netlink::{NFGENMSG, Netlink};

const TEST: u16 = 6 << 8 | 11;
const HEADER: u16 = 6 << 8 | 12;
const GET_BY_INDEX: u16 = 6 << 8 | 15;
const PROTOCOL_VERSION: u8 = 7;
const BIG_ENDIAN: u16 = 0x4000;
const ATTRIBUTE_VERSION: u16 = 1;
const ATTRIBUTE_NAME: u16 = 2;
const ATTRIBUTE_TYPE: u16 = 3;
const ATTRIBUTE_DATA: u16 = 7;
const ATTRIBUTE_INDEX: u16 = 11;
const DATA_ADDRESSES: [u16; 2] = [1, 20];
const ADDRESS_V4: u16 = 1;
const ADDRESS_V6: u16 = 2;
const DATA_PORT: u16 = 4;
const DATA_PROTOCOL: u16 = 7;
const NOT_A_MEMBER: i32 = 4103;

fn ask(command: u16, attributes: &[Vec<u8>]) -> io::Result<Vec<u8>> {
    let request =
        [vec![0; NFGENMSG], attribute(ATTRIBUTE_VERSION, &[PROTOCOL_VERSION]), attributes.concat()].concat();
    Netlink::open(SockProtocol::NetlinkNetFilter)?.get(command, &request)
}

pub fn name(index: u16) -> Option<String> {
    let reply = ask(GET_BY_INDEX, &[attribute(ATTRIBUTE_INDEX | BIG_ENDIAN, &index.to_be_bytes())]).ok()?;
    Attributes::after(&reply, NFGENMSG).text(ATTRIBUTE_NAME)
}

/// `None` for a set that is keyed by more than addresses and ports.
pub fn holds(name: &str, sides: &[bool], protocol: Protocol, tuple: Tuple) -> Option<bool> {
    let name = text_attribute(ATTRIBUTE_NAME, name);
    let kind =
        Attributes::after(&ask(HEADER, std::slice::from_ref(&name)).ok()?, NFGENMSG).text(ATTRIBUTE_TYPE)?;
    let (mut data, mut addresses) = (Vec::new(), DATA_ADDRESSES.into_iter());
    for (dimension, part) in kind.split_once(':')?.1.split(',').enumerate() {
        // A rule that names too few dimensions matches nothing.
        let Some(is_source) = sides.get(dimension) else { return Some(false) };
        let end = if *is_source { tuple.source } else { tuple.destination };
        match part {
            "ip" | "net" => {
                let address = attribute(
                    if end.is_ipv4() { ADDRESS_V4 } else { ADDRESS_V6 } | BIG_ENDIAN,
                    &octets(end.ip()),
                );
                data.extend(attribute(addresses.next()? | NESTED, &address));
            }
            "port" => {
                data.extend(attribute(DATA_PORT | BIG_ENDIAN, &end.port().to_be_bytes()));
                data.extend(attribute(DATA_PROTOCOL, &[protocol.number()]));
            }
            _ => return None,
        }
    }
    match ask(TEST, &[name, attribute(ATTRIBUTE_DATA | NESTED, &data)]) {
        Ok(_) => Some(true),
        Err(error) => (error.raw_os_error() == Some(NOT_A_MEMBER)).then_some(false),
    }
}
