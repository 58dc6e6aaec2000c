//! Where an instance has its hop limit from, and how to raise it for the instances that follow.

use std::sync::Arc;

use probe_model::{
    diagnosis::{Attribution, Confidence, Diagnosis},
    ec2::{Lead, VpcTrail},
    node::{NodeInfo, Provisioner},
    step::{Step, placeholder},
    text::stable_hash,
    words::{Origin, Sentence, fault::ImdsHopLimit, say},
};
use probe_vpc::{Answers, Call, Instance, TemplateVersion, Unread, Walk};

use super::{Wanted, aws};

/// Who writes the instance's template.
enum Owner<'a> {
    Karpenter(Option<&'a str>),
    NodeGroup(Option<&'a str>),
    Kops,
    User,
}

impl<'a> Owner<'a> {
    fn of(instance: &'a Instance, provisioner: Option<Provisioner>) -> Self {
        let (class, group) =
            (instance.tag("karpenter.k8s.aws/ec2nodeclass"), instance.tag("eks:nodegroup-name"));
        let has = |tag, own| instance.tag(tag).is_some() || provisioner == Some(own);
        if class.is_some() || has("karpenter.sh/nodepool", Provisioner::Karpenter) {
            Self::Karpenter(class)
        } else if has("eks:nodegroup-name", Provisioner::ManagedNodeGroup) {
            Self::NodeGroup(group)
        } else if has("kops.k8s.io/instancegroup", Provisioner::Kops) {
            Self::Kops
        } else {
            Self::User
        }
    }

    /// `None` where the user edits the template.
    fn advice(&self, needed: u8) -> Option<Sentence> {
        match *self {
            Self::Karpenter(class) => Some(say::raise_in_node_class(class, needed)),
            Self::NodeGroup(group) => Some(say::raise_in_node_group(group, needed)),
            Self::Kops => Some(say::raise_in_instance_group(needed)),
            Self::User => None,
        }
    }
}

fn with_unread(diagnosis: Diagnosis, unread: Unread) -> Diagnosis {
    let walk = Walk { unread: vec![unread], ..Walk::default() };
    Diagnosis { vpc: Some(Arc::new(VpcTrail { walk, culprit: None })), ..diagnosis }
}

pub fn revise(
    alone: &Diagnosis,
    fault: &ImdsHopLimit,
    lead: &Lead,
    id: &str,
    answers: &Answers,
) -> Result<Diagnosis, Wanted> {
    let (mut wanted, call) = (Wanted::new(), Call::Instance(id.to_owned()));
    let diagnosis = match answers.get(&call, &mut wanted).map(|output| output.instance(id)) {
        None => with_unread(alone.clone(), Unread::Call(call)),
        Some(None) => with_unread(alone.clone(), Unread::Instance(id.to_owned())),
        Some(Some(instance))
            if instance.is_of_auto_mode() || lead.instance.provisioner == Some(Provisioner::AutoMode) =>
        {
            Diagnosis { steps: Vec::new(), ..alone.clone() }.advise(say::hop_limit_is_fixed())
        }
        Some(Some(instance)) => {
            let launch =
                Launch { fault, lead, instance, owner: Owner::of(instance, lead.instance.provisioner) };
            launch.explain(alone.clone(), |call| answers.get(call, &mut wanted)?.template_version())
        }
    };
    if wanted.is_empty() { Ok(diagnosis) } else { Err(wanted) }
}

struct Launch<'a> {
    fault: &'a ImdsHopLimit,
    lead: &'a Lead,
    instance: &'a Instance,
    owner: Owner<'a>,
}

impl<'a> Launch<'a> {
    fn explain(
        &self,
        mut diagnosis: Diagnosis,
        mut read: impl FnMut(&Call) -> Option<&'a TemplateVersion>,
    ) -> Diagnosis {
        let (id, own, needed) =
            (&self.instance.instance_id, self.fault.arrived_ttl, self.fault.needed_hop_limit);
        let today = self.instance.metadata_options.http_put_response_hop_limit.filter(|today| *today != own);
        if let Some(today) = today {
            // The step would now lower it, or its undo would not restore it.
            diagnosis.steps.clear();
            diagnosis = diagnosis.closing_proofs([say::limit_is_now(id, today)]);
        }
        let advise = |diagnosis: Diagnosis, usual| {
            diagnosis.advise(say::hop_limit_choice(&self.owner.advice(needed).unwrap_or(usual)))
        };
        let Some((template, number)) = self.instance.template() else {
            return advise(diagnosis.closing_proofs([say::no_template(id)]), say::raise_at_launch(needed));
        };
        let call = |version| Call::Template(template.to_owned(), version);
        let latest = matches!(self.owner, Owner::User).then(|| read(&call(None))).flatten();
        // Karpenter deletes its templates soon after a launch.
        let Some(version) = read(&call(Some(number))) else {
            return advise(
                with_unread(diagnosis, Unread::Call(call(Some(number)))),
                say::raise_in_template(needed),
            );
        };
        match version.hop_limit() {
            None => advise(
                diagnosis.closing_proofs([say::template_sets_none(version)]),
                say::raise_in_template(needed),
            ),
            Some(theirs) if theirs != own => {
                let diagnosis = diagnosis.closing_proofs([say::limit_differs(version, theirs, own)]);
                if theirs < needed {
                    return advise(diagnosis, say::raise_in_template(needed));
                }
                diagnosis.advise(say::hop_limit_choice(&say::find_who_lowered_it()))
            }
            Some(_) => {
                let extra_hop =
                    diagnosis.origin.replace(self.origin(version, latest)).map(|origin| origin.evidence);
                diagnosis
                    .closing_proofs(extra_hop.into_iter().flatten())
                    .advise(say::hop_limit_choice(&say::see_the_origin()))
            }
        }
    }

    fn origin(&self, version: &TemplateVersion, latest: Option<&TemplateVersion>) -> Attribution {
        let needed = self.fault.needed_hop_limit;
        let newer = latest.filter(|latest| latest.version_number != version.version_number);
        let will_do = newer.filter(|newer| newer.hop_limit().is_some_and(|limit| limit >= needed));
        let step = match self.owner {
            Owner::NodeGroup(group) => {
                group.zip(self.instance.tag("eks:cluster-name")).map(|(group, cluster)| {
                    let words = [
                        "--cluster-name",
                        cluster,
                        "--nodegroup-name",
                        group,
                        "--query",
                        "nodegroup.launchTemplate",
                    ];
                    Step::on_workstation(aws(self.lead, "eks describe-nodegroup", &words))
                })
            }
            _ => latest.filter(|_| will_do.is_none()).map(|latest| self.new_version(latest)),
        };
        let advice = self.owner.advice(needed).or(will_do.map(say::use_latest_version));
        Attribution {
            origin: Origin::LaunchTemplate,
            confidence: Confidence::Inferred,
            distro: NodeInfo::UNKNOWN_DISTRO.to_owned(),
            evidence: [say::template_sets(version, self.fault.arrived_ttl)]
                .into_iter()
                .chain(newer.map(say::latest_sets))
                .collect(),
            advice: advice.or(Some(say::raise_in_template(needed))),
            steps: Vec::from_iter(step),
        }
    }

    /// It starts from the latest version, since a group that follows `$Latest` would otherwise lose later changes.
    /// The token makes a second run find the first one's version.
    fn new_version(&self, latest: &TemplateVersion) -> Step {
        let (id, source) = (latest.launch_template_id.as_str(), latest.version_number.to_string());
        let data = latest.data_with_hop_limit(self.fault.needed_hop_limit);
        let token = format!("probe-{:016x}", stable_hash(&format!("{id} {source} {data}")));
        let words = [
            "--launch-template-id",
            id,
            "--source-version",
            &source,
            "--client-token",
            &token,
            "--launch-template-data",
            &data,
        ];
        let delete = aws(
            self.lead,
            "ec2 delete-launch-template-versions",
            &["--launch-template-id", id, "--versions"],
        );
        Step::on_workstation(aws(self.lead, "ec2 create-launch-template-version", &words))
            .undone_by(format!("{delete} {}", placeholder("new-version")))
            .lasting()
    }
}
