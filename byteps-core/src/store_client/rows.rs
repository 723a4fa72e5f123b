//! Rows of a stored value, and how they are dealt into one packet per owner.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::RequestBuffers;
use crate::plan::View;
use crate::plan::{Action, Partition, Rule, Signature};
use crate::store::packet::{self, Run};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{Error, Result};

/// In order, each once, and within the value.
pub(crate) struct Rows {
    pub ids: Vec<usize>,
    row_len: usize,
}

impl Rows {
    /// An error continues a sentence that starts with the call.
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

    /// The rows of floating-point `values` that are not all zero, and those rows end to end.
    pub fn not_zero(values: Values<'_>, row_len: usize) -> Result<(Self, OwnedValues)> {
        let (size, bytes) = (values.dtype().size(), values.as_bytes());
        let is_zero = |element: &[u8]| {
            element
                .split_last()
                .is_some_and(|(top, rest)| top << 1 == 0 && rest.iter().all(|&b| b == 0))
        };
        let rows = || bytes.chunks(row_len * size);
        let ids = rows().enumerate().filter(|(_, row)| !row.chunks(size).all(is_zero));
        let found = Self { ids: ids.map(|(id, _)| id).collect(), row_len };
        let mut packed = OwnedValues::zeros(found.layout(values.layout()))?;
        for (place, row) in packed.bytes_mut().chunks_mut(row_len * size).zip(found.bytes(size)) {
            place.copy_from_slice(&bytes[row]);
        }
        Ok((found, packed))
    }

    /// That of these rows of `value`, end to end.
    pub fn layout(&self, value: Layout) -> Layout {
        Layout { len: self.ids.len() * self.row_len, ..value }
    }

    /// Where each lies in the value, whose elements have `size` bytes.
    pub fn bytes(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let row_bytes = self.row_len * size;
        self.ids.iter().map(move |id| id * row_bytes..(id + 1) * row_bytes)
    }
}

/// Who has which part of a value.
pub(crate) struct Owners {
    layout: Layout,
    partition: Partition,
    /// The first part of each owner, in order.
    first_parts: Vec<usize>,
    /// For each part, its owner's index there.
    by_part: Vec<usize>,
}

/// For each packet, where its runs lie among the rows' bytes.
pub(crate) type Places = Vec<Vec<Range<usize>>>;

impl Owners {
    pub fn new(layout: Layout, position: u64, view: &View) -> Self {
        let rule = Rule::Store { action: Action::Load, check: 0 };
        let signature = Signature::new(layout.bytes() as u64, layout.dtype, rule);
        let partition = Partition::new(signature, view.chunk_bytes, 1);
        let (mut first_parts, mut known) = (Vec::new(), FxHashMap::default());
        let index_of = |part: usize| {
            *known.entry(view.owner(position + part as u64)).or_insert_with(|| {
                first_parts.push(part);
                first_parts.len() - 1
            })
        };
        let by_part = (0..partition.parts()).map(index_of).collect();
        Self { layout, partition, first_parts, by_part }
    }

    /// A push of `rows` with their `values`, which goes to every owner. Without values a pull, which
    /// goes to those that have any, or else to the first.
    pub fn pack(
        &self,
        rows: &Rows,
        values: Option<Values<'_>>,
    ) -> Result<(RequestBuffers, Places)> {
        let (size, mut packed) = (self.layout.dtype.size(), 0);
        let mut by_owner = vec![(Vec::new(), Vec::new()); self.first_parts.len()];
        for Range { mut start, end } in rows.bytes(size) {
            while start < end {
                let part = self.partition.part_of(start);
                let chunk = self.partition.range(part);
                let bytes = chunk.end.min(end) - start;
                let (runs, places) = &mut by_owner[self.by_part[part]];
                let [first, len] = [start - chunk.start, bytes].map(|bytes| (bytes / size) as u32);
                runs.push(Run { part: part as u32, start: first, len });
                places.push(packed..packed + bytes);
                (start, packed) = (start + bytes, packed + bytes);
            }
        }
        let (mut packets, mut all_places) = (Vec::new(), Places::new());
        for (&part, (runs, places)) in self.first_parts.iter().zip(by_owner) {
            if runs.is_empty() && values.is_none() && (packed > 0 || part > 0) {
                continue;
            }
            let pieces = values.iter().flat_map(|all| {
                // The rows of a 16-bit value may have been widened to f32.
                let growth = all.dtype().size() / size;
                places
                    .iter()
                    .map(move |place| &all.as_bytes()[growth * place.start..growth * place.end])
            });
            let out = packet::write(&runs, &pieces.collect::<Vec<_>>())?;
            if u32::try_from(out.bytes().len()).is_err() {
                return Err(Error::input(
                    "has over 4 GiB of rows for one owner; push the whole value",
                ));
            }
            let answer = places.iter().filter(|_| values.is_none()).map(Range::len).sum();
            packets.push((
                part,
                out,
                OwnedValues::zeros(Layout::of_bytes(self.layout.dtype, answer))?,
            ));
            all_places.push(places);
        }
        Ok((RequestBuffers::Packets(self.layout, packets), all_places))
    }
}

/// The rows that have come back for a pull, end to end.
pub(crate) fn unpack(
    request_buffers: &RequestBuffers,
    places: &Places,
    rows: Layout,
) -> Result<OwnedValues> {
    let mut values = OwnedValues::zeros(rows)?;
    let RequestBuffers::Packets(_, packets) = request_buffers else { return Ok(values) };
    for ((.., answer), places) in packets.iter().zip(places) {
        let mut rest = answer.bytes();
        for place in places {
            let (run, after) = rest.split_at(place.len());
            values.bytes_mut()[place.clone()].copy_from_slice(run);
            rest = after;
        }
    }
    Ok(values)
}
