//! A command on another machine, by ssh or in a pod. Its command line is the same for every node and every run.

use std::{any::Any, pin::Pin, process::Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::{agent_link::Closed, binaries::Binaries};
use crate::cluster::{Api, Pod};

// Neither script has a single quote, a backslash or a newline, which login shells read differently.

/// Runs the script that is its `$0` as root.
const AS_ROOT: &str = r#"if [ "$(id -u)" = 0 ]; then exec sh -c "$0"; else exec sudo -n sh -c "$0"; fi"#;
/// Says its architecture, stores the binary where one may run, runs it, and removes it. Container-Optimized OS mounts
/// all the usual folders `noexec`, but a runtime's own never is.
const RECEIVE: &str = concat!(
    r#"echo; echo "probe-machine $(uname -m)"; read -r size || exit; "#,
    r#"tidy() { rm -rf "$folder"; }; folder=; trap tidy EXIT; trap exit HUP INT TERM PIPE; "#,
    r#"for base in "${TMPDIR:-/tmp}" /var/tmp "$HOME" /dev/shm /var/lib/containerd /var/lib/containers /var/lib/docker; do "#,
    r#"folder=$(mktemp -d "$base/probe.XXXXXX") && : >"$folder/probe" && chmod 700 "$folder/probe" && "#,
    r#""$folder/probe" && break; tidy; folder=; done 2>/dev/null; "#,
    r#"[ -n "$folder" ] || { echo "no folder there lets a program run" >&2; exit 2; }; "#,
    r#"head -c "$size" >"$folder/probe" && [ "$(wc -c <"$folder/probe")" -eq "$size" ] || exit; echo probe-stored; "#,
    r#""$folder/probe" agent"#,
);
/// A login script may print before ours does.
const MAX_GREETING_BYTES: u64 = 1 << 20;

pub type Reader = BufReader<Pin<Box<dyn AsyncRead>>>;

pub struct Channel {
    pub streams: Streams,
    pub errors: Reader,
    /// Why the command failed, where that does not come on stderr.
    pub status: Pin<Box<dyn Future<Output = Option<String>>>>,
}

pub struct Streams {
    pub input: Pin<Box<dyn AsyncWrite>>,
    pub output: Reader,
    /// The command ends when this is dropped.
    _process: Box<dyn Any>,
}

fn reader(source: Option<impl AsyncRead + 'static>) -> Result<Reader> {
    Ok(BufReader::new(Box::pin(source.context("the command has no output")?)))
}

impl Channel {
    pub fn by_ssh(host: &str) -> Result<Self> {
        let mut command = tokio::process::Command::new("ssh");
        command.args(["-T", "--", host, &format!("sh -c '{AS_ROOT}' '{RECEIVE}'")]).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // ssh keeps the terminal, for its prompts, but must outlive Ctrl-C or a hangup to bring the recording back.
        let ignore = |which| {
            // SAFETY: no handler is installed.
            unsafe { signal(which, SigHandler::SigIgn) }.map(drop)
        };
        // SAFETY: `signal` is safe between fork and exec.
        unsafe {
            command.pre_exec(move || Ok([Signal::SIGINT, Signal::SIGHUP].into_iter().try_for_each(ignore)?))
        };
        let mut child = command.spawn().context("cannot run ssh")?;
        let (input, output, errors) = (
            child.stdin.take().context("ssh has no input")?,
            reader(child.stdout.take())?,
            reader(child.stderr.take())?,
        );
        let streams = Streams { input: Box::pin(input), output, _process: Box::new(child) };
        Ok(Self { streams, errors, status: Box::pin(async { None }) })
    }

    pub async fn in_pod(api: &Api, pod: &Pod, has_probe: bool) -> Result<Self> {
        let mut process =
            api.exec(pod, if has_probe { &["probe", "agent"] } else { &["sh", "-c", RECEIVE] }).await?;
        let (input, output, errors) = (
            process.stdin().context("the command has no input")?,
            reader(process.stdout())?,
            reader(process.stderr())?,
        );
        let status = process.take_status();
        Ok(Self {
            streams: Streams { input: Box::pin(input), output, _process: Box::new(process) },
            errors,
            status: Box::pin(async { status?.await?.message }),
        })
    }
}

impl Streams {
    /// The rest of the next line that starts so.
    async fn hear(&mut self, start: &str) -> Result<String, Closed> {
        let mut lines = (&mut self.output).take(MAX_GREETING_BYTES).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            if let Some(rest) = String::from_utf8_lossy(&line).strip_prefix(start) {
                return Ok(rest.trim().to_owned());
            }
        }
        Err(Closed::BeforeHello)
    }

    pub async fn send_probe(&mut self, binaries: &Binaries) -> Result<()> {
        let binary = binaries.for_machine(&self.hear("probe-machine").await?)?;
        let send = async {
            self.input.write_all(format!("{}\n", binary.len()).as_bytes()).await?;
            self.input.write_all(&binary).await?;
            self.input.flush().await
        };
        send.await.map_err(|_| Closed::BeforeHello)?;
        Ok(self.hear("probe-stored").await.map(drop)?)
    }
}
