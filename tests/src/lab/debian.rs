//! Debian's own firewalls, networkd and AWS SDK, run on the node in a private copy of their root.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;

use super::{
    HOST_ROOT, Lab,
    processes::{Background, eventually},
};

/// Does what the packages' scripts would have. Modules and most sysctls belong to the whole machine.
const SET_UP: &str = r#"
    cd /run; mkdir -p upper work bin
    mount -t overlay overlay -o "lowerdir=$(readlink -f $TOOLS/$SUITE),upperdir=upper,workdir=work" $ROOT
    cd $ROOT; mkdir -p proc sys dev run/dbus run/systemd tmp var/log; ln -sfn /run var/run
    mount -t proc proc proc; mount -t sysfs -o ro sysfs sys; mount --bind /dev dev
    for tool in iptables ip6tables; do
        for use in '' -save -restore; do ln -sf xtables-nft-multi usr/sbin/$tool$use; done
    done
    for tool in sbin/modprobe sbin/rmmod usr/sbin/modprobe usr/sbin/rmmod; do rm -f $tool; ln -s /bin/true $tool; done
    cp usr/share/base-passwd/passwd.master etc/passwd; cp usr/share/base-passwd/group.master etc/group
    printf 'messagebus:x:101:101::/:/bin/false\nsystemd-network:x:102:102::/:/bin/false\n' >>etc/passwd
    printf 'messagebus:x:101:\nsystemd-network:x:102:\n' >>etc/group
    echo 5f0c3a7e9d2b41868c1e7a4b6d90f213 >etc/machine-id
    test -e etc/protocols || printf 'icmp 1\ntcp 6\nudp 17\nipv6-icmp 58\n' >etc/protocols"#;

impl Lab {
    /// Makes `suite` the host's root, and puts its `programs` on the lab's PATH.
    pub fn boot(&self, suite: &str, programs: &[&str]) -> Result<()> {
        self.node(&format!("SUITE={suite} ROOT={HOST_ROOT}\n{SET_UP}"))?;
        for program in programs {
            let path = format!("/run/bin/{}", program.rsplit('/').next().unwrap_or_default());
            let run = format!("PATH=/usr/sbin:/usr/bin:/sbin:/bin exec chroot {HOST_ROOT} {program} \"$@\"");
            fs::write(&path, format!("#!/bin/sh\n{run}\n"))?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    pub fn ufw(&self) -> Result<()> {
        self.boot("bookworm", &["ufw"])?;
        self.node(&format!(
            "cd {HOST_ROOT}; cp usr/share/ufw/iptables/*.rules usr/share/ufw/ufw.conf etc/ufw
            : >etc/ufw/sysctl.conf; ufw logging off; ufw --force enable"
        ))
        .map(drop)
    }

    pub fn firewalld(&self, suite: &str) -> Result<[Background; 2]> {
        self.boot(suite, &["dbus-daemon", "firewalld", "firewall-cmd"])?;
        let bus = self.background("node", "dbus", "dbus-daemon --system --nofork --nopidfile")?;
        eventually(|| self.node(&format!("test -S {HOST_ROOT}/run/dbus/system_bus_socket")))?;
        let daemon =
            self.background("node", "firewalld", "firewalld --nofork --nopid --log-target console")?;
        eventually(|| self.node("firewall-cmd --state"))?;
        Ok([daemon, bus])
    }
}
