//! An instance, and the launch template that it came from.

use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Reservation {
    pub instances: Vec<Instance>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Instance {
    pub instance_id: String,
    pub vpc_id: Option<String>,
    #[serde(default)]
    pub metadata_options: MetadataOptions,
    #[serde(default)]
    tags: Vec<Tag>,
    #[serde(default)]
    operator: Operator,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Operator {
    principal: Option<String>,
}

/// It serializes to what a launch template takes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MetadataOptions {
    pub http_put_response_hop_limit: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http_tokens: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http_endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http_protocol_ipv6: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_metadata_tags: Option<String>,
}

impl Instance {
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.iter().find(|tag| tag.key == key).map(|tag| tag.value.as_str())
    }

    /// The template's id and version.
    pub fn template(&self) -> Option<(&str, u64)> {
        self.tag("aws:ec2launchtemplate:id").zip(self.tag("aws:ec2launchtemplate:version")?.parse().ok())
    }

    pub fn is_of_auto_mode(&self) -> bool {
        self.operator.principal.as_deref() == Some("eks.amazonaws.com")
            || self.tag("eks:kubernetes-node-pool-name").is_some()
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct TemplateVersion {
    pub launch_template_id: String,
    pub launch_template_name: String,
    pub version_number: u64,
    launch_template_data: TemplateData,
}

/// Its user data may hold secrets, and is not kept.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TemplateData {
    #[serde(default)]
    metadata_options: MetadataOptions,
}

impl TemplateVersion {
    pub fn hop_limit(&self) -> Option<u8> {
        self.launch_template_data.metadata_options.http_put_response_hop_limit
    }

    /// The JSON for a new version. It repeats the other options, so that tokens stay required where they were.
    pub fn data_with_hop_limit(&self, limit: u8) -> String {
        let options = MetadataOptions {
            http_put_response_hop_limit: Some(limit),
            ..self.launch_template_data.metadata_options.clone()
        };
        serde_json::json!({ "MetadataOptions": options }).to_string()
    }
}
