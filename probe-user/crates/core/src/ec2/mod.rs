//! Takes a diagnosis further with what EC2's API says. It is pure: the caller makes the calls that it asks for.

mod hop_limit;
mod steps;
mod vpc;

use std::collections::BTreeSet;

use probe_model::{diagnosis::Diagnosis, ec2::Lead, text::shell_word, words::Fault};
use probe_vpc::{Answers, Call};

/// The calls that are still to be made.
pub type Wanted = BTreeSet<Call>;

/// `None` if the API has nothing to add. A request that got through in the end met no lasting block.
pub fn lead(diagnosis: &Diagnosis) -> Option<&Lead> {
    let is_open = match diagnosis.fault {
        Fault::NoReply(_) | Fault::LostBetweenNodes(_) => !diagnosis.recovered,
        Fault::ImdsHopLimit(_) => true,
        _ => false,
    };
    diagnosis.ec2.as_deref().filter(|_| is_open)
}

/// `answers` are those of the lead's region.
pub fn revise(diagnosis: &Diagnosis, answers: &Answers) -> Result<Diagnosis, Wanted> {
    let Some((lead, instance)) = lead(diagnosis).and_then(|lead| Some((lead, lead.instance.id.as_deref()?)))
    else {
        return Ok(diagnosis.clone());
    };
    match &diagnosis.fault {
        Fault::ImdsHopLimit(fault) => hop_limit::revise(diagnosis, fault, lead, instance, answers),
        _ => vpc::revise(diagnosis, lead, instance, answers),
    }
}

/// Where the node does not tell its region, the calls went to the profile's, and so does a step.
fn aws(lead: &Lead, command: &str, words: &[&str]) -> String {
    let region = lead.instance.region.iter().flat_map(|region| ["--region", region]);
    let words = Vec::from_iter(region.chain(words.iter().copied()).map(shell_word));
    format!("aws {command} {}", words.join(" "))
}
