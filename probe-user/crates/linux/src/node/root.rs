//! The host's files, which may be mounted anywhere.

use std::{
    fs::{self, File},
    io::Read,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::SystemTime,
};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

/// No configuration file that probe reads comes near this.
const MAX_FILE_BYTES: u64 = 8 << 20;
const MAX_FOLDER_ENTRIES: usize = 16_384;

#[derive(Clone)]
pub struct HostRoot(PathBuf);

impl HostRoot {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// Where an absolute path of the host is to be found here.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    /// Resolves symbolic links, absolute ones too, as if this were the root.
    fn open(&self, path: &str) -> Option<File> {
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let how = OpenHow::new()
            .flags(OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        openat2(File::open(&self.0).ok()?, path, how).ok().map(File::from)
    }

    /// The text of a regular file, without a byte-order mark.
    pub fn read(&self, path: &str) -> Option<String> {
        let file = self.open(path).filter(|file| {
            file.metadata().is_ok_and(|about| about.is_file() && about.len() <= MAX_FILE_BYTES)
        })?;
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    }

    pub fn modified(&self, path: &str) -> Option<SystemTime> {
        self.open(path)?.metadata().ok()?.modified().ok()
    }

    /// The names in a folder, sorted.
    pub fn list(&self, path: &str) -> Vec<String> {
        let Some(folder) = self.open(path) else { return Vec::new() };
        let entries =
            fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd())).into_iter().flatten().flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .take(MAX_FOLDER_ENTRIES)
            .collect();
        names.sort_unstable();
        names
    }
}

#[cfg(test)]
pub mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    /// A host root with these files. A text that starts with `-> ` makes a symbolic link.
    pub fn host_with(files: &[(&str, &str)]) -> (TempDir, HostRoot) {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("-> ") {
                Some(target) => symlink(target, path).unwrap(),
                None => fs::write(path, text).unwrap(),
            }
        }
        let host = HostRoot::new(folder.path());
        (folder, host)
    }

    #[test]
    fn links_stay_inside_the_root() {
        let (_folder, host) = host_with(&[
            ("usr/lib/os-release", "inside"),
            ("etc/os-release", "-> /usr/lib/os-release"),
            ("etc/up", "-> ../../../../../../etc/passwd"),
            ("etc/loop", "-> loop"),
        ]);
        assert_eq!(host.read("etc/os-release").as_deref(), Some("inside"));
        assert_eq!(host.read("etc/up"), None);
        assert_eq!(host.read("etc/loop"), None);
    }
}
