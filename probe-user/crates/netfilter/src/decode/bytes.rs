//! Netlink's attributes, and the fields of C structs. Only what is asked for is read.

use std::net::IpAddr;

use crate::packet::ip_from;

pub const NESTED: u16 = 0x8000;

pub fn native(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The text in a NUL-padded field.
pub fn from_c(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text_attribute(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

/// A run of attributes. What is malformed reads as absent.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let [a, b, c, d] = *self.0.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = self.0.get(4..length)?;
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & 0x3fff, value))
    }
}

impl<'a> Attributes<'a> {
    /// The attributes that follow a message's fixed header.
    pub fn after(message: &'a [u8], header: usize) -> Self {
        Self(message.get(header..).unwrap_or_default())
    }

    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    /// The elements of a list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.map(|(_, value)| Self(value))
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.get(kind).map(from_c)
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        ip_from(self.get(kind)?)
    }

    pub fn native(self, kind: u16) -> Option<u32> {
        native(self.get(kind)?, 0)
    }

    /// A big-endian number of any width.
    pub fn big(self, kind: u16) -> Option<u64> {
        Some(self.get(kind)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }
}
