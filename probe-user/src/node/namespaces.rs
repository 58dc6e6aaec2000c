//! Finds and enters network namespaces. None is kept open: that would pin a dead pod's devices.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::sched::{CloneFlags, setns};

use crate::model::event::Namespace;

const OWN: &str = "/proc/thread-self/ns/net";
/// Runtimes mount a pod's namespace here, also while it has no process.
const MOUNTS: [&str; 2] = ["/run/netns", "/proc/1/root/run/netns"];
const MAX_PROCESSES_EACH: usize = 8;

pub fn current() -> io::Result<Namespace> {
    identify(Path::new(OWN))
}

fn identify(path: &Path) -> io::Result<Namespace> {
    Ok(Namespace(fs::metadata(path)?.ino() as u32))
}

/// Opens `path` if it still is `namespace`: process ids are reused.
pub fn open(path: &Path, namespace: Namespace) -> Option<File> {
    File::open(path)
        .ok()
        .filter(|file| file.metadata().is_ok_and(|metadata| metadata.ino() == u64::from(namespace.0)))
}

/// Runs `work` with this thread in another network namespace.
pub fn within<T>(namespace: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let home = File::open(OWN)?;
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let result = work();
    // Going on in a pod's namespace would make every later answer wrong.
    setns(&home, CloneFlags::CLONE_NEWNET).expect("a thread may return to the namespace that it came from");
    result
}

pub fn all_processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

#[derive(Default)]
pub struct Members {
    /// The oldest few, as `/proc` numbers them.
    pub processes: Vec<u32>,
    mount: Option<PathBuf>,
}

/// The namespaces that were visible at the latest scan.
#[derive(Default)]
pub struct Index(HashMap<Namespace, Members>);

impl Index {
    pub fn rescan(&mut self) {
        self.0.clear();
        let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        for process in all_processes() {
            if let Ok(namespace) = identify(format!("/proc/{process}/ns/net").as_ref()) {
                let processes = &mut self.0.entry(namespace).or_default().processes;
                if processes.len() < MAX_PROCESSES_EACH {
                    processes.push(process);
                }
            }
        }
        for path in MOUNTS.into_iter().flat_map(entries).map(|entry| entry.path()) {
            if let Ok(namespace) = identify(&path) {
                self.0.entry(namespace).or_default().mount.get_or_insert(path);
            }
        }
    }

    pub fn all(&self) -> Vec<Namespace> {
        let mut all: Vec<Namespace> = self.0.keys().copied().collect();
        all.sort_unstable();
        all
    }

    pub fn processes(&self, namespace: Namespace) -> &[u32] {
        self.0.get(&namespace).map_or(&[], |members| &members.processes)
    }

    /// Opens a namespace that the latest scan found, and gives its path too.
    pub fn open_known(&self, namespace: Namespace) -> Option<(PathBuf, File)> {
        let members = self.0.get(&namespace)?;
        let by_process =
            members.processes.iter().map(|process| PathBuf::from(format!("/proc/{process}/ns/net")));
        members
            .mount
            .clone()
            .into_iter()
            .chain(by_process)
            .find_map(|path| open(&path, namespace).map(|file| (path, file)))
    }

    pub fn open(&mut self, namespace: Namespace) -> Option<(PathBuf, File)> {
        self.open_known(namespace).or_else(|| {
            self.rescan();
            self.open_known(namespace)
        })
    }
}
