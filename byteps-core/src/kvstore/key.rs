//! The keys of a store.

use std::fmt;

use crate::log::Text;

/// The key of a stored value: an integer or a string. Both convert into it, and `3` is not `"3"`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreKey(KeyForm);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum KeyForm {
    Number(i128),
    Name(String),
}

macro_rules! keys {
    ($form:ident, $convert:expr, $($source:ty),*) => {$(
        impl From<$source> for StoreKey {
            fn from(key: $source) -> Self {
                Self(KeyForm::$form($convert(key)))
            }
        }
    )*};
}
keys!(Number, |key| key as i128, i32, u32, i64, u64, usize);
keys!(Number, |&key| key as i128, &i32, &u32, &i64, &u64, &usize);
keys!(Name, String::from, &str, String, &String);
keys!(Name, |key: &&str| String::from(*key), &&str);

impl StoreKey {
    /// The key as text, which names its tensor in operations and checkpoints. A string is quoted,
    /// so that it differs from an integer.
    pub(super) fn name(&self) -> String {
        match &self.0 {
            KeyForm::Number(number) => number.to_string(),
            KeyForm::Name(name) => format!("'{name}'"),
        }
    }
}

impl fmt::Display for StoreKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text(&self.name()).fmt(f)
    }
}

impl fmt::Debug for StoreKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
