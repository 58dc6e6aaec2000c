//! A command on another machine, by ssh or in a pod. Its command line is the same for every node and every run.

use std::{any::Any, pin::Pin, process::Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::binaries::Binaries;
use crate::cluster::{Api, Pod};

/// Says its architecture, stores the binary where one may run, runs it as root, and removes it.
/// It has no single quote, backslash or newline, which login shells read differently.
const RECEIVE: &str = concat!(
    r#"echo; echo "probe-machine $(uname -m)"; read -r size || exit; "#,
    r#"tidy() { rm -rf "$folder"; }; folder=; trap tidy EXIT; trap exit HUP INT TERM PIPE; "#,
    r#"for base in "${TMPDIR:-/tmp}" /var/tmp "$HOME" /dev/shm; do "#,
    r#"folder=$(mktemp -d "$base/probe.XXXXXX") && : >"$folder/probe" && chmod 700 "$folder/probe" && "#,
    r#""$folder/probe" && break; tidy; folder=; done 2>/dev/null; "#,
    r#"[ -n "$folder" ] || { echo "no folder there lets a program run" >&2; exit 2; }; "#,
    r#"head -c "$size" >"$folder/probe" && [ "$(wc -c <"$folder/probe")" -eq "$size" ] || exit; echo probe-stored; "#,
    r#"if [ "$(id -u)" = 0 ]; then "$folder/probe" agent; else sudo -n "$folder/probe" agent; fi"#,
);
/// A login script may print before ours does.
const MAX_GREETING_BYTES: u64 = 1 << 20;

pub type Reader = BufReader<Pin<Box<dyn AsyncRead>>>;

pub struct Channel {
    pub input: Pin<Box<dyn AsyncWrite>>,
    pub output: Reader,
    /// The command ends when this is dropped.
    _process: Box<dyn Any>,
}

fn reader(source: Option<impl AsyncRead + 'static>) -> Result<Reader> {
    Ok(BufReader::new(Box::pin(source.context("the command has no output")?)))
}

/// Each also gives the command's stderr.
impl Channel {
    pub fn by_ssh(host: &str) -> Result<(Self, Reader)> {
        let mut command = tokio::process::Command::new("ssh");
        command.args(["-T", "--", host, &format!("sh -c '{RECEIVE}'")]).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // ssh keeps the terminal, for its prompts, but must outlive Ctrl-C to bring the recording back.
        // SAFETY: `signal` is safe between fork and exec, and no handler is installed.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGINT, SigHandler::SigIgn).map(drop)?)) };
        let mut child = command.spawn().context("cannot run ssh")?;
        let (input, output, errors) = (
            child.stdin.take().context("ssh has no input")?,
            reader(child.stdout.take())?,
            reader(child.stderr.take())?,
        );
        Ok((Self { input: Box::pin(input), output, _process: Box::new(child) }, errors))
    }

    pub async fn in_pod(api: &Api, pod: &Pod, has_probe: bool) -> Result<(Self, Reader)> {
        let mut process =
            api.exec(pod, if has_probe { &["probe", "agent"] } else { &["sh", "-c", RECEIVE] }).await?;
        let (input, output, errors) = (
            process.stdin().context("the command has no input")?,
            reader(process.stdout())?,
            reader(process.stderr())?,
        );
        Ok((Self { input: Box::pin(input), output, _process: Box::new(process) }, errors))
    }

    pub async fn say(&mut self, line: &str) -> std::io::Result<()> {
        say(&mut self.input, line).await
    }

    /// The rest of the next line that starts so. `None` if the command has ended.
    async fn hear(&mut self, start: &str) -> Option<String> {
        let mut lines = (&mut self.output).take(MAX_GREETING_BYTES).split(b'\n');
        loop {
            if let Some(rest) =
                String::from_utf8_lossy(&lines.next_segment().await.ok()??).strip_prefix(start)
            {
                return Some(rest.trim().to_owned());
            }
        }
    }

    /// False if the command ended instead. Its stderr then says why.
    pub async fn send_probe(&mut self, binaries: &Binaries) -> Result<bool> {
        let Some(machine) = self.hear("probe-machine").await else { return Ok(false) };
        let binary = binaries.for_machine(&machine)?;
        let is_sent = self.say(&binary.len().to_string()).await.is_ok()
            && self.input.write_all(&binary).await.is_ok()
            && self.input.flush().await.is_ok();
        Ok(is_sent && self.hear("probe-stored").await.is_some())
    }
}

pub async fn say(input: &mut Pin<Box<dyn AsyncWrite>>, line: &str) -> std::io::Result<()> {
    input.write_all(format!("{line}\n").as_bytes()).await?;
    input.flush().await
}
