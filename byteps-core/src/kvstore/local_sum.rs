//! What one rank pushes: its devices' values, checked against the key and summed.

use super::operands::{DeviceValue, StoreInputs};
use crate::compute::kernels::{Combine, Extent, Reducer, Weighting, widen_with_overflow};
use crate::store_client::Rows;
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::tensor::{DType, Span};
use crate::{Error, Result};

/// The inputs of one push, one per device, after their lengths and dtypes have been checked.
pub(super) enum LocalSum<'a> {
    /// At least one value, each with the stored value's length and dtype. [`sum_whole`] adds them
    /// up.
    Whole(Vec<DeviceValue<'a>>),
    /// The rows of a sparse push, and each row's sum over all inputs. The sums have the stored
    /// value's type, or are all f32 if one does not fit that type.
    Rows(Rows, OwnedValues),
}

impl<'a> LocalSum<'a> {
    /// Checks the `inputs` against `key`, the stored value's length and dtype. An input error's
    /// message continues a sentence that starts with "the push".
    pub fn new(inputs: StoreInputs<'a>, key: Layout) -> Result<Self> {
        let StoreInputs { by_device: values, is_in_place, failure, .. } = inputs;
        if let Some(cause) = failure {
            return Err(cause);
        }
        if is_in_place {
            return Err(Error::input("is InPlace, which must be the only input of a pushpull"));
        }
        let first = values.first().ok_or_else(|| Error::input("has no value"))?;
        let row_len = first.rows.map(|rows| rows.row_len);
        for DeviceValue { values, rows } in &values {
            if rows.map(|rows| rows.row_len) != row_len {
                return Err(Error::input("mixes rows of one length with other values"));
            }
            let len = rows.map_or(key.len, |rows| rows.ids.len().saturating_mul(rows.row_len));
            let found = values.as_values().layout();
            let needed = Layout { len, ..key };
            if found != needed {
                return Err(Error::input(format_args!("has {found}, not {needed}")));
            }
        }
        match row_len {
            None => Ok(Self::Whole(values)),
            Some(_) if !key.dtype.is_float() => Err(Error::input("has rows of integers")),
            Some(row_len) => sum_rows(&values, row_len, key),
        }
    }
}

/// Adds up the `values` into `sum`, which has their length and dtype. Returns the sum's overflow
/// array, which is empty unless an element does not fit `dtype`.
pub(super) fn sum_whole(values: &[DeviceValue<'_>], dtype: DType, sum: &mut [u8]) -> Vec<f32> {
    let addends = values.iter().map(|value| value.values.as_values().as_bytes());
    add_up(&mut Reducer::new(), dtype, addends, sum)
}

fn add_up<'a>(
    reducer: &mut Reducer,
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
    // SAFETY: `Reducer::reduce` requires its inputs and output to be alive, apart and not in use
    // elsewhere. The addends are borrowed for this call and only read, and `sum` is borrowed
    // mutably.
    unsafe { reducer.reduce((dtype, Combine::Sum, Extent::Host), inputs, Span::of(sum), &[]) };
    reducer.take_overflow()
}

fn sum_rows(values: &[DeviceValue<'_>], row_len: usize, key: Layout) -> Result<LocalSum<'static>> {
    fn ids<'a>(value: &DeviceValue<'a>) -> &'a [usize] {
        value.rows.map_or(&[], |rows| rows.ids)
    }
    let rows = Rows::new(values.iter().flat_map(ids).copied().collect(), row_len, key)?;
    let row_bytes = row_len * key.dtype.size();
    let mut all: Vec<(usize, &[u8])> = Vec::new();
    for value in values {
        let values = value.values.as_values().as_bytes().chunks(row_bytes);
        all.extend(ids(value).iter().copied().zip(values));
    }
    all.sort_by_key(|&(id, _)| id);
    let mut sums = OwnedValues::zeros(rows.layout(key))?;
    let mut reducer = Reducer::new();
    let mut overflow = Vec::new();
    let by_row = sums.bytes_mut().chunks_mut(row_bytes).zip(all.chunk_by(|a, b| a.0 == b.0));
    for (index, (sum, same)) in by_row.enumerate() {
        let of_row = add_up(&mut reducer, key.dtype, same.iter().map(|&(_, row)| row), sum);
        if !of_row.is_empty() {
            overflow.resize(index * row_len, 0.0);
            overflow.extend(of_row);
        }
    }
    if !overflow.is_empty() {
        let wide = widen_with_overflow(sums.as_values(), &overflow, 1.0);
        sums = OwnedValues::new(Values::new(&wide))?;
    }
    Ok(LocalSum::Rows(rows, sums))
}
