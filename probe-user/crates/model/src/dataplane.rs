//! The dataplanes that probe knows. Each is data: how it is recognised, what it does with packets, and its commands.

use serde::{Deserialize, Serialize};

use crate::network::{Direction, Link};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dataplane {
    KubeProxy,
    Cilium,
    /// In its eBPF mode.
    Calico,
    AwsNetworkPolicyAgent,
    OvnKubernetes,
    Antrea,
    OpenVswitch,
}

pub struct Profile {
    pub title: &'static str,
    /// How the names of its tc programs start.
    programs: &'static [&'static str],
    /// How the names of the devices start on which those are its own. Empty for any.
    programs_on: &'static [&'static str],
    /// A device that gives it away.
    device: Option<&'static str>,
    pub forwarding: Forwarding,
    pub services: Services,
    /// Each of its programs enforces the policy of the pod behind its own device, in its own direction.
    pub enforces_in_place: bool,
    /// The label and the container of its pod on each node.
    pub agent: Option<(&'static str, &'static str)>,
    /// Commands that only look: in that container, or else on the node.
    pub show_state: Option<&'static str>,
    pub show_services: Option<&'static str>,
    /// Its own kinds of policy, as `kubectl get` takes them.
    pub own_policies: Option<&'static str>,
    /// The settings that decide what it masquerades.
    pub masquerading: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Forwarding {
    /// What it lets through takes the kernel's own way, netfilter included.
    Stack,
    /// Its programs may rewrite a packet, and hand it to another device past netfilter.
    Redirects,
    OpenVswitch,
}

/// Where it keeps the backends of Services.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Services {
    /// It leaves Services to another.
    None,
    /// In netfilter's rules, or in IPVS.
    Netfilter,
    CiliumMaps,
    CalicoMaps,
    Unreadable,
}

const PLAIN: Profile = Profile {
    title: "",
    programs: &[],
    programs_on: &[],
    device: None,
    forwarding: Forwarding::Stack,
    services: Services::None,
    enforces_in_place: false,
    agent: None,
    show_state: None,
    show_services: None,
    own_policies: None,
    masquerading: None,
};
const OPEN_VSWITCH: Profile = Profile {
    title: "Open vSwitch",
    forwarding: Forwarding::OpenVswitch,
    services: Services::Unreadable,
    show_state: Some("ovs-dpctl dump-flows"),
    ..PLAIN
};

impl Dataplane {
    const RECOGNISABLE: [Self; 5] =
        [Self::Cilium, Self::Calico, Self::AwsNetworkPolicyAgent, Self::OvnKubernetes, Self::Antrea];

    pub fn profile(self) -> &'static Profile {
        match self {
            Self::KubeProxy => &Profile { title: "kube-proxy", services: Services::Netfilter, ..PLAIN },
            Self::Cilium => &Profile {
                title: "Cilium",
                programs: &["cil_"],
                device: Some("cilium_host"),
                forwarding: Forwarding::Redirects,
                services: Services::CiliumMaps,
                agent: Some(("k8s-app=cilium", "cilium-agent")),
                show_state: Some("cilium-dbg endpoint list"),
                show_services: Some("cilium-dbg service list"),
                own_policies: Some("ciliumnetworkpolicies,ciliumclusterwidenetworkpolicies"),
                masquerading: Some(
                    "enable-ipv4-masquerade or enable-ipv6-masquerade, the native-routing CIDR, and the \
                     nonMasqueradeCIDRs of its ip-masq-agent",
                ),
                ..PLAIN
            },
            Self::Calico => &Profile {
                title: "Calico",
                programs: &["cali_", "calico_"],
                device: Some("bpfin.cali"),
                forwarding: Forwarding::Redirects,
                services: Services::CalicoMaps,
                enforces_in_place: true,
                agent: Some(("k8s-app=calico-node", "calico-node")),
                show_state: Some("calico-node -bpf counters dump"),
                show_services: Some("calico-node -bpf nat dump"),
                own_policies: Some(
                    "networkpolicies.crd.projectcalico.org,globalnetworkpolicies.crd.projectcalico.org",
                ),
                masquerading: Some(
                    "natOutgoing of the pod's IPPool, and the other pools, to which nothing is masqueraded",
                ),
                ..PLAIN
            },
            Self::AwsNetworkPolicyAgent => &Profile {
                title: "the AWS network policy agent",
                programs: &["handle_ingress", "handle_egress"],
                programs_on: &["eni", "vlan"],
                enforces_in_place: true,
                show_state: Some("/opt/cni/bin/aws-eks-na-cli ebpf loaded-ebpfdata"),
                own_policies: Some("policyendpoints"),
                ..PLAIN
            },
            Self::OvnKubernetes => {
                &Profile { title: "OVN-Kubernetes", device: Some("ovn-k8s-mp0"), ..OPEN_VSWITCH }
            }
            Self::Antrea => &Profile {
                title: "Antrea",
                device: Some("antrea-gw0"),
                agent: Some(("component=antrea-agent", "antrea-agent")),
                show_state: Some("antctl get ovsflows"),
                own_policies: Some("networkpolicies.crd.antrea.io,clusternetworkpolicies.crd.antrea.io"),
                ..OPEN_VSWITCH
            },
            Self::OpenVswitch => &OPEN_VSWITCH,
        }
    }

    /// The one that the node's own devices show. kube-proxy and the AWS agent have none.
    pub fn of_node(links: &[Link]) -> Option<Self> {
        let has_its_device =
            |known: &Self| links.iter().any(|link| Some(&*link.name) == known.profile().device);
        let has_ovs = || links.iter().any(Link::is_open_vswitch).then_some(Self::OpenVswitch);
        Self::RECOGNISABLE.into_iter().find(has_its_device).or_else(has_ovs)
    }

    pub fn of_program(name: &str, device: &str) -> Option<Self> {
        let starts = |text: &str, starts: &[&str]| starts.iter().any(|start| text.starts_with(start));
        Self::RECOGNISABLE.into_iter().find(|known| {
            let Profile { programs, programs_on, .. } = known.profile();
            starts(name, programs) && (programs_on.is_empty() || starts(device, programs_on))
        })
    }

    pub fn redirects(self) -> bool {
        self.profile().forwarding == Forwarding::Redirects
    }
}

/// What Cilium leaves in a packet before it drops it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DropNote {
    pub reason: u8,
    /// It names the destination's endpoint, as it does only for ingress.
    pub is_ingress: bool,
}

impl DropNote {
    pub const POLICY: u8 = 133;
    pub const NO_BACKEND: u8 = 158;
    pub const EXPLICIT_DENY: u8 = 181;

    /// The words are two identities, the reason, the destination's endpoint and the exit code. Cilium writes them
    /// only while its drop notifications are on, so they count only if they have that shape.
    pub fn read([_, _, reason, endpoint, exit]: [u32; 5]) -> Option<Self> {
        const TC_ACT_SHOT: u8 = 2;
        const FIRST_REASON: u8 = 130;
        (exit as u8 == TC_ACT_SHOT && reason as u8 >= FIRST_REASON)
            .then_some(Self { reason: reason as u8, is_ingress: endpoint != 0 })
    }

    pub fn is_by_policy(self) -> bool {
        matches!(self.reason, Self::POLICY | Self::EXPLICIT_DENY)
    }

    /// That of the policy.
    pub fn direction(self) -> Option<Direction> {
        self.is_by_policy().then_some(if self.is_ingress { Direction::Ingress } else { Direction::Egress })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_known_by_its_name_and_a_common_name_by_its_device_too() {
        for (name, device, known) in [
            ("cil_from_contai", "lxc1", Some(Dataplane::Cilium)),
            ("cali_tc_preamble:[31]", "cali1", Some(Dataplane::Calico)),
            ("handle_egress", "eni1", Some(Dataplane::AwsNetworkPolicyAgent)),
            ("handle_egress", "eth0", None),
        ] {
            assert_eq!(Dataplane::of_program(name, device), known);
        }
    }

    #[test]
    fn what_else_lies_in_a_packet_is_no_note() {
        assert_eq!(
            DropNote::read([1, 2, 0x0385, 7, 0x0102]),
            Some(DropNote { reason: 133, is_ingress: true })
        );
        assert_eq!([DropNote::read([0, 0, 133, 0, 0]), DropNote::read([0, 0, 129, 0, 2])], [None; 2]);
    }
}
