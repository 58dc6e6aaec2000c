//! The queueing disciplines, tc filters and programs of a device.

use std::io;

use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};
use nix::libc;
use probe_model::network::{Direction, Qdisc, TcFilter};
use probe_netfilter::decode::bytes::{Attributes, native};

use super::network;
use crate::node::netlink::TCMSG;

const CLSACT_INGRESS: u32 = 0xffff_fff2;
pub(super) const CLSACT_EGRESS: u32 = 0xffff_fff3;
const TCA_BPF_NAME: u16 = 7;
/// Where each classifier keeps its list of actions.
const ACTION_LISTS: [(&str, u16); 6] =
    [("u32", 7), ("bpf", 1), ("flower", 3), ("matchall", 2), ("basic", 3), ("fw", 4)];
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
/// The attribute that holds the parameters of mirred and of gact.
const TCA_PARMS: u16 = 2;
const TCA_TBF_PARMS: u16 = 1;
const TC_ACT_SHOT: u32 = 2;
const ETH_P_ALL: u16 = 3;
/// These run on what the node sends to the pod.
const BPF_NETKIT_PRIMARY: u32 = 54;
const BPF_NETKIT_PEER: u32 = 55;

/// Its words, and whether it takes the packet to another device.
fn action(action: Attributes) -> Option<(String, bool)> {
    let (kind, parameters) =
        (action.text(TCA_ACT_KIND)?, action.nested(TCA_ACT_OPTIONS).get(TCA_PARMS).unwrap_or_default());
    // The offsets are those of `struct tc_mirred` and `struct tc_gact`.
    Some(match (kind.as_str(), native(parameters, 20).zip(native(parameters, 24))) {
        ("mirred", Some((how, device))) => {
            let name = nix::net::if_::if_indextoname(device)
                .map_or("*".to_owned(), |name| name.to_string_lossy().into_owned());
            let (side, redirects) = (if how <= 2 { "egress" } else { "ingress" }, how % 2 == 1);
            (
                format!("action mirred {side} {} dev {name}", if redirects { "redirect" } else { "mirror" }),
                redirects,
            )
        }
        ("gact", _) if native(parameters, 8) == Some(TC_ACT_SHOT) => ("action drop".to_owned(), false),
        _ => (format!("action {kind}"), false),
    })
}

/// The names of a netkit's programs, which aya cannot list. The kernel refuses any other device.
fn netkit_programs(device: u32, attach_type: u32) -> Vec<String> {
    const BPF_PROG_QUERY: libc::c_long = 16;
    /// As many as the kernel attaches to one device.
    const MOST: usize = 64;
    #[repr(C)]
    struct Query {
        device: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: *mut u32,
        count: u32,
        /// The kernel writes a revision there.
        rest: [u32; 9],
    }
    let mut ids = [0; MOST];
    let mut query =
        Query { device, attach_type, flags: [0; 2], ids: ids.as_mut_ptr(), count: MOST as u32, rest: [0; 9] };
    // SAFETY: `query` is the whole of this command's `bpf_attr`, and `ids` has room for `count` ids.
    let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>()) };
    if status != 0 || query.count == 0 {
        return Vec::new();
    }
    let attached = loaded_programs().flatten().filter(|program| ids.contains(&program.id()));
    attached.map(|program| String::from_utf8_lossy(program.name()).into_owned()).collect()
}

pub(super) fn filter(message: &[u8], direction: Direction) -> Option<TcFilter> {
    let attributes = Attributes::after(message, TCMSG);
    let (kind, options) = (attributes.text(libc::TCA_KIND)?, Attributes(attributes.get(libc::TCA_OPTIONS)?));
    let program = options.text(TCA_BPF_NAME).filter(|_| kind == "bpf").unwrap_or_default();
    let info = native(message, 16)?;
    let list = ACTION_LISTS.iter().find(|(known, _)| *known == kind).map(|(_, id)| options.nested(*id));
    let (actions, redirects): (Vec<_>, Vec<_>) = list.unwrap_or_default().items().filter_map(action).unzip();
    let words =
        [vec![format!("pref {} {kind} {program}", info >> 16).trim_end().to_owned()], actions].concat();
    let protocol = Some(u16::from_be(info as u16)).filter(|protocol| *protocol != ETH_P_ALL);
    Some(TcFilter { direction, description: words.join(" "), protocol, redirects: redirects.contains(&true) })
}

pub fn filters(device: u32) -> io::Result<Vec<TcFilter>> {
    let name = nix::net::if_::if_indextoname(device)?.to_string_lossy().into_owned();
    let mut found = Vec::new();
    for (direction, parent, tcx, netkit) in [
        (Direction::Ingress, CLSACT_INGRESS, TcAttachType::Ingress, BPF_NETKIT_PEER),
        (Direction::Egress, CLSACT_EGRESS, TcAttachType::Egress, BPF_NETKIT_PRIMARY),
    ] {
        let header: [u32; 5] = [0, device, 0, parent, 0];
        found.extend(network::dump(libc::RTM_GETTFILTER, bytemuck::cast_slice(&header), |message| {
            filter(message, direction)
        })?);
        // Kernels before 6.6 have no tcx.
        let programs =
            SchedClassifier::query_tcx(&name, tcx).map(|(_, programs)| programs).unwrap_or_default();
        found.extend(
            programs
                .iter()
                .filter(|program| !probe_ebpf::TCX_PROGRAMS.map(str::as_bytes).contains(&program.name()))
                .map(|program| format!("tcx {}", String::from_utf8_lossy(program.name())))
                .chain(netkit_programs(device, netkit).into_iter().map(|name| format!("netkit {name}")))
                .map(|description| TcFilter { direction, description, protocol: None, redirects: false }),
        );
    }
    // u32 lists its hash table before the filter in it.
    found.reverse();
    found.dedup_by(|earlier, later| {
        earlier.direction == later.direction && later.description.starts_with(&earlier.description)
    });
    found.reverse();
    Ok(found)
}

pub(super) fn qdisc(message: &[u8]) -> Option<Qdisc> {
    let attributes = Attributes::after(message, TCMSG);
    let kind =
        attributes.text(libc::TCA_KIND).filter(|kind| !matches!(kind.as_str(), "clsact" | "ingress"))?;
    // The offsets are those of `struct tc_tbf_qopt` and `struct tc_stats`.
    let limit = match kind.as_str() {
        "pfifo" | "bfifo" | "pfifo_head_drop" => attributes.native(libc::TCA_OPTIONS),
        "tbf" => attributes
            .nested(libc::TCA_OPTIONS)
            .get(TCA_TBF_PARMS)
            .and_then(|parameters| native(parameters, 24)),
        _ => None,
    };
    let count = |at| attributes.get(libc::TCA_STATS).and_then(|stats| native(stats, at)).unwrap_or(0);
    Some(Qdisc { kind, limit, drops: count(12), backlog: count(28) })
}

/// Lists the qdiscs, except those that only hold filters.
pub fn qdiscs(device: u32) -> io::Result<Vec<Qdisc>> {
    let mut qdiscs = network::dump(libc::RTM_GETQDISC, &[0; TCMSG], |message| {
        qdisc(message).filter(|_| native(message, 4) == Some(device))
    })?;
    qdiscs.dedup_by(|later, earlier| later.kind == earlier.kind);
    Ok(qdiscs)
}
