//! Plain data. Nothing here does I/O or reads a clock.

pub mod cluster;
pub mod event;
pub mod finding;
pub mod firewall;
pub mod host;
pub mod lookup;
pub mod network;
pub mod node;
pub mod step;
pub mod story;
pub mod target;
pub mod text;
pub mod time;
