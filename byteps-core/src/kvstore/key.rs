//! What a value is stored under.

use std::fmt;

use crate::log::Text;

/// An integer or a string. Both convert into it, and `3` is not `"3"`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreKey(Form);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    Number(i128),
    Name(String),
}

macro_rules! keys {
    ($form:ident, $convert:expr, $($given:ty),*) => {$(
        impl From<$given> for StoreKey {
            fn from(key: $given) -> Self {
                Self(Form::$form($convert(key)))
            }
        }
    )*};
}
keys!(Number, |key| key as i128, i32, u32, i64, u64, usize);
keys!(Number, |&key| key as i128, &i32, &u32, &i64, &u64, &usize);
keys!(Name, String::from, &str, String, &String);
keys!(Name, |key: &&str| String::from(*key), &&str);

impl StoreKey {
    /// What ranks and checkpoints know it by.
    pub(super) fn name(&self) -> String {
        match &self.0 {
            Form::Number(number) => number.to_string(),
            Form::Name(name) => format!("'{name}'"),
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
