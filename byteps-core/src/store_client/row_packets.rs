//! Pushes and pulls of sparse rows, which travel as one message for each lane of an owner.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::pending::PendingRequest;
use super::request::{PacketBuffers, RequestBuffers};
use super::rows::Rows;
use crate::plan::{Action, CopyId, Partition, Peer, Rule, Signature, View};
use crate::store::packet::{self, Run};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{Error, Result};

/// Sparse rows, packed into messages for their owners and ready for
/// [`StoredTensor::push_rows`](super::StoredTensor::push_rows).
pub(crate) struct RowPush(pub(super) PreparedRows);

pub(super) enum PreparedRows {
    Packets(RequestBuffers),
    /// For a tensor that survives losses, whose owners depend on the view.
    Unpacked(Rows, OwnedValues),
}

/// A pull of rows that is under way.
pub(crate) struct RowPull {
    pub request: Arc<PendingRequest>,
    pub rows: Rows,
    /// The dtype and the total length of the pulled rows.
    pub layout: Layout,
    pub(super) ranges: RunRanges,
}

impl RowPull {
    /// Waits for the pull to end, and returns the pulled rows end to end, in ascending order.
    pub fn values(&self) -> Result<OwnedValues> {
        match &*self.request.buffers()? {
            RequestBuffers::Packets(_, packets) => unpack_rows(packets, &self.ranges, self.layout),
            RequestBuffers::Whole(rows) => rows.copy(),
            RequestBuffers::WholeOnDevice(_) => OwnedValues::zeros(self.layout),
        }
    }
}

/// Puts the answers to a sparse-row pull together. The rows, end to end, have this `layout`.
pub(super) fn unpack_rows(
    packets: &[PacketBuffers],
    all_ranges: &RunRanges,
    layout: Layout,
) -> Result<OwnedValues> {
    let mut values = OwnedValues::zeros(layout)?;
    for (packet, ranges) in packets.iter().zip(all_ranges) {
        let mut rest = packet.answer.bytes();
        for range in ranges {
            let (run, after) = rest.split_at(range.len());
            values.bytes_mut()[range.clone()].copy_from_slice(run);
            rest = after;
        }
    }
    Ok(values)
}

/// Says where the answers to a sparse-row pull go in its result, which is the selected rows laid
/// end to end. Entry `[m][i]` is the range of the result's bytes for the `i`-th range of elements
/// that message `m` asks for.
pub(super) type RunRanges = Vec<Vec<Range<usize>>>;

/// An index from the chunks of one stored tensor to their owners. Each lane of a member counts as
/// an owner of its own.
pub(super) struct ChunkOwners {
    layout: Layout,
    partition: Partition,
    /// For each owner, the index of the first chunk that it owns, in ascending order.
    first_parts: Vec<usize>,
    /// For each chunk, the index of its owner in `first_parts`.
    by_part: Vec<usize>,
}

impl ChunkOwners {
    /// Builds the index. `position` is the place of the tensor's first chunk among the chunks of
    /// all tensors, laid end to end in order of first use.
    pub fn new(layout: Layout, position: u64, view: &View) -> Self {
        Self::with_owners(layout, view, |part| {
            view.owner(view.roster.place(position + part as u64))
        })
    }

    /// Builds the index for one `copy` of a tensor that survives losses.
    pub fn of_copy(layout: Layout, copy: CopyId, view: &View) -> Self {
        Self::with_owners(layout, view, |part| Peer {
            member: copy.owner(&view.roster, part),
            lane: 0,
        })
    }

    fn with_owners(layout: Layout, view: &View, owner_of: impl Fn(usize) -> Peer) -> Self {
        let rule = Rule::Store { action: Action::Load, check: 0 };
        let signature = Signature::new(layout.bytes() as u64, layout.dtype, rule);
        let partition = Partition::new(signature, view.chunk_bytes, 1);
        let mut first_parts = Vec::new();
        let mut indices = FxHashMap::default();
        let index_of = |part: usize| {
            *indices.entry(owner_of(part)).or_insert_with(|| {
                first_parts.push(part);
                first_parts.len() - 1
            })
        };
        let by_part = (0..partition.parts()).map(index_of).collect();
        Self { layout, partition, first_parts, by_part }
    }

    /// Builds the sparse-row messages, one per owning lane, for a push of `rows` with their
    /// `values`. A push goes to every owner of the tensor. Without values it builds a pull, which
    /// goes to the owners of those rows, or to the owner of chunk 0 if there are no rows.
    pub fn pack(
        &self,
        rows: &Rows,
        values: Option<Values<'_>>,
    ) -> Result<(RequestBuffers, RunRanges)> {
        let size = self.layout.dtype.size();
        let mut packed = 0;
        let mut by_owner = vec![(Vec::new(), Vec::new()); self.first_parts.len()];
        for Range { mut start, end } in rows.bytes(size) {
            while start < end {
                let part = self.partition.part_of(start);
                let chunk = self.partition.range(part);
                let bytes = chunk.end.min(end) - start;
                let (runs, ranges) = &mut by_owner[self.by_part[part]];
                let first = (start - chunk.start) / size;
                runs.push(Run {
                    part: part as u32,
                    start: first as u32,
                    len: (bytes / size) as u32,
                });
                ranges.push(packed..packed + bytes);
                start += bytes;
                packed += bytes;
            }
        }
        let mut packets = Vec::new();
        let mut all_ranges = RunRanges::new();
        for (&part, (runs, ranges)) in self.first_parts.iter().zip(by_owner) {
            if runs.is_empty() && values.is_none() && (packed > 0 || part > 0) {
                continue;
            }
            let mut pieces = Vec::new();
            let mut answer_bytes = 0;
            if let Some(values) = values {
                // The rows of a 16-bit tensor may have been widened to f32.
                let growth = values.dtype().size() / size;
                let bytes = values.as_bytes();
                pieces
                    .extend(ranges.iter().map(|run| &bytes[growth * run.start..growth * run.end]));
            } else {
                answer_bytes = ranges.iter().map(Range::len).sum();
            }
            let request = packet::write(&runs, &pieces)?;
            if u32::try_from(request.bytes().len()).is_err() {
                return Err(Error::input(
                    "has over 4 GiB of rows for one owner; push the whole value",
                ));
            }
            let answer = OwnedValues::zeros(Layout::of_bytes(self.layout.dtype, answer_bytes))?;
            packets.push(PacketBuffers { part, request, answer });
            all_ranges.push(ranges);
        }
        Ok((RequestBuffers::Packets(self.layout, packets), all_ranges))
    }
}
