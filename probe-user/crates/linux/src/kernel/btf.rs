//! Finds field offsets and enumerators in the kernel's BTF.
//!
//! aya's own reader keeps these private. This one only indexes where each type starts, which takes a few
//! milliseconds and a tenth of the file's size.

use std::{cell::OnceCell, collections::HashMap};

use probe_ebpf::layout::{ABSENT, Layout, SOURCES, Source};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;
const TYPE_HEADER: usize = 12;
/// Bounds the following of typedefs and anonymous members, which a damaged file could make circular.
const MAX_DEPTH: usize = 8;
const MAX_MEMBERS_VISITED: usize = 10_000;

mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const TYPEDEF: u32 = 8;
    pub const RESTRICT: u32 = 11;
    pub const FUNC: u32 = 12;
    pub const FUNC_PROTO: u32 = 13;
    pub const VAR: u32 = 14;
    pub const DATASEC: u32 = 15;
    pub const DECL_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtfError {
    #[error("it is not BTF, or it is cut short")]
    Malformed,
    #[error("it has a type of kind {0}, which is newer than this probe")]
    UnknownKind(u32),
    #[error("it has no field {1} in struct {0}")]
    MissingField(&'static str, &'static str),
    #[error("its socket's protocol is a bit field, as in RHEL 8's 4.18, and probe needs Linux 5.10 or later")]
    OldSockets,
}

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where type `id` starts is at `id - 1`.
    starts: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    has_bitfields: bool,
    /// A size, or another type's id.
    size_or_type: u32,
    items: &'a [u8],
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn type_at(types: &[u8], at: usize) -> Result<Type<'_>, BtfError> {
    let header = |offset| word(types, at + offset).ok_or(BtfError::Malformed);
    let info = header(4)?;
    let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
    let length = match kind {
        kind::INT | kind::VAR | kind::DECL_TAG => 4,
        kind::ARRAY => 12,
        kind::STRUCT | kind::UNION | kind::DATASEC | kind::ENUM64 => 12 * count,
        kind::ENUM | kind::FUNC_PROTO => 8 * count,
        ..=kind::ENUM64 => 0,
        _ => return Err(BtfError::UnknownKind(kind)),
    };
    let items = types.get(at + TYPE_HEADER..at + TYPE_HEADER + length).ok_or(BtfError::Malformed)?;
    Ok(Type { name: header(0)?, kind, has_bitfields: info >> 31 == 1, size_or_type: header(8)?, items })
}

impl<'a> Btf<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, BtfError> {
        let section = |at: usize| {
            let start = word(file, 4)? as usize + word(file, at)? as usize;
            file.get(start..start + word(file, at + 4)? as usize)
        };
        let (true, Some(types), Some(strings)) =
            (file.starts_with(&MAGIC.to_ne_bytes()), section(8), section(16))
        else {
            return Err(BtfError::Malformed);
        };
        let (mut starts, mut at) = (Vec::new(), 0);
        while at < types.len() {
            starts.push(at as u32);
            at += TYPE_HEADER + type_at(types, at)?.items.len();
        }
        Ok(Self { types, strings, starts })
    }

    fn by_id(&self, id: u32) -> Option<Type<'a>> {
        type_at(self.types, *self.starts.get(id.checked_sub(1)? as usize)? as usize).ok()
    }

    fn string(&self, offset: u32) -> &'a [u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        rest.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    fn all(&self) -> impl Iterator<Item = Type<'a>> {
        self.starts.iter().filter_map(|start| type_at(self.types, *start as usize).ok())
    }

    fn find(&self, kind: u32, name: &str) -> Option<Type<'a>> {
        self.all().find(|found| found.kind == kind && self.string(found.name) == name.as_bytes())
    }

    fn without_qualifiers(&self, id: u32) -> Option<Type<'a>> {
        let is_alias = |found: &Type| matches!(found.kind, kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG);
        std::iter::successors(self.by_id(id), |found| self.by_id(found.size_or_type))
            .take(MAX_DEPTH)
            .find(|found| !is_alias(found))
    }

    /// The offset in bits and the type of a member, also inside anonymous structs and unions.
    fn member(&self, outer: Type<'a>, name: &str) -> Option<(u32, u32)> {
        let mut pending = vec![(outer, 0_u32)];
        let mut visited = 0;
        while let Some((parent, base)) = pending.pop() {
            if !matches!(parent.kind, kind::STRUCT | kind::UNION) {
                continue;
            }
            for member in parent.items.chunks_exact(12) {
                visited += 1;
                let (own_name, id, position) =
                    (self.string(word(member, 0)?), word(member, 4)?, word(member, 8)?);
                let bits = if parent.has_bitfields { position & 0xff_ffff } else { position };
                let offset = base.checked_add(bits).filter(|_| visited < MAX_MEMBERS_VISITED)?;
                if own_name == name.as_bytes() {
                    return Some((offset, id));
                }
                if own_name.is_empty() {
                    pending.extend(self.without_qualifiers(id).map(|inner| (inner, offset)));
                }
            }
        }
        None
    }

    fn offset(&self, root: Type<'a>, path: &str) -> Option<u32> {
        let (mut parent, mut total) = (Some(root), 0_u32);
        for name in path.split('.') {
            let (bits, id) = self.member(parent?, name).filter(|(bits, _)| bits % 8 == 0)?;
            (parent, total) = (self.without_qualifiers(id), total.checked_add(bits / 8)?);
        }
        Some(total)
    }

    pub fn enumerators(&self, name: &str) -> Vec<(String, u32)> {
        let items = self.find(kind::ENUM, name).map(|found| found.items).unwrap_or_default();
        let entry =
            |item| Some((String::from_utf8_lossy(self.string(word(item, 0)?)).into_owned(), word(item, 4)?));
        items.chunks_exact(8).filter_map(entry).collect()
    }

    /// How many arguments a tracepoint passes.
    pub fn tracepoint_arguments(&self, name: &str) -> Option<usize> {
        let pointer = self.by_id(self.find(kind::TYPEDEF, &format!("btf_trace_{name}"))?.size_or_type)?;
        // The first is the tracepoint's private data.
        (self.by_id(pointer.size_or_type)?.items.len() / 8).checked_sub(1)
    }

    /// The functions and typedefs that have these names.
    pub fn attach_points(&self, names: Vec<String>) -> AttachPoints {
        let named = |(index, found): (usize, Type)| {
            let rest = self
                .strings
                .get(found.name as usize..)
                .filter(|_| matches!(found.kind, kind::FUNC | kind::TYPEDEF))?;
            let name = names
                .iter()
                .find(|name| rest.strip_prefix(name.as_bytes()).is_some_and(|end| end.starts_with(&[0])))?;
            Some((index, found.kind, name.clone()))
        };
        AttachPoints { known: self.all().enumerate().filter_map(named).collect(), parsed: OnceCell::new() }
    }

    pub fn layout(&self) -> Result<Layout, BtfError> {
        let mut structs = HashMap::<&[u8], Option<Type>>::new();
        for source in SOURCES {
            if let Source::Required(name, _)
            | Source::Optional(name, _)
            | Source::Bit(name, _)
            | Source::Size(name) = source
            {
                structs.insert(name.as_bytes(), None);
            }
        }
        for found in self.all().filter(|found| found.kind == kind::STRUCT) {
            if let Some(slot @ None) = structs.get_mut(self.string(found.name)) {
                *slot = Some(found);
            }
        }
        let root = |name: &str| structs.get(name.as_bytes()).copied().flatten();
        let offset = |name, path| self.offset(root(name)?, path);
        // The programs would load there, and then see no socket.
        let protocol =
            root("sock").and_then(|sock| self.without_qualifiers(self.member(sock, "sk_protocol")?.1));
        if protocol.is_some_and(|protocol| protocol.size_or_type != 2) {
            return Err(BtfError::OldSockets);
        }
        let mut layout = [ABSENT; SOURCES.len()];
        for (value, source) in layout.iter_mut().zip(SOURCES) {
            let found = match *source {
                Source::Required(name, path) => {
                    Some(offset(name, path).ok_or(BtfError::MissingField(name, path))?)
                }
                Source::Optional(name, path) => offset(name, path),
                Source::Bit(name, member) => root(name).and_then(|found| Some(self.member(found, member)?.0)),
                Source::Size(name) => root(name).map(|found| found.size_or_type),

                Source::Enumerator(name, wanted) => self
                    .enumerators(name)
                    .into_iter()
                    .find(|(enumerator, _)| enumerator == wanted)
                    .map(|(_, value)| value),
                Source::Loader => None,
            };
            *value = found.unwrap_or(ABSENT);
        }
        Ok(layout)
    }
}

/// What aya needs of the kernel's BTF to load programs. It would take six times the file's size to parse that.
pub struct AttachPoints {
    /// Each with its place among all types, and its kind.
    known: Vec<(usize, u32, String)>,
    parsed: OnceCell<aya::Btf>,
}

impl AttachPoints {
    pub fn has(&self, name: &str) -> bool {
        self.known.iter().any(|(.., known)| known == name)
    }

    /// BTF in which these have their ids, and all else is blank.
    pub fn btf(&self) -> anyhow::Result<&aya::Btf> {
        if let Some(parsed) = self.parsed.get() {
            return Ok(parsed);
        }
        // The header takes the room of two types.
        let (mut words, mut strings) = (vec![[0_u32; 3]; 2], vec![0]);
        for (index, kind, name) in &self.known {
            words.resize(2 + index, [0, kind::POINTER << 24, 0]);
            words.push([strings.len() as u32, kind << 24, 0]);
            strings.extend(name.bytes().chain([0]));
        }
        let length = ((words.len() - 2) * TYPE_HEADER) as u32;
        let [low, high] = MAGIC.to_ne_bytes();
        words[0] = [u32::from_ne_bytes([low, high, 1, 0]), 2 * TYPE_HEADER as u32, 0];
        words[1] = [length, length, strings.len() as u32];
        strings.resize(strings.len().next_multiple_of(TYPE_HEADER), 0);
        words.extend(strings.chunks_exact(TYPE_HEADER).map(bytemuck::pod_read_unaligned::<[u32; 3]>));
        let parsed = aya::Btf::parse(bytemuck::cast_slice(&words), aya::Endianness::default())?;
        Ok(self.parsed.get_or_init(|| parsed))
    }

    /// Frees the parsed BTF, which takes 8 MiB even with blank types.
    pub fn shrink(&mut self) {
        self.parsed.take();
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// `struct outer { int a; union { alias b; }; }`, where `alias` is `struct { int a; int c; }`.
    pub fn sample() -> Vec<u8> {
        let strings = b"\0outer\0a\0b\0c\0";
        let (outer, a, b, c) = (1, 7, 9, 11);
        let types: Vec<u32> = [
            &[0, kind::INT << 24, 4, 32][..],
            &[0, kind::STRUCT << 24 | 2, 8, a, 1, 0, c, 1, 32],
            &[0, kind::TYPEDEF << 24, 2],
            &[0, kind::UNION << 24 | 1, 8, b, 3, 0],
            &[outer, kind::STRUCT << 24 | 2, 16, a, 1, 0, 0, 4, 64],
        ]
        .concat();
        let length = types.len() as u32 * 4;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), &strings[..]].concat()
    }

    #[test]
    fn a_path_leads_through_anonymous_unions_and_typedefs() {
        let file = sample();
        let btf = Btf::parse(&file).unwrap();
        let outer = btf.find(kind::STRUCT, "outer").unwrap();
        assert_eq!(btf.offset(outer, "b.c"), Some(12));
        assert_eq!(btf.offset(outer, "c"), None);
    }

    #[test]
    fn a_missing_required_field_is_named() {
        assert_eq!(Btf::parse(&sample()).unwrap().layout(), Err(BtfError::MissingField("sk_buff", "head")));
    }

    #[test]
    fn sockets_with_bit_fields_are_refused() {
        let strings = b"\0sock\0sk_protocol\0";
        let types = [0, kind::INT << 24, 4, 32, 1, 1 << 31 | kind::STRUCT << 24 | 1, 4, 6, 1, 8 << 24 | 8];
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, 40, 40, strings.len() as u32];
        let file = [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), &strings[..]].concat();
        assert_eq!(Btf::parse(&file).unwrap().layout(), Err(BtfError::OldSockets));
    }

    #[test]
    fn every_truncation_is_refused() {
        let file = sample();
        for length in 0..file.len() {
            assert!(Btf::parse(&file[..length]).is_err(), "{length} bytes");
        }
    }
}
