//! What only a guest can do, since it changes the whole machine.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    path::Path,
};

use anyhow::{Context, Result, ensure};

use super::{ROUTED, Scenario, command_line::refuses, pods::names_by_cgroup, scenario, wiring::change_mac};
use crate::lab::{
    HOST_ROOT, Lab,
    Target::{Api, Dns, Imds},
    Wiring,
    rules::Backend,
    within,
};

/// This must run before anything else has loaded the modules.
pub const FIRST: Scenario =
    scenario!(modules_are_loaded_after_probe_has_started, ROUTED).without_rules().once();
pub const ALL: &[Scenario] = &[
    scenario!(the_conntrack_table_is_full, ROUTED).once(),
    scenario!(the_neighbour_table_is_full, ROUTED).once(),
    scenario!(ipvs_works_and_then_has_no_destination, ROUTED).once(),
    scenario!(pods_are_named_under_cgroup_v1, &[Wiring::Host]).once(),
];
pub const HARDENED: Scenario = scenario!(the_hardening_of_talos_hides_only_the_location, ROUTED).once();
pub const DEBIAN_11: Scenario = scenario!(debian_11s_own_udev_breaks_a_vpc_cni_pod, ROUTED).once();
/// Lockdown cannot be lifted.
pub const LAST: Scenario = scenario!(lockdown_forbids_tracing_but_not_checking, ROUTED).once();

pub const DEBIAN_11_ROOT: &str = "/debian-11";

/// Sets a machine-wide sysctl, which only the first namespace may write, until this is dropped.
struct Setting(String, String);

impl Setting {
    fn new(key: &str, value: &str) -> Result<Self> {
        let path = format!("/proc/sys/{key}");
        let former = Self::on_machine(|| Ok(fs::read_to_string(&path)?))?;
        Self::on_machine(|| Ok(fs::write(&path, value)?))?;
        Ok(Self(path, former))
    }

    /// The guest's process 1 hands this namespace down. It has nothing but a loopback device.
    fn on_machine<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        within(crate::guest::FIRST_NAMESPACE, work)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        if let Err(error) = Self::on_machine(|| Ok(fs::write(&self.0, &self.1)?)) {
            eprintln!("cannot restore {}: {error}", self.0);
        }
    }
}

/// On a real node, the node's namespace is the first one, and the printed command is run there.
fn cure_machine(lab: &mut Lab, script: &str) -> Result<()> {
    lab.sh(crate::guest::FIRST_NAMESPACE, script)?;
    lab.cured(Api)
}

fn modules_are_loaded_after_probe_has_started(lab: &mut Lab) -> Result<()> {
    let is_loaded = |name: &str| Path::new("/sys/module").join(name).exists();
    lab.passive_only = true;
    lab.explains(Api, "service-not-translated")?;
    ensure!(
        !["nf_tables", "ip_tables", "nf_conntrack"].into_iter().any(is_loaded),
        "probe's questions loaded a module"
    );
    lab.variant.backend = Backend::IptablesLegacy;
    lab.api_endpoint(lab.at.api_server())?;
    lab.masquerade()?;
    lab.drop_by_default("forward")?;
    let finding = lab.explains(Api, "firewall-drop")?;
    lab.cure(finding.detail("backend", "iptables-legacy")?.mentions("DNAT")?, Api)
}

fn the_conntrack_table_is_full(lab: &mut Lab) -> Result<()> {
    // An established connection's entry is never evicted to make room.
    let mut holders = [lab.watch_api(&lab.client)?, lab.watch_api(&lab.client)?];
    lab.host_file("etc/sysctl.d/60-tuning.conf", "net.netfilter.nf_conntrack_max = 2\n")?;
    let _limit = Setting::new("net/netfilter/nf_conntrack_max", "2")?;
    let finding = lab.explains(Api, "conntrack-full")?;
    finding.detail("entries", 2)?.detail("limit", 2)?.has("/origin/id", "sysctl-override")?;
    cure_machine(lab, &finding.script("/commands")?)?;
    Ok(holders.iter_mut().try_for_each(|holder| holder.kill())?)
}

fn the_neighbour_table_is_full(lab: &mut Lab) -> Result<()> {
    lab.passive_only = true;
    lab.trace()?;
    // Entries that are still being resolved cannot be collected.
    lab.node("sysctl -qw net.ipv4.neigh.ens5.retrans_time_ms=60000")?;
    let _limit = Setting::new("net/ipv4/neigh/default/gc_thresh3", "8")?;
    within("node", || {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        // Once the table is full, sending fails too.
        (100..120).for_each(|host| _ = socket.send_to(&[], SocketAddr::new(lab.at.vpc(host), 9)));
        Ok(())
    })?;
    let finding = lab.explains(Api, "neighbour-unresolved")?;
    cure_machine(lab, &finding.mentions("the table is full")?.script("/commands")?)
}

fn ipvs_works_and_then_has_no_destination(lab: &mut Lab) -> Result<()> {
    let add_destination = "ipvsadm -a -t $API:443 -r $SERVER:6443 -m";
    lab.services(None, Some(lab.at.resolver()))?;
    lab.node(&format!(
        "ip link add kube-ipvs0 type dummy; ip address add $API dev kube-ipvs0
        ipvsadm -A -t $API:443 -s rr; {add_destination}; sysctl -qw net.ipv4.vs.conntrack=1"
    ))?;
    lab.trace()?;
    lab.works(Api)?;
    ensure!(
        lab.stays_silent(1)?.of_type("ready")[0]["node"]["proxy_mode"] == "ipvs",
        "the mode was not detected"
    );
    lab.node("ipvsadm -d -t $API:443 -r $SERVER:6443")?;
    lab.passive_only = true;
    lab.explains(Api, "service-no-endpoints")?.mentions("IPVS")?;
    lab.node(add_destination)?;
    lab.cured(Api)
}

fn pods_are_named_under_cgroup_v1(lab: &mut Lab) -> Result<()> {
    names_by_cgroup(lab, Some("pids"))
}

/// The veth is made in the pod, its MAC is pinned there, and only then does it move to the node.
fn wire_as_the_vpc_cni_does(lab: &mut Lab, name: &str) -> Result<()> {
    let (ip, link) = (lab.at.vpc(77), format!("eni-{name}"));
    lab.namespace(name)?;
    lab.sh(name, &format!(
        "ip link add eth0 type veth peer name {link}; ip link set {link} up; ip link set eth0 up
        ip address add {ip} dev eth0; ip route add $POD_GATEWAY dev eth0; ip route add default via $POD_GATEWAY
        set -- $(ip -br link show {link}); ip neigh add $POD_GATEWAY lladdr $3 dev eth0 nud permanent
        ip link set {link} netns node"
    ))?;
    lab.node(&format!(
        "chroot {DEBIAN_11_ROOT} udevadm settle; ip link set {link} up; ip route replace {ip} dev {link}"
    ))?;
    lab.vpc(&format!("ip route replace {ip} via $NODE"))?;
    lab.await_carrier(name, "eth0")?;
    lab.client = crate::lab::Client { namespace: name.to_owned(), ip, link, outer_ip: ip };
    Ok(())
}

fn debian_11s_own_udev_breaks_a_vpc_cni_pod(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.node(&format!(
        "ip link del $LINK; mount --bind {DEBIAN_11_ROOT} {HOST_ROOT}; cd {DEBIAN_11_ROOT}
        mount -t proc proc proc; mount -t sysfs sysfs sys; mount --bind /dev dev; mount -t tmpfs tmpfs run
        echo 5f0c3a7e9d2b41868c1e7a4b6d90f213 >etc/machine-id
        chroot . /lib/systemd/systemd-udevd --daemon </dev/null >/dev/null 2>&1"
    ))?;
    lab.trace()?;
    wire_as_the_vpc_cni_does(lab, "first")?;
    lab.passive_only = true;
    let mut findings = Vec::new();
    for target in [Imds, Api, Dns] {
        findings.push(lab.explains(target, "veth-mac-stale")?);
    }
    for finding in &findings {
        finding.has("/origin/id", "udev-mac-policy")?.mentions("99-default.link")?.mentions("debian 11")?;
        finding.has("/changed/process", "systemd-udevd")?.has("/origin/confidence", "observed")?;
    }
    fs::write(
        format!("{DEBIAN_11_ROOT}/run/fix"),
        findings.first().context("no finding")?.script("/origin/commands")?,
    )?;
    lab.node(&format!("chroot {DEBIAN_11_ROOT} /bin/sh -e /run/fix; ip link del $LINK"))?;
    wire_as_the_vpc_cni_does(lab, "second")?;
    lab.works(Api)?;
    lab.works(Dns)?;
    lab.explains(Imds, "imds-hop-limit")?.detail("arrived_ttl", 1)?.detail("needed_hop_limit", 2).map(drop)
}

fn lockdown_forbids_tracing_but_not_checking(lab: &mut Lab) -> Result<()> {
    fs::write("/sys/kernel/security/lockdown", "integrity")?;
    change_mac(lab)?;
    lab.passive_only = true;
    lab.explains(Api, "veth-mac-stale")?;
    lab.stop_trace()?;
    fs::write("/sys/kernel/security/lockdown", "confidentiality")?;
    refuses(&mut lab.probe_command(&["trace"])?, "lockdown=integrity")?;
    lab.check(&[])?.expect(1, &["veth-mac-stale"; 3])?;
    // A container has no securityfs, and must learn it from the verifier.
    lab.node("umount /sys/kernel/security")?;
    refuses(&mut lab.probe_command(&["trace"])?, "lockdown=integrity")
}

fn the_hardening_of_talos_hides_only_the_location(lab: &mut Lab) -> Result<()> {
    let _hardened =
        [Setting::new("kernel/kptr_restrict", "2")?, Setting::new("net/core/bpf_jit_harden", "2")?];
    lab.drop_by_default("forward")?;
    let finding = lab.explains(Api, "firewall-drop")?;
    lab.cure(finding.detail("hook", "forward")?, Api)
}
