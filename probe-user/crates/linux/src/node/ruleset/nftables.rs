//! Fetches nftables' chains and sets over netlink.

use std::io;

use nix::{libc, sys::socket::SockProtocol};
use probe_netfilter::{
    chains::BaseChain,
    decode::nftables::{self, request},
    rule::{Element, Rule},
};

use crate::node::{
    modules,
    netlink::{NFGENMSG, Netlink},
};

const MAX_OBJECTS: usize = 1 << 20;

fn dump<T>(
    command: libc::c_int,
    request: &[u8],
    parse: impl FnMut(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16;
    Netlink::open(SockProtocol::NetlinkNetFilter)?.dump(kind, request, MAX_OBJECTS, parse)
}

pub fn base_chains() -> io::Result<Vec<BaseChain>> {
    if !modules::NFTABLES.is_present() {
        return Ok(Vec::new());
    }
    dump(libc::NFT_MSG_GETCHAIN, &[0; NFGENMSG], nftables::base_chain)
}

pub fn rules(base: &BaseChain, chain: &str) -> io::Result<Vec<Rule>> {
    dump(libc::NFT_MSG_GETRULE, &request(base, chain), |message| Some(nftables::rule(message)))
}

pub fn elements(base: &BaseChain, set: &str) -> io::Result<Vec<Element>> {
    Ok(dump(libc::NFT_MSG_GETSETELEM, &request(base, set), |message| Some(nftables::elements(message)))?
        .concat())
}
