//! Empty programs on the daemon's hooks: the least that anything costs which sees what it sees.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Result;

use crate::lab::cgroups::bpf;

const PROG_LOAD: i32 = 5;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const LINK_CREATE: i32 = 28;

fn halves<T>(pointer: *const T) -> [u32; 2] {
    [pointer as u32, (pointer as u64 >> 32) as u32]
}

/// It returns -1, which on tcx gives no verdict.
fn empty(kind: u32) -> Result<OwnedFd> {
    let program = [0xffff_ffff_0000_00b7_u64, 0x95];
    bpf(PROG_LOAD, &[[kind, 2], halves(program.as_ptr()), halves(c"Dual MIT/GPL".as_ptr())].concat())
}

/// Runs on the node, until it is killed.
pub fn hold() -> Result<()> {
    const CLASSIFIER: u32 = 3;
    const RAW_TRACEPOINT: u32 = 17;
    const TCX_SIDES: [u32; 2] = [46, 47];
    let (mut links, uplink) = (Vec::new(), nix::net::if_::if_nametoindex("ens5")?);
    for name in [c"kfree_skb", c"inet_sock_set_state", c"tcp_retransmit_skb", c"tcp_destroy_sock"] {
        let program = empty(RAW_TRACEPOINT)?;
        links.push(bpf(
            RAW_TRACEPOINT_OPEN,
            &[halves(name.as_ptr()), [program.as_raw_fd() as u32, 0]].concat(),
        )?);
    }
    for side in TCX_SIDES {
        let program = empty(CLASSIFIER)?;
        links.push(bpf(LINK_CREATE, &[program.as_raw_fd() as u32, uplink, side, 0])?);
    }
    println!("ready");
    loop {
        std::thread::park();
    }
}
