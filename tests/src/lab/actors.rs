//! Programs with names of their own, which change the node.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;

use super::Lab;

/// It changes all kinds of things, of which none matters to any request.
pub const BYSTANDER: &str = "bystander";

impl Lab {
    /// Runs `script` in a program of this name, which is the parent of its commands.
    pub fn sh_as(&self, name: &str, namespace: &str, script: &str) -> Result<String> {
        let path = format!("/run/{name}");
        // Without the `exit`, a shell may turn into its last command.
        fs::write(&path, format!("#!/bin/sh -e\n{script}\nexit\n"))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        self.sh(namespace, &path)
    }

    pub fn bystander_changes_things(&self) -> Result<()> {
        let script = "ip link add idle0 type bridge; ip link set idle0 address 02:00:00:00:77:01 mtu 1400
            ip route add blackhole 233.252.0.0/24; ip route del blackhole 233.252.0.0/24
            ip rule add to 233.252.0.0/24 lookup 77; ip rule del to 233.252.0.0/24 lookup 77
            sysctl -qw net.ipv4.conf.idle0.forwarding=0 net.ipv4.conf.idle0.arp_ignore=2
            nft 'add table inet idle; add chain inet idle f { type filter hook forward priority 9; }
                add rule inet idle f ip daddr 233.252.0.1 drop'
            nft delete table inet idle; ip link del idle0";
        self.sh_as(BYSTANDER, "node", script).map(drop)
    }
}
