//! Whose rule it is, whether somebody meant it, and the remedy through that owner's own tool.

use probe_model::{
    diagnosis::{Attribution, Diagnosis},
    host::Topic,
    lookup::HostSetting,
    opening::{Opening, Range},
    step::{Change, Step},
    text::shell_word,
    words::{Origin, Sentence, say},
};
use probe_netfilter::chains::{Action, Hook, RuleRef, Subject, Walk, plain};

use super::{MAX_CANDIDATES_SHOWN, Suspect, opening::accepting_rules};
use crate::{explain::Diagnoser, facts::Pending, history::Sighting};

/// Whether firewalld keeps in this chain what its administrator wrote: rich rules, direct rules, policies.
fn is_written_by_hand(chain: &str) -> bool {
    let is_stock =
        chain.contains("allow-host-ipv6") || chain.contains("_POLICIES") || chain.contains("_ZONES");
    !is_stock
        && (["_deny", "_pre", "_post", "_direct"].iter().any(|end| chain.ends_with(end))
            || chain.contains("_pol"))
}

impl Suspect<'_> {
    fn passed(&self, sign: impl Fn(&str) -> bool) -> bool {
        self.ending.via.iter().any(|chain| sign(chain))
    }

    /// Whether the chain's default dropped it, and the chain has such a jump.
    fn fell_past(&self, sign: impl Fn(&str) -> bool) -> bool {
        self.ending.is_default() && self.walk.jumps.iter().any(|chain| sign(chain))
    }

    fn is_firewallds(&self) -> bool {
        let sign = |chain: &str| {
            chain.ends_with("_ZONES") || chain.contains("_POLICIES") || chain.ends_with("_direct")
        };
        self.walk.base.table == "firewalld"
            || self.passed(sign)
            || self.fell_past(|chain| chain.ends_with("_ZONES"))
    }

    fn lost_its_mark(&self) -> bool {
        let is_bare = self
            .ending
            .rule
            .as_ref()
            .is_some_and(|rule| rule.chain == "KUBE-FIREWALL" && rule.drops_everything());
        is_bare && self.ending.comment().contains("marked packets")
    }

    fn is_meant(&self) -> bool {
        if !self.is_firewallds() {
            return !self.ending.is_default() || !self.ending.action.discards();
        }
        // A zone rejects by default, unless the packet was put into it for its address.
        let mut rules = self.ending.rule.iter().chain(self.ending.entry.as_deref());
        self.passed(is_written_by_hand) || rules.any(|rule| rule.source.is_some())
    }
}

impl Diagnoser<'_> {
    pub(super) fn with_remedy(
        &self,
        diagnosis: Diagnosis,
        at: &Sighting,
        subject: &Subject,
        found: &[Suspect],
        walks: &[Walk],
    ) -> Result<Diagnosis, Pending> {
        let namespace = at.namespace;
        let (first, shown) = (found[0], &found[..found.len().min(MAX_CANDIDATES_SHOWN)]);
        let mut listings: Vec<Step> = shown
            .iter()
            .filter_map(|suspect| self.list_chain(namespace, &suspect.walk.base, suspect.ending))
            .collect();
        listings.dedup();
        if namespace != self.node() {
            let advice = say::change_pods_firewall();
            return Ok(diagnosis.advise(advice).steps(listings).deliberate());
        }
        let mut owners = Vec::new();
        for suspect in found {
            owners.push(self.owner_of(*suspect, walks)?);
        }
        let is_shared = owners.iter().all(|owner| {
            owner.as_ref().map(|claim| claim.origin) == owners[0].as_ref().map(|claim| claim.origin)
        });
        let owner = owners.swap_remove(0).filter(|_| is_shared);
        let origin = owner.as_ref().map(|claim| claim.origin);
        if let (Some(Origin::NetworkPolicy), Some(policy)) = (origin, self.policy_of(first)?) {
            return self.blame_policy(diagnosis, &policy, first, &at.packet);
        }
        let diagnosis = Diagnosis { origin: owner, ..diagnosis };
        if origin == Some(Origin::IptablesVersionSkew) {
            return Ok(diagnosis.advise(say::rule_damaged()));
        }
        if found.len() == 1 && first.ending.rule.as_ref().is_some_and(RuleRef::tests_the_route_back) {
            return Ok(self.without_route_back(diagnosis, at)?.steps(listings));
        }
        let is_meant = found.iter().any(Suspect::is_meant);
        let opening = if is_meant { None } else { self.opening(&first.walk.base, subject)? };
        let opened = |suspect: &Suspect| Change::Accept {
            ending: Box::new((suspect.walk.base.clone(), suspect.ending.clone())),
            with_replies: !matches!(opening, Some(Opening::Inbound { .. } | Opening::Outbound { .. })),
        };
        let rehearsable = |(steps, advice): (Vec<Step>, Sentence)| {
            (steps.into_iter().map(|step| step.making(namespace, opened(&first))).collect(), advice)
        };
        Ok(match (origin, opening) {
            (Some(Origin::Ufw), _) => through_owner(
                diagnosis,
                is_meant,
                opening.and_then(ufw_steps).map(rehearsable),
                "ufw status numbered",
            ),
            (Some(Origin::Firewalld), _) => {
                // In the trusted zone the pods would no longer meet what was written for their present one.
                let inbound = self.walks_today(namespace, Hook::Input, self.history.endpoint())?;
                let mut entered = inbound.iter().chain([first.walk]).flat_map(|walk| &walk.entered);
                let would_escape = entered.any(|chain| is_written_by_hand(chain));
                let opening =
                    opening.filter(|opening| !(would_escape && matches!(opening, Opening::Forwarding(_))));
                let steps =
                    opening.and_then(|opening| self.firewalld_steps(opening, first.walk)).map(rehearsable);
                through_owner(diagnosis, is_meant, steps, "firewall-cmd --list-all-zones")
            }
            (_, Some(opening)) => {
                let rules = accepting_rules(opening, self.family());
                let steps = shown.iter().flat_map(|suspect| {
                    rules.iter().filter_map(|rule| {
                        self.add_last(namespace, &suspect.walk.base, suspect.ending.rule.as_ref(), rule)
                            .map(|step| step.making(namespace, opened(suspect)))
                    })
                });
                let advice = say::steps_allow(opening);
                diagnosis.advise(advice).steps(steps).deliberate()
            }
            _ if is_meant => diagnosis
                .advise(calico_advice(first).unwrap_or_else(say::singled_out))
                .steps(listings)
                .deliberate(),
            _ => diagnosis.steps(listings).deliberate(),
        })
    }

    /// Each is known by the chains that it writes.
    fn owner_of(&self, suspect: Suspect, walks: &[Walk]) -> Result<Option<Attribution>, Pending> {
        let Suspect { walk, ending } = suspect;
        let (base, claim) = (&walk.base, |origin| self.claim(origin, suspect.describe()));
        if suspect.lost_its_mark() {
            let command = |verb| {
                let (tool, comment) = (base.iptables_tool()?, shell_word(ending.comment()));
                Some(format!("{tool} {verb} KUBE-FIREWALL -m comment --comment {comment} -j DROP"))
            };
            let step = command("-D").map(|run| {
                Step { undo: command("-A"), ..Step::on_node(run) }.making(
                    self.node(),
                    Change::Accept { ending: Box::new((base.clone(), ending.clone())), with_replies: true },
                )
            });
            return Ok(Some(claim(Origin::IptablesVersionSkew).steps(step)));
        }
        if self.policy_of(suspect)?.is_some() {
            return Ok(Some(claim(Origin::NetworkPolicy)));
        }
        if suspect.is_firewallds() {
            return Ok(Some(claim(Origin::Firewalld)));
        }
        let is_ufws = |chain: &str| chain.starts_with("ufw-") || chain.starts_with("ufw6-");
        // A disabled ufw leaves its chains behind, empty.
        if (suspect.passed(is_ufws) || suspect.fell_past(is_ufws))
            && (walk.entered.iter().any(|chain| is_ufws(chain))
                || self.try_ask(HostSetting { topic: Topic::Ufw })?.is_some())
        {
            return Ok(Some(claim(Origin::Ufw)));
        }
        let accepts = |other: &&Walk| {
            let is_twin = other.base.backend != base.backend && other.base.table == base.table;
            is_twin
                && other.endings.iter().all(|ending| ending.action == Action::Accept && ending.rule.is_some())
        };
        if let Some((other, tool)) =
            walks.iter().find(accepts).and_then(|other| other.base.iptables_tool()).zip(base.iptables_tool())
        {
            let evidence = say::other_backend_accepts(&other, base, &tool);
            let listing = Step::on_node(format!("{tool} -t {} -S", base.table));
            return Ok(Some(self.claim(Origin::IptablesBackendSplit, evidence).steps([listing])));
        }
        let docker = walk.jumps.iter().find(|chain| chain.starts_with("DOCKER") && ending.rule.is_none());
        Ok(docker.map(|chain| self.claim(Origin::DockerForwardPolicy, say::docker_default(base, chain))))
    }

    /// Never by a reload, so each change is made twice: for now and for good.
    fn firewalld_steps(&self, opening: Opening, walk: &Walk) -> Option<(Vec<Step>, Sentence)> {
        let both = |zone: &str, what: &str, now: String, later: String| {
            let step = |flag: &str, value: &str| {
                let command = |verb| format!("firewall-cmd{flag}{zone} --{verb}-{what}={value}");
                Step::on_node(command("add")).undone_by(command("remove"))
            };
            vec![step("", &now), step(" --permanent", &later).lasting()]
        };
        match opening {
            Opening::Forwarding(pods) => Some((
                both(" --zone=trusted", "source", pods.for_now(), pods.for_good()),
                say::trusted_zone_allows(opening),
            )),
            Opening::Inbound { from, protocol, port } => {
                let zone = walk.entered.iter().rev().find_map(|chain| {
                    let zone = chain.trim_start_matches("filter_").strip_prefix("IN_")?;
                    plain(zone).filter(|zone| !zone.contains('_'))
                });
                let family = if self.family() == "ip" { "ipv4" } else { "ipv6" };
                let service = match port {
                    0 => "protocol value=4".to_owned(),
                    _ => format!("port port={port} protocol={protocol}"),
                };
                let rule = |range: String| {
                    format!(
                        "'rule family={family} source address={} {service} accept'",
                        range.trim_matches('\'')
                    )
                };
                let zone = zone.map(|zone| format!(" --zone={zone}")).unwrap_or_default();
                Some((
                    both(&zone, "rich-rule", rule(from.for_now()), rule(from.for_good())),
                    say::owners_steps_allow(opening),
                ))
            }
            Opening::Replies | Opening::Outbound { .. } | Opening::ToPods { .. } => None,
        }
    }
}

fn ufw_steps(opening: Opening) -> Option<(Vec<Step>, Sentence)> {
    let (prefix, rule) = match opening {
        Opening::Forwarding(pods) => ("ufw route", format!("allow from {}", pods.for_good())),
        Opening::Inbound { from, protocol, port: port @ 1.. } => {
            ("ufw", format!("allow from {} to any port {port} proto {protocol}", Range::for_good(from)))
        }
        Opening::Outbound { to, protocol, port: port @ 1.. } => {
            ("ufw", format!("allow out to {to} port {port} proto {protocol}"))
        }
        Opening::ToPods { pods, protocol, port } => {
            ("ufw route", format!("allow to {} port {port} proto {protocol}", pods.for_good()))
        }
        _ => return None,
    };
    let step =
        Step::on_node(format!("{prefix} {rule}")).undone_by(format!("{prefix} delete {rule}")).lasting();
    Some((vec![step], say::owners_steps_allow(opening)))
}

/// A rule that went around the firewall's own tool would be refused or lost, so the finding itself has no step.
fn through_owner(
    mut diagnosis: Diagnosis,
    is_meant: bool,
    remedy: Option<(Vec<Step>, Sentence)>,
    listing: &str,
) -> Diagnosis {
    let has_remedy = remedy.is_some();
    let (steps, advice) = match remedy {
        Some(remedy) => remedy,
        None if is_meant => (vec![Step::on_node(listing)], say::singled_out()),
        None => (vec![Step::on_node(listing)], say::no_safe_opening()),
    };
    diagnosis.origin = diagnosis.origin.map(|origin| match has_remedy {
        true => origin.steps(steps),
        false => origin.steps(steps).advise(say::use_firewalls_tool()),
    });
    diagnosis.advise(advice).deliberate()
}

/// Calico's drops that no policy asked for.
fn calico_advice(Suspect { ending, .. }: Suspect) -> Option<Sentence> {
    let rule = ending.rule.as_ref().filter(|rule| rule.chain.contains("cali-"))?;
    Some(if rule.chain.contains("-wl-dispatch") {
        say::calico_unknown_interface()
    } else if rule.chain.contains("wl-to-host") {
        say::calico_guards_host()
    } else if ending.comment().contains("hosts") {
        say::calico_unknown_node()
    } else {
        return None;
    })
}
