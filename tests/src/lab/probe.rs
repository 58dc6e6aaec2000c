//! Runs the real `probe` on the lab's node, and reads what it says.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{
    HOST_ROOT, Lab, command_in,
    processes::Background,
    scaled,
    servers::{CREDENTIAL, TOKEN},
    usage::Usage,
};

/// Far more than anything should take. Speed is the benchmarks' business.
const DEADLINE: Duration = Duration::from_secs(30);

pub fn binary() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("probe"))
}

pub fn refuse_secrets(text: &str) -> Result<()> {
    let leak = [TOKEN, CREDENTIAL, "secret-name", "security-credentials"]
        .into_iter()
        .find(|secret| text.contains(secret));
    leak.map_or(Ok(()), |secret| bail!("{secret} is in the output"))
}

pub struct Probe {
    child: Background,
    lines: Receiver<String>,
    log: PathBuf,
    pub text: String,
}

/// All that a finished run said.
#[derive(Debug)]
pub struct Transcript {
    pub status: Option<i32>,
    pub text: String,
    pub log: String,
}

impl Transcript {
    pub fn of_type(&self, kind: &str) -> Vec<Value> {
        self.text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["type"] == kind)
            .collect()
    }

    pub fn summary(&self) -> Result<Value> {
        self.of_type("summary").pop().with_context(|| format!("no summary: {self:#?}"))
    }

    pub fn causes(&self) -> Vec<String> {
        self.of_type("finding")
            .iter()
            .map(|finding| finding["cause"].as_str().unwrap_or_default().to_owned())
            .collect()
    }

    pub fn expect(&self, status: i32, causes: &[&str]) -> Result<()> {
        ensure!(
            self.status == Some(status) && self.causes() == causes,
            "wanted status {status} and {causes:?}, got {:?}:\n{}{}",
            self.status,
            self.text,
            self.log
        );
        Ok(())
    }
}

impl Lab {
    pub fn probe_command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = command_in("node", binary()?);
        let timeout = format!("--timeout={}ms", scaled(Duration::from_secs(1)).as_millis());
        command.args(arguments).args(["--host-root", HOST_ROOT, &timeout]).args(&self.probe_flags);
        command.envs(self.probe_environment.clone());
        // A real node uses fentry. Where that could hang the kernel, only a guest may take the risk.
        command.envs(crate::guest::is_guest().then_some(("PROBE_FENTRY", "always")));
        Ok(command)
    }

    fn recorded_command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = self.probe_command(arguments)?;
        if arguments[0] != "daemon" {
            command.envs(crate::recordings::next_file(arguments[0])?.map(|file| ("PROBE_RECORD", file)));
        }
        command.arg("--output=json");
        Ok(command)
    }

    /// Returns once the hooks are live.
    pub fn start_probe(&self, arguments: &[&str]) -> Result<Probe> {
        let mut probe = Probe::start(&mut self.recorded_command(arguments)?)?;
        ensure!(
            probe.next_line()?.is_some_and(|line| line.starts_with(r#"{"type":"ready""#)),
            "not ready: {:#?}",
            probe.wait()?
        );
        Ok(probe)
    }

    pub fn check(&self, flags: &[&str]) -> Result<Transcript> {
        Probe::start(self.recorded_command(&["check"])?.args(flags))?.wait()
    }
}

impl Probe {
    pub fn start(command: &mut Command) -> Result<Self> {
        let log = PathBuf::from(format!("/run/probe-{}.log", fs::read_dir("/run")?.count()));
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        let (stdout, (sender, lines)) = (child.stdout.take().context("no stdout")?, channel());
        thread::spawn(move || {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child: Background(child), lines, log, text: String::new() })
    }

    pub fn usage(&self) -> Usage {
        Usage(self.child.0.id())
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    /// `None` once it has ended.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        match self.lines.recv_timeout(scaled(DEADLINE)) {
            Ok(line) => {
                self.text += &format!("{line}\n");
                Ok(Some(line))
            }
            Err(std::sync::mpsc::RecvTimeoutError::Disconnected) => Ok(None),
            Err(_) => {
                bail!("probe said nothing more after:\n{}{}", self.text, self.log()?)
            }
        }
    }

    pub fn next_where(&mut self, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let started = Instant::now();
        while let Some(line) = self.next_line()?.filter(|_| started.elapsed() < scaled(DEADLINE)) {
            let value = serde_json::from_str(&line)?;
            if wanted(&value) {
                return Ok(value);
            }
        }
        bail!("probe never said it:\n{}{}", self.text, self.log()?)
    }

    pub fn next_finding(&mut self) -> Result<Value> {
        self.next_where(|line| line["type"] == "finding")
    }

    /// Returns at the next finding, or when none has come for `patience`.
    pub fn await_finding(&mut self, patience: Duration) {
        while let Ok(line) = self.lines.recv_timeout(patience) {
            self.text += &format!("{line}\n");
            if line.starts_with(r#"{"type":"finding""#) {
                break;
            }
        }
    }

    pub fn stop(self, signal: Signal) -> Result<Transcript> {
        self.child.signal(signal)?;
        self.wait()
    }

    pub fn wait(mut self) -> Result<Transcript> {
        while self.next_line()?.is_some() {}
        let status = self.child.0.wait()?;
        let death = status.code().map_or(status.to_string(), |_| String::new());
        let transcript = Transcript {
            status: status.code(),
            text: self.text,
            log: fs::read_to_string(&self.log)? + &death,
        };
        refuse_secrets(&format!("{}{}", transcript.text, transcript.log))?;
        Ok(transcript)
    }
}
