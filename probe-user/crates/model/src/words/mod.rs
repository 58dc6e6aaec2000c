//! The texts of the causes and origins. They stand here once, and feed findings, `probe explain` and the docs.

mod causes;
mod drop_reasons;
mod error_strings;
mod origins;

pub use causes::Cause;
pub use drop_reasons::drop_reason;
pub use error_strings::ERROR_STRINGS;
pub use origins::Origin;

pub struct Text {
    pub id: &'static str,
    /// The verdict, in one sentence.
    pub summary: &'static str,
    /// How it comes about, and how probe tells.
    pub background: &'static str,
    pub fix: &'static str,
}

/// Makes an enum whose variants each have a [`Text`].
macro_rules! catalog {
    ($name:ident: $($variant:ident $id:literal { $summary:literal, $background:literal, $fix:literal })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn text(self) -> &'static super::Text {
                match self {
                    $(Self::$variant => &super::Text { id: $id, summary: $summary, background: $background, fix: $fix },)*
                }
            }

            pub fn id(self) -> &'static str {
                self.text().id
            }


        }
    };
}
use catalog;
