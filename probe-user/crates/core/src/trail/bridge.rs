//! A bridge: its ports, its forwarding entries, and br_netfilter.

use probe_model::{
    event::{Namespace, Point},
    lookup::{BridgeEntry, Sysctl},
    network::{Direction, Link, Mac},
    step::Change,
    trail::{Bypass, Decided, Decision, Device, DeviceState, Leg, Refusal, Switched, Switching, Unanswered},
};
use probe_netfilter::chains::{Discovery, Hook};

use super::{Halt, Next, Signature, Step, Walker, stage::Stage};

const SIGNATURE: Signature = Signature::DropOrNothing(&[Stage::Bridge]);

impl<'a> Walker<'a> {
    fn switched(&self, bridge: &Link, port: Option<&Link>, how: Switching) -> Decided {
        Decided::Switched(Box::new(Switched {
            bridge: bridge.clone(),
            mac: self.packet.mac,
            port: port.cloned(),
            how,
        }))
    }

    fn check_port(&mut self, bridge: &Link, port: &Link) -> Step {
        self.check_link(port)?;
        // A port gets its state back with its carrier.
        let is_mended = self.state.changes(self.namespace).any(|change| matches!(change, Change::Link(_)));
        match port.flags.port_state.filter(|_| !is_mended) {
            _ if !bridge.up => Err(self.stop(
                Decided::Device(Box::new(Device { link: bridge.clone(), state: DeviceState::Down })),
                SIGNATURE,
            )),
            Some(state) => {
                Err(self.stop(self.switched(bridge, Some(port), Switching::Blocked(state)), SIGNATURE))
            }
            None => Ok(()),
        }
    }

    /// What keeps the bridge's frames from IP's hooks, if that is known to be so.
    fn bypass(&self, bridge: &Link) -> Option<Bypass> {
        let key = if self.packet.is_ipv4() {
            "net/bridge/bridge-nf-call-iptables"
        } else {
            "net/bridge/bridge-nf-call-ip6tables"
        };
        let setting = self.sysctl(key);
        let is_known = setting.is_some()
            || self.state.read(Sysctl { namespace: self.namespace, key: key.to_owned() }).is_some();
        (is_known && setting.is_none_or(|value| value == 0 && !bridge.flags.calls_netfilter))
            .then(|| Bypass { bridge: bridge.name.clone(), key, setting })
    }

    fn check_sender(&mut self, bridge: &Link, port: &Link) -> Step {
        let sender = self.decisions.iter().rev().find_map(|decision| match &decision.what {
            Decided::Device(device) if device.state == DeviceState::Sends => {
                Some((decision, device.link.clone()))
            }
            _ => None,
        });
        let Some((sent, link)) =
            sender.filter(|(sent, _)| sent.leg == self.packet.leg && sent.namespace != self.namespace)
        else {
            return Ok(());
        };
        let Some(mac) = link.mac else { return Ok(()) };
        if Some(mac) == bridge.mac {
            let what = Decided::Device(Box::new(Device {
                link,
                state: DeviceState::SharesMac(bridge.name.clone()),
            }));
            self.decisions.push(Decision { what, ..sent.clone() });
        }
        let entry = || self.state.read(BridgeEntry { namespace: self.namespace, bridge: bridge.index, mac });
        if port.flags.locked
            && entry().is_some_and(|entry| entry.is_none_or(|entry| entry.port != port.index))
        {
            return Err(self.stop(self.switched(bridge, Some(port), Switching::Locked), SIGNATURE));
        }
        Ok(())
    }

    pub(super) fn enter_bridge(&mut self, bridge: &'a Link, port: &'a Link) -> Step<Next> {
        self.check_port(bridge, port)?;
        self.check_sender(bridge, port)?;
        // The bridge itself receives it in the middle of the prerouting hook, which shows nothing new.
        self.seen.forget(|stop| {
            (stop.namespace, stop.packet.device, &stop.packet.point)
                == (self.namespace, bridge.index, &Point::Receive)
        });
        self.bridge_hook(Hook::Prerouting, Some(port), None)?;
        let network = self.network()?;
        let is_own = |mac: Mac| {
            mac.is_group()
                || network.links.iter().any(|link| {
                    link.mac == Some(mac)
                        && [link.index, link.master.unwrap_or_default()].contains(&bridge.index)
                })
        };
        if self.packet.mac.map_or(network.owner_of(self.packet.next_hop).is_some(), is_own) {
            self.bridge_hook(Hook::Input, Some(port), None)?;
            if self.packet.discovery.is_some() {
                self.programs(bridge, Direction::Ingress)?;
            }
            self.packet.from_port =
                (self.packet.discovery.is_none() && self.bypass(bridge).is_none()).then_some(port.index);
            return self.input(bridge);
        }
        let entry = self.packet.mac.and_then(|mac| {
            self.state.get_if_readable(BridgeEntry { namespace: self.namespace, bridge: bridge.index, mac })
        });
        if let Some((entry, mac)) = entry.filter(|entry| entry.is_local).zip(self.packet.mac) {
            self.note(self.switched(bridge, network.link(entry.port), Switching::Keeps));
            let refusal = Device { link: bridge.clone(), state: DeviceState::OtherHost(mac) };
            return Err(
                self.stop(Decided::Device(Box::new(refusal)), Signature::DropOrNothing(&[Stage::Frame]))
            );
        }
        self.packet.from_port = Some(port.index);
        match self.bypass(bridge) {
            _ if self.packet.discovery.is_some() => {}
            Some(bypass) if self.packet.leg == Leg::Reply && self.has_translated() => {
                self.note(Decided::Bypass(bypass))
            }
            Some(_) => {}
            None => {
                let addressee = self.packet.destination();
                self.hook(Hook::Prerouting, Some(bridge), None)?;
                if self.packet.destination() != addressee {
                    return self.route_input(bridge);
                }
                self.hook(Hook::Forward, Some(bridge), Some(bridge))?;
                self.hook(Hook::Postrouting, None, Some(bridge))?;
            }
        }
        self.switch(bridge)
    }

    /// The namespace and the device behind a port.
    fn behind(&mut self, port: u32) -> Option<(Namespace, &'a Link)> {
        let (pod, device) = self.peer_of(self.link(port).ok()?)?;
        Some((pod, self.state.network(pod)?.link(device)?))
    }

    /// The pod behind `port` gets no frames if the bridge itself or their sender has its MAC.
    fn check_addressee(&mut self, bridge: &Link, port: u32) -> Step {
        let Some((pod, link)) = self.behind(port).filter(|(_, link)| link.kind == "veth") else {
            return Ok(());
        };
        let from = self.packet.from_port.filter(|from| *from != port);
        let twin =
            match from.filter(|from| self.behind(*from).is_some_and(|(_, sender)| sender.mac == link.mac)) {
                Some(from) => self.link(from)?,
                None if link.mac == bridge.mac && self.packet.mac == bridge.mac => bridge,
                None => return Ok(()),
            };
        if !self.believes(SIGNATURE) {
            return Ok(());
        }
        (self.is_witnessed, self.namespace) = (self.seen.dropped().is_some(), pod);
        let state = DeviceState::SharesMac(twin.name.clone());
        Err(self.end_with(Decided::Device(Box::new(Device { link: link.clone(), state }))))
    }

    /// Sends the frame to the port that its MAC is known at, or else floods it.
    pub(super) fn switch(&mut self, bridge: &'a Link) -> Step<Next> {
        let (network, namespace) = (self.network()?, self.namespace);
        let is_port =
            |device: &u32| network.link(*device).is_some_and(|link| link.master == Some(bridge.index));
        let entry = self
            .packet
            .mac
            .and_then(|mac| self.state.get(BridgeEntry { namespace, bridge: bridge.index, mac }));
        let owners = self.pods_at(self.packet.next_hop);
        let owner = owners.iter().flatten().copied().max_by_key(is_port);
        let seen: Vec<u32> = self.seen.devices_ahead(namespace).into_iter().filter(is_port).collect();
        let foreign = network.links.iter().find(|link| {
            is_port(&link.index)
                && (!link.is_pair() || self.is_exit(bridge))
                && Some(link.index) != self.packet.from_port
        });
        owner.map_or(Ok(()), |port| self.check_addressee(bridge, port))?;
        let entry = entry.filter(|entry| entry.port != bridge.index);
        let by_state = entry.map(|entry| entry.port).or(owner);
        let chosen = match (by_state, &seen[..]) {
            (Some(port), [only]) if port != *only && entry.is_some() => Some(*only),
            (None, [first, ..]) if owners.is_none() => Some(*first),
            _ => by_state,
        };
        if self.packet.discovery.is_none() {
            // The other ports, and the pods behind them, got only copies.
            let behind = chosen.and_then(|port| self.peer_of(network.link(port)?)).map(|(pod, _)| pod);
            let (place, node) = (self.history.place(), self.node);
            self.seen.forget(|stop| match stop.packet.point {
                Point::Transmit => {
                    stop.namespace == namespace
                        && is_port(&stop.packet.device)
                        && Some(stop.packet.device) != chosen
                }
                _ => {
                    stop.namespace != node
                        && Some(stop.namespace) != behind
                        && place.attachment_of(stop.namespace).is_none()
                }
            });
        }
        let port = match (chosen, foreign) {
            (Some(port), _) => self.link(port)?,
            (None, Some(_)) => return Err(self.leave(bridge)),
            (None, None) if owners.is_none() => return Err(Halt::Lost),
            (None, None) if self.packet.mac.is_some() => {
                return Err(self.stop(self.switched(bridge, None, Switching::NoSuchMac), SIGNATURE));
            }
            // The bridge has lost its own addresses, and the next hop may have been among them.
            (None, None) if !self.packet.is_ipv4() && self.sysctl(&bridge.ipv6_switch()) == Some(1) => {
                return self.input(bridge);
            }
            (None, None) => {
                let nobody = Unanswered {
                    address: self.packet.next_hop,
                    link: bridge.clone(),
                    why: Refusal::NotOwned,
                };
                return Err(self.stop(Decided::Unanswered(Box::new(nobody)), SIGNATURE));
            }
        };
        if !is_port(&port.index) {
            let state = DeviceState::OffBridge(bridge.name.clone());
            return Err(self.stop(Decided::Device(Box::new(Device { link: port.clone(), state })), SIGNATURE));
        }
        let is_static = entry
            .is_some_and(|entry| entry.is_static && entry.port == port.index && owner != Some(port.index));
        self.note(self.switched(bridge, Some(port), Switching::Forwards { is_static }));
        self.check_port(bridge, port)?;
        let from = self.packet.from_port.and_then(|device| network.link(device));
        let refusal = match from {
            Some(from) if from.index == port.index && port.hairpin != Some(true) => {
                Some(Switching::NoHairpin)
            }
            Some(from) if from.flags.isolated && port.flags.isolated => {
                Some(Switching::Isolated(from.name.clone()))
            }
            _ if port.flags.proxy_arp && self.packet.discovery == Some(Discovery::Question) => {
                Some(Switching::NoFlood("proxy_arp on"))
            }
            _ if self.packet.discovery != Some(Discovery::Question) => {
                (port.flags.no_flood && entry.is_none() && self.packet.mac.is_some())
                    .then_some(Switching::NoFlood("flood off"))
            }
            // The bridge's own broadcasts and multicasts go to every port.
            None => None,
            _ if self.packet.is_ipv4() => {
                port.flags.no_broadcast_flood.then_some(Switching::NoFlood("bcast_flood off"))
            }
            _ => port.flags.no_multicast_flood.then_some(Switching::NoFlood("mcast_flood off")),
        };
        if let Some(how) = refusal {
            return Err(self.stop(self.switched(bridge, Some(port), how), SIGNATURE));
        }
        if from.is_some() {
            self.bridge_hook(Hook::Forward, from, Some(port))?;
        }
        self.bridge_hook(Hook::Postrouting, None, Some(port))?;
        Ok(Next::Transmit(port.index))
    }
}
