//! A packet's mark, of which only some bits may be known.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// Zero where it is not known.
    value: u32,
    known: u32,
}

impl Mark {
    pub fn new(value: Option<u32>) -> Self {
        value.map_or_else(Self::default, |value| Self { value, known: u32::MAX })
    }

    pub fn value(self) -> Option<u32> {
        (self.known == u32::MAX).then_some(self.value)
    }

    /// `self & and ^ xor`.
    pub fn masked(self, and: u32, xor: u32) -> Self {
        let known = self.known | !and;
        Self { value: (self.value & and ^ xor) & known, known }
    }

    pub fn without(self, bits: u32) -> Self {
        Self { value: self.value & !bits, known: self.known & !bits }
    }

    /// What is known of a mark that is one of the two.
    pub fn or(self, other: Self) -> Self {
        self.without(!other.known | self.value ^ other.value)
    }

    /// Whether `self & mask == value`.
    pub fn equals(self, value: u32, mask: u32) -> Option<bool> {
        let masked = self.masked(mask, value);
        if masked.value != 0 { Some(false) } else { (masked.known == u32::MAX).then_some(true) }
    }

    pub fn bytes(self) -> Vec<Option<u8>> {
        let pairs = self.value.to_ne_bytes().into_iter().zip(self.known.to_ne_bytes());
        pairs.map(|(value, known)| (known == u8::MAX).then_some(value)).collect()
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(2000))]

    #[test]
    fn what_is_claimed_holds_for_the_real_mark(real: u32, hidden: u32, and: u32, xor: u32, other: u32, mask: u32) {
        let mark = Mark::new(Some(real)).without(hidden).masked(and, xor).or(Mark::new(Some(other)));
        for possible in [real & and ^ xor, other] {
            assert_ne!(mark.equals(possible & mask, mask), Some(false));
            assert_eq!(mark.equals(possible & mark.known, mark.known), Some(true));
        }
    }
}
