//! The kernel's own Open vSwitch datapath, without the daemon that would give it flows.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use nix::{libc, net::if_::if_nametoindex};

use super::{
    Lab,
    netlink::{attribute, message, open, text},
    within,
};

impl Lab {
    pub fn plug_into_open_vswitch(&self, datapath: &str, port: &str) -> Result<()> {
        const NEW: u8 = 1;
        let number = |kind, value: u32| attribute(kind, &value.to_ne_bytes());
        let create = |family: &str, index: u32, attributes: &[Vec<u8>]| {
            let shown = self.node(&format!("genl ctrl get name {family}"))?;
            let id = shown
                .split_whitespace()
                .find_map(|word| u16::from_str_radix(word.strip_prefix("0x")?, 16).ok());
            let (mut socket, mut reply) = (open(libc::NETLINK_GENERIC)?, [0; 1024]);
            let body = [index.to_ne_bytes().into(), attributes.concat()].concat();
            socket.send(&message(
                id.context("the kernel has no Open vSwitch")?,
                libc::NLM_F_ACK,
                NEW,
                0,
                &body,
            ))?;
            ensure!(
                socket.read(&mut reply)? >= 20 && reply[16..20] == [0; 4],
                "the kernel refused a new {family}"
            );
            Ok(())
        };
        // Its name, and nobody to ask about a packet that has no flow.
        create("ovs_datapath", 0, &[text(1, datapath), number(2, 0)])?;
        // A device, its name, and nobody either.
        create(
            "ovs_vport",
            within("node", || Ok(if_nametoindex(datapath)?))?,
            &[number(2, 1), text(3, port), number(5, 0)],
        )
    }
}
