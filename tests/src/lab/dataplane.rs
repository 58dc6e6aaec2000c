//! Runs the likeness of an eBPF dataplane on the node, in place of netfilter's NAT.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, Pod,
    maps::{Array, HashMap, LpmTrie, MapData, lpm_trie::Key},
    programs::{
        SchedClassifier,
        TcAttachType::{self, Egress, Ingress},
        tc::{NlOptions, TcAttachOptions},
    },
};
use nix::{
    net::if_::if_nametoindex,
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
};

use super::{Client, Lab, Target, cgroups::bpf, within};

const PINS: &str = "/sys/fs/bpf/tc/globals";
const SHOT: u32 = 2;
const CONSUMED: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    Cilium,
    Calico,
    /// It does what they do, under names that nobody knows.
    Unknown,
    /// It only enforces policies, and leaves the rest to the kernel.
    AwsAgent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// tcx where the kernel has it.
    Newest,
    Classic,
    Netkit,
}

#[derive(Clone, Copy)]
pub enum Verdict {
    /// With Cilium's note of this reason.
    Egress(u32),
    Ingress(u32),
    /// Without a note.
    Drop,
    /// No drop is reported. Only classic tc has this action.
    Swallow,
}

pub struct Dataplane {
    ebpf: Ebpf,
    likeness: Likeness,
    hook: Hook,
    netkit_links: Vec<OwnedFd>,
}

/// As it lies in a packet.
fn word(address: IpAddr) -> u32 {
    match address {
        IpAddr::V4(address) => address.to_bits().to_be(),
        IpAddr::V6(_) => 0,
    }
}

fn end(address: SocketAddr) -> [u32; 2] {
    [word(address.ip()), address.port().to_be().into()]
}

fn index_of(device: &str) -> Result<u32> {
    within("node", || Ok(if_nametoindex(device)?))
}

impl Lab {
    /// The client and the Services work as before.
    pub fn dataplane(&self, likeness: Likeness, hook: Hook) -> Result<Dataplane> {
        // Kernels before 5.11 count maps against this limit. If that fails, loading says so.
        _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let ebpf = Ebpf::load(aya::include_bytes_aligned!("../../dataplane/programs.bpf.o"))?;
        let mut dataplane = Dataplane { ebpf, likeness, hook, netkit_links: Vec::new() };
        dataplane.adopt(&self.client)?;
        let (prefix, device, from, to) = match likeness {
            Likeness::Cilium => ("cilium_", "cilium_host", "cil_from_netdev", "cil_to_netdev"),
            Likeness::Calico => ("cali_", "bpfin.cali", "cali_tc_from_hep", "cali_tc_to_hep"),
            Likeness::Unknown => ("own_", "own0", "own_from_uplink", "own_to_uplink"),
            Likeness::AwsAgent => return Ok(dataplane),
        };
        // The host keeps its own rules, for lack of a socket load balancer.
        self.flush("node", "nat", "prerouting")?;
        self.flush("node", "nat", "postrouting")?;
        self.node(&format!("ip link add {device} type veth; mount -t bpf bpf /sys/fs/bpf; mkdir -p {PINS}"))?;
        for (name, map) in dataplane.ebpf.maps().filter(|(name, _)| name.starts_with(prefix)) {
            map.pin(format!("{PINS}/{name}"))?;
        }
        dataplane.set(0, index_of("ens5")?)?;
        dataplane.masquerade(Some(self.at.node))?;
        dataplane.set(2, (hook == Hook::Netkit).into())?;
        dataplane.attach(from, "ens5", Ingress)?;
        dataplane.attach(to, "ens5", Egress)?;
        dataplane.serve(self, Target::Api, Some(self.at.api_server()))?;
        dataplane.serve(self, Target::Dns, Some(self.at.resolver()))?;
        Ok(dataplane)
    }

    pub fn netkit_pod(&self, name: &str, ip: IpAddr) -> Result<Client> {
        let link = format!("lxc-{name}");
        self.namespace(name)?;
        self.node(&format!(
            "ip link add {link} type netkit; ip link set nk0 netns {name} name eth0
            ip link set {link} up; ip route add {ip} dev {link}"
        ))?;
        self.sh(
            name,
            &format!("ip address add {ip} dev eth0; ip link set eth0 up; ip route add default dev eth0"),
        )?;
        Ok(Client { namespace: name.to_owned(), ip, link, outer_ip: ip })
    }
}

impl Dataplane {
    fn table<K: Pod, V: Pod>(&mut self, name: &str) -> Result<HashMap<&mut MapData, K, V>> {
        Ok(self.ebpf.map_mut(name).context("no such map")?.try_into()?)
    }

    fn set(&mut self, index: u32, value: u32) -> Result<()> {
        Ok(Array::<_, u32>::try_from(self.ebpf.map_mut("SETTINGS").context("no such map")?)?
            .set(index, value, 0)?)
    }

    fn attach(&mut self, name: &str, device: &str, side: TcAttachType) -> Result<()> {
        const LINK_CREATE: i32 = 28;
        const NETKIT_PEER: u32 = 55;
        let program: &mut SchedClassifier =
            self.ebpf.program_mut(name).context("no such program")?.try_into()?;
        if program.fd().is_err() {
            program.load()?;
        }
        within("node", || {
            if self.hook == Hook::Netkit && device != "ens5" {
                let fd = program.fd()?.as_fd().as_raw_fd() as u32;
                self.netkit_links.push(bpf(LINK_CREATE, &[fd, if_nametoindex(device)?, NETKIT_PEER, 0])?);
                return Ok(());
            }
            // It is there already for the device's second program.
            _ = aya::programs::tc::qdisc_add_clsact(device);
            match self.hook {
                Hook::Classic => {
                    program.attach_with_options(device, side, TcAttachOptions::Netlink(NlOptions::default()))
                }
                _ => program.attach(device, side),
            }?;
            Ok(())
        })
    }

    pub fn adopt(&mut self, pod: &Client) -> Result<()> {
        self.table::<u32, u32>("PODS")?.insert(word(pod.ip), index_of(&pod.link)?, 0)?;
        let name = match self.likeness {
            Likeness::Cilium => "cil_from_container",
            Likeness::Calico => "cali_tc_from_wep",
            Likeness::Unknown => "own_from_pod",
            Likeness::AwsAgent => {
                self.attach("handle_ingress", &pod.link, Egress)?;
                "handle_egress"
            }
        };
        self.attach(name, &pod.link, Ingress)
    }

    pub fn masquerade(&mut self, to: Option<IpAddr>) -> Result<()> {
        self.set(1, to.map_or(0, word))
    }

    pub fn serve(&mut self, lab: &Lab, target: Target, backend: Option<SocketAddr>) -> Result<()> {
        let (service, id, count) = (lab.address(target), target as u32 + 1, u32::from(backend.is_some()));
        let ([address, port], protocol) = (end(service), if target == Target::Dns { 17 } else { 6 });
        let mut services = self.table::<[u32; 3], [u32; 3]>("cilium_lb4_services_v2")?;
        services.insert([address, port, protocol], [0, count, 0], 0)?;
        services.insert([address, port | 1 << 16, protocol], [id * count, 0, 0], 0)?;
        let frontends = self.ebpf.map_mut("cali_v4_nat_fe3").context("no such map")?;
        let key = Key::new(56, [address, u32::from(service.port()) | protocol << 16, 0]);
        LpmTrie::<_, [u32; 3], [u32; 5]>::try_from(frontends)?.insert(&key, [id, count, 0, 0, 0], 0)?;
        let Some(backend) = backend else { return Ok(()) };
        let [address, port] = end(backend);
        self.table::<u32, [u32; 3]>("cilium_lb4_backends_v3")?.insert(
            id,
            [address, port | protocol << 16, 0],
            0,
        )?;
        Ok(self.table::<[u32; 2], [u32; 2]>("cali_v4_nat_be")?.insert(
            [id, 0],
            [address, backend.port().into()],
            0,
        )?)
    }

    pub fn block(&mut self, destination: SocketAddr, verdict: Verdict) -> Result<()> {
        let words = match verdict {
            Verdict::Egress(reason) => [SHOT, reason, 0],
            Verdict::Ingress(reason) => [SHOT, reason, 1],
            Verdict::Drop => [SHOT, 0, 0],
            Verdict::Swallow => [CONSUMED, 0, 0],
        };
        Ok(self.table::<[u32; 2], [u32; 3]>("VERDICTS")?.insert(end(destination), words, 0)?)
    }

    pub fn allow(&mut self, destination: SocketAddr) -> Result<()> {
        Ok(self.table::<[u32; 2], [u32; 3]>("VERDICTS")?.remove(&end(destination))?)
    }
}
