//! Ends a lab that hangs, and says where, so that one scenario cannot use up the whole run.

use std::{
    fs,
    io::Read,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::lab::scaled;

/// Several times what the longest scenario takes.
const LIMIT: Duration = Duration::from_secs(300);

/// The error holds all that the lab printed.
pub fn run(mut lab: Command) -> Result<()> {
    let ((mut reader, writer), (sender, ended)) = (std::io::pipe()?, mpsc::channel());
    lab.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = lab.spawn().context("cannot run unshare")?;
    drop(lab);
    thread::spawn(move || {
        let mut said = Vec::new();
        sender.send(reader.read_to_end(&mut said).map(|_| said))
    });
    let Ok(said) = ended.recv_timeout(scaled(LIMIT)) else {
        let stacks = kernel_stacks(&child.id().to_string());
        // It is not waited for, since what hangs in the kernel may never end.
        child.kill()?;
        bail!("it hung, with its threads here:\n{stacks}");
    };
    ensure!(child.wait()?.success(), "{}", String::from_utf8_lossy(&said?));
    Ok(())
}

/// Of a process and its descendants.
fn kernel_stacks(process: &str) -> String {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let describe = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let children: String = read("children").split_whitespace().map(kernel_stacks).collect();
        read("comm") + &read("stack") + &children
    };
    threads.map(describe).collect()
}
