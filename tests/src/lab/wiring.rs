//! Makes the namespaces and the links between them.

use std::{fs::File, net::IpAddr, os::fd::AsRawFd, process::Command};

use anyhow::{Result, ensure};
use nix::{errno::Errno, libc};

use super::{Lab, Wiring, within};

#[derive(Clone, Debug)]
pub struct Client {
    pub namespace: String,
    pub ip: IpAddr,
    /// The node's end of the veth that leads to it.
    pub link: String,
    /// Its address as the node sees it.
    pub outer_ip: IpAddr,
}

impl Lab {
    pub fn namespace(&self, name: &str) -> Result<()> {
        ensure!(
            Command::new("ip").args(["netns", "add", name]).status()?.success(),
            "cannot make the namespace {name}"
        );
        // A new namespace copies the machine's IPv4 settings.
        let script = "ip link set lo up; cd /proc/sys/net; echo 0 >ipv4/ip_forward
            for own in all default; do echo 0 >ipv4/conf/$own/rp_filter; echo 0 >ipv6/conf/$own/accept_dad; done";
        self.sh(name, script).map(drop)
    }

    pub(super) fn build_node(&self) -> Result<()> {
        self.namespace("node")?;
        self.namespace("vpc")?;
        self.node(
            "ip link add ens5 type veth peer name up0 netns vpc; ip -n vpc link set up0 up
            ip address add $NODE/$VPC_BITS dev ens5; ip link set ens5 up
            ip route add default via $GATEWAY; sysctl -qw $FORWARDING=1",
        )?;
        self.vpc("ip address add $IMDS dev lo; for own in $GATEWAY $SERVER $SPARE $RESOLVER; do ip address add $own/$VPC_BITS dev up0; done")?;
        self.await_carrier("node", "ens5")?;
        self.await_carrier("vpc", "up0")
    }

    /// The kernel batches carrier changes for up to a second, and IPv6 waits for them.
    pub fn await_carrier(&self, namespace: &str, link: &str) -> Result<()> {
        let ready = format!(
            "ip -o link show {link} | grep -q 'state UP' && ip -6 route show table local dev {link} | grep -q 'local fe80'"
        );
        self.sh(namespace, &format!("for try in $(seq 250); do {ready} && exit; sleep 0.02; done; exit 1"))
            .map(drop)
    }

    pub(super) fn build_client(&self) -> Result<Client> {
        match self.variant.wiring {
            Wiring::Host => Ok(self.client.clone()),
            _ => self.pod("pod", self.at.pod(7)),
        }
    }

    /// A client that is wired as the variant says; routed, if that is the host.
    pub fn pod(&self, name: &str, ip: IpAddr) -> Result<Client> {
        match self.variant.wiring {
            Wiring::Bridged => self.bridged_pod(name, ip),
            Wiring::Nested => self.container(&self.routed_pod(name, ip)?),
            _ => self.routed_pod(name, ip),
        }
    }

    pub fn routed_pod(&self, name: &str, ip: IpAddr) -> Result<Client> {
        self.routed_pod_on("node", name, ip)
    }

    pub fn routed_pod_on(&self, node: &str, name: &str, ip: IpAddr) -> Result<Client> {
        let link = format!("eni-{name}");
        self.namespace(name)?;
        let shown = self.sh(
            node,
            &format!(
                "ip link add {link} type veth peer name eth0 netns {name}; ip link set {link} up
            ip route replace {ip} dev {link}; ip -br link show {link}"
            ),
        )?;
        let mac = shown.split_whitespace().nth(2).unwrap_or_default();
        self.sh(
            name,
            &format!(
                "ip address add {ip} dev eth0; ip link set eth0 up
                ip route add $POD_GATEWAY dev eth0; ip route add default via $POD_GATEWAY
                ip neigh add $POD_GATEWAY lladdr {mac} dev eth0 nud permanent"
            ),
        )?;
        self.plugged(node, name, ip, link)
    }

    pub fn bridged_pod(&self, name: &str, ip: IpAddr) -> Result<Client> {
        let link = format!("veth-{name}");
        self.namespace(name)?;
        self.node(&format!(
            "if ! ip link show cni0 >/dev/null 2>&1; then
                ip link add cni0 address 02:00:00:00:0c:01 type bridge mcast_snooping 0
                ip address add $POD_GATEWAY/$POD_BITS dev cni0; ip link set cni0 up
            fi
            ip link add {link} type veth peer name eth0 netns {name}; ip link set {link} master cni0 up"
        ))?;
        self.sh(name, &format!("ip address add {ip}/$POD_BITS dev eth0; ip link set eth0 up; ip route add default via $POD_GATEWAY"))?;
        let client = self.plugged("node", name, ip, link)?;
        self.await_carrier("node", "cni0")?;
        Ok(client)
    }

    fn plugged(&self, node: &str, name: &str, ip: IpAddr, link: String) -> Result<Client> {
        self.await_carrier(name, "eth0")?;
        self.await_carrier(node, &link)?;
        Ok(Client { namespace: name.to_owned(), ip, link, outer_ip: ip })
    }

    /// Docker in Docker: one more routed, masqueraded hop inside the pod.
    pub fn container(&self, pod: &Client) -> Result<Client> {
        let (name, gateway, ip) = (format!("{}-inner", pod.namespace), self.at.vpc(241), self.at.vpc(242));
        self.namespace(&name)?;
        self.sh(
            &pod.namespace,
            &format!(
                "ip link add docker0 type veth peer name eth0 netns {name}
                ip address add {gateway}/$SMALL_BITS dev docker0; ip link set docker0 up
                sysctl -qw $FORWARDING=1; $IPTABLES -t nat -A POSTROUTING -o eth0 -j MASQUERADE"
            ),
        )?;
        self.sh(&name, &format!("ip address add {ip}/$SMALL_BITS dev eth0; ip link set eth0 up; ip route add default via {gateway}"))?;
        self.await_carrier(&name, "eth0")?;
        self.await_carrier(&pod.namespace, "docker0")?;
        Ok(Client { namespace: name, ip, ..pod.clone() })
    }

    /// A second ENI, with a routing table of its own.
    pub fn second_uplink(&self) -> Result<()> {
        self.node(
            "ip link add ens6 address 02:00:00:00:00:06 type veth peer name up1 netns vpc
            ip -n vpc address add $GATEWAY2/$VPC2_BITS dev up1; ip -n vpc link set up1 up
            ip address add $NODE2/$VPC2_BITS dev ens6; ip link set ens6 up
            ip route add default via $GATEWAY2 dev ens6 table 2",
        )?;
        self.await_carrier("node", "ens6")?;
        self.await_carrier("vpc", "up1")
    }

    /// A VPN's device that takes every packet and answers none, for as long as the file is open.
    pub fn dead_vpn(&self, namespace: &str) -> Result<File> {
        let device = within(namespace, || {
            let device = File::options().read(true).write(true).open("/dev/net/tun")?;
            let mut request = [0_u8; 40];
            request[..4].copy_from_slice(b"vpn0");
            request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
            // SAFETY: `request` has the size of a `struct ifreq`, and outlives the call.
            Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
            Ok(device)
        })?;
        self.sh(namespace, &format!("ip address add {} dev vpn0; ip link set vpn0 up", self.at.vpc(250)))?;
        Ok(device)
    }

    /// Makes the VPC discard what goes to `address`, as a security group does.
    pub fn security_group(&self, address: IpAddr, blocks: bool) -> Result<()> {
        let verb = if blocks { "-I" } else { "-D" };
        self.vpc(&format!(
            "for kind in tcp udp; do $IPTABLES {verb} INPUT -d {address} -p $kind -j DROP; done"
        ))
        .map(drop)
    }
}
