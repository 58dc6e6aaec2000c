//! The IPsec policies of the namespace that this thread is in. Keys are in another table, which is never read.

use std::io;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use nix::{libc, sys::socket::SockProtocol};
use probe_model::network::{IpsecDirection, IpsecPolicy};
use probe_netfilter::{
    decode::bytes::{Attributes, native},
    packet::ip_from,
};

use super::{modules, netlink::Netlink};

/// nix has no name for it, and it is 6 too.
pub(super) const NETLINK_XFRM: SockProtocol = SockProtocol::Tcp;
const GET_POLICY: u16 = 0x15;
const GET_DEFAULT: u16 = 0x28;
const BLOCK_BY_DEFAULT: u8 = 1;
const MAX_POLICIES: usize = 16_384;
/// The size of `struct xfrm_userpolicy_info`.
const INFO_BYTES: usize = 168;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;

pub fn policies() -> io::Result<Vec<IpsecPolicy>> {
    if !modules::XFRM.is_present() {
        return Ok(Vec::new());
    }
    let mut policies = Netlink::open(NETLINK_XFRM)?.dump(GET_POLICY, &[], MAX_POLICIES, policy)?;
    // Kernels before 5.15 have no default to set, and refuse the question.
    let defaults = Netlink::open(NETLINK_XFRM)?.get(GET_DEFAULT, &[0; 4]).unwrap_or_default();
    let directions = [IpsecDirection::In, IpsecDirection::Fwd, IpsecDirection::Out];
    for (direction, _) in
        directions.into_iter().zip(defaults).filter(|(_, action)| *action == BLOCK_BY_DEFAULT)
    {
        policies.extend([Ipv4Net::default().into(), Ipv6Net::default().into()].map(|all| IpsecPolicy {
            source: all,
            destination: all,
            direction,
            priority: u32::MAX,
            blocks: true,
            demands: None,
            transport: (0, 0, 0),
            mark: None,
            is_fallback: true,
        }));
    }
    Ok(policies)
}

pub(super) fn policy(message: &[u8]) -> Option<IpsecPolicy> {
    let info = message.get(..INFO_BYTES)?;
    let address = |bytes: &[u8], at: usize, family_at: usize| {
        let family = u16::from_ne_bytes(*bytes.get(family_at..)?.first_chunk()?);
        ip_from(bytes.get(at..at + if i32::from(family) == libc::AF_INET { 4 } else { 16 })?)
    };
    let port = |at: usize| u16::from_be_bytes([info[at], info[at + 1]]);
    let attributes = Attributes::after(message, INFO_BYTES);
    let template = attributes.get(XFRMA_TMPL);
    Some(IpsecPolicy {
        destination: IpNet::new(address(info, 0, 40)?, info[42]).ok()?,
        source: IpNet::new(address(info, 16, 40)?, info[43]).ok()?,
        priority: native(info, 152)?,
        direction: *[IpsecDirection::In, IpsecDirection::Out, IpsecDirection::Fwd]
            .get(usize::from(info[160]))?,
        blocks: info[161] != 0,
        demands: template.and_then(|template| address(template, 0, 24).zip(native(template, 44))),
        transport: (info[44], port(36), port(32)),
        mark: attributes.get(XFRMA_MARK).and_then(|mark| native(mark, 0).zip(native(mark, 4))),
        is_fallback: false,
    })
}
