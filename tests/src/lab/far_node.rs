//! A second node, with a pod that serves cluster DNS and the database.
//!
//! ```text
//! pod --- node --- vpc --- far --- server
//! ```

use std::{fs, net::SocketAddr, process::Command};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{
    Lab, Target, command_in,
    probe::{Probe, Transcript, binary},
    scaled,
    servers::Resolver,
};

pub const FAR_ROOT: &str = "/run/host2";
pub const RECORDINGS: [&str; 2] = ["/run/near.jsonl", "/run/far.jsonl"];

impl Lab {
    /// Only the node, which runs Ubuntu.
    pub fn far_node(&self) -> Result<()> {
        self.namespace("far")?;
        self.sh(
            "far",
            "ip link add ens5 type veth peer name up1 netns vpc
            ip -n vpc address add $GATEWAY2/$VPC2_BITS dev up1; ip -n vpc link set up1 up
            ip address add $NODE2/$VPC2_BITS dev ens5; ip link set ens5 up; ip route add default via $GATEWAY2",
        )?;
        fs::create_dir_all(format!("{FAR_ROOT}/etc"))?;
        fs::write(format!("{FAR_ROOT}/etc/os-release"), "ID=ubuntu\nVERSION_ID=20.04\n")?;
        self.await_carrier("far", "ens5")?;
        self.await_carrier("vpc", "up1")
    }

    pub fn serve_from_far_node(&mut self) -> Result<()> {
        self.far_node()?;
        let server = self.routed_pod_on("far", "server", self.at.vpc(200))?.ip;
        self.sh("far", "sysctl -qw $FORWARDING=1")?;
        self.vpc(&format!("sysctl -qw $FORWARDING=1; ip route add {server} via $NODE2"))?;
        let resolver = SocketAddr::new(server, 53);
        self.servers.dns("server", resolver, Resolver::Answers)?;
        self.dns_endpoint(resolver)?;
        self.rule(
            "far",
            &super::rules::Rule::new("nat", "prerouting").to(self.address(Target::Dns)).dnat(resolver),
        )?;
        self.database.set_ip(server);
        self.servers.database("server", self.database)?;
        self.probe_flags.push(format!("--target=db={}", self.database));
        [Target::Dns, Target::Db].into_iter().try_for_each(|target| self.works(target))
    }

    /// Puts VXLAN between the two nodes' pods.
    pub fn tunnel_to_far_node(&self) -> Result<()> {
        let ends = [
            ("node", "$NODE", self.at.vpc(225), self.client.outer_ip, "02:00:00:00:0f:01"),
            ("far", "$NODE2", self.at.vpc(226), self.database.ip(), "02:00:00:00:0f:02"),
        ];
        for [(node, local, own, _, mac), (_, remote, peer, pod, peer_mac)] in [ends, [ends[1], ends[0]]] {
            self.sh(
                node,
                &format!(
                    "ip link add flannel.1 address {mac} type vxlan id 1 local {local} remote {remote} dstport 8472
                    ip address add {own}/$SMALL_BITS dev flannel.1; ip link set flannel.1 up
                    ip neigh add {peer} lladdr {peer_mac} dev flannel.1; ip route add {pod} via {peer}"
                ),
            )?;
        }
        self.works(Target::Db)
    }

    pub fn far_command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = command_in("far", binary()?);
        let timeout = format!("--timeout={}ms", scaled(std::time::Duration::from_secs(1)).as_millis());
        command.args(arguments).args(["--host-root", FAR_ROOT, "--node-name=node-b", &timeout]);
        command.args(&self.probe_flags);
        Ok(command)
    }

    pub fn record_far_node(&self) -> Result<Probe> {
        let mut far =
            Probe::start(&mut self.far_command(&["trace", "--output=json", "--record", RECORDINGS[1]])?)?;
        far.next_where(|line| line["type"] == "ready").map(|_| far)
    }

    /// Records `work` on both nodes, until the near one has a finding, if one is due. Gives what the far one said.
    pub fn record_both(&self, fails: bool, work: impl FnOnce() -> Result<()>) -> Result<Transcript> {
        let far = self.record_far_node()?;
        let mut near = self.start_probe(&["trace", "--record", RECORDINGS[0]])?;
        work()?;
        fails.then(|| near.next_finding()).transpose()?;
        near.stop(Signal::SIGINT)?;
        // A loss is claimed only if the far node outlasts the packet's journey.
        std::thread::sleep(std::time::Duration::from_secs(1));
        far.stop(Signal::SIGINT)
    }
}
