//! Every line of proof and advice, by the stage of the path.

/// Makes a function for each line, from its arguments and what `format!` takes.
macro_rules! sentences {
    ($($name:ident($($argument:ident: $type:ty),*) => $text:literal $(, $value:expr)*;)*) => {
        $(pub fn $name($($argument: $type),*) -> crate::words::Sentence {
            crate::words::Sentence(format!($text $(, $value)*))
        })*
    };
}

mod between;
mod cluster;
mod culprits;
mod firewall;
mod misrouting;
mod nat;
mod neighbours;
mod origins;
mod routing;
mod server;
mod silence;
mod wiring;

pub use self::{
    between::*, cluster::*, culprits::*, firewall::*, misrouting::*, nat::*, neighbours::*, origins::*,
    routing::*, server::*, silence::*, wiring::*,
};
