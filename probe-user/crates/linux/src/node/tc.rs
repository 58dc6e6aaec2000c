//! The tc filters and programs on a device.

use std::io;

use aya::programs::{SchedClassifier, TcAttachType};
use nix::libc;
use probe_model::network::{Direction, TcFilter};
use probe_netfilter::decode::bytes::{Attributes, native};

use super::network;
use crate::node::netlink::TCMSG;

const CLSACT_INGRESS: u32 = 0xffff_fff2;
const CLSACT_EGRESS: u32 = 0xffff_fff3;
const TCA_BPF_NAME: u16 = 7;

pub fn filters(device: u32) -> io::Result<Vec<TcFilter>> {
    let name = nix::net::if_::if_indextoname(device)?.to_string_lossy().into_owned();
    let mut found = Vec::new();
    for (direction, parent, tcx) in [
        (Direction::Ingress, CLSACT_INGRESS, TcAttachType::Ingress),
        (Direction::Egress, CLSACT_EGRESS, TcAttachType::Egress),
    ] {
        let header: [u32; 5] = [0, device, 0, parent, 0];
        found.extend(network::dump(libc::RTM_GETTFILTER, bytemuck::cast_slice(&header), |message| {
            let attributes = Attributes::after(message, TCMSG);
            let (kind, options) =
                (attributes.text(libc::TCA_KIND)?, Attributes(attributes.get(libc::TCA_OPTIONS)?));
            let program = options.text(TCA_BPF_NAME).filter(|_| kind == "bpf").unwrap_or_default();
            let preference = native(message, 16)? >> 16;
            let description = format!("pref {preference} {kind} {program}").trim_end().to_owned();
            Some(TcFilter { direction, description })
        })?);
        // Kernels before 6.6 have no tcx.
        let programs =
            SchedClassifier::query_tcx(&name, tcx).map(|(_, programs)| programs).unwrap_or_default();
        found.extend(
            programs
                .iter()
                .filter(|program| !probe_ebpf::TCX_PROGRAMS.map(str::as_bytes).contains(&program.name()))
                .map(|program| format!("tcx {}", String::from_utf8_lossy(program.name())))
                .map(|description| TcFilter { direction, description }),
        );
    }
    found.dedup();
    Ok(found)
}

/// The kinds of the device's queueing disciplines, less those that only hold filters.
pub fn qdiscs(device: u32) -> io::Result<Vec<String>> {
    let mut kinds = network::dump(libc::RTM_GETQDISC, &[0; TCMSG], |message| {
        let kind = Attributes::after(message, TCMSG).text(libc::TCA_KIND)?;
        (native(message, 4)? == device && !matches!(&*kind, "clsact" | "ingress")).then_some(kind)
    })?;
    kinds.dedup();
    Ok(kinds)
}
