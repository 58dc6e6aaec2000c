//! The scenarios. Each reads as set-up, fault, request, expected finding, fix, and a request that works.

pub mod bad_days;
mod blindness;
mod changes;
mod check;
mod cluster;
mod cni_plugins;
mod command_line;
mod conntrack;
mod daemon;
mod dataplanes;
mod ec2;
mod endurance;
mod firewall;
mod guests;
mod guide;
mod healthy;
mod imds;
mod inbound;
mod kube_proxy;
mod kubeconfigs;
mod kubelet;
mod likenesses;
mod meshes;
mod monitoring;
mod network_policies;
mod oracle;
mod origins;
mod outcomes;
mod pods;
mod policies;
mod privileges;
mod ranges;
mod real_programs;
mod recordings;
mod reports;
mod resolvers;
mod routing;
mod servers;
mod services;
mod slow;
mod targets;
mod trust;
mod two_nodes;
mod untraced;
mod vpc_cni;
mod wiring;
mod workstation;

use std::path::Path;

pub use origins::DEFAULT_LINK;

use anyhow::Result;

use crate::{
    guest::Set,
    lab::{Lab, Variant, Wiring, rules::Backend},
    seal::Sealed,
};

const EVERYWHERE: &[Wiring] = &[Wiring::Routed, Wiring::Bridged, Wiring::Nested, Wiring::Host];
const PODS: &[Wiring] = &[Wiring::Routed, Wiring::Bridged, Wiring::Nested];
const ROUTED: &[Wiring] = &[Wiring::Routed];
const BRIDGED: &[Wiring] = &[Wiring::Bridged];
const HOST: &[Wiring] = &[Wiring::Host];
const BACKENDS: [Backend; 3] = [Backend::IptablesNft, Backend::Nftables, Backend::IptablesLegacy];

/// On which of the guests' kernels a scenario runs by default, in one variant.
#[derive(Clone, Copy)]
enum Reach {
    NoGuest,
    /// Not even in the full matrix. It needs the machine to itself.
    Alone,
    /// Not even in the full matrix. It needs programs or devices that guests lack.
    ThisMachine,
    /// 5.10 runs it only to make a recording, which CI replays: the others there use the same hooks and look-ups.
    RecordedOnOldestKernel,
    /// 5.10, which has no drop reasons and the oldest verifier.
    OldestKernel,
    /// 6.1, which can hang when a PID namespace ends with an fentry hook in it.
    KernelThatDeadlocks,
    EveryKernel,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    reach: Reach,
    set_up: fn(Sealed, Variant) -> Result<Lab>,
    name: &'static str,
    tell: fn(&mut Lab) -> Result<()>,
    wirings: &'static [Wiring],
    /// `None` if it runs in both families.
    is_ipv6: Option<bool>,
    /// It runs in one variant, since it is about something that no variant changes.
    once: bool,
}

impl Scenario {
    const fn recorded_on_oldest_kernel(self) -> Self {
        Self { reach: Reach::RecordedOnOldestKernel, ..self }
    }

    const fn on_oldest_kernel(self) -> Self {
        Self { reach: Reach::OldestKernel, ..self }
    }

    const fn on_kernel_that_deadlocks(self) -> Self {
        Self { reach: Reach::KernelThatDeadlocks, ..self }
    }

    const fn on_every_kernel(self) -> Self {
        Self { reach: Reach::EveryKernel, ..self }
    }

    const fn alone(self) -> Self {
        Self { reach: Reach::Alone, ..self.once() }
    }

    const fn not_in_guests(self) -> Self {
        Self { reach: Reach::ThisMachine, ..self.once() }
    }

    const fn without_rules(self) -> Self {
        Self { set_up: Lab::without_rules, ..self }
    }

    const fn ipv4_only(self) -> Self {
        Self { is_ipv6: Some(false), ..self }
    }

    const fn ipv6_only(self) -> Self {
        Self { is_ipv6: Some(true), ..self }
    }

    const fn once(self) -> Self {
        Self { once: true, ..self.ipv4_only() }
    }
}

macro_rules! scenario {
    ($tell:ident, $wirings:expr) => {
        super::Scenario {
            reach: super::Reach::NoGuest,
            set_up: crate::lab::Lab::healthy,
            name: stringify!($tell),
            tell: $tell,
            wirings: $wirings,
            is_ipv6: None,
            once: false,
        }
    };
}
use scenario;

/// A scenario in one variant.
pub struct Case {
    pub name: String,
    /// It stands for its scenario where one variant is enough.
    pub is_sample: bool,
    /// It runs by default: it is the sample, or a variant next to it, which has the other family and another backend.
    pub is_usual: bool,
    scenario: Scenario,
    variant: Variant,
}

impl Case {
    pub fn runs_alone(&self) -> bool {
        matches!(self.scenario.reach, Reach::Alone)
    }

    pub fn run(&self, sealed: Sealed) -> Result<()> {
        (self.scenario.tell)(&mut (self.scenario.set_up)(sealed, self.variant)?)?;
        crate::recordings::keep(self.scenario.name)
    }
}

/// Pairwise: each scenario meets each of its wirings, both families and all backends, and the starting
/// point turns from one scenario to the next, so that those meet each other too.
fn variants(index: usize, scenario: Scenario) -> Vec<Case> {
    let count = if scenario.once { 1 } else { scenario.wirings.len().max(BACKENDS.len()) };
    let sample = index / 2 % count;
    let second = if sample + 1 < count { sample + 1 } else { sample.saturating_sub(1) };
    let case = |turn| {
        let variant = Variant {
            wiring: scenario.wirings[turn % scenario.wirings.len()],
            ipv6: scenario.is_ipv6.unwrap_or((index + turn) % 2 == 1),
            backend: BACKENDS[if scenario.once { 0 } else { (index + turn) % BACKENDS.len() }],
        };
        let name = format!(
            "{}::{:?}_ipv{}_{:?}",
            scenario.name,
            variant.wiring,
            if variant.ipv6 { 6 } else { 4 },
            variant.backend
        );
        Case {
            name: name.to_lowercase(),
            is_sample: turn == sample,
            is_usual: turn == sample || turn == second,
            scenario,
            variant,
        }
    };
    (0..count).map(case).collect()
}

/// The variants of each scenario that can run on any machine.
fn anywhere() -> impl Iterator<Item = Vec<Case>> {
    let families = [
        imds::ALL,
        wiring::ALL,
        routing::ALL,
        services::ALL,
        conntrack::ALL,
        firewall::ALL,
        servers::ALL,
        healthy::ALL,
        likenesses::ALL,
        pods::ALL,
        check::ALL,
        changes::ALL,
        command_line::ALL,
        origins::ALL,
        untraced::ALL,
        recordings::ALL,
        daemon::ALL,
        kube_proxy::ALL,
        cluster::ALL,
        monitoring::ALL,
        endurance::ALL,
        privileges::ALL,
        reports::ALL,
        policies::ALL,
        vpc_cni::ALL,
        blindness::ALL,
        cni_plugins::ALL,
        real_programs::ALL,
        oracle::ALL,
        targets::ALL,
        resolvers::ALL,
        two_nodes::ALL,
        workstation::ALL,
        kubeconfigs::ALL,
        ranges::ALL,
        trust::ALL,
        bad_days::ALL,
        outcomes::ALL,
        guide::ALL,
        dataplanes::ALL,
        network_policies::ALL,
        meshes::ALL,
        slow::ALL,
        inbound::ALL,
        ec2::ALL,
    ];
    families.concat().into_iter().enumerate().map(|(index, scenario)| variants(index, scenario))
}

pub fn cases() -> Vec<Case> {
    anywhere().flatten().collect()
}

pub fn for_guest(set: Set) -> Vec<Case> {
    if matches!(set, Set::Kubelet) {
        return variants(0, kubelet::ONLY);
    }
    let chosen = anywhere().flat_map(|variants| match (set, variants[0].scenario.reach) {
        (_, Reach::Alone | Reach::ThisMachine) => Vec::new(),
        (Set::All, _) => variants,
        (_, Reach::EveryKernel)
        | (Set::Deadlock, Reach::KernelThatDeadlocks)
        | (Set::Oldest | Set::EveryCause, Reach::OldestKernel)
        | (Set::EveryCause, Reach::RecordedOnOldestKernel) => {
            variants.into_iter().filter(|case| case.is_sample).collect()
        }
        _ => Vec::new(),
    });
    if matches!(set, Set::Hooks | Set::Deadlock) {
        return chosen.collect();
    }
    let debian_11 = Path::new(guests::DEBIAN_11_ROOT).exists().then_some(guests::DEBIAN_11);
    let newest = if matches!(set, Set::Machine) { dataplanes::NEWEST_KERNEL } else { &[] };
    let own = guests::ALL
        .iter()
        .chain(newest)
        .copied()
        .chain(debian_11)
        .chain([guests::LAST])
        .flat_map(|scenario| variants(0, scenario));
    variants(0, guests::FIRST).into_iter().chain(chosen).chain(own).collect()
}
