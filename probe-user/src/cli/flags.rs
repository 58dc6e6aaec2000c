//! The flags that the live commands share.

use std::{path::PathBuf, time::Duration};

use probe_model::expectation::{Expectation, pod_glob};

use super::targets::TargetFlags;
use crate::{
    plan::{Plan, Targets},
    report::Format,
};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub targets: TargetFlags,
    /// Results go to stdout, and logs to stderr
    #[arg(short, long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    pub output: Format,
    /// Only this pod; globs are allowed
    #[arg(long, env = "PROBE_POD", value_name = "NAMESPACE/NAME", value_parser = pod)]
    pub pod: Option<String>,
    /// Silence that counts as a failure [default: 1s]
    #[arg(long, env = "PROBE_TIMEOUT", value_name = "DURATION", value_parser = timeout)]
    pub timeout: Option<Duration>,
    /// Explain each request that works, but takes at least this long
    #[arg(long, env = "PROBE_SLOW", value_name = "DURATION", value_parser = slow)]
    pub slow: Option<Duration>,
    /// What is blocked on purpose: it is shown as expected, and does not make the exit status 1
    #[arg(long, env = "PROBE_EXPECT", value_name = "CAUSE[:TARGET[:POD]]", value_delimiter = ',')]
    pub expect: Vec<Expectation>,
    /// This machine's Node [default: as the kubelet names it, or the host name]
    #[arg(long, env = "PROBE_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// Where the host's files are [default: /]
    #[arg(long, env = "PROBE_HOST_ROOT", value_name = "DIR")]
    pub host_root: Option<PathBuf>,
    /// Print every connection, with its path, TTLs and NAT
    #[arg(short, long, env = "PROBE_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    pub verbose: bool,
}

#[derive(clap::Args)]
pub struct RecordFlag {
    /// Keep what `replay` and `diff` need. It holds no payload, environment or secret. With `-` it goes to
    /// stdout, and the report to stderr. For several nodes, give a folder
    #[arg(long, env = "PROBE_RECORD", value_name = "FILE")]
    pub record: Option<PathBuf>,
}

/// It is no environment variable, so that nothing but the command line makes probe use credentials.
#[derive(clap::Args)]
pub struct AwsFlag {
    /// Follow what left an EC2 node through its VPC, with reading calls of your own `aws` command
    #[arg(long)]
    pub aws: bool,
}

#[derive(clap::Args, Default)]
pub struct InboundFlag {
    /// Also watch the TCP connections to this node's pods and node ports; --pod then picks the server
    #[arg(long, env = "PROBE_INBOUND", value_parser = clap::builder::FalseyValueParser::new())]
    inbound: bool,
}

impl Flags {
    pub fn plan(&self, InboundFlag { inbound }: InboundFlag) -> anyhow::Result<Plan> {
        self.targets.validate(&self.expect, inbound)?;
        Ok(Plan {
            targets: Targets { inbound, ..self.targets.targets() },
            slow: self.slow,
            pod: self.pod.clone(),
            timeout: self.timeout,
            expect: self.expect.clone(),
            node_name: self.node_name.clone(),
            host_root: self.host_root.clone(),
            verbose: self.verbose,
        })
    }
}

fn pod(text: &str) -> Result<String, String> {
    pod_glob(&format!("*{text}")).or_else(|_| pod_glob(text)).map(|_| text.to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 500ms, 30s or 5m"))?;
    if span.is_zero() || span.as_secs() > u64::from(u32::MAX) {
        Err("it must be more than zero, and less than a century".to_owned())
    } else {
        Ok(span)
    }
}

fn between(text: &str, least_ms: u64, most_seconds: u64) -> Result<Duration, String> {
    let (span, allowed) =
        (duration(text)?, Duration::from_millis(least_ms)..=Duration::from_secs(most_seconds));
    allowed
        .contains(&span)
        .then_some(span)
        .ok_or_else(|| format!("it must be between {least_ms}ms and {most_seconds}s"))
}

fn timeout(text: &str) -> Result<Duration, String> {
    between(text, 50, 60)
}

fn slow(text: &str) -> Result<Duration, String> {
    between(text, 1, 300)
}
