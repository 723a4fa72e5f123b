//! The chunks of stored values that one lane owns, and how ranks' requests read and update them.
//!
//! An owner serves a request for a chunk with `Shard::write`, `Shard::read`, or both in that order.
//! It checks each request against what is stored, and does not trust the sender.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use rustc_hash::FxHashMap;

use super::chunk::StoredChunk;
use super::update_config::{StoredPiece, UpdateConfig, UpdateKind};
use super::value::StoredValue;
use crate::compute::cores::Cores;
use crate::compute::kernels::rescue_sums;
use crate::compute::optim::Real;
use crate::error::{Error, ErrorKind};
use crate::plan::{Action, MemberId};
use crate::tensor::DType;
use crate::tensor::values::{Layout, Values, widen};
use crate::wire::fault::Fault;
use crate::wire::frame::Header;

/// Why an owner cannot carry out a request on a stored value.
pub(super) enum ShardError {
    ProtocolViolation(&'static str),
    Failed(Error),
}

impl ShardError {
    /// The request came without an update config, or with one of the wrong kind.
    pub const WRONG_CONFIG: Self =
        Self::ProtocolViolation("an action with the wrong update config");
    pub const GARBLED_PACKET: Self = Self::ProtocolViolation("a garbled packet of rows");

    /// The error for a request that this rank has made of its own chunks.
    pub fn into_error(self) -> Error {
        match self {
            Self::ProtocolViolation(what) => Error::input(format_args!("it has got {what}")),
            Self::Failed(cause) => cause,
        }
    }

    fn into_fault(self, from: MemberId) -> Fault {
        match self {
            Self::ProtocolViolation(what) => Fault::protocol_violation(from, what),
            Self::Failed(cause) => Fault::Failed {
                kind: ErrorKind::Aborted,
                what: format!("cannot update a stored value: {cause}"),
            },
        }
    }
}

impl From<Error> for ShardError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One request to a lane's stored values: a read or an update of one chunk, or on the rows of one
/// sparse-row message.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub from: MemberId,
    /// How many ranks the job has.
    pub ranks: usize,
    pub action: Action,
    pub header: &'a Header,
    pub update_config: Option<&'a Arc<UpdateConfig>>,
}

impl<'a> Access<'a> {
    fn layout(self) -> Layout {
        Layout::of_bytes(self.header.signature.dtype, self.header.signature.bytes as usize)
    }

    fn update_config(self) -> Result<&'a Arc<UpdateConfig>, ShardError> {
        self.update_config.ok_or(ShardError::WRONG_CONFIG)
    }

    /// Whether the request reads the array that its update config names, and not always the value.
    fn reads_piece(self) -> bool {
        matches!(self.action, Action::Save | Action::PullPiece)
    }

    /// Returns the settings of a request that loads or saves a stored value: the number whose
    /// change resets the optimizer's state, which array to move, and the count of updates.
    fn transfer(self) -> Result<(u64, StoredPiece, i64), ShardError> {
        match self.update_config()?.kind {
            UpdateKind::Transfer { generation, piece, updates } => Ok((generation, piece, updates)),
            _ => Err(ShardError::WRONG_CONFIG),
        }
    }
}

/// One lane's chunks of all stored values.
#[derive(Default)]
pub(crate) struct Shard {
    /// The stored values, by the number that the coordinator gave to each one's name.
    values: FxHashMap<u32, StoredValue>,
    /// Scratch space for a 16-bit gradient that is converted to f32.
    widened: Vec<f32>,
}

impl Shard {
    /// Returns the value whose name has the number `declared`. A new one has no chunks.
    pub(super) fn value_or_new(&mut self, declared: u32, layout: Layout) -> &mut StoredValue {
        self.values.entry(declared).or_insert_with(|| StoredValue::new(layout))
    }

    /// Writes to a stored value: sets one chunk for a load, or applies a push.
    ///
    /// Each of `inputs` is a pair: the bytes of a chunk or of a sparse-row message, aligned for
    /// their elements, and their overflow array. Only a 16-bit chunk may have several inputs, which
    /// are summed in f32, or an overflow array that is not empty.
    pub fn write<'a>(
        &mut self,
        access: Access<'_>,
        inputs: impl Iterator<Item = (&'a [u8], &'a [f32])> + Clone,
        cores: &Cores,
    ) -> Result<(), Fault> {
        self.try_write(access, inputs, cores).map_err(|error| error.into_fault(access.from))
    }

    fn try_write<'a>(
        &mut self,
        access: Access<'_>,
        inputs: impl Iterator<Item = (&'a [u8], &'a [f32])> + Clone,
        cores: &Cores,
    ) -> Result<(), ShardError> {
        let Access { from, action, header, .. } = access;
        let layout = access.layout();
        let part = header.key.part();
        let first = inputs.clone().next();
        let (input, _) = first.ok_or(ShardError::ProtocolViolation("a push without data"))?;
        if action == Action::Load {
            self.value_or_new(header.key.declared(), layout);
        }
        let value = find(&mut self.values, access)?;
        let of_layout = |bytes| Values::of_bytes(layout.dtype, bytes);
        match action {
            Action::Load => {
                let (generation, piece, updates) = access.transfer()?;
                value.set_generation(generation);
                if piece == StoredPiece::Value {
                    value.chunks.insert(part, StoredChunk::new(of_layout(input), updates)?);
                    return Ok(());
                }
                let fill = |own: &mut [u8], at| own.copy_from_slice(&input[at..at + own.len()]);
                Ok(value.chunk(part)?.visit(piece, fill)?)
            }
            Action::PushRows => value.update_rows(access.update_config()?, [input].into_iter()),
            Action::Deposit => {
                Ok(value.deposit(from, header.round, access.update_config()?, input)?)
            }
            _ => {
                let step = value.begin_update(access.update_config()?)?;
                let chunk = value.chunk(part)?;
                let len = of_layout(input).layout().len;
                chunk.updates = chunk.updates.saturating_add(1);
                if len == 0 {
                    return Ok(());
                }
                if !layout.dtype.is_narrow() {
                    return Ok(chunk.update(0..len, input, step, cores)?);
                }
                self.widened.resize(len, 0.0);
                widen(of_layout(input), &mut self.widened);
                let addends = inputs.map(|(bytes, overflow)| (of_layout(bytes), overflow));
                for (more, _) in addends.clone().skip(1) {
                    add(cast_slice_mut(&mut self.widened), more);
                }
                rescue_sums(&mut self.widened, addends);
                Ok(chunk.update(0..len, cast_slice(&self.widened), step, cores)?)
            }
        }
    }

    /// Copies one chunk of a stored value to `output`, which has the chunk's length. A request that
    /// saves a checkpoint may ask for a part of the optimizer's state instead.
    pub fn read(&mut self, access: Access<'_>, output: &mut [u8]) -> Result<(), Fault> {
        let mut read = || {
            let value = find(&mut self.values, access)?;
            let mut piece = StoredPiece::Value;
            if access.reads_piece() {
                let (generation, wanted, _) = access.transfer()?;
                value.set_generation(generation);
                piece = wanted;
            }
            let row_updates = value.row_updates;
            Ok(value.chunk(access.header.key.part())?.read(piece, row_updates, output)?)
        };
        read().map_err(|error: ShardError| error.into_fault(access.from))
    }

    /// Replaces the elements of an f32 or f64 chunk by `value`, and keeps its optimizer's state.
    /// The caller must have just read that chunk with the same `access`.
    pub fn overwrite(&mut self, access: Access<'_>, value: &[u8]) -> Result<(), Fault> {
        let mut write = || {
            let chunk = find(&mut self.values, access)?.chunk(access.header.key.part())?;
            Ok(chunk.visit(StoredPiece::Value, |own, _| own.copy_from_slice(value))?)
        };
        write().map_err(|error: ShardError| error.into_fault(access.from))
    }

    /// Returns the stored bytes of each range of elements that a sparse-row pull asks for.
    pub fn read_rows<'a>(
        &'a mut self,
        access: Access<'_>,
        packet: &'a [u8],
    ) -> Result<impl Iterator<Item = &'a [u8]> + Clone + use<'a>, Fault> {
        let to_fault = |error: ShardError| error.into_fault(access.from);
        let value = &*find(&mut self.values, access).map_err(to_fault)?;
        let (runs, ..) = value.parse_packet(packet).map_err(to_fault)?;
        let size = value.layout.dtype.size();
        Ok(runs.iter().map(move |run| {
            let Range { start, end } = run.elements();
            &value.chunks[&(run.part as usize)].value().as_bytes()[start * size..end * size]
        }))
    }
}

/// Finds the stored value that `access` is about, and checks its length and dtype. Also applies any
/// sparse-row pushes that are still kept from an earlier round.
fn find<'a>(
    values: &'a mut FxHashMap<u32, StoredValue>,
    access: Access<'_>,
) -> Result<&'a mut StoredValue, ShardError> {
    let is_count = access.reads_piece() && access.transfer()?.1 == StoredPiece::Updates;
    let fits = |value: &&mut StoredValue| {
        access.layout() == if is_count { Layout::COUNT } else { value.layout }
    };
    let value = values.get_mut(&access.header.key.declared()).filter(fits);
    let value =
        value.ok_or(ShardError::ProtocolViolation("an action on a value that is not stored"))?;
    value.apply_deposits(access.header.round, access.ranks)?;
    Ok(value)
}

/// Adds the floating-point values `more` to `sum`, element by element. `sum` holds f64 if `more`
/// does, and otherwise f32.
pub(super) fn add(sum: &mut [u8], more: Values<'_>) {
    fn add<R: Real>(sum: &mut [u8], more: &[R]) {
        cast_slice_mut(sum).iter_mut().zip(more).for_each(|(sum, &more): (&mut R, _)| {
            *sum = *sum + more;
        });
    }
    match more.dtype() {
        DType::F64 => add::<f64>(sum, cast_slice(more.as_bytes())),
        DType::F32 => add::<f32>(sum, cast_slice(more.as_bytes())),
        dtype => {
            let mut widened = [0.0; 256];
            for (sum, more) in sum.chunks_mut(4 * 256).zip(more.as_bytes().chunks(2 * 256)) {
                let widened = &mut widened[..more.len() / 2];
                widen(Values::of_bytes(dtype, more), widened);
                add(sum, widened);
            }
        }
    }
}
