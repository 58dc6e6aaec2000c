//! Where an instance's hop limit comes from, and where to change it for good.

use probe_vpc::TemplateVersion;

const SETTING: &str = "MetadataOptions.HttpPutResponseHopLimit";

sentences! {
    template_sets(version: &TemplateVersion, limit: u8) =>
        "the instance was launched from {}, which sets {SETTING} to {limit}", title(version);
    template_sets_none(version: &TemplateVersion) =>
        "the instance was launched from {}, which sets no hop limit", title(version);
    limit_differs(version: &TemplateVersion, theirs: u8, own: u8) =>
        "the instance was launched from {}, which sets a hop limit of {theirs}: it was {} to {own} at the launch or since",
        title(version), if own < theirs { "lowered" } else { "raised" };
    latest_sets(latest: &TemplateVersion) =>
        "its latest version is {}, which sets {}",
        latest.version_number, latest.hop_limit().map_or("none".to_owned(), |limit| limit.to_string());
    no_template(instance: &str) => "no tag of {instance} names a launch template";
    limit_is_now(instance: &str, limit: u8) => "the hop limit of {instance} is now {limit}";

    // Advice
    hop_limit_choice(lasting_fix: &crate::words::Sentence) =>
        "A low limit is often deliberate: raising it exposes the node's role to every pod. Either give the pod its own \
         role with IRSA or EKS Pod Identity, or raise the limit. {lasting_fix}";
    see_the_origin() => "New nodes take it from their launch template.";
    find_who_lowered_it() =>
        "The template is not at fault, so find what lowered it, which may do so again: CloudTrail shows who called \
         ModifyInstanceMetadataOptions or RunInstances.";
    raise_in_node_class(class: Option<&str>, needed: u8) =>
        "Karpenter writes this node's template. Set spec.metadataOptions.httpPutResponseHopLimit to {needed} in {}. \
         Karpenter then replaces that class's nodes.",
        class.map_or("its EC2NodeClass".to_owned(), |class| format!("the EC2NodeClass {class}"));
    raise_in_node_group(group: Option<&str>, needed: u8) =>
        "Do not edit the template that EKS generates for {}. Set {SETTING} to {needed} in a new version of the group's \
         own template, and update the group to that, which replaces its nodes. A group that was made without a \
         template of its own must be made anew with one.",
        group.map_or("this managed node group".to_owned(), |group| format!("the managed node group {group}"));
    raise_in_instance_group(needed: u8) =>
        "kops writes this node's template. Set instanceMetadata.httpPutResponseHopLimit to {needed} in its instance \
         group, and update the cluster.";
    raise_in_template(needed: u8) =>
        "Give the launch template a version with {SETTING} at {needed}, wherever it is managed, and have new instances \
         launched from that.";
    use_latest_version(latest: &TemplateVersion) =>
        "Version {} of the template has a limit that is high enough. Have new instances launched from that.",
        latest.version_number;
    raise_at_launch(needed: u8) => "Have whatever launches such instances set {SETTING} to {needed}.";
}

fn title(version: &TemplateVersion) -> String {
    format!(
        "version {} of {} ({})",
        version.version_number, version.launch_template_id, version.launch_template_name
    )
}
