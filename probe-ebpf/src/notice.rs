//! Who made the change that a netlink notice tells of.

use bytemuck::{Pod, Zeroable};

/// So many bytes of a notice, and its length, tell it from those near it in time.
pub const KEY_BYTES: usize = 24;
/// A notice whose author found no room is cut to this, which shows the loss.
pub const CUT_TO: u32 = 16;
/// Its own changes are not followed: a full sync makes a notice for each of its rules.
pub const PROXY: [u8; 16] = *b"kube-proxy\0\0\0\0\0\0";
/// The type of the notice that ends an nftables commit.
pub const COMMIT: u16 = 10 << 8 | 15;

/// A record of the `AUTHORS` ring.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Author {
    /// Since boot.
    pub nanoseconds: u64,
    /// The start of the notice.
    pub key: [u8; KEY_BYTES],
    /// That of the notice.
    pub length: u32,
    /// In the first PID namespace; 0 for a kernel thread.
    pub process_id: u32,
    /// The name of its main thread.
    pub process: [u8; 16],
    /// The same of its parent.
    pub parent: [u8; 16],
    /// The name of its pod's cgroup, or else of its own.
    pub cgroup: [u8; 96],
    /// Outside a pod, the name of the cgroup above. A unit may have cgroups below its own.
    pub outer_cgroup: [u8; 64],
}
