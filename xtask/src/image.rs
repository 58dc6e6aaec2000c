//! Builds OCI archives with buildah, which needs no daemon.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::machine;

pub const NAME: &str = concat!("localhost/probe:", env!("CARGO_PKG_VERSION"));

/// One archive, with an image for each of `architectures`, as Debian and OCI call them.
pub fn build(
    shell: &Shell,
    (containerfile, context): (&Path, &Path),
    name: &str,
    architectures: &[&str],
    archive: &Path,
) -> Result<()> {
    machine::install(shell, &["buildah"])?;
    let store = shell.create_temp_dir()?;
    let store = store.path();
    let buildah =
        || cmd!(shell, "buildah --root {store}/root --runroot {store}/run --storage-driver vfs").quiet();
    for architecture in architectures {
        let platform = format!("--platform=linux/{architecture}");
        buildah()
            .args([
                "build",
                "--quiet",
                "--isolation=chroot",
                "--timestamp=0",
                &platform,
                "--manifest",
                name,
                "-f",
            ])
            .args([containerfile, context])
            .ignore_stdout()
            .run()?;
    }
    shell.remove_path(archive)?;
    let destination = format!("oci-archive:{}:{name}", archive.display());
    Ok(buildah().args(["manifest", "push", "--quiet", "--all", name, &destination]).run()?)
}
