//! Mutations of IPsec policies that select by more than addresses.

use super::{Change, Stage, mutations};

mutations!(
    an_ipsec_policy_blocks_one_port,
    an_ipsec_policy_blocks_a_mark,
    ipsec_is_demanded_of_what_is_forwarded,
    ipsec_forwards_nothing_by_default,
);

fn an_ipsec_policy_blocks_one_port(stage: &mut Stage) -> Option<Change> {
    let (to, protocol) = (stage.asked, stage.protocol());
    let script = format!(
        "ip xfrm policy add dst {0} proto {protocol} dport 4711 dir out priority 1
        ip xfrm policy add dst {0} proto {protocol} dport {1} dir out priority 2 action block",
        to.ip(),
        to.port()
    );
    Change::script(stage.client(), script, &["ipsec"])
}

fn an_ipsec_policy_blocks_a_mark(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip xfrm policy add dst {0} dir out priority 1 mark 8; ip xfrm policy add dst {0} dir out priority 2 mark 9 action block
        $IPTABLES -t mangle -I PREROUTING -j MARK --set-mark 9", stage.server.ip());
    Change::script("node", script, &["ipsec", "mark 0x9"]).filter(|_| stage.has_pod() && stage.is_routed())
}

fn ipsec_is_demanded_of_what_is_forwarded(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip xfrm policy add src {} dir fwd tmpl src $GATEWAY dst $NODE proto esp mode tunnel",
        stage.server.ip()
    );
    Change::script("node", script, &["ipsec"]).filter(|_| stage.has_pod() && stage.is_routed())
}

fn ipsec_forwards_nothing_by_default(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip xfrm policy setdefault fwd block", &["ipsec"])
        .filter(|_| stage.has_pod() && stage.is_routed())
}
