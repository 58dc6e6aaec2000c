//! The eBPF programs from userspace: fitting them to this kernel, attaching them, and reading them.

mod authors;
mod btf;
mod counters;
mod decode;
mod ends;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod hooks;
mod load;
mod preload;
mod programs;
mod requests;
mod ring;
mod shared;
mod symbols;
mod timings;
mod uplinks;
mod watchlist;

use nix::time::{ClockId, clock_gettime};
use probe_model::time::Time;

pub use self::{
    authors::Authors,
    error::LoadError,
    hooks::Hooks,
    load::{Wanted, load, require_root},
    programs::Depth,
    ring::Events,
};

/// The clock of the kernel's records.
pub fn now() -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Into::into).unwrap_or_default();
    Time(0) + since_boot
}

#[cfg(test)]
mod tests {
    /// The programs' own search, on a request in memory.
    fn bears_token(request: &str) -> bool {
        let from = |offset: u32| request.as_bytes().get(offset as usize..);
        probe_ebpf::token::is_borne(
            |offset| from(offset)?.first_chunk().copied(),
            |offset| Some(bytemuck::pod_read_unaligned(from(offset)?.get(..28)?)),
        )
    }

    #[test]
    fn the_models_numbers_are_linuxs() {
        for (errno, name, _) in probe_model::errno::Errno::KNOWN {
            assert_eq!(format!("{:?}", nix::errno::Errno::from_raw(errno.0)), *name);
        }
        let bounds = probe_ebpf::requests::LATENCY_BOUNDS.map(|microseconds| f64::from(microseconds) / 1e6);
        assert_eq!(probe_model::counts::LATENCY_BOUNDS, bounds);
        assert_eq!(probe_model::event::Packet::BUSY_FOR.as_nanos(), probe_ebpf::BUSY_WINDOW_NS.into());
    }

    #[test]
    fn the_tokens_header_is_found_wherever_it_stands_and_in_any_case() {
        for padding in (0..64).chain([1400, 4000]) {
            let request = |header: &str| format!("GET /{} HTTP/1.1\r\n{header}\r\n\r\n", "a".repeat(padding));
            assert!(bears_token(&request("X-aws-ec2-metadata-token: A")), "{padding}");
            assert!(bears_token(&request("X-Aws-Ec2-Metadata-Token:A")), "{padding}");
            for other in
                ["X-aws-ec2-metadata-token-ttl-seconds: 60", "X-aws-ec2-metadata-token: ", "Host: imds"]
            {
                assert!(!bears_token(&request(other)), "{padding} {other}");
            }
        }
    }
}
