//! Runs the user's own `aws`, so that profiles, SSO and roles work as they do for them.

use std::{io::ErrorKind, os::unix::process::ExitStatusExt, process::Stdio, sync::LazyLock, time::Duration};

use nix::sys::signal::Signal::SIGINT;
use probe_vpc::{Call, Output};
use regex::Regex;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    time::timeout,
};

/// Enough to type a one-time password, or to page through a large VPC.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const MAX_OUTPUT_BYTES: u64 = 256 << 20;
const MAX_ERROR_BYTES: u64 = 1 << 20;
const MAX_REASON_CHARS: usize = 240;
/// What `aws` exits with after Ctrl-C.
const INTERRUPTED: i32 = 130;

/// Why a call gave nothing.
#[derive(Debug, PartialEq)]
pub struct Failure {
    /// Calls that fail for one reason share it, so that it is said once.
    pub kind: String,
    pub reason: String,
}

impl Failure {
    fn new(reason: impl ToString) -> Self {
        let reason: String = reason.to_string().chars().take(MAX_REASON_CHARS).collect();
        Self { kind: reason.clone(), reason }
    }

    fn from_stderr(stderr: &str) -> Option<Self> {
        static REFUSAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
            Regex::new(r"An error occurred \(([^)]+)\) when calling the \w+ operation(?: \([^)]*\))?: (.*)")
                .ok()
        });
        let Some(found) = REFUSAL.as_ref()?.captures(stderr) else {
            return stderr.lines().map(str::trim).rfind(|line| !line.is_empty()).map(Self::new);
        };
        Some(Self { kind: found[1].to_owned(), ..Self::new(format!("{}: {}", &found[1], &found[2])) })
    }
}

/// A recording may hold any text, and `aws` gives a meaning to `file://`, commas and a leading dash. A region even
/// becomes part of a host name.
fn word(value: &str) -> Result<&str, Failure> {
    let is_plain = value.starts_with(|c: char| c.is_ascii_lowercase())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    is_plain.then_some(value).ok_or_else(|| Failure::new(format!("{value:?} is no id or region")))
}

/// `calls` is one call, or several for instances.
fn arguments(region: Option<&str>, calls: &[Call]) -> Result<Vec<String>, Failure> {
    let ids = calls.iter().map(|call| word(call.id())).collect::<Result<Vec<_>, _>>()?.join(",");
    // Unlike a list of ids, a filter does not fail the whole call for one instance that is gone.
    let selection = match &calls[0] {
        Call::Instance(_) => format!("--filters Name=instance-id,Values={ids}"),
        Call::Interfaces(_) => format!("--filters Name=vpc-id,Values={ids} --page-size 1000"),
        Call::NatGateways(_) => format!("--filter Name=vpc-id,Values={ids}"),
        Call::PrefixList(_) => format!("--prefix-list-id {ids}"),
        Call::Template(_, None) => format!("--launch-template-id {ids} --versions $Latest"),
        Call::Template(_, Some(version)) => format!("--launch-template-id {ids} --versions {version}"),
        _ => format!("--filters Name=vpc-id,Values={ids}"),
    };
    let region =
        region.map(word).transpose()?.map(|region| format!(" --region {region}")).unwrap_or_default();
    Ok(format!("ec2 {} {selection}{region} --output json", calls[0].verb())
        .split(' ')
        .map(str::to_owned)
        .collect())
}

pub async fn make(region: Option<&str>, calls: &[Call]) -> Result<Output, Failure> {
    let arguments = arguments(region, calls)?;
    let attempts = async {
        // The Ctrl-C that ends a trace reaches `aws` too, and its findings still want their answer.
        match run(&arguments).await? {
            Some(json) => Ok(json),
            None => run(&arguments).await?.ok_or_else(|| Failure::new("it was interrupted")),
        }
    };
    let late = |_| Failure::new(format!("it gave no answer in {} s", TIME_LIMIT.as_secs()));
    let json = timeout(TIME_LIMIT, attempts).await.map_err(late)??;
    Output::parse(&calls[0], &json).map_err(|error| Failure {
        kind: "output".to_owned(),
        ..Failure::new(format!("its output does not parse: {error}"))
    })
}

/// `None` if it was interrupted.
async fn run(arguments: &[String]) -> Result<Option<Vec<u8>>, Failure> {
    let mut command = Command::new("aws");
    command.args(arguments).envs([("AWS_PAGER", ""), ("AWS_CLI_AUTO_PROMPT", "off")]).kill_on_drop(true);
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| match error.kind() {
        ErrorKind::NotFound => Failure::new("there is no `aws` command on PATH"),
        _ => Failure::new(error),
    })?;
    let (stdout, stderr) = tokio::try_join!(
        read(child.stdout.take(), MAX_OUTPUT_BYTES),
        read(child.stderr.take(), MAX_ERROR_BYTES)
    )?;
    let status = child.wait().await.map_err(Failure::new)?;
    if status.success() {
        Ok(Some(stdout))
    } else if status.code() == Some(INTERRUPTED) || status.signal() == Some(SIGINT as i32) {
        Ok(None)
    } else {
        Err(Failure::from_stderr(&String::from_utf8_lossy(&stderr)).unwrap_or_else(|| Failure::new(status)))
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(limit + 1).read_to_end(&mut bytes).await.map_err(Failure::new)?;
    }
    (bytes.len() as u64 <= limit)
        .then_some(bytes)
        .ok_or_else(|| Failure::new(format!("it printed more than {} MiB", limit >> 20)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_of_a_recording_can_become_a_flag_a_file_or_a_host() {
        for bad in ["--profile", "file:///etc/shadow", "i-1,i-2", "i-1 --debug", "example.com#", "i-*", ""] {
            assert!(arguments(None, &[Call::Instance(bad.to_owned())]).is_err(), "{bad}");
            assert!(arguments(Some(bad), &[Call::Instance("i-1".to_owned())]).is_err(), "{bad}");
        }
    }

    #[test]
    fn calls_that_are_throttled_share_one_reason() {
        let throttled = |operation| {
            Failure::from_stderr(&format!(
                "\nAn error occurred (RequestLimitExceeded) when calling the {operation} operation (reached max retries: 2): \
                 Request limit exceeded.\n"
            ))
        };
        assert_eq!(throttled("DescribeSubnets"), throttled("DescribeVpcs"));
        assert_eq!(
            throttled("DescribeVpcs").unwrap().reason,
            "RequestLimitExceeded: Request limit exceeded."
        );
    }
}
