//! What the guest with a kubelet has beyond the others.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{debian::Archive, image, tools};

const LAB_IMAGE: &str = "FROM scratch\nCOPY lab /lab\nENTRYPOINT [\"/lab\"]\nCMD [\"pause\"]\n";

pub fn fetch(shell: &Shell, root: &Path) -> Result<()> {
    let packages = ["containerd", "containernetworking-plugins", "openssl", "runc"];
    Archive::open(shell, &["bookworm"], "amd64")?.unpack(&packages, |_| true, root)?;
    for name in tools::KUBERNETES_PROGRAMS {
        shell.copy_file(tools::kubernetes(shell, name)?, root.join("usr/bin").join(name))?;
    }
    Ok(())
}

/// Puts the chart, probe's image and the lab's into `tools`.
pub fn stage(shell: &Shell, programs: &Path, tools: &Path) -> Result<()> {
    shell.create_dir(tools)?;
    cmd!(shell, "cp -r deploy {tools}").quiet().run()?;
    let context = shell.create_temp_dir()?;
    let context = context.path();
    shell.copy_file(programs.join("probe"), shell.create_dir(context.join("amd64"))?.join("probe"))?;
    shell.copy_file(programs.join("lab"), context.join("lab"))?;
    shell.write_file(context.join("Containerfile"), LAB_IMAGE)?;
    let build = |containerfile: &Path, name, archive| {
        image::build(shell, (containerfile, context), name, &["amd64"], &tools.join(archive))
    };
    build(Path::new("deploy/Containerfile"), image::NAME, "probe.oci.tar")?;
    build(&context.join("Containerfile"), "localhost/lab:latest", "lab.oci.tar")
}
