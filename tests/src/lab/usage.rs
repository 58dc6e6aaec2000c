//! What a process holds and has used, as `/proc` tells it.

use std::{fs, time::Duration};

use anyhow::{Context, Result};

#[derive(Clone, Copy)]
pub struct Usage(pub u32);

fn numbers<'a>(text: &'a str, name: &'a str) -> impl Iterator<Item = u64> {
    text.lines().filter_map(move |line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

impl Usage {
    /// The same file of each thread or descriptor. Those that go meanwhile are left out.
    fn each(self, folder: &str, file: &str) -> Result<Vec<String>> {
        let entries = fs::read_dir(format!("/proc/{}/{folder}", self.0))?.flatten();
        Ok(entries
            .filter_map(|entry| fs::read_to_string(format!("{}{file}", entry.path().display())).ok())
            .collect())
    }

    fn status_mib(self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        Ok(numbers(&status, name).next().context("the process has ended")? as f64 / 1024.0)
    }

    pub fn resident_mib(self) -> Result<f64> {
        self.status_mib("VmRSS:")
    }

    pub fn most_resident_mib(self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    /// Its eBPF maps and programs, which a container's limit counts too.
    pub fn kernel_mib(self) -> Result<f64> {
        let mut objects = self.each("fdinfo", "")?;
        objects.sort_unstable();
        objects.dedup();
        Ok(numbers(&objects.concat(), "memlock:").sum::<u64>() as f64 / f64::from(1 << 20))
    }

    /// The most that was ever resident, and today's eBPF maps and programs on top.
    pub fn peak_mib(self) -> Result<f64> {
        Ok(self.most_resident_mib()? + self.kernel_mib()?)
    }

    pub fn processor_time(self) -> Result<Duration> {
        let threads = self.each("task", "/schedstat")?;
        Ok(Duration::from_nanos(threads.iter().filter_map(|line| numbers(line, "").next()).sum()))
    }

    pub fn thread_time(self, name: &str) -> Result<Duration> {
        let mut threads = self.each("task", "/comm")?.into_iter().zip(self.each("task", "/schedstat")?);
        let (_, times) = threads.find(|(own, _)| own.trim() == name).context("it has no such thread")?;
        Ok(Duration::from_nanos(numbers(&times, "").next().unwrap_or(0)))
    }

    pub fn traces_packets(self) -> Result<bool> {
        Ok(self.each("fdinfo", "")?.concat().contains("net_dev_queue"))
    }

    pub fn tcx_links(self) -> Result<usize> {
        Ok(self.each("fdinfo", "")?.iter().filter(|info| info.contains("link_type:\ttcx")).count())
    }

    /// `kind` is `prog`, `map` or `link`.
    pub fn ebpf_ids(self, kind: &str) -> Result<Vec<u32>> {
        Ok(numbers(&self.each("fdinfo", "")?.concat(), &format!("{kind}_id:")).map(|id| id as u32).collect())
    }
}
