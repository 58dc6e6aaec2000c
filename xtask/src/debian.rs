//! Unpacks Debian packages of any suite and architecture into a folder, without installing them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::machine;

/// An apt with its own state, so that the machine's is left alone.
pub struct Archive<'a> {
    shell: &'a Shell,
    folder: PathBuf,
    suites: &'a [&'a str],
    architecture: &'a str,
}

impl<'a> Archive<'a> {
    /// Packages come from the last of `suites` that has them.
    pub fn open(shell: &'a Shell, suites: &'a [&'a str], architecture: &'a str) -> Result<Self> {
        let folder = machine::cache(shell)?.join(format!("apt/{}-{architecture}", suites.join("+")));
        let (mirror, keyring) = (mirror(shell)?, "/usr/share/keyrings/debian-archive-keyring.gpg");
        let sources: String =
            suites.iter().map(|suite| format!("deb [signed-by={keyring}] {mirror} {suite} main\n")).collect();
        shell.write_file(folder.join("sources.list"), sources)?;
        shell.write_file(folder.join("status"), "")?;
        shell.create_dir(folder.join("lists/partial"))?;
        let archive = Self { shell, folder, suites, architecture };
        archive.apt().args(["update", "--error-on=any"]).run()?;
        Ok(archive)
    }

    fn apt(&self) -> Cmd<'a> {
        let (folder, architecture) = (self.folder.display(), self.architecture);
        let options = [
            format!("Dir::State={folder}"),
            format!("Dir::State::status={folder}/status"),
            format!("Dir::Cache={folder}"),
            format!("Dir::Etc::SourceList={folder}/sources.list"),
            format!("Dir::Etc::SourceParts={folder}/none"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "APT::Sandbox::User=root".to_owned(),
            "Acquire::Retries=3".to_owned(),
        ];
        self.shell.cmd("apt-get").arg("-qq").args(options.iter().flat_map(|option| ["-o", option])).quiet()
    }

    /// Unpacks `packages` and what they depend on, as far as `wanted` accepts their file names.
    pub fn unpack(&self, packages: &[&str], wanted: impl Fn(&str) -> bool, into: &Path) -> Result<()> {
        let (shell, downloads) = (self.shell, self.folder.join("archives"));
        shell.remove_path(&downloads)?;
        shell.create_dir(downloads.join("partial"))?;
        let release = self.suites.last().map(|suite| format!("--target-release={suite}"));
        self.apt()
            .args(["install", "--download-only", "--no-install-recommends"])
            .args(release)
            .args(packages)
            .ignore_stdout()
            .run()?;
        // Debian's programs expect a merged /usr, and tar is told to keep these links.
        for name in ["bin", "sbin", "lib", "lib64"].into_iter().filter(|name| !into.join(name).exists()) {
            shell.create_dir(into.join("usr").join(name))?;
            std::os::unix::fs::symlink(format!("usr/{name}"), into.join(name))?;
        }
        let tar = self.folder.join("package.tar");
        for package in shell.read_dir(&downloads)? {
            if package
                .file_name()
                .and_then(|name| name.to_str())
                .is_some_and(|name| name.ends_with(".deb") && wanted(name))
            {
                let status = std::process::Command::new("dpkg-deb")
                    .arg("--fsys-tarfile")
                    .arg(&package)
                    .stdout(std::fs::File::create(&tar)?)
                    .status()?;
                anyhow::ensure!(status.success(), "cannot unpack {}", package.display());
                cmd!(shell, "tar -xf {tar} -C {into} --keep-directory-symlink --no-same-owner --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale").quiet().run()?;
            }
        }
        shell.remove_path(tar)?;
        Ok(shell.remove_path(downloads)?)
    }
}

/// The machine's own Debian mirror; on another distro, Debian's default.
fn mirror(shell: &Shell) -> Result<String> {
    let format = "$(REPO_URI)";
    let own = cmd!(shell, "apt-get indextargets --format {format} 'Label: Debian'")
        .read()
        .context("cannot ask apt for its mirror")?;
    Ok(own.lines().next().unwrap_or("https://deb.debian.org/debian").to_owned())
}
