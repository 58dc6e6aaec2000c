//! The answer of `probe policy`. Of several judgements, the first is shown.

use probe_model::{
    network::Direction,
    text::{counted, listed, printable},
    words::{Sentence, say},
};
use probe_policy::{Judgement, Side};
use serde_json::json;

use super::{
    json::line,
    layout::{Style, paragraph},
    text::{label, section},
};

fn sides(judgement: &Judgement) -> [(Direction, &Side); 2] {
    [(Direction::Egress, &judgement.egress), (Direction::Ingress, &judgement.ingress)]
}

fn denied(judgements: &[Judgement]) -> usize {
    judgements.iter().filter(|judgement| !judgement.allows()).count()
}

pub fn json(judgements: &[Judgement], unevaluated: &[String]) -> String {
    let shown = &judgements[0];
    let mut fields = json!({
        "allowed": shown.allows(),
        "from": shown.from,
        "to": shown.to,
        "port": shown.port,
        "protocol": shown.protocol,
        "backends": judgements.len(),
        "backends_denied": denied(judgements),
        "unevaluated": unevaluated,
    });
    for (direction, side) in sides(shown) {
        fields[direction.id()] = json!({ "isolated_by": side.isolated_by, "allowed_by": side.allowed_by });
    }
    fields["evidence"] =
        json!(sides(shown).map(|(direction, _)| say::policies_say(shown, direction)).concat());
    fields["fix"] = json!(advice(shown));
    line("policy", &fields)
}

fn advice(judgement: &Judgement) -> Vec<String> {
    let denying = sides(judgement).into_iter().filter(|(_, side)| !side.allows());
    denying.map(|(direction, _)| say::admit(judgement, direction).to_string()).collect()
}

pub fn text(judgements: &[Judgement], unevaluated: &[String], style: Style) -> String {
    let shown @ Judgement { from, to, port, protocol, .. } = &judgements[0];
    let verdict = if shown.allows() { style.good("ALLOWED") } else { style.bad("DENIED") };
    let mut text = format!("{verdict}  {}\n", printable(&format!("{from} -> {to}, {protocol} port {port}")));
    for (direction, _) in sides(shown) {
        let lines: Vec<String> =
            say::policies_say(shown, direction).iter().map(Sentence::to_string).collect();
        text += &section(direction.id(), &lines, paragraph);
    }
    let is_by_block = sides(shown).iter().any(|(_, side)| side.is_pod_by_block);
    let notes = [
        (judgements.len() > 1).then(|| {
            format!("It is denied for {} of {}.", denied(judgements), counted(judgements.len(), "backend"))
        }),
        is_by_block
            .then(|| "Only an ipBlock allows it, and some dataplanes match no pod against those.".to_owned()),
        (!unevaluated.is_empty()).then(|| {
            format!("The manifests also have {}, which probe does not evaluate.", listed(unevaluated))
        }),
    ];
    text += &section("fix", &advice(shown), paragraph);
    text + &notes.iter().flatten().map(|note| paragraph(&label("note"), note)).collect::<String>()
}
