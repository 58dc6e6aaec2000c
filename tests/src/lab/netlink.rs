//! Netlink messages to the node's kernel, for what no command of the lab can ask of it.

use anyhow::Result;
use nix::libc;
use socket2::{Domain, Socket, Type};

use super::within;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0").as_bytes())
}

/// In a generic family's message, `family` is the command.
pub fn message(kind: u16, flags: libc::c_int, family: u8, resource: u16, body: &[u8]) -> Vec<u8> {
    let head = [kind, (flags | libc::NLM_F_REQUEST) as u16].map(u16::to_ne_bytes).concat();
    [&(20 + body.len() as u32).to_ne_bytes()[..], &head, &[0; 8], &[family, 0], &resource.to_be_bytes(), body]
        .concat()
}

pub fn open(protocol: libc::c_int) -> Result<Socket> {
    within("node", || Ok(Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol.into()))?))
}
