//! `probe replay`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Found, flags::AwsFlag};
use crate::{
    fleet::{self, Member},
    recording::Source,
    report::Format,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Made with --record; it may be gzipped. `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Results go to stdout, and logs to stderr
    #[arg(short, long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
    /// Print every connection of one recording, with its path, TTLs and NAT
    #[arg(short, long, env = "PROBE_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    verbose: bool,
    /// Also write the failing flows as pcapng, with headers that are rebuilt from the recording
    #[arg(long, env = "PROBE_PCAP", value_name = "FILE")]
    pcap: Option<PathBuf>,
    #[command(flatten)]
    aws: AwsFlag,
}

pub async fn run(Arguments { files, output, verbose, pcap, aws }: Arguments) -> Result<Found> {
    let is_input = |pcap: &PathBuf| {
        files.iter().any(|file| file.canonicalize().is_ok_and(|file| pcap.canonicalize().ok() == Some(file)))
    };
    ensure!(
        !pcap.as_ref().is_some_and(is_input),
        "--pcap would overwrite a recording; it takes the file to write"
    );
    let member = |file| Ok(Member { label: None, recording: Ok(Source::new(file)?) });
    let members = files.into_iter().map(member).collect::<Result<_>>()?;
    fleet::show(
        members,
        &fleet::Options { format: output, verbose, pcap, asks_aws: aws.aws, ..Default::default() },
    )
    .await
}
