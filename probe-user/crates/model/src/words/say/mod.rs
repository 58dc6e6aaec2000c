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
mod changes;
mod cluster;
mod culprits;
mod dataplanes;
mod firewall;
mod launch;
mod misrouting;
mod nat;
mod neighbours;
mod origins;
mod policies;
mod routing;
mod server;
mod silence;
mod slow;
mod vpc;
mod vpc_hops;
mod wiring;

pub use self::{
    between::*, changes::*, cluster::*, culprits::*, dataplanes::*, firewall::*, launch::*, misrouting::*,
    nat::*, neighbours::*, origins::*, policies::*, routing::*, server::*, silence::*, slow::*, vpc::*,
    vpc_hops::*, wiring::*,
};

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
