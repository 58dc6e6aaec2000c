//! What the host's files say: each module adds its readers to `HostRoot`.

mod cni;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod identity;
mod instance;
mod layers;
mod link_files;
mod settings;
mod sysctl_files;

pub use self::identity::kernel_release;
