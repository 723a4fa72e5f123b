//! A selection of rows of a stored tensor.

use std::ops::Range;

use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{Error, Result};

/// Row numbers that are sorted, distinct and within the tensor.
#[derive(Clone)]
pub(crate) struct Rows {
    pub ids: Vec<usize>,
    row_len: usize,
}

impl Rows {
    /// Sorts `ids`, drops repeats, and checks them against a tensor whose length and dtype are
    /// `value`. An error's message continues a sentence that starts with the name of the call.
    pub fn new(mut ids: Vec<usize>, row_len: usize, value: Layout) -> Result<Self> {
        if !(1..=value.len.max(1)).contains(&row_len) || !value.len.is_multiple_of(row_len) {
            return Err(Error::input(format_args!(
                "has rows of {row_len}, which do not make {value}"
            )));
        }
        ids.sort_unstable();
        ids.dedup();
        let count = value.len / row_len;
        match ids.last() {
            Some(last) if *last >= count => {
                Err(Error::input(format_args!("asks for row {last}, but there are {count} rows")))
            }
            _ => Ok(Self { ids, row_len }),
        }
    }

    /// Finds the rows of floating-point `values` that are not all zero. Also returns those rows end
    /// to end.
    pub fn non_zero(values: Values<'_>, row_len: usize) -> Result<(Self, OwnedValues)> {
        let size = values.dtype().size();
        let bytes = values.as_bytes();
        // The top bit is the sign, so negative zero counts as zero.
        let is_zero = |element: &[u8]| {
            element
                .split_last()
                .is_some_and(|(top, rest)| top << 1 == 0 && rest.iter().all(|&b| b == 0))
        };
        let rows = bytes.chunks(row_len * size);
        let ids = rows.enumerate().filter(|(_, row)| !row.chunks(size).all(is_zero));
        let found = Self { ids: ids.map(|(id, _)| id).collect(), row_len };
        let packed = found.take_from(bytes, values.layout())?;
        Ok((found, packed))
    }

    /// Copies these rows, end to end, out of the `bytes` of a whole tensor with this `layout`.
    pub fn take_from(&self, bytes: &[u8], layout: Layout) -> Result<OwnedValues> {
        let size = layout.dtype.size();
        let mut packed = OwnedValues::zeros(self.layout(layout))?;
        for (place, row) in packed.bytes_mut().chunks_mut(self.row_len * size).zip(self.bytes(size))
        {
            place.copy_from_slice(&bytes[row]);
        }
        Ok(packed)
    }

    /// The length and dtype of these rows laid end to end. The dtype is taken from `value`.
    pub fn layout(&self, value: Layout) -> Layout {
        Layout { len: self.ids.len() * self.row_len, ..value }
    }

    /// The range of bytes of each row in a tensor whose elements have `size` bytes.
    pub fn bytes(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let row_bytes = self.row_len * size;
        self.ids.iter().map(move |id| id * row_bytes..(id + 1) * row_bytes)
    }
}
