//! The scenarios. Each reads as set-up, fault, request, expected finding, fix, and a request that works.

mod check;
mod command_line;
mod conntrack;
mod firewall;
mod healthy;
mod imds;
mod likenesses;
mod pods;
mod routing;
mod servers;
mod services;
mod wiring;

use anyhow::Result;

use crate::{
    lab::{Lab, Variant, Wiring, rules::Backend},
    seal::Sealed,
};

const EVERYWHERE: &[Wiring] = &[Wiring::Routed, Wiring::Bridged, Wiring::Nested, Wiring::Host];
const PODS: &[Wiring] = &[Wiring::Routed, Wiring::Bridged, Wiring::Nested];
const ROUTED: &[Wiring] = &[Wiring::Routed];
const BRIDGED: &[Wiring] = &[Wiring::Bridged];
const BACKENDS: [Backend; 3] = [Backend::IptablesNft, Backend::Nftables, Backend::IptablesLegacy];

#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    tell: fn(&mut Lab) -> Result<()>,
    wirings: &'static [Wiring],
    ipv4_only: bool,
    /// It runs in one variant, since it is about something that no variant changes.
    once: bool,
}

impl Scenario {
    const fn ipv4_only(self) -> Self {
        Self { ipv4_only: true, ..self }
    }

    const fn once(self) -> Self {
        Self { once: true, ipv4_only: true, ..self }
    }
}

macro_rules! scenario {
    ($tell:ident, $wirings:expr) => {
        super::Scenario {
            name: stringify!($tell),
            tell: $tell,
            wirings: $wirings,
            ipv4_only: false,
            once: false,
        }
    };
}
use scenario;

/// A scenario in one variant.
pub struct Case {
    pub name: String,
    scenario: Scenario,
    variant: Variant,
}

impl Case {
    pub fn run(&self, sealed: Sealed) -> Result<()> {
        (self.scenario.tell)(&mut Lab::healthy(sealed, self.variant)?)
    }
}

/// Pairwise: each scenario meets each of its wirings, both families and all backends, and the starting
/// point turns from one scenario to the next, so that those meet each other too.
pub fn cases() -> Vec<Case> {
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
        command_line::ALL,
    ];
    let mut cases = Vec::new();
    for (index, scenario) in families.concat().into_iter().enumerate() {
        for turn in 0..if scenario.once { 1 } else { scenario.wirings.len().max(BACKENDS.len()) } {
            let variant = Variant {
                wiring: scenario.wirings[turn % scenario.wirings.len()],
                ipv6: !scenario.ipv4_only && (index + turn) % 2 == 1,
                backend: BACKENDS[if scenario.once { 0 } else { (index + turn) % BACKENDS.len() }],
            };
            let name = format!(
                "{}::{:?}_ipv{}_{:?}",
                scenario.name,
                variant.wiring,
                if variant.ipv6 { 6 } else { 4 },
                variant.backend
            );
            cases.push(Case { name: name.to_lowercase(), scenario, variant });
        }
    }
    cases
}
