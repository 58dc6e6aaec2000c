//! A netlink socket that hears the notices of the node's namespace and of those that have an id there.

use std::{
    io::{self, IoSliceMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::{
    errno::Errno,
    libc,
    sys::socket::{
        AddressFamily, ControlMessageOwned, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind,
        recvmsg, setsockopt, socket, sockopt,
    },
};
use probe_ebpf::notice::CUT_TO;
use probe_model::journal::Scope;
use probe_netfilter::decode::bytes::native;

/// Kernel memory, which is in use only while notices wait.
const BACKLOG_BYTES: usize = 4 << 20;

pub struct Subscription {
    socket: OwnedFd,
    /// That takes `CAP_NET_BROADCAST`.
    pub hears_pods: bool,
}

pub enum Heard<'a> {
    Notices(Scope, &'a [u8]),
    Loss,
}

/// nix has neither of the options that this is for.
fn set_number(
    socket: &OwnedFd,
    level: libc::c_int,
    option: libc::c_int,
    value: libc::c_int,
) -> nix::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, length) }).map(drop)
}

impl Subscription {
    /// `groups` are numbered as the kernel's headers do, from 1.
    pub fn open(protocol: SockProtocol, groups: &[u32], filter: BorrowedFd) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        set_number(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, filter.as_raw_fd())?;
        setsockopt(&socket, sockopt::RcvBufForce, &BACKLOG_BYTES)?;
        let hears_pods = set_number(&socket, libc::SOL_NETLINK, libc::NETLINK_LISTEN_ALL_NSID, 1).is_ok();
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
        Ok(Self { socket, hears_pods })
    }

    /// `None` once nothing waits.
    pub fn next<'a>(&self, buffer: &'a mut [u8]) -> Option<Heard<'a>> {
        let (mut control, mut parts) = (nix::cmsg_space!(i32), [IoSliceMut::new(buffer)]);
        let (length, scope) =
            match recvmsg::<()>(self.socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty()) {
                Err(Errno::ENOBUFS) => return Some(Heard::Loss),
                Err(_) => return None,
                Ok(got) if got.bytes == CUT_TO as usize || got.flags.contains(MsgFlags::MSG_TRUNC) => {
                    return Some(Heard::Loss);
                }
                Ok(got) => {
                    let id = |message| match message {
                        ControlMessageOwned::Unknown(message) => {
                            native(&message.data_bytes, 0).map(|id| id as i32)
                        }
                        _ => None,
                    };
                    (got.bytes, got.cmsgs().ok().and_then(|mut all| all.find_map(id)))
                }
            };
        Some(Heard::Notices(scope, &buffer[..length]))
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
