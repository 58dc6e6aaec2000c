//! Gives any bytes to each parser, and what comes out to whatever uses it. Nothing may panic or hang.
//!
//! The seeded property tests and the fuzz targets both call these.

use probe_core::Engine;
use probe_linux::kernel::{self, fuzz::NODE};
use probe_model::{
    event::What,
    exchange::{Effect, Input, Settings},
    lookup::{Answer, Lookup},
    node::Place,
    target::{BuiltIn, Source, Target},
    time::Time,
};

pub use probe_linux::{kernel::fuzz::btf, node::host::fuzz::host_files};
pub use probe_netfilter::fuzz::ruleset;

pub use crate::recording::fuzz::recording;

/// A run of the ring's records.
pub fn records(bytes: &[u8]) {
    let mut inputs = kernel::fuzz::records(bytes);
    let addresses = inputs.iter().filter_map(|input| match input {
        Input::Event(event) => match &event.what {
            What::Connect(connect) => Some(connect.dialled),
            What::Packet(packet) => Some(packet.as_request().destination),
            What::Socket(socket) => Some(socket.tuple.destination),
            What::Stored(kept) => Some(kept.tuple.destination),
        },
        _ => None,
    });
    let target = |(address, built_in): (_, &BuiltIn)| Target {
        cluster_ip: true,
        ..built_in.at(address, Source::PodsResolver)
    };
    let targets = addresses.zip(BuiltIn::ALL.into_iter().cycle()).map(target).collect();
    inputs.insert(0, Input::Targets(targets));
    inputs.push(Input::Finish(Time(u64::MAX)));
    inputs.reverse();

    let mut engine = Engine::new(Settings { namespace: NODE, paths: true, ..Settings::default() });
    while let Some(input) = inputs.pop() {
        for effect in engine.step(input) {
            if let Effect::Lookup(lookup) = effect {
                let answer = match &lookup {
                    Lookup::PlaceOf(asked) => {
                        Answer::PlaceOf(Place { namespace: asked.namespace, ..Place::default() })
                    }
                    _ => Answer::Absent,
                };
                inputs.push(Input::Answer(Box::new(lookup), answer));
            }
        }
    }
    assert!(engine.is_settled(), "every flow is judged in the end");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    /// Mostly small numbers, which parsers take for kinds, lengths and flags.
    fn plausible_bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop_oneof![4 => Just(0), 3 => 0..20_u8, 1 => any::<u8>()], 0..most)
    }

    proptest! {
        #[test]
        fn any_records_are_judged(bytes in plausible_bytes(4000)) {
            super::records(&bytes);
        }

        #[test]
        fn any_ruleset_is_walked_to_an_end(bytes in plausible_bytes(2000)) {
            super::ruleset(&bytes);
        }
    }
}
