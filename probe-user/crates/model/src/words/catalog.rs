//! Turns the tables of causes and origins into types.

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
pub(super) use catalog;

/// Makes `Cause`, a type in `fault` for each cause's details, and `Fault`, which is any of those.
macro_rules! causes {
    ($($cause:ident $id:literal ($($field:ident: $type:ty),* $(; $($optional:ident: $inner:ty),*)?) $texts:tt)*) => {
        super::catalog::catalog! { Cause: $($cause $id $texts)* }

        pub mod fault {
            use super::*;
            $(
                #[derive(Clone, Debug, PartialEq)]
                pub struct $cause { $(pub $field: $type,)* $($(pub $optional: Option<$inner>,)*)? }

                impl $cause {
                    #[allow(clippy::allow_attributes, clippy::new_without_default, reason = "only some have no fields")]
                    pub fn new($($field: impl Into<$type>),*) -> Self {
                        Self { $($field: $field.into(),)* $($($optional: None,)*)? }
                    }

                    $($(pub fn $optional(mut self, value: impl Into<$inner>) -> Self {
                        self.$optional = Some(value.into());
                        self
                    })*)?
                }

                impl From<$cause> for Fault {
                    fn from(details: $cause) -> Self {
                        Self::$cause(details)
                    }
                }
            )*
        }

        /// A cause with its details.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Fault { $($cause(fault::$cause),)* }

        impl Fault {
            pub fn cause(&self) -> Cause {
                match self { $(Self::$cause(_) => Cause::$cause,)* }
            }

            /// As JSON has them.
            pub(crate) fn details(&self) -> Vec<(&'static str, Option<serde_json::Value>)> {
                match self {
                    $(Self::$cause(fault::$cause { $($field,)* $($($optional,)*)? }) => vec![
                        $((stringify!($field), Some(serde_json::json!($field))),)*
                        $($((stringify!($optional), $optional.as_ref().map(|value| serde_json::json!(value))),)*)?
                    ],)*
                }
            }
        }
    };
}
pub(super) use causes;
