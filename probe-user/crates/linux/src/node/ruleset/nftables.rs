//! Fetches nftables' chains and sets over netlink.

use std::{
    io,
    time::{Duration, Instant},
};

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
/// A commit raises the generation an instant before its chains show.
const LIST_KEPT_FOR: Duration = Duration::from_secs(10);

fn kind(command: libc::c_int) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16
}

fn dump<T>(
    command: libc::c_int,
    request: &[u8],
    parse: impl FnMut(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    Netlink::open(SockProtocol::NetlinkNetFilter)?.dump(kind(command), request, MAX_OBJECTS, parse)
}

/// The kernel lists base chains only among all chains, of which kube-proxy has several for each Service. Only a
/// commit adds one, so until then those of the last list are fetched by name.
#[derive(Default)]
pub struct BaseChains(Option<Listed>);

struct Listed {
    generation: u64,
    at: Instant,
    chains: Vec<BaseChain>,
}

impl BaseChains {
    pub fn read(&mut self) -> io::Result<Vec<BaseChain>> {
        if !modules::NFTABLES.is_present() {
            return Ok(Vec::new());
        }
        let dormant = dump(libc::NFT_MSG_GETTABLE, &[0; NFGENMSG], nftables::dormant_table)?;
        let mark = |base: BaseChain| BaseChain {
            is_dormant: dormant.contains(&(base.family, base.table.clone())),
            ..base
        };
        Ok(self.list()?.into_iter().map(mark).collect())
    }

    fn list(&mut self) -> io::Result<Vec<BaseChain>> {
        let netlink = Netlink::open(SockProtocol::NetlinkNetFilter)?;
        let get = |command, request: &[u8]| netlink.get(kind(command), request).ok();
        let generation =
            get(libc::NFT_MSG_GETGEN, &[0; NFGENMSG]).and_then(|reply| nftables::generation(&reply));
        let is_current =
            |last: &&Listed| Some(last.generation) == generation && last.at.elapsed() < LIST_KEPT_FOR;
        // A chain can go without a commit: with its device, or with the process that owned its table.
        let fetch =
            |base| nftables::base_chain(&get(libc::NFT_MSG_GETCHAIN, &nftables::chain_request(base))?);
        if let Some(last) = self.0.as_ref().filter(is_current)
            && let Some(chains) = last.chains.iter().map(fetch).collect()
        {
            return Ok(chains);
        }
        let chains = dump(libc::NFT_MSG_GETCHAIN, &[0; NFGENMSG], nftables::base_chain)?;
        self.0 =
            generation.map(|generation| Listed { generation, at: Instant::now(), chains: chains.clone() });
        Ok(chains)
    }
}

pub fn rules(base: &BaseChain, chain: &str) -> io::Result<Vec<Rule>> {
    dump(libc::NFT_MSG_GETRULE, &request(base, chain), |message| Some(nftables::rule(message)))
}

pub fn elements(base: &BaseChain, set: &str) -> io::Result<Vec<Element>> {
    Ok(dump(libc::NFT_MSG_GETSETELEM, &request(base, set), |message| Some(nftables::elements(message)))?
        .concat())
}
