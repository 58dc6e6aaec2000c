//! Faults of devices: veths, tunnels, and the queues and programs on them.

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    network::{Link, MAIN_TABLE, Route},
    node::Attachment,
    step::{Change, Step},
    target::is_link_local,
    text::shell_word,
    trail::{Decision, Device, DeviceState, Leg, NextHop, Program, Queue},
    words::{fault, say},
};

use super::{Diagnoser, MaybeDiagnosis};
use crate::facts::Pending;

impl<'a> Diagnoser<'a> {
    /// The pairs of devices that lead to the pods of this flow.
    pub(super) fn veths(&self) -> impl Iterator<Item = &'a Attachment> + use<'a> {
        [self.history.place().as_ref()]
            .into_iter()
            .chain(&self.trail.pods)
            .flat_map(|place| &place.attachments)
    }

    pub(super) fn device_fault(
        &self,
        at: &Decision,
        Device { link, state }: &Device,
    ) -> Result<Diagnosis, Pending> {
        let veth = self
            .veths()
            .find(|veth| (veth.parent, veth.parent_device) == (at.namespace, link.index) && !veth.shared);
        let known = match (state, veth) {
            (DeviceState::Down | DeviceState::OffBridge(_), Some(veth)) => self.unplugged(veth)?,
            (DeviceState::OtherHost(_), _) if link.kind == "vxlan" && link.master.is_none() => {
                Some(Diagnosis::observed(fault::TunnelMacStale::new(&link.name)).step(self.list_node_pods()))
            }
            (DeviceState::OtherHost(_), _) => self.by_reason(),
            _ => None,
        };
        known.map_or_else(|| self.path_broken(at, at), Ok)
    }

    /// A pod whose veth's outer end is down, or is no port of the bridge that has its subnet.
    pub(super) fn unplugged(&self, veth: &Attachment) -> MaybeDiagnosis {
        let inside = self.unless_unknown(self.network(veth.namespace))?.flatten();
        let (Some(outside), Some(pod_end)) =
            (self.network(veth.parent)?, inside.and_then(|inside| inside.link(veth.device)))
        else {
            return Ok(None);
        };
        let Some(host_end) = outside.link(veth.parent_device) else { return Ok(None) };
        let set = |words: &str, undo: &str, link: Link| {
            let command = |words| format!("ip link set {} {words}", shell_word(&host_end.name));
            self.change(veth.parent, &command(words), &command(undo), Change::Link(link))
        };
        let subnets = pod_end
            .addresses
            .iter()
            .filter(|subnet| !is_link_local(subnet.addr()) && host_end.master.is_none());
        let bridge = subnets.clone().find_map(|subnet| {
            let route = outside
                .route_in(MAIN_TABLE, subnet.addr())
                .filter(|route| route.destination == subnet.trunc())?;
            outside.link(route.device?).filter(|link| link.is_bridge())
        });
        let diagnosis = Diagnosis::observed(fault::VethDown::new(&host_end.name));
        let quote = |state| say::device(&Device { link: host_end.clone(), state }, self.zone(veth.parent));
        Ok(match bridge {
            _ if !host_end.up => {
                // A device that goes down loses its routes.
                let routes = subnets.map(|subnet| {
                    self.add_route(
                        veth.parent,
                        Route::new(subnet.addr().into(), MAIN_TABLE, host_end.index, None),
                        host_end,
                    )
                });
                let raise = set("up", "down", Link { up: true, ..host_end.clone() });
                Some(
                    diagnosis
                        .summed_up(say::veth_is_down())
                        .proof(quote(DeviceState::Down))
                        .step(raise)
                        .steps(routes),
                )
            }
            Some(bridge) => {
                let attach = set(
                    &format!("master {}", shell_word(&bridge.name)),
                    "nomaster",
                    Link { master: Some(bridge.index), ..host_end.clone() },
                );
                let proof = quote(DeviceState::OffBridge(bridge.name.clone()));
                Some(
                    diagnosis
                        .summed_up(say::veth_is_off_its_bridge())
                        .proof(proof)
                        .advise(say::put_back_on_bridge())
                        .step(attach),
                )
            }
            None => None,
        })
    }

    /// A pod's fixed entry for its gateway, where its parent has another MAC.
    pub(super) fn stale_mac(&self, at: &Decision, hop: &NextHop) -> MaybeDiagnosis {
        let veth = self
            .veths()
            .find(|veth| (veth.namespace, veth.device) == (at.namespace, hop.link.index) && !veth.shared);
        let (Some(veth), Some(pinned)) = (veth, hop.entry.as_ref().and_then(|entry| entry.pinned())) else {
            return Ok(None);
        };
        let Some(outside) = self.network(veth.parent)? else { return Ok(None) };
        let Some((host_end, actual)) = outside
            .link(veth.parent_device)
            .zip(outside.routing_link(veth.parent_device).and_then(|link| link.mac))
        else {
            return Ok(None);
        };
        // On a bridge, the next hop may be another pod or another host.
        let is_parents = host_end.master.is_none() || outside.owner_of(hop.address).is_some();
        Ok((is_parents && actual != pinned).then(|| {
            Diagnosis::observed(fault::VethMacStale::new(&host_end.name)).step(self.pin(
                at.namespace,
                hop,
                actual,
                Some(pinned),
            ))
        }))
    }

    pub(super) fn list_programs(&self, at: &Decision, program: &Program) -> Vec<Step> {
        let name = shell_word(&program.device);
        let classic = program.filters.iter().find(|filter| filter.is_classic());
        let has_others = program.xdp.is_some()
            || classic.is_none()
            || program.filters.iter().any(|filter| !filter.is_classic());
        let commands = [
            classic.map(|filter| format!("tc filter show dev {name} {}", filter.direction.id())),
            has_others.then(|| format!("bpftool net show dev {name}")),
        ];
        commands.into_iter().flatten().map(|command| self.look(at.namespace, &command)).collect()
    }

    pub(super) fn tc(&self, at: &Decision, program: &Program) -> Diagnosis {
        let programs: Vec<String> = program.filters.iter().map(ToString::to_string).collect();
        let diagnosis = Diagnosis::observed(fault::TcDrop::new(&program.device).programs(programs))
            .steps(self.list_programs(at, program))
            .deliberate();
        match () {
            () if at.leg == Leg::Discovery => diagnosis.summed_up(say::discovery_dies(at)).only_inferred(),
            () if program.xdp.is_some() && program.filters.is_empty() => {
                diagnosis.summed_up(say::xdp_drops(program))
            }
            () => diagnosis,
        }
    }

    pub(super) fn qdisc(&self, at: &Decision, queue: &Queue) -> Diagnosis {
        let kind = queue.qdiscs.first().map_or("", |root| &root.kind);
        let diagnosis = Diagnosis::observed(fault::TcDrop::new(&queue.device).qdisc(kind))
            .advise(say::look_at_queue(queue))
            .step(self.look_at_qdiscs(at.namespace, &queue.device))
            .deliberate();
        if at.leg == Leg::Discovery {
            diagnosis.summed_up(say::discovery_dies(at)).only_inferred()
        } else {
            diagnosis
        }
    }

    fn look_at_qdiscs(&self, namespace: Namespace, device: &str) -> Step {
        self.look(namespace, &format!("tc -s qdisc show dev {}", shell_word(device)))
    }
}
