//! BTF and the ring's records; see [`crate::fuzz`].

use std::{collections::HashMap, time::Duration};

use probe_ebpf::records::Dropped;

use super::{btf::Btf, decode::Decoder, symbols::Symbols};
use crate::{
    engine::{Effect, Engine, Input, Settings},
    model::{
        event::{Namespace, What},
        lookup::{Answer, Lookup},
        node::Place,
        target::{Target, TargetKind},
        time::Time,
    },
};

/// A kernel's BTF file.
pub fn btf(bytes: &[u8]) {
    if let Ok(btf) = Btf::parse(bytes) {
        _ = (btf.layout(), btf.enumerators("skb_drop_reason"), btf.tracepoint_arguments("kfree_skb"));
    }
}

/// A run of records, each in a slot of the largest one's size.
pub fn records(bytes: &[u8]) {
    const NODE: Namespace = Namespace(0xf000_0000);
    let mut decoder = Decoder::new(NODE, HashMap::new(), Symbols::default(), Duration::from_millis(4));
    let mut inputs = vec![Input::Tracing(true)];
    for slot in bytes.chunks(size_of::<Dropped>()) {
        let mut record = slot.to_vec();
        if let Some(head) = record.first_chunk_mut::<{ size_of::<probe_ebpf::records::Head>() }>() {
            let mut own: probe_ebpf::records::Head = bytemuck::pod_read_unaligned(head);
            (own.kind, own.namespace) = (own.kind % 16, NODE.0 + own.namespace % 2);
            own.namespace_salt &= 1 << 7;
            head.copy_from_slice(bytemuck::bytes_of(&own));
        }
        decoder.decode(&record, &mut inputs);
    }
    let addresses = inputs.iter().filter_map(|input| match input {
        Input::Event(event) => match &event.what {
            What::Connect(connect) => Some(connect.dialled),
            What::Packet(packet) => Some(packet.as_request().destination),
            What::Socket(socket) => Some(socket.tuple.destination),
        },
        _ => None,
    });
    let target =
        |(address, kind)| Target { kind, address, source: String::new(), default: false, cluster_ip: true };
    let targets = addresses.zip(TargetKind::NETWORK.into_iter().cycle()).map(target).collect();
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
                    _ => Answer::Nothing,
                };
                inputs.push(Input::Answer(Box::new(lookup), answer));
            }
        }
    }
    assert!(engine.is_settled(), "every flow is judged in the end");
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::super::btf::tests::sample;
    use crate::fuzz::{plausible_bytes, seeded};

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn damaged_btf_is_refused_or_read(edits in prop::collection::vec(any::<(Index, u8)>(), 1..8)) {
            let mut file = sample();
            edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut file) = byte);
            super::btf(&file);
        }

        #[test]
        fn any_records_are_judged(bytes in plausible_bytes(4000)) {
            super::records(&bytes);
        }
    }
}
