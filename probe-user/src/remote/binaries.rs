//! Finds a probe that runs on a node's architecture.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, bail, ensure};
use object::{
    Endianness, elf,
    read::elf::{FileHeader, ProgramHeader},
};

/// As `uname -m`, ELF and the tarball call them.
const ARCHITECTURES: [(&str, u16, &str); 2] =
    [("x86_64", elf::EM_X86_64, "amd64"), ("aarch64", elf::EM_AARCH64, "arm64")];
const MAX_BYTES: u64 = 512 << 20;

/// The binaries, by ELF's number for their architecture.
pub struct Binaries(RefCell<HashMap<u16, Rc<Vec<u8>>>>);

fn read(path: &Path) -> Result<(u16, Rc<Vec<u8>>)> {
    ensure!(fs::metadata(path)?.len() <= MAX_BYTES, "it is larger than any probe");
    let bytes = fs::read(path)?;
    let header = elf::FileHeader64::<Endianness>::parse(&*bytes).ok().context("it is no Linux program")?;
    let order = header.endian()?;
    let needs_loader =
        header.program_headers(order, &*bytes)?.iter().any(|segment| segment.p_type(order) == elf::PT_INTERP);
    ensure!(
        !needs_loader,
        "it is not static, so it may not run on a node; `cargo xtask dist` makes one that is"
    );
    Ok((header.e_machine(order), Rc::new(bytes)))
}

impl Binaries {
    pub fn new(given: &[PathBuf]) -> Result<Self> {
        let each = given
            .iter()
            .map(|path| read(path).with_context(|| format!("cannot use --binary {}", path.display())));
        Ok(Self(RefCell::new(each.collect::<Result<_>>()?)))
    }

    pub fn for_machine(&self, name: &str) -> Result<Rc<Vec<u8>>> {
        let Some((_, machine, platform)) = ARCHITECTURES.into_iter().find(|(known, ..)| *known == name)
        else {
            bail!("it is {name}, and probe runs only on x86_64 and aarch64");
        };
        let mut known = self.0.borrow_mut();
        if !known.contains_key(&machine) {
            let own = std::env::current_exe()?.canonicalize()?;
            let candidates = [own.with_file_name(format!("probe-linux-{platform}")), own];
            known.extend(
                candidates.iter().filter_map(|path| read(path).ok()).find(|(theirs, _)| *theirs == machine),
            );
        }
        known.get(&machine).cloned().with_context(|| {
            format!(
                "there is no static probe for {name}. Make one with `cargo xtask dist`, and give --binary \
                 target/dist/{platform}/probe, or put it beside this one as probe-linux-{platform}"
            )
        })
    }
}
