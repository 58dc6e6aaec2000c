//! Kernel modules that any netlink question would load. probe changes nothing, so it looks first.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    sync::OnceLock,
};

pub struct Module {
    name: &'static str,
    /// A file whose presence shows that the module is built in.
    symbol: &'static str,
    built_in: OnceLock<bool>,
}

pub static NFTABLES: Module = Module { name: "nf_tables", symbol: "nft_do_chain", built_in: OnceLock::new() };
pub static XFRM: Module =
    Module { name: "xfrm_user", symbol: "xfrm_user_rcv_msg", built_in: OnceLock::new() };
pub static TCP_DIAG: Module = Module { name: "tcp_diag", symbol: "tcp_diag_dump", built_in: OnceLock::new() };
pub static UDP_DIAG: Module = Module { name: "udp_diag", symbol: "udp_diag_dump", built_in: OnceLock::new() };

impl Module {
    pub fn is_present(&self) -> bool {
        let Ok(modules) = fs::read_to_string("/proc/modules") else { return true };
        let built_in = || {
            let symbols =
                File::open("/proc/kallsyms").map(|file| BufReader::new(file).lines().map_while(Result::ok));
            symbols.map_or(true, |mut lines| lines.any(|line| line.rsplit(' ').next() == Some(self.symbol)))
        };
        modules.lines().any(|line| line.split(' ').next() == Some(self.name))
            || *self.built_in.get_or_init(built_in)
    }
}
