//! What the hooks in the kernel and those on the uplinks share.

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{Program, ProgramError},
};

/// Which of the per-packet hooks are attached. They cost unrelated traffic too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Nothing,
    /// Each device that a packet leaves by, which is enough for every cause.
    Paths,
    /// Also those that it arrives at, and all that leaves by an uplink, which costs a clone of each such packet.
    Everything,
}

pub(super) fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}
