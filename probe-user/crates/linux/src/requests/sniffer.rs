//! Reads the TTL of the host's own token reply where eBPF cannot be used.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    errno::Errno,
    libc::{self, sock_filter, sock_fprog},
    sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, socket},
};

/// A segment that is longer than this has data.
const LONGEST_TCP_HEADER: u16 = 40;
const MOST_PACKETS: usize = 256;

pub struct Sniffer(OwnedFd, IpAddr);

impl Sniffer {
    /// The filter passes only the IP header of packets from `server`, so no token is copied.
    pub fn start(server: IpAddr) -> io::Result<Self> {
        let (last_word_at, last_word, header) = match server {
            IpAddr::V4(address) => (12, address.to_bits(), 20),
            IpAddr::V6(address) => (20, address.to_bits() as u32, 40),
        };
        let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, last_word_at),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, last_word),
            step(libc::BPF_RET, 0, header),
            step(libc::BPF_RET, 0, 0),
        ];
        let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let socket = socket(
            AddressFamily::Packet,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
            SockProtocol::EthAll,
        )?;
        let (value, length) = ((&raw const program).cast(), size_of_val(&program) as u32);
        // SAFETY: `program` and the steps that it points to outlive the call, which copies them.
        Errno::result(unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, length)
        })?;
        let sniffer = Self(socket, server);
        // Whatever came in before the filter was attached is discarded unread.
        while recv(sniffer.0.as_raw_fd(), &mut [], MsgFlags::empty()).is_ok() {}
        Ok(sniffer)
    }

    /// The lowest TTL with which a reply arrived from outside.
    pub fn lowest_ttl(&self) -> Option<u8> {
        let arrivals = (0..MOST_PACKETS).map_while(|_| {
            let mut header = [0_u8; 40];
            let (_, from) =
                nix::sys::socket::recvfrom::<nix::sys::socket::LinkAddr>(self.0.as_raw_fd(), &mut header)
                    .ok()?;
            Some((header, from.is_some_and(|from| from.pkttype() == libc::PACKET_HOST)))
        });
        let ttl = |header: [u8; 40]| {
            let length = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
            match self.1 {
                IpAddr::V4(server) => (header[0] >> 4 == 4
                    && header[12..16] == server.octets()
                    && length(2) > 20 + LONGEST_TCP_HEADER)
                    .then_some(header[8]),
                IpAddr::V6(server) => (header[0] >> 4 == 6
                    && header[8..24] == server.octets()
                    && length(4) > LONGEST_TCP_HEADER)
                    .then_some(header[7]),
            }
        };
        arrivals.filter(|(_, incoming)| *incoming).filter_map(|(header, _)| ttl(header)).min()
    }
}
