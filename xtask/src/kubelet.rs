//! What the guest with a kubelet has beyond the others.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{debian::Archive, image, tools};

const LAB_IMAGE: &str = "FROM scratch\nCOPY lab /lab\nENTRYPOINT [\"/lab\"]\nCMD [\"pause\"]\n";

/// Debian's static busybox runs its own applets from its shell.
const BUSYBOX_IMAGE: &str = "FROM scratch\nCOPY debian/usr/bin/busybox /bin/sh\nCOPY debian/usr/bin/busybox /bin/sleep\nENV PATH=/bin\n";

pub fn fetch(shell: &Shell, root: &Path) -> Result<()> {
    let packages = ["containerd", "containernetworking-plugins", "openssl", "runc"];
    Archive::open(shell, &["bookworm"], "amd64")?.unpack(&packages, |_| true, root)?;
    for name in tools::KUBERNETES_PROGRAMS {
        shell.copy_file(tools::kubernetes(shell, name)?, root.join("usr/bin").join(name))?;
    }
    Ok(())
}

/// Puts the chart, probe's image, the lab's and a likeness of the stock busybox image into `tools`.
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
    Archive::open(shell, &["bookworm"], "amd64")?.unpack(
        &["busybox-static"],
        |_| true,
        &context.join("debian"),
    )?;
    shell.write_file(context.join("Busybox"), BUSYBOX_IMAGE)?;
    build(&context.join("Busybox"), "localhost/busybox:latest", "busybox.oci.tar")?;
    build(&context.join("Containerfile"), "localhost/lab:latest", "lab.oci.tar")
}
