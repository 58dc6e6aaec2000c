//! Linux's error numbers, which recordings hold and any system may replay.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident = $number:literal $meaning:literal,)*) => {
        impl Errno {
            $(pub const $name: Self = Self($number);)*

            /// Those that a client's socket reports, with their names and meanings.
            pub const KNOWN: &[(Self, &str, &str)] = &[$((Self::$name, stringify!($name), $meaning),)*];
        }
    };
}

errnos! {
    EPERM = 1 "operation not permitted",
    ENXIO = 6 "no such device or address",
    EAGAIN = 11 "try again",
    ENOMEM = 12 "out of memory",
    EACCES = 13 "permission denied",
    ENODEV = 19 "no such device",
    EINVAL = 22 "invalid argument",
    EPIPE = 32 "broken pipe",
    EAFNOSUPPORT = 97 "address family not supported by protocol",
    EADDRINUSE = 98 "address already in use",
    EADDRNOTAVAIL = 99 "cannot assign requested address",
    ENETDOWN = 100 "network is down",
    ENETUNREACH = 101 "network is unreachable",
    ECONNRESET = 104 "connection reset by peer",
    ENOBUFS = 105 "no buffer space available",
    ETIMEDOUT = 110 "connection timed out",
    ECONNREFUSED = 111 "connection refused",
    EHOSTUNREACH = 113 "no route to host",
}

impl Errno {
    pub fn name(self) -> Option<&'static str> {
        Self::KNOWN.iter().find(|(known, ..)| *known == self).map(|(_, name, _)| *name)
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::KNOWN.iter().find(|(known, ..)| known == self) {
            Some((.., meaning)) => f.write_str(meaning),
            None => write!(f, "errno {}", self.0),
        }
    }
}
