//! What one rank pushes: its devices' values, checked against the key and summed.

use super::operands::{Given, Piece};
use crate::compute::kernels::{Combine, Extent, Reducer, Weighting, widen_with_overflow};
use crate::store_client::rows::Rows;
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::tensor::{DType, Span};
use crate::{Error, Result};

pub(super) enum Summand<'a> {
    /// At least one piece, each of the key's layout.
    Whole(Vec<Piece<'a>>),
    /// The values are of the key's type, or f32 if a sum does not fit that.
    Rows(Rows, OwnedValues),
}

impl<'a> Summand<'a> {
    /// An input error continues a sentence that starts with the push.
    pub fn new(given: Given<'a>, key: Layout) -> Result<Self> {
        let Given { pieces, is_in_place, failure, .. } = given;
        failure.map_or(Ok(()), Err)?;
        if is_in_place {
            return Err(Error::input("is InPlace, which must be the only input of a pushpull"));
        }
        let first = pieces.first().ok_or_else(|| Error::input("has no value"))?;
        let row_len = first.rows.map(|(_, row_len)| row_len);
        for Piece { values, rows } in &pieces {
            if rows.map(|(_, row_len)| row_len) != row_len {
                return Err(Error::input("mixes rows of one length with other values"));
            }
            let len = rows.map_or(key.len, |(rows, row_len)| rows.len().saturating_mul(row_len));
            let (found, needed) = (values.as_values().layout(), Layout { len, ..key });
            if found != needed {
                return Err(Error::input(format_args!("has {found}, not {needed}")));
            }
        }
        match row_len {
            None => Ok(Self::Whole(pieces)),
            Some(_) if !key.dtype.is_float() => Err(Error::input("has rows of integers")),
            Some(row_len) => sum_rows(&pieces, row_len, key),
        }
    }
}

/// `sum` has the layout of the pieces. Returns its overflow array, which is usually empty.
pub(super) fn sum_whole(pieces: &[Piece<'_>], dtype: DType, sum: &mut [u8]) -> Vec<f32> {
    let addends = pieces.iter().map(|piece| piece.values.as_values().as_bytes());
    add_up(&mut Reducer::new(), dtype, addends, sum)
}

fn add_up<'a>(
    folder: &mut Reducer,
    dtype: DType,
    mut addends: impl ExactSizeIterator<Item = &'a [u8]>,
    sum: &mut [u8],
) -> Vec<f32> {
    if addends.len() == 1 {
        sum.copy_from_slice(addends.next().unwrap_or_default());
        return Vec::new();
    }
    let weighting = Weighting { weight: 1.0, contributors: 1, weighted: false };
    let inputs = addends.map(|addend| (weighting, Span::read_only(addend)));
    // SAFETY: all are borrowed for this call, and only `sum` is written.
    unsafe { folder.fold((dtype, Combine::Sum, Extent::Host), inputs, Span::of(sum), &[]) };
    folder.take_overflow()
}

fn sum_rows(pieces: &[Piece<'_>], row_len: usize, key: Layout) -> Result<Summand<'static>> {
    fn ids<'a>(piece: &Piece<'a>) -> &'a [usize] {
        piece.rows.map_or(&[], |(ids, _)| ids)
    }
    let rows = Rows::new(pieces.iter().flat_map(ids).copied().collect(), row_len, key)?;
    let row_bytes = row_len * key.dtype.size();
    let mut all: Vec<(usize, &[u8])> = Vec::new();
    for piece in pieces {
        let values = piece.values.as_values().as_bytes().chunks(row_bytes);
        all.extend(ids(piece).iter().copied().zip(values));
    }
    all.sort_by_key(|&(id, _)| id);
    let (mut sums, mut folder) = (OwnedValues::zeros(rows.layout(key))?, Reducer::new());
    let mut overflow = Vec::new();
    let by_row = sums.bytes_mut().chunks_mut(row_bytes).zip(all.chunk_by(|a, b| a.0 == b.0));
    for (index, (sum, same)) in by_row.enumerate() {
        let of_row = add_up(&mut folder, key.dtype, same.iter().map(|&(_, row)| row), sum);
        if !of_row.is_empty() {
            overflow.resize(index * row_len, 0.0);
            overflow.extend(of_row);
        }
    }
    if !overflow.is_empty() {
        let wide = widen_with_overflow(sums.as_values(), &overflow, 1.0);
        sums = OwnedValues::new(Values::new(&wide))?;
    }
    Ok(Summand::Rows(rows, sums))
}
