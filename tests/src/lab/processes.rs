//! Programs that run beside a scenario, and waiting for what they do.

use std::{
    fs::File,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Lab, probe::refuse_secrets, scaled, within};

/// The folder in which `cargo xtask` puts programs from elsewhere, and `deploy`.
pub fn tools() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("tools"))
}

/// Ends with its owner.
pub struct Background(pub Child);

impl Background {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id() as i32), signal)?)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // It may have ended by itself.
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A process that only lives in `namespace`. It is in there by the time that this returns.
pub fn resident(namespace: &str, environment: &[(&str, &str)]) -> Result<Background> {
    let mut cat = Command::new("cat");
    within(namespace, || Ok(Background(cat.envs(environment.to_vec()).stdin(Stdio::piped()).spawn()?)))
}

impl Lab {
    /// Runs one command line, with its output in `/run/NAME.log`.
    pub fn background(&self, namespace: &str, name: &str, line: &str) -> Result<Background> {
        let log = File::create(format!("/run/{name}.log"))?;
        let mut command = self.shell(namespace, &format!("exec {line}"), &[])?;
        Ok(Background(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?))
    }
}

/// Tries until it works. The error shows how the lab's logs end.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        let before = Instant::now();
        match attempt() {
            Err(_) if started.elapsed() < scaled(Duration::from_secs(60)) => {
                // Asking must leave the processor to whoever is to answer.
                sleep(before.elapsed().clamp(Duration::from_millis(100), Duration::from_secs(3)))
            }
            result => return result.with_context(ends_of_logs),
        }
    }
}

fn ends_of_logs() -> String {
    let tail = Command::new("sh").args(["-c", "tail -n 8 /run/*.log | cut -c -400"]).output();
    tail.map(|tail| String::from_utf8_lossy(&tail.stdout).into_owned()).unwrap_or_default()
}

/// The whole response, with its status line.
pub fn http_get(namespace: &str, address: SocketAddr, path: &str) -> Result<String> {
    let mut stream = within(namespace, || Ok(TcpStream::connect(address)?))?;
    stream.set_read_timeout(Some(scaled(Duration::from_secs(8))))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: lab\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    refuse_secrets(&response).map(|()| response)
}

pub fn contains_all(text: &str, wanted: &[&str]) -> Result<()> {
    let missing = wanted.iter().find(|words| !text.contains(**words));
    missing.map_or(Ok(()), |words| anyhow::bail!("wanted `{words}` in:\n{text}"))
}
