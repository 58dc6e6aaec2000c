//! BTF and the ring's records, for the fuzzer.

use std::{collections::HashMap, time::Duration};

use probe_ebpf::records::Dropped;
use probe_model::{event::Namespace, exchange::Input};

use super::{btf::Btf, decode::Decoder, symbols::Symbols};

/// The namespace that half of the records are in.
pub const NODE: Namespace = Namespace(0xf000_0000);

/// A kernel's BTF file.
pub fn btf(bytes: &[u8]) {
    if let Ok(btf) = Btf::parse(bytes) {
        _ = (btf.layout(), btf.enumerators("skb_drop_reason"), btf.tracepoint_arguments("kfree_skb"));
    }
}

/// A run of records, each in a slot of the largest one's size.
pub fn records(bytes: &[u8]) -> Vec<Input> {
    let mut decoder = Decoder::new(NODE, HashMap::new(), Symbols::default(), Duration::from_millis(4));
    let mut inputs = vec![Input::Tracing(true)];
    for slot in bytes.chunks(size_of::<Dropped>()) {
        let mut record = slot.to_vec();
        if let Some(head) = record.first_chunk_mut::<{ size_of::<probe_ebpf::records::Head>() }>() {
            let mut fields: probe_ebpf::records::Head = bytemuck::pod_read_unaligned(head);
            (fields.kind, fields.namespace) = (fields.kind % 16, NODE.0 + fields.namespace % 2);
            fields.namespace_salt &= 1 << 7;
            head.copy_from_slice(bytemuck::bytes_of(&fields));
        }
        decoder.decode(&record, &mut inputs);
    }
    inputs
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::super::btf::tests::sample;

    proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(200))]

        #[test]
        fn damaged_btf_is_refused_or_read(edits in prop::collection::vec(any::<(Index, u8)>(), 1..8)) {
            let mut file = sample();
            edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut file) = byte);
            super::btf(&file);
        }
    }
}
