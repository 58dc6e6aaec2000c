//! The steps that scenarios are told in: the request fails, probe explains, the fix cures.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{
    Client, Lab, Target, command_in,
    probe::{Probe, Transcript},
};

/// A finding, as probe printed it.
pub struct Finding(pub Value);

impl Finding {
    /// Checks a field, given as a JSON pointer.
    pub fn has(&self, pointer: &str, wanted: impl Into<Value>) -> Result<&Self> {
        let wanted = wanted.into();
        ensure!(self.0.pointer(pointer) == Some(&wanted), "wanted {pointer} = {wanted} in {:#}", self.0);
        Ok(self)
    }

    pub fn detail(&self, name: &str, wanted: impl Into<Value>) -> Result<&Self> {
        self.has(&format!("/details/{name}"), wanted)
    }

    pub fn mentions(&self, words: &str) -> Result<&Self> {
        ensure!(self.0.to_string().contains(words), "wanted `{words}` in {:#}", self.0);
        Ok(self)
    }

    pub fn never_says(&self, words: &str) -> Result<&Self> {
        ensure!(self.mentions(words).is_err(), "`{words}` is in {:#}", self.0);
        Ok(self)
    }

    pub fn script(&self, pointer: &str) -> Result<String> {
        let commands =
            self.0.pointer(pointer).and_then(Value::as_array).filter(|commands| !commands.is_empty());
        Ok(commands
            .with_context(|| format!("no commands in {:#}", self.0))?
            .iter()
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join("\n"))
    }
}

impl Lab {
    pub fn habit(&mut self, flags: &[&str]) {
        self.client_flags = flags.iter().map(|flag| (*flag).to_owned()).collect();
    }

    pub fn client_command(&self, client: &Client, target: Target) -> Result<Command> {
        let mut command = command_in(&client.namespace, std::env::current_exe()?);
        command.args(["client", target.id(), &self.address(target).to_string()]).args(&self.client_flags);
        Ok(command)
    }

    /// The client's error, if it has one.
    pub fn request(&self, client: &Client, target: Target) -> Result<Option<String>> {
        let output = self.client_command(client, target)?.stdin(Stdio::null()).output()?;
        Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).trim().to_owned()))
    }

    pub fn works(&self, target: Target) -> Result<()> {
        self.works_for(&self.client, target)
    }

    pub fn works_for(&self, client: &Client, target: Target) -> Result<()> {
        let error = self.request(client, target)?;
        ensure!(error.is_none(), "{target:?} should work from {}: {error:?}", client.namespace);
        Ok(())
    }

    pub fn fails(&self, target: Target) -> Result<String> {
        self.request(&self.client, target)?.with_context(|| format!("the fault did not break {target:?}"))
    }

    /// A client that holds a connection to the API, and asks again for each line that it is sent.
    pub fn watch_api(&self, client: &Client) -> Result<Child> {
        let mut child = self
            .client_command(client, Target::Api)?
            .arg("--habit=watch")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let greeting =
            BufReader::new(child.stdout.take().context("no stdout")?).lines().next().transpose()?;
        ensure!(greeting.as_deref() == Some("connected"), "the watch did not connect");
        Ok(child)
    }

    /// `probe trace`, started if it does not run yet.
    pub fn trace(&mut self) -> Result<&mut Probe> {
        let probe = match self.probe.take() {
            Some(probe) => probe,
            None => self.start_probe(&["trace"])?,
        };
        Ok(self.probe.insert(probe))
    }

    /// Starts a `probe trace` that prints every connection.
    pub fn trace_verbosely(&mut self) -> Result<()> {
        self.probe = Some(self.start_probe(&["trace", "-v"])?);
        Ok(())
    }

    pub fn stop_trace(&mut self) -> Result<Transcript> {
        self.probe.take().context("probe is not running")?.stop(Signal::SIGINT)
    }

    /// The next finding must be this one.
    pub fn finds(&mut self, target: Target, cause: &str) -> Result<Finding> {
        let finding = Finding(self.trace()?.next_finding()?);
        finding
            .has("/cause", cause)?
            .has("/target", target.id())?
            .has("/client/ip", self.client.ip.to_string())?;
        ensure!(
            finding.0["evidence"][0].is_string() && finding.0["fix"].is_string(),
            "no evidence or no fix: {:#}",
            finding.0
        );
        finding.has_sound_steps(&self.client)?;
        ensure!(
            finding.0["time"].is_string() && finding.0["node"].is_string(),
            "no time or no node: {:#}",
            finding.0
        );
        Ok(finding)
    }

    /// The request fails, and both `trace` and `check` say why. Guests are too slow to ask both each time.
    pub fn explains(&mut self, target: Target, cause: &str) -> Result<Finding> {
        if !self.passive_only && !crate::guest::is_guest() {
            // One at a time, or `trace` would report the requests of `check` too.
            if self.probe.is_some() {
                self.stop_trace()?;
            }
            let check = self.check(&[])?;
            let own = |line: &&Value| {
                line["target"] == target.id() && line["client"]["ip"] == self.client.ip.to_string()
            };
            let (results, findings) = (check.of_type("result"), check.of_type("finding"));
            let causes: Vec<&Value> =
                results.iter().chain(&findings).filter(own).map(|line| &line["cause"]).collect();
            ensure!(
                causes == [cause, cause] && check.status == Some(1),
                "check should find {cause}:\n{}{}",
                check.text,
                check.log
            );
        }
        self.trace()?;
        self.fails(target)?;
        self.finds(target, cause)
    }

    /// The request works, and probe sees that and has nothing to add.
    pub fn cured(&mut self, target: Target) -> Result<()> {
        let known = self.trace()?.text.matches(r#"{"type":"finding""#).count();
        self.works(target)?;
        let transcript = self.stop_trace()?;
        // The first request may wait for a neighbour.
        let counts = transcript.summary()?["targets"][target.id()].take();
        let worked: u64 = ["ok", "slow"].iter().filter_map(|outcome| counts[outcome].as_u64()).sum();
        ensure!(transcript.causes().len() == known && worked > 0, "after the fix:\n{}", transcript.text);
        ensure!(
            transcript.status == Some((known > 0).into()),
            "a finding must make the exit status 1: {transcript:#?}"
        );
        Ok(())
    }

    /// probe has seen at least `connections` work, and found nothing.
    pub fn stays_silent(&mut self, connections: u64) -> Result<Transcript> {
        let transcript = self.stop_trace()?;
        transcript.expect(0, &[])?;
        let summary = transcript.summary()?;
        let count = |target: Target, outcome| summary["targets"][target.id()][outcome].as_u64().unwrap_or(0);
        let worked: u64 =
            Target::ALL.iter().map(|target| count(*target, "ok") + count(*target, "slow")).sum();
        ensure!(worked >= connections, "wanted {connections} that worked:\n{}", transcript.text);
        Ok(transcript)
    }
}
