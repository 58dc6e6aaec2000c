//! Tells a NetworkPolicy's own drop from the others of its engine, and names the policy.

use probe_model::{
    diagnosis::{Diagnosis, Enforcement},
    event::Packet,
    lookup::PodsAt,
    network::Direction,
    step::Step,
    text::shell_word,
    words::{Origin, say},
};
use probe_netfilter::chains::Action;

use super::Suspect;
use crate::{
    explain::{
        Diagnoser,
        policies::{PolicyClaim, Word},
    },
    facts::Pending,
};

/// Calico's chains for policies and for groups of them. In nftables mode their names have a prefix.
const CALICO_EGRESS: [&str; 2] = ["cali-po-", "cali-go-"];
const CALICO_INGRESS: [&str; 2] = ["cali-pi-", "cali-gi-"];
/// Engines whose drops, in chains with these names, are all by policy.
const OTHER_ENGINES: [&str; 3] = ["WEAVE-NPC", "AZURE-NPM", "ANTREA-POL"];

pub struct Policy {
    /// `NAMESPACE/NAME` of those that select the pod, or a bare name for one of the whole cluster.
    names: Vec<String>,
    /// `None` where the engine decides out of sight.
    direction: Option<Direction>,
    /// That of the pod whose policy it is.
    namespace: Option<String>,
    word: Word,
}

/// From a comment such as `Policy shop/knp.default.dns-only egress`.
fn calico_name(comment: &str) -> Option<String> {
    let words: Vec<&str> = comment.split([' ', ';']).collect();
    let named = words
        .windows(3)
        .find(|three| three[0].ends_with("Policy") && matches!(three[2], "ingress" | "egress"))?;
    Some(named[1].replacen("knp.default.", "", 1))
}

impl Diagnoser<'_> {
    pub(super) fn policy_of(&self, Suspect { walk, ending }: Suspect) -> Result<Option<Policy>, Pending> {
        let Some(rule) = &ending.rule else { return Ok(None) };
        let is_in = |prefixes: &[&str]| prefixes.iter().any(|prefix| rule.chain.contains(prefix));
        let for_want_of_a_policy = |prefix| is_in(&[prefix]) && ending.comment().contains("polic");
        let is_kube_router = rule.chain.starts_with("KUBE-POD-FW-") && ending.action == Action::Reject;
        let direction = if is_in(&CALICO_EGRESS) || for_want_of_a_policy("cali-fw-") {
            Some(Direction::Egress)
        } else if is_in(&CALICO_INGRESS) || for_want_of_a_policy("cali-tw-") {
            Some(Direction::Ingress)
        } else if is_kube_router {
            // It enters a pod's chain by the source for egress, and by the destination for ingress.
            ending
                .entry
                .as_ref()
                .map(|jump| if jump.source.is_none() { Direction::Ingress } else { Direction::Egress })
        } else if is_in(&OTHER_ENGINES) || walk.base.table.ends_with("network-policies") {
            None
        } else {
            return Ok(None);
        };
        // A reply that conntrack does not know is put to the policies like a request from the server.
        let servers_side = if self.dropped().is_some_and(|at| at.packet.reply) {
            Direction::Egress
        } else {
            Direction::Ingress
        };
        let pod = match direction {
            Some(side) if side == servers_side => {
                let address = self.history.endpoint().ip();
                self.try_ask(PodsAt { address })?.and_then(|pods| pods.first()?.pod.as_deref())
            }
            _ => self.history.pod.as_deref(),
        };
        let in_comment =
            ending.comment().split_once("namespace: ").and_then(|(_, rest)| rest.split([' ', ';']).next());
        let namespace = in_comment.or_else(|| Some(pod?.split_once('/')?.0));
        let kube_router_name = |comment: &str| {
            let name = comment.split_once("run through nw policy ")?.1.split([' ', ';']).next()?;
            Some(namespace.map_or(name.to_owned(), |namespace| format!("{namespace}/{name}")))
        };
        let comments = ending.trail.iter().map(String::as_str).chain([ending.comment()]);
        let mut names: Vec<String> = comments
            .filter_map(|comment| calico_name(comment).or_else(|| kube_router_name(comment)))
            .collect();
        names.dedup();
        // NetworkPolicies only allow, so a drop in a policy's own chain is by one of Calico's kinds.
        let word =
            if is_in(&CALICO_EGRESS) || is_in(&CALICO_INGRESS) { Word::ExplicitDeny } else { Word::Policy };
        Ok(Some(Policy { names, direction, namespace: namespace.map(str::to_owned), word }))
    }

    pub(super) fn blame_policy(
        &self,
        diagnosis: Diagnosis,
        policy: &Policy,
        suspect: Suspect,
        dropped: &Packet,
    ) -> Result<Diagnosis, Pending> {
        let mut origin = self.claim(Origin::NetworkPolicy, suspect.describe());
        let (direction, network_policy) = (policy.direction, policy.names.first().cloned());
        origin
            .evidence
            .extend(network_policy.as_ref().map(|_| say::put_to_policies(dropped, direction, &policy.names)));
        let enforcement = Enforcement { direction, network_policy, ..Enforcement::default() };
        let scope = policy.namespace.as_deref().filter(|_| direction.is_some());
        let named = policy.names.first().and_then(|name| Some(name.split_once('/')?.0));
        let scope = named
            .or(scope)
            .map_or("-A".to_owned(), |namespace| format!("--namespace={}", shell_word(namespace)));
        let step = Step::on_workstation(format!("kubectl get networkpolicy {scope} -o yaml"));
        let diagnosis = diagnosis.advise(say::blocked_by_policy(dropped, direction)).deliberate();
        let claim = PolicyClaim { side: direction, word: policy.word, consulted: &policy.names };
        self.with_policies(Diagnosis { origin: Some(origin.steps([step])), enforcement, ..diagnosis }, claim)
    }
}

#[cfg(test)]
mod tests {
    use super::calico_name;

    #[test]
    fn calicos_comments_give_the_name_that_kubectl_knows() {
        for (comment, name) in [
            ("cali:x1; Policy shop/knp.default.dns-only egress", Some("shop/dns-only")),
            ("cali:x1; KubernetesNetworkPolicy shop/web ingress", Some("shop/web")),
            ("Policy default.no-metadata egress; cali:x1", Some("default.no-metadata")),
            ("cali:x1; Drop if no policies passed packet", None),
        ] {
            assert_eq!(calico_name(comment).as_deref(), name);
        }
    }
}
