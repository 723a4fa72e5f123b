//! What a store's calls take values from, and put them into.

use crate::tensor::values::{OnHost, Values};
use crate::{Element, Error, Memory, Result, Tensor};

/// What is given to a store for one key. It is only read.
///
/// - `&[T]`, `&[T; N]`, `&Vec<T>` or [`Values`];
/// - `&mut` any [`Tensor`], such as one on a GPU;
/// - a [`RowSparse`], or for a `pushpull` [`InPlace`];
/// - an array or a `Vec` of those, or `&Vec<Vec<T>>`: one per device, which a push sums.
pub trait Inputs<'a>: sealed::Inputs<'a> {}

impl<'a, I: sealed::Inputs<'a>> Inputs<'a> for I {}

/// Where a store puts one key's value: `&mut` any [`Tensor`], or an array or a `Vec` of those, or
/// `&mut Vec<Vec<T>>`. All get the same.
pub trait Outputs<'a>: sealed::Outputs<'a> {}

impl<'a, O: sealed::Outputs<'a>> Outputs<'a> for O {}

/// As the inputs of a [`pushpull`](super::KVStore::pushpull): the outputs are pushed.
#[derive(Clone, Copy, Debug)]
pub struct InPlace;

/// Some rows of a value, for a push. The others are absent, which to an optimizer is not zero.
#[derive(Debug)]
pub struct RowSparse<'a, I> {
    rows: &'a [usize],
    row_len: usize,
    values: I,
}

impl<'a, I: Inputs<'a>> RowSparse<'a, I> {
    /// `values` has `row_len` elements for each of `rows`, which may be in any order. A row that
    /// comes twice is summed.
    pub fn new(rows: &'a [usize], row_len: usize, values: I) -> Self {
        Self { rows, row_len, values }
    }
}

/// One device's value, on the host.
pub(super) struct Piece<'a> {
    pub values: OnHost<'a>,
    /// With the length of each.
    pub rows: Option<(&'a [usize], usize)>,
}

#[derive(Default)]
pub struct Given<'a> {
    pub(super) pieces: Vec<Piece<'a>>,
    pub(super) has_rows: bool,
    pub(super) is_in_place: bool,
    /// Why some input is not among the pieces.
    pub(super) failure: Option<Error>,
}

impl<'a> Given<'a> {
    pub(super) fn of(inputs: impl Inputs<'a>) -> Self {
        let mut given = Self::default();
        inputs.add_to(&mut given);
        given
    }

    pub(super) fn add(&mut self, values: Result<OnHost<'a>>) {
        match values {
            Ok(values) => self.pieces.push(Piece { values, rows: None }),
            Err(cause) => self.failure = Some(cause),
        }
    }
}

pub(super) fn lend<'a>(outputs: impl Outputs<'a>) -> Result<Vec<Memory<'a>>> {
    let mut lent = Vec::new();
    outputs.add_to(&mut lent).map(|()| lent)
}

mod sealed {
    use super::*;

    #[diagnostic::on_unimplemented(note = "a store borrows its values, as in `&values`")]
    pub trait Inputs<'a> {
        fn add_to(self, given: &mut Given<'a>);
    }

    #[diagnostic::on_unimplemented(note = "a store borrows its outputs, as in `&mut values`")]
    pub trait Outputs<'a> {
        fn add_to(self, lent: &mut Vec<Memory<'a>>) -> Result<()>;
    }

    impl<'a> Inputs<'a> for Values<'a> {
        fn add_to(self, given: &mut Given<'a>) {
            given.add(Ok(OnHost::Borrowed(self)));
        }
    }

    macro_rules! slices {
        ($([$($generics:tt)*] $slice:ty;)*) => {$(
            impl<'a, T: Element, $($generics)*> Inputs<'a> for &'a $slice {
                fn add_to(self, given: &mut Given<'a>) {
                    Values::new(self).add_to(given);
                }
            }
        )*};
    }
    slices! { [] [T]; [] Vec<T>; [const N: usize] [T; N]; }

    impl<'a, T: Tensor + ?Sized> Inputs<'a> for &'a mut T {
        fn add_to(self, given: &mut Given<'a>) {
            given.add(self.memory().and_then(Memory::into_read));
        }
    }

    impl<'a, T: Tensor + ?Sized> Outputs<'a> for &'a mut T {
        fn add_to(self, lent: &mut Vec<Memory<'a>>) -> Result<()> {
            self.memory().map(|memory| lent.push(memory))
        }
    }

    impl<'a, T: Element> Inputs<'a> for &'a Vec<Vec<T>> {
        fn add_to(self, given: &mut Given<'a>) {
            self.iter().for_each(|one| one.add_to(given));
        }
    }

    impl<'a, T: Element> Outputs<'a> for &'a mut Vec<Vec<T>> {
        fn add_to(self, lent: &mut Vec<Memory<'a>>) -> Result<()> {
            lent.extend(self.iter_mut().map(|one| Memory::host(one)));
            Ok(())
        }
    }

    impl<'a> Inputs<'a> for InPlace {
        fn add_to(self, given: &mut Given<'a>) {
            given.is_in_place = true;
        }
    }

    impl<'a, I: Inputs<'a>> Inputs<'a> for RowSparse<'a, I> {
        fn add_to(self, given: &mut Given<'a>) {
            let before = given.pieces.len();
            self.values.add_to(given);
            given.has_rows = true;
            given.pieces[before..]
                .iter_mut()
                .for_each(|p| p.rows = Some((self.rows, self.row_len)));
        }
    }

    macro_rules! lists {
        ($([$($generics:tt)*] $list:ty;)*) => {$(
            impl<'a, T: Inputs<'a>, $($generics)*> Inputs<'a> for $list {
                fn add_to(self, given: &mut Given<'a>) {
                    self.into_iter().for_each(|one| one.add_to(given));
                }
            }

            impl<'a, T: Outputs<'a>, $($generics)*> Outputs<'a> for $list {
                fn add_to(self, lent: &mut Vec<Memory<'a>>) -> Result<()> {
                    self.into_iter().try_for_each(|one| one.add_to(lent))
                }
            }
        )*};
    }
    lists! { [] Vec<T>; [const N: usize] [T; N]; }
}
