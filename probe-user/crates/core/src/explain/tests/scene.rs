//! One failed request of the fixtures' pod, and a node that answers the rules' questions.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use probe_model::{
    event::{DropSite, Entry, Packet, Point, Protocol, Tracking, Tuple},
    exchange::Settings,
    lookup::{Answer, Lookup},
    network::Network,
    target::{BuiltIn, Source, Target},
    time::Time,
};
use probe_netfilter::chains::{Action, Backend, BaseChain, Ending, Family, Hook, RuleRef, Walk};

use crate::{
    explain::{Verdict, diagnose},
    facts::{Facts, Pending},
    fixtures::*,
    history::{Departure, History, Sighting, Symptom},
    memory::Memory,
    trail::Evidence,
};

pub struct Scene {
    pub history: History,
    pub symptom: Symptom,
    pub node: Network,
    pub pod: Network,
    pub sysctls: HashMap<&'static str, i64>,
    pub walks: Vec<Walk>,
    pub memory: Memory,
}

impl Scene {
    /// A healthy node, on which a SYN to the API's ClusterIP has been seen only as it left the pod.
    pub fn new() -> Self {
        let target =
            Arc::new(Target { cluster_ip: true, ..BuiltIn::API.at(CLUSTER_IP, Source::PodsResolver) });
        let tuple = Tuple { source: (POD_IP, 40000).into(), destination: CLUSTER_IP };
        let mut history = History::new(target, Protocol::Tcp, tuple, place_of_pod(), Time(1));
        let packet = Packet { device: ETH0, routed_to: ETH0, ..syn(tuple) };
        history.stops.push(Sighting { at: Time(1), namespace: POD, packet });
        let (sysctls, walks, memory) = Default::default();
        Self { history, symptom: Symptom::Silence, node: node(), pod: pod(), sysctls, walks, memory }
    }

    /// The SYN left by the uplink with these ends, and nothing came back.
    pub fn left_as(source: std::net::IpAddr, destination: SocketAddr) -> Self {
        let packet = syn(Tuple { source: (source, 40000).into(), destination });
        let (mut scene, sighting) = (Self::new(), Sighting { at: Time(1), namespace: NODE, packet });
        scene.history.stops.push(sighting.clone());
        scene.history.departure = Some(Departure { sighting, tunnel: false, outer: None });
        scene
    }

    /// The node dropped the SYN, after its DNAT.
    pub fn dropped(reason: Option<&str>, location: &str) -> Self {
        let (reason, location) = (reason.map(str::to_owned), Some(location.to_owned()));
        let (scene, site) = (Self::new(), Arc::new(DropSite { reason, location, ..DropSite::default() }));
        let mut packet = syn(Tuple { destination: ENDPOINT, ..scene.history.tuple });
        (packet.point, packet.device, packet.ingress) = (Point::Drop(site.clone()), VETH, VETH);
        packet.tracking = Tracking::Entry(Entry {
            original: scene.history.tuple,
            reply: packet.tuple.reversed(),
            status: 0,
        });
        Self {
            symptom: Symptom::Dropped(Arc::new(Sighting { at: Time(1), namespace: NODE, packet }), site),
            ..scene
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// FORWARD drops it: by a rule with this comment, or else by its policy.
    pub fn filtered(comment: Option<&str>) -> Self {
        let base = BaseChain {
            is_dormant: false,
            backend: Backend::Nftables,
            family: Family::Ip,
            table: "filter".into(),
            name: "FORWARD".into(),
            hook: Hook::Forward,
            priority: 0,
            nat: false,
            drops_by_default: true,
            devices: Vec::new(),
        };
        let rule = comment.map(|comment| RuleRef {
            chain: "FORWARD".into(),
            position: 1,
            handle: None,
            text: "dport 6443 drop".into(),
            comment: Some(comment.into()),
            packets: Some(1),
            source: None,
            listing: None,
        });
        let ending = Ending {
            action: Action::Drop,
            rule,
            via: vec![],
            catch_all: false,
            entry: None,
            trail: vec![],
            snat_to: None,
        };
        let walk = Walk::ending_at(base, ending);
        Self::dropped(Some("NETFILTER_DROP"), "nft_do_chain").with(|scene| scene.walks.push(walk))
    }

    fn answer(&self, lookup: &Lookup) -> Answer {
        let network = |namespace| if namespace == NODE { &self.node } else { &self.pod };
        match lookup {
            Lookup::NetworkOf(asked) => Answer::NetworkOf(network(asked.namespace).clone()),
            Lookup::Sysctl(asked) => {
                self.sysctls.get(asked.key.as_str()).copied().map_or(Answer::Absent, Answer::Sysctl)
            }
            Lookup::RulesFor(asked) => Answer::RulesFor(
                self.walks.iter().filter(|walk| walk.base.hook == asked.subject.hook).cloned().collect(),
            ),
            Lookup::PodsAt(_) => Answer::PodsAt(Vec::new()),
            _ => Answer::Absent,
        }
    }

    /// As the engine comes to it. `is_unreadable` is told the number of each question.
    pub fn verdict(&self, is_unreadable: impl Fn(usize) -> bool) -> Verdict {
        let settings = Settings { namespace: NODE, timeout: Duration::from_secs(1), ..Settings::default() };
        let (mut facts, since, mut asked) = (Facts::default(), Time(2), 0);
        loop {
            let evidence = Evidence {
                history: &self.history,
                symptom: &self.symptom,
                node: NODE,
                exits: &[],
                dataplane: None,
                facts: &facts,
                since,
            };
            let lookups = match diagnose(evidence, &settings, &self.memory) {
                Ok((verdict, _)) => return verdict,
                Err(Pending(lookups)) => lookups,
            };
            for lookup in lookups {
                let answer = if is_unreadable(asked) {
                    Answer::Unknown("denied".into())
                } else {
                    self.answer(&lookup)
                };
                facts.answered(lookup, answer, since);
                asked += 1;
            }
        }
    }
}
