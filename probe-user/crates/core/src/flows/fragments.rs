//! Which parts of a fragmented answer have been seen.

use std::ops::Range;

use probe_model::event::Packet;

/// The largest answer that resolvers send is 4096 bytes, and each hop may cut it anew.
const MAX_PARTS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Fragments {
    /// By their start.
    parts: Vec<Range<u32>>,
    length: Option<u32>,
}

impl Fragments {
    pub fn note(&mut self, packet: &Packet) {
        let Some(part) = packet.fragment_span().filter(|part| !self.parts.contains(part)) else { return };
        if packet.fragment.is_some_and(|fragment| fragment.is_last) {
            self.length = Some(part.end);
        }
        self.parts.insert(self.parts.partition_point(|known| known.start < part.start), part);
        self.parts.truncate(MAX_PARTS);
    }

    /// The kernel saw a first fragment, and no last one.
    pub fn note_first(&mut self) {
        self.parts.insert(0, 0..1);
    }

    pub fn lacks_some(&self) -> bool {
        let reached =
            self.parts.iter().fold(0, |end, part| if part.start <= end { end.max(part.end) } else { end });
        !self.parts.is_empty()
            && self.parts.len() < MAX_PARTS
            && self.length.is_none_or(|length| reached < length)
    }
}
