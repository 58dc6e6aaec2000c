//! Turns notices of links, addresses, routes, rules, neighbours, tc, IPsec and sysctls into changes.
//!
//! Few notices have the old value, so today's values are kept beside the changes.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::SystemTime,
};

use nix::libc;
use probe_model::{
    journal::{ANNOUNCED_SYSCTLS, Aspect, Entry, Extract, POLLED_SYSCTLS, Scope, Stamp, State},
    network::{Direction, Link, Network, Route, RouteOptions},
};
use probe_netfilter::decode::bytes::{Attributes, native};

use super::store::{Key, Store, range};
use crate::node::{conntrack::sysctl, ipsec, netlink::Message, network, tc};

const MAX_BYTES: usize = 1 << 20;
/// Of routes and neighbours. Past it, a replacement has no old value.
const MAX_VALUES: usize = 4096;
const MAX_LINKS: usize = 2048;
const MAX_ANSWERED: usize = 32;
const NETCONF_HEADER: usize = 4;
const NETCONFA_IFINDEX: u16 = 1;
/// The family and the attribute of each of `ANNOUNCED_SYSCTLS`.
const NETCONF: [(i32, u16); 5] =
    [(libc::AF_INET, 2), (libc::AF_INET, 3), (libc::AF_INET, 5), (libc::AF_INET6, 2), (libc::AF_INET6, 5)];
const XFRM_NEW_POLICY: [u16; 2] = [0x13, 0x19];
const RTPROT_RA: u8 = 9;

type Values = [Option<i32>; ANNOUNCED_SYSCTLS.len() + POLLED_SYSCTLS.len()];

pub struct States {
    pub store: Store<(Option<State>, Option<State>)>,
    links: BTreeMap<(Scope, u32), Link>,
    values: BTreeMap<Key, State>,
    /// The node's, by device, with when they were read. 0 has those of `all`, and those that no device has.
    sysctls: HashMap<u32, (Values, SystemTime)>,
}

fn key(scope: Scope, state: &State) -> Key {
    let (device, name) = match state {
        State::Link(aspect, link) => (link.index, format!("{aspect:?}")),
        State::Address(device, address) => (*device, address.to_string()),
        // A replacement may have another device.
        State::Route(route) => {
            let RouteOptions { metric, from, tos, .. } = &route.options;
            let only_for = (!route.is_for_any_packet()).then(|| format!(" {from:?} {tos:?}"));
            (0, format!("{} {} {metric}{}", route.destination, route.table, only_for.unwrap_or_default()))
        }
        State::PolicyRule(rule) => (0, format!("{rule} {}", rule.ipv6)),
        State::Neighbour(entry) => (entry.device, format!("neighbour {}", entry.address)),
        State::Qdisc(device, qdisc) => (*device, qdisc.kind.clone()),
        State::Filter(device, filter) => (*device, filter.to_string()),
        State::Ipsec(policy) => (0, policy.to_string()),
        State::Sysctl(key, _) => (0, key.clone()),
    };
    (scope, device, name)
}

fn is_by(state: &Option<State>, device: u32) -> bool {
    matches!(state, Some(State::Route(route)) if route.device == Some(device))
}

impl States {
    pub fn new() -> Self {
        let (links, values, sysctls) = Default::default();
        Self { store: Store::new(MAX_BYTES), links, values, sysctls }
    }

    /// Takes a namespace's values as they are.
    pub fn start_from(&mut self, scope: Scope, network: Network) {
        let pinned = network.neighbours.into_iter().filter(|entry| entry.pinned().is_some());
        let routes =
            network.routes.into_iter().filter(|route| route.table != probe_model::network::LOCAL_TABLE);
        for state in routes.map(State::Route).chain(pinned.map(State::Neighbour)) {
            self.remember(key(scope, &state), state);
        }
        if scope.is_none() {
            self.poll_sysctls(&[0]);
        }
        network
            .links
            .into_iter()
            .for_each(|link| _ = self.remember_link(scope, Link { addresses: Vec::new(), ..link }));
    }

    pub fn note_loss(&mut self) {
        self.store.note_loss();
        (self.links, self.values, self.sysctls) = Default::default();
    }

    pub fn forget(&mut self, scope: Scope) {
        self.store.forget(scope, None);
        self.links.extract_if((scope, 0)..(scope, u32::MAX), |_, _| true).count();
        self.values.extract_if(range(scope, None), |_, _| true).count();
    }

    fn remember(&mut self, key: Key, state: State) -> Option<State> {
        (self.values.len() < MAX_VALUES || self.values.contains_key(&key))
            .then(|| self.values.insert(key, state))?
    }

    fn remember_link(&mut self, scope: Scope, link: Link) -> Option<Link> {
        let index = link.index;
        let has_room = self.links.len() < MAX_LINKS || self.links.contains_key(&(scope, index));
        let old = has_room.then(|| self.links.insert((scope, index), link))?;
        if scope.is_none() && old.is_none() {
            self.poll_sysctls(&[index]);
        }
        old
    }

    fn record(&mut self, scope: Scope, stamp: &Stamp, old: Option<State>, new: Option<State>) {
        if let Some(state) = new.as_ref().or(old.as_ref()) {
            self.store.insert(key(scope, state), stamp.clone(), (old, new), 2 * size_of::<Link>());
        }
    }

    fn set(&mut self, scope: Scope, stamp: &Stamp, state: State, is_there: bool) {
        if is_there {
            self.record(scope, stamp, None, Some(state))
        } else {
            self.record(scope, stamp, Some(state), None)
        }
    }

    pub fn take_ipsec(&mut self, scope: Scope, stamp: &Stamp, notice: &Message) {
        if let Some(policy) = ipsec::policy(notice.body).filter(|_| XFRM_NEW_POLICY.contains(&notice.kind)) {
            self.set(scope, stamp, State::Ipsec(policy), true);
        }
    }

    pub fn take(&mut self, scope: Scope, stamp: &Stamp, notice: &Message) -> Option<()> {
        // Each kind has four numbers, of which the first is for what is new.
        let (body, is_new, device) = (notice.body, notice.kind.is_multiple_of(4), native(notice.body, 4)?);
        let anonymous = Stamp { actor: None, ..stamp.clone() };
        match notice.kind - notice.kind % 4 {
            libc::RTM_NEWLINK if is_new => self.take_link(scope, stamp, network::link(body)?, body[0]),
            // A bridge also announces a port that only leaves it as deleted.
            libc::RTM_NEWLINK if body[0] == 0 => self.forget_link(scope, device),
            // The others come and go with router advertisements.
            libc::RTM_NEWADDR
                if u32::from(body[2]) & libc::IFA_F_PERMANENT != 0 || i32::from(body[0]) == libc::AF_INET =>
            {
                let (_, address, _) = network::address(body)?;
                if !is_new && address.addr().is_ipv4() {
                    // Routes may go with it without a notice. To undo the deletion of one that stayed changes nothing.
                    self.take_routes_by(scope, device)
                        .into_iter()
                        .for_each(|route| self.set(scope, stamp, route, false));
                }
                // The kernel announces an IPv6 address again once it has tested it.
                (stamp.actor.is_some() || !is_new)
                    .then(|| self.set(scope, stamp, State::Address(device, address), is_new));
            }
            libc::RTM_NEWROUTE => {
                let is_by_timer = i32::from(body[0]) == libc::AF_INET6
                    && !notice.is_requested
                    && body[5] != libc::RTPROT_KERNEL;
                let stamp = if is_by_timer || (body[5] == RTPROT_RA && !notice.is_requested) {
                    &anonymous
                } else {
                    stamp
                };
                let route = network::routes(body).into_iter().next()?;
                // The kernel's local routes follow from its addresses.
                if (body[5], body[4]) != (libc::RTPROT_KERNEL, libc::RT_TABLE_LOCAL) {
                    self.take_route(
                        scope,
                        stamp,
                        route,
                        is_new,
                        notice.flags & libc::NLM_F_REPLACE as u16 != 0,
                    );
                }
            }
            libc::RTM_NEWRULE => {
                self.set(scope, stamp, State::PolicyRule(network::rule(body)?.into()), is_new)
            }
            libc::RTM_NEWNEIGH => {
                let entry = network::neighbour(body)?;
                let (pinned, state) = (entry.pinned().filter(|_| is_new), State::Neighbour(entry));
                let old = match pinned {
                    Some(_) => self.remember(key(scope, &state), state.clone()),
                    None => self.values.remove(&key(scope, &state)),
                };
                if pinned
                    != old
                        .as_ref()
                        .and_then(|old| if let State::Neighbour(old) = old { old.mac } else { None })
                {
                    self.record(scope, stamp, old, pinned.map(|_| state));
                }
            }
            libc::RTM_NEWQDISC => self.set(scope, stamp, State::Qdisc(device, tc::qdisc(body)?), is_new),
            libc::RTM_NEWTFILTER => {
                let direction = if native(body, 12)? == tc::CLSACT_EGRESS {
                    Direction::Egress
                } else {
                    Direction::Ingress
                };
                self.set(scope, stamp, State::Filter(device, tc::filter(body, direction)?), is_new);
            }
            libc::RTM_NEWNETCONF if is_new => self.take_netconf(scope, stamp, body)?,
            _ => {}
        }
        Some(())
    }

    fn take_route(&mut self, scope: Scope, stamp: &Stamp, route: Route, is_new: bool, replaces: bool) {
        let (key, state) = (key(scope, &State::Route(route.clone())), State::Route(route.clone()));
        if !is_new {
            self.values.remove(&key);
            return self.set(scope, stamp, state, false);
        }
        match self.remember(key, state.clone()).filter(|_| replaces) {
            // A DHCP client or a CNI sets the same again and again.
            Some(State::Route(old)) if old == route => {}
            old => self.record(scope, stamp, old, Some(state)),
        }
    }

    fn take_link(&mut self, scope: Scope, stamp: &Stamp, mut link: Link, family: u8) {
        if family != 0 {
            let Some(known) = self
                .links
                .get(&(scope, link.index))
                .filter(|known| link.hairpin.is_some() && !known.is_bridge())
            else {
                return;
            };
            let port = std::mem::replace(&mut link, known.clone());
            Aspect::Flags.copy(&port, &mut link);
            (link.flags.xdp, link.flags.group) = (known.flags.xdp, known.flags.group);
        }
        let Some(old) = self.remember_link(scope, link.clone()) else { return };
        for aspect in Aspect::ALL.into_iter().filter(|aspect| aspect.copy(&link, &mut old.clone())) {
            // STP moves a port through its other states on a timer.
            let is_by_timer = aspect == Aspect::Flags
                && link.flags.port_state != old.flags.port_state
                && link.flags.port_state != Some(0);
            let stamp = Stamp { actor: stamp.actor.clone().filter(|_| !is_by_timer), ..stamp.clone() };
            let [old, new] = [&old, &link].map(|link| Some(State::Link(aspect, link.clone().into())));
            self.record(scope, &stamp, old, new);
        }
        if old.up && !link.up {
            // Its IPv4 routes go without a notice.
            for route in self.take_routes_by(scope, link.index) {
                self.set(scope, stamp, route, false);
            }
        }
    }

    fn take_routes_by(&mut self, scope: Scope, device: u32) -> Vec<State> {
        let is_its =
            |_: &Key, state: &mut State| matches!(state, State::Route(route) if route.device == Some(device));
        self.values.extract_if(range(scope, Some(0)), is_its).map(|(_, route)| route).collect()
    }

    fn forget_link(&mut self, scope: Scope, device: u32) {
        let Some(link) = self.links.remove(&(scope, device)) else { return };
        let part = format!("/{}/", link.name);
        self.take_routes_by(scope, device);
        self.values.extract_if(range(scope, Some(device)), |_, _| true).count();
        self.store.retain(|(own, owner, name), kept| {
            let (old, new) = &kept.change;
            *own != scope
                || !(*owner == device
                    || is_by(new, device)
                    || (new.is_none() && is_by(old, device))
                    || name.contains(&part))
        });
        if scope.is_none() {
            self.sysctls.remove(&device);
        }
    }

    fn take_netconf(&mut self, scope: Scope, stamp: &Stamp, body: &[u8]) -> Option<()> {
        const ALL: u32 = -1_i32 as u32;
        let attributes = Attributes::after(body, NETCONF_HEADER);
        // A new device's notice has every setting.
        let device = attributes.native(NETCONFA_IFINDEX).filter(|_| attributes.count() == 2)?;
        let (device, name) = if device == ALL {
            (0, "all")
        } else {
            (device, self.links.get(&(scope, device))?.name.as_str())
        };
        let has = |(family, id): &(i32, u16)| *family == i32::from(body[0]) && attributes.get(*id).is_some();
        let index = NETCONF.iter().position(has)?;
        let (key, new) =
            (ANNOUNCED_SYSCTLS[index].replace('*', name), attributes.native(NETCONF[index].1)? as i32);
        let known = self.sysctls.get_mut(&device).filter(|_| scope.is_none());
        let old = known.and_then(|(values, _)| values[index].replace(new));
        let state = |value: i32| State::Sysctl(key.clone(), value.into());
        (old != Some(new)).then(|| self.record(scope, stamp, old.map(state), Some(state(new))))
    }

    pub fn node_devices(&self) -> Vec<u32> {
        self.sysctls.keys().copied().collect()
    }

    /// Reads the sysctls of these devices of the node. The first time, that includes the announced ones.
    pub fn poll_sysctls(&mut self, devices: &[u32]) {
        for device in devices {
            let link = self.links.get(&(None, *device)).map(|link| link.name.clone());
            let Some(name) = link.or((*device == 0).then(|| "all".to_owned())) else { continue };
            let (known, now) = (self.sysctls.get(device).copied(), SystemTime::now());
            let (mut values, after) = known.unwrap_or(([None; _], now));
            let patterns = ANNOUNCED_SYSCTLS.iter().chain(&POLLED_SYSCTLS).enumerate();
            let patterns = patterns.skip(if known.is_some() { ANNOUNCED_SYSCTLS.len() } else { 0 });
            for (index, pattern) in patterns.filter(|(_, pattern)| *device == 0 || pattern.contains('*')) {
                let key = pattern.replace('*', &name);
                let new = sysctl(&key).ok().map(|value| value as i32);
                if let Some((old, new)) =
                    std::mem::replace(&mut values[index], new).zip(new).filter(|(old, new)| old != new)
                {
                    let [old, new] = [old, new].map(|value| Some(State::Sysctl(key.clone(), value.into())));
                    self.record(None, &Stamp { time: now, after: Some(after), actor: None }, old, new);
                }
            }
            self.sysctls.insert(*device, (values, now));
        }
    }

    pub fn extract(&self, scope: Scope, addresses: &[IpAddr], devices: &[u32]) -> Extract<Entry> {
        let latest = self.store.latest(scope);
        // A device that was set down took its routes with it.
        let former = latest.iter().filter_map(|(_, kept)| match &kept.change.0 {
            Some(state @ State::Route(route)) if state.concerns(addresses) == Some(true) => route.device,
            _ => None,
        });
        let devices = Vec::from_iter(devices.iter().copied().chain(former));
        let names: Vec<String> = devices
            .iter()
            .filter_map(|device| self.links.get(&(scope, *device)))
            .map(|link| format!("/{}/", link.name))
            .collect();
        let bears = |device: &u32, state: &State| match state {
            State::Sysctl(key, _) => {
                key.matches('/').count() < 4
                    || key.contains("/all/")
                    || key.contains("/default/")
                    || names.iter().any(|name| key.contains(name))
            }
            _ => state.concerns(addresses).unwrap_or(devices.contains(device)),
        };
        let entries = latest
            .iter()
            .filter(|(device, kept)| {
                kept.change.0.iter().chain(&kept.change.1).any(|state| bears(device, state))
            })
            .map(|(_, kept)| Entry {
                stamp: kept.stamp.clone(),
                old: kept.change.0.clone(),
                new: kept.change.1.clone(),
            });
        Extract {
            entries: entries.take(MAX_ANSWERED).collect(),
            since: self.store.since,
            has_gap: self.store.has_gap,
        }
    }
}
