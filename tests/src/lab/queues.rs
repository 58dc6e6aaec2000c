//! A policy agent's side of a netfilter queue.

use std::{io::Read, thread};

use anyhow::{Result, ensure};
use nix::libc;
use socket2::Socket;

use super::{
    Lab,
    netlink::{attribute, message, open, text},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listener {
    Drops,
    Accepts,
    Hangs,
}

impl Lab {
    /// Listens until the returned socket is dropped; one that gives verdicts listens for good.
    pub fn listen_on_queue(&self, number: u16, listener: Listener) -> Result<Socket> {
        const VERDICT: u16 = 3 << 8 | 1;
        const CONFIGURE: u16 = 3 << 8 | 2;
        let socket = open(libc::NETLINK_NETFILTER)?;
        let (bind, copy_nothing) = (attribute(1, &[1, 0, 0, 0]), attribute(2, &[0, 0, 0, 0, 1]));
        socket.send(&message(CONFIGURE, 0, 0, number, &[bind, copy_nothing].concat()))?;
        if listener != Listener::Hangs {
            let (mut own, mut packet) = (socket.try_clone()?, [0; 4096]);
            thread::spawn(move || {
                while own.read(&mut packet).is_ok() {
                    // A packet's id is the start of its first attribute.
                    let verdict =
                        [&u32::from(listener == Listener::Accepts).to_be_bytes(), &packet[24..28]].concat();
                    _ = own.send(&message(VERDICT, 0, 0, number, &attribute(2, &verdict)));
                }
            });
        }
        Ok(socket)
    }

    /// Ends a chain of an `inet` table with iptables' NFQUEUE, since not every kernel has nft's own `queue`.
    pub fn queue_at_end_of(&self, table: &str, chain: &str, number: u16) -> Result<()> {
        const NESTED: u16 = 0x8000;
        const NFTABLES: u16 = 10;
        let info = [number, 1, 0, 0].map(u16::to_ne_bytes).concat();
        let target = [text(1, "NFQUEUE"), attribute(2, &3_u32.to_be_bytes()), attribute(3, &info)].concat();
        let expression = attribute(1 | NESTED, &[text(1, "target"), attribute(2 | NESTED, &target)].concat());
        let rule = [text(1, table), text(2, chain), attribute(4 | NESTED, &expression)].concat();
        let flags = libc::NLM_F_CREATE | libc::NLM_F_APPEND | libc::NLM_F_ACK;
        let batch = [
            message(16, 0, 0, NFTABLES, &[]),
            message(NFTABLES << 8 | 6, flags, 1, 0, &rule),
            message(17, 0, 0, NFTABLES, &[]),
        ];
        let (mut socket, mut reply) = (open(libc::NETLINK_NETFILTER)?, [0; 1024]);
        socket.send(&batch.concat())?;
        ensure!(socket.read(&mut reply)? >= 20 && reply[16..20] == [0; 4], "the kernel refused the rule");
        Ok(())
    }
}
