//! Finds and enters network namespaces. None is kept open: that would pin a dead pod's devices.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::sched::{CloneFlags, setns};
use probe_model::event::Namespace;

use super::root::HostRoot;

pub(super) const OWN: &str = "/proc/thread-self/ns/net";
/// Runtimes mount a pod's namespace here, also while it has no process.
const MOUNTS: &str = "/run/netns";
const MAX_PROCESSES_EACH: usize = 8;

pub fn current() -> io::Result<Namespace> {
    identify(Path::new(OWN))
}

fn identify(path: &Path) -> io::Result<Namespace> {
    Ok(Namespace(fs::metadata(path)?.ino() as u32))
}

/// Opens `path` if it still is `namespace`: process ids are reused.
fn open(path: &Path, namespace: Namespace) -> Option<File> {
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

/// Fails where this process may enter no namespace at all.
pub fn try_entering() -> io::Result<()> {
    Ok(setns(File::open(OWN)?, CloneFlags::CLONE_NEWNET)?)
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
    /// Its oldest few processes, as `/proc` numbers them.
    pub processes: Vec<u32>,
    mount: Option<PathBuf>,
}

/// The namespaces that were visible at the latest scan.
pub struct Index {
    members: HashMap<Namespace, Members>,
    mounts: [PathBuf; 3],
}

impl Index {
    pub fn new(host: &HostRoot) -> Self {
        let mounts = [MOUNTS.into(), host.locate(MOUNTS), format!("/proc/1/root{MOUNTS}").into()];
        Self { members: HashMap::new(), mounts }
    }

    pub fn rescan(&mut self) {
        self.members.clear();
        let entries = |folder: &PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        for process in all_processes() {
            if let Ok(namespace) = identify(format!("/proc/{process}/ns/net").as_ref()) {
                let processes = &mut self.members.entry(namespace).or_default().processes;
                if processes.len() < MAX_PROCESSES_EACH {
                    processes.push(process);
                }
            }
        }
        for path in self.mounts.iter().flat_map(entries).map(|entry| entry.path()) {
            if let Ok(namespace) = identify(&path) {
                self.members.entry(namespace).or_default().mount.get_or_insert(path);
            }
        }
    }

    pub fn all(&self) -> Vec<Namespace> {
        let mut all: Vec<Namespace> = self.members.keys().copied().collect();
        all.sort_unstable();
        all
    }

    pub fn processes(&self, namespace: Namespace) -> &[u32] {
        self.members.get(&namespace).map_or(&[], |members| &members.processes)
    }

    /// Opens a namespace that the latest scan found, and gives the path that it has on the host too.
    pub fn open_known(&self, namespace: Namespace) -> Option<(PathBuf, File)> {
        let members = self.members.get(&namespace)?;
        let by_process =
            members.processes.iter().map(|process| PathBuf::from(format!("/proc/{process}/ns/net")));
        members
            .mount
            .clone()
            .into_iter()
            .chain(by_process)
            .find_map(|path| open(&path, namespace).map(|file| (self.on_host(path), file)))
    }

    fn on_host(&self, path: PathBuf) -> PathBuf {
        let name = self.mounts.iter().find_map(|folder| path.strip_prefix(folder).ok());
        name.map(|name| Path::new(MOUNTS).join(name)).unwrap_or(path)
    }

    pub fn open(&mut self, namespace: Namespace) -> Option<(PathBuf, File)> {
        self.open_known(namespace).or_else(|| {
            self.rescan();
            self.open_known(namespace)
        })
    }
}
