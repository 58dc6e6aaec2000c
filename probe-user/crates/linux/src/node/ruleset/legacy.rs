//! Fetches iptables-legacy tables, which the kernel hands out as one blob each.

use std::{
    cell::RefCell,
    fs, io,
    os::fd::AsRawFd,
    rc::{Rc, Weak},
    sync::{Mutex, MutexGuard, PoisonError},
};

use nix::{
    errno::Errno,
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use probe_netfilter::{
    chains::Family,
    decode::{
        bytes::native,
        legacy::{Table, parse},
    },
};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
const INFO_BYTES: usize = 84;
const ENTRIES_HEADER: usize = 40;
const LARGE_BYTES: u32 = 8 << 20;
const MAX_TABLE_BYTES: usize = 128 << 20;

/// Only the tables that exist: asking for another would load its module and create it.
pub fn table_names() -> Vec<(Family, String)> {
    let names = |(family, file)| {
        let text = fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
        text.lines().map(|name| (family, name.to_owned())).collect::<Vec<_>>()
    };
    [(Family::Ip, "ip_tables_names"), (Family::Ip6, "ip6_tables_names")].into_iter().flat_map(names).collect()
}

/// While it lives, no other thread reads a large table. Two copies would not fit a container's limit.
pub type Turn = Rc<MutexGuard<'static, ()>>;

fn take_turn() -> Turn {
    static LARGE: Mutex<()> = Mutex::new(());
    thread_local!(static OWN: RefCell<Weak<MutexGuard<'static, ()>>> = const { RefCell::new(Weak::new()) });
    OWN.with_borrow_mut(|own| {
        let turn =
            own.upgrade().unwrap_or_else(|| Rc::new(LARGE.lock().unwrap_or_else(PoisonError::into_inner)));
        *own = Rc::downgrade(&turn);
        turn
    })
}

/// The bytes that a table has now.
pub fn size(family: Family, name: &str) -> Option<u32> {
    native(&ask(family, GET_INFO, name, INFO_BYTES, 0).ok()?, 80)
}

pub fn table(family: Family, name: &str, turn: &mut Option<Turn>) -> io::Result<Table> {
    // The size is stale if the table is replaced between the two calls.
    for _ in 0..3 {
        let info = ask(family, GET_INFO, name, INFO_BYTES, 0)?;
        let size = native(&info, 80)
            .filter(|size| *size as usize <= MAX_TABLE_BYTES)
            .ok_or(io::ErrorKind::FileTooLarge)?;
        if size > LARGE_BYTES {
            turn.get_or_insert_with(take_turn);
        }
        match ask(family, GET_ENTRIES, name, ENTRIES_HEADER + size as usize, size) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            blob => {
                let mut blob = blob?;
                blob.drain(..ENTRIES_HEADER);
                return parse(family, name, &info, blob).ok_or(io::ErrorKind::InvalidData.into());
            }
        }
    }
    Err(io::ErrorKind::WouldBlock.into())
}

fn ask(
    family: Family,
    option: libc::c_int,
    table: &str,
    bytes: usize,
    size_field: u32,
) -> io::Result<Vec<u8>> {
    let (domain, level) = if family == Family::Ip {
        (AddressFamily::Inet, libc::SOL_IP)
    } else {
        (AddressFamily::Inet6, libc::SOL_IPV6)
    };
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut buffer: Vec<u8> = table.bytes().take(31).collect();
    buffer.resize(32, 0);
    buffer.extend(size_field.to_ne_bytes());
    buffer.reserve_exact(bytes.saturating_sub(buffer.len()));
    buffer.resize(bytes, 0);
    let mut length = bytes as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `buffer`.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length)
    })?;
    Ok(buffer)
}
