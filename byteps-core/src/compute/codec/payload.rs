//! A chunk's elements as a payload, with the momentum and the error feedback on their way there.
//!
//! A payload is the chunk's blocks in order. Each begins with four bytes that say whether the codec's
//! bytes follow, or plain f32.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::counter_rng::CounterRng;
use super::{BLOCK_LEN_MAX, Codec, Garbled, Scratch, block_len, halves, largest};
use crate::compute::kernels::Isa;
use crate::tensor::DType;
use crate::tensor::values::Values;

const PLAIN: [u8; 4] = [0; 4];
const CODED: [u8; 4] = [1, 0, 0, 0];

/// What both ends know of a payload.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub codec: Codec,
    /// That of the tensor, which sets the length of a block.
    pub dtype: DType,
    /// The chunk's first element in the tensor, and its number of elements.
    pub start: usize,
    pub len: usize,
    /// Seeds this round's random choices.
    pub nonce: u64,
}

impl Format {
    pub fn bytes_max(self) -> usize {
        self.bytes_by(|len| self.codec.bytes(len).max(4 * len))
    }

    /// The size unless some block goes as it is.
    pub fn bytes_usual(self) -> usize {
        self.bytes_by(|len| self.codec.bytes(len))
    }

    fn bytes_by(self, of_block: impl Fn(usize) -> usize) -> usize {
        let block = block_len(self.dtype);
        let with_tag = |len| if len == 0 { 0 } else { CODED.len() + of_block(len) };
        self.len / block * with_tag(block) + with_tag(self.len % block)
    }

    /// Each block's elements within the chunk.
    #[inline(always)]
    fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        let block = block_len(self.dtype);
        (0..self.len).step_by(block).map(move |start| start..self.len.min(start + block))
    }
}

/// Whoever encodes, and what it remembers of the chunk's elements.
#[derive(Default)]
pub(crate) struct Sender<'a> {
    /// Keeps its dithering apart from that of the others.
    pub id: u32,
    /// What the input is multiplied by first, if anything.
    pub factor: Option<f32>,
    /// Nesterov's: `velocity = momentum·velocity + x`, and `x + momentum·velocity` is what to send.
    pub momentum: Option<(f32, &'a mut [f32])>,
    /// What is left unsent goes here, and is added to the next input.
    pub residual: Option<&'a mut [f32]>,
    /// Whether random-k scales its sample up, which makes it unbiased.
    pub extrapolates: bool,
}

/// What becomes of decoded elements. Each slice is as long as the chunk.
pub(crate) enum Sink<'a> {
    /// They replace elements of the tensor's type. If it `saturates`, a finite one stays finite.
    Set { elements: &'a mut [u8], saturates: bool },
    /// They are added to elements of the tensor's type, which is f32 or f64.
    Step(&'a mut [u8]),
    /// They replace f32, whatever the tensor's type.
    Floats(&'a mut [f32]),
    /// They are added to a sum, times a factor.
    Add(&'a mut [f32], f32),
}

/// Encodes and decodes. It keeps its scratch space, so that neither allocates.
pub(crate) struct CodecScratch {
    pub(super) isa: Isa,
    room: Box<Room>,
}

#[repr(align(64))]
struct Room {
    widened: [f32; BLOCK_LEN_MAX],
    given: [f32; BLOCK_LEN_MAX],
    sent: [f32; BLOCK_LEN_MAX],
    scratch: Scratch,
}

impl Default for CodecScratch {
    fn default() -> Self {
        let (codes, maxima) = ([0; BLOCK_LEN_MAX], [0; BLOCK_LEN_MAX]);
        let scratch = Scratch { codes, maxima, candidates: Vec::with_capacity(BLOCK_LEN_MAX) };
        let [widened, given, sent] = [[0.0; BLOCK_LEN_MAX]; 3];
        let room = Room { widened, given, sent, scratch };
        Self { isa: Isa::best(), room: room.into() }
    }
}

impl CodecScratch {
    /// `input` is the chunk, in any floating-point type. `out` lies on a multiple of four, and has
    /// [`Format::bytes_max`]. Returns how much of it is the payload.
    pub fn encode(
        &mut self,
        format: Format,
        input: Values<'_>,
        sender: Sender<'_>,
        out: &mut [u8],
    ) -> usize {
        self.isa.run(
            #[inline(always)]
            || self.room.encode(format, input, sender, out),
        )
    }

    /// `payload` may be anything.
    pub fn decode(
        &mut self,
        format: Format,
        payload: &[u8],
        sink: Sink<'_>,
    ) -> Result<(), Garbled> {
        self.isa.run(
            #[inline(always)]
            || self.room.decode(format, payload, sink),
        )
    }

    /// [`Sink::Set`] for elements that need no decoding.
    pub fn convert(&mut self, values: &mut [f32], dtype: DType, saturates: bool, out: &mut [u8]) {
        self.isa.run(
            #[inline(always)]
            || store(values, dtype, saturates, out),
        );
    }
}

impl Room {
    #[inline(always)]
    fn encode(
        &mut self,
        format: Format,
        input: Values<'_>,
        mut sender: Sender<'_>,
        out: &mut [u8],
    ) -> usize {
        let (dtype, mut used) = (input.dtype(), 0);
        for block in format.blocks() {
            let bytes = &input.as_bytes()[block.start * dtype.size()..block.end * dtype.size()];
            let (widened, room) =
                (&mut self.widened[..block.len()], &mut self.given[..block.len()]);
            let input =
                if dtype == DType::F32 { cast_slice(bytes) } else { load(bytes, dtype, widened) };
            let given = sender.prepare(input, block.clone(), room);
            let start = format.start + block.start;
            let rng = CounterRng::new(format.nonce, start, sender.id, sender.extrapolates);
            let (tag, body) = out[used..].split_at_mut(CODED.len());
            let coded = &mut body[..format.codec.bytes(block.len())];
            if format.codec.encode(given, rng, &mut self.scratch, coded) {
                if let Some(residual) = &mut sender.residual {
                    let sent = &mut self.sent[..block.len()];
                    let decoded = format.codec.decode(coded, rng, &mut self.scratch, sent);
                    debug_assert_eq!(decoded, Ok(()));
                    subtract(given, sent, &mut residual[block]);
                }
                tag.copy_from_slice(&CODED);
                used += tag.len() + coded.len();
            } else {
                body[..size_of_val(given)].copy_from_slice(cast_slice(given));
                sender.recover(block);
                tag.copy_from_slice(&PLAIN);
                used += tag.len() + size_of_val(given);
            }
        }
        used
    }

    #[inline(always)]
    fn decode(
        &mut self,
        format: Format,
        mut payload: &[u8],
        mut sink: Sink<'_>,
    ) -> Result<(), Garbled> {
        let dtype = format.dtype;
        if !payload.is_empty() && !payload.as_ptr().cast::<f32>().is_aligned() {
            return Err(Garbled);
        }
        for block in format.blocks() {
            let (codec, rest) = match payload.split_first_chunk() {
                Some((&CODED, rest)) => (format.codec, rest),
                Some((&PLAIN, rest)) => (Codec::Exact, rest),
                _ => return Err(Garbled),
            };
            let bytes;
            (bytes, payload) = rest.split_at_checked(codec.bytes(block.len())).ok_or(Garbled)?;
            let rng = CounterRng::new(format.nonce, format.start + block.start, 0, false);
            let place = block.start * dtype.size()..block.end * dtype.size();
            let values = match &mut sink {
                Sink::Set { elements, .. } if dtype == DType::F32 => {
                    cast_slice_mut(&mut elements[place.clone()])
                }
                Sink::Floats(floats) => &mut floats[block.clone()],
                _ => &mut self.sent[..block.len()],
            };
            codec.decode(bytes, rng, &mut self.scratch, values)?;
            if codec == Codec::Exact {
                // Which NaN a sum keeps depends on the instructions, so all leave as the same.
                values.iter_mut().for_each(|x| *x = if x.is_nan() { f32::NAN } else { *x });
            }
            let values = &mut self.sent[..block.len()];
            match &mut sink {
                Sink::Floats(_) => {}
                Sink::Set { .. } if dtype == DType::F32 => {}
                Sink::Set { elements, saturates } => {
                    store(values, dtype, *saturates, &mut elements[place]);
                }
                Sink::Step(elements) if dtype == DType::F64 => {
                    let elements = cast_slice_mut::<_, f64>(&mut elements[place]);
                    elements.iter_mut().zip(values).for_each(|(sum, x)| *sum += f64::from(*x));
                }
                Sink::Step(elements) => add(cast_slice_mut(&mut elements[place]), values, 1.0),
                Sink::Add(sums, factor) => add(&mut sums[block], values, *factor),
            }
        }
        payload.is_empty().then_some(()).ok_or(Garbled)
    }
}

impl Sender<'_> {
    /// What is to be sent of a block, in `room` unless it is the input. All that it reads is read in one pass, which
    /// keeps more of it on its way from memory.
    #[inline(always)]
    fn prepare<'a>(
        &mut self,
        input: &'a [f32],
        block: Range<usize>,
        room: &'a mut [f32],
    ) -> &'a [f32] {
        if self.factor.is_none() && self.momentum.is_none() && self.residual.is_none() {
            return input;
        }
        // Adding these changes no bit.
        const ZEROS: &[f32] = &[-0.0; BLOCK_LEN_MAX];
        let (factor, len) = (self.factor.unwrap_or(1.0), room.len());
        let residual = self.residual.as_ref().map_or(ZEROS, |residual| &residual[block.clone()]);
        let (input, residual) = (&input[..len], &residual[..len]);
        let Some((momentum, velocities)) = &mut self.momentum else {
            for at in 0..len {
                room[at] = factor * input[at] + residual[at];
            }
            return room;
        };
        let (momentum, velocities) = (*momentum, &mut velocities[block][..len]);
        for at in 0..len {
            let value = factor * input[at];
            velocities[at] = momentum * velocities[at] + value;
            room[at] = value + momentum * velocities[at] + residual[at];
        }
        room
    }

    /// After a block has gone as it is, nothing is left over, and no NaN or infinity may stay.
    #[cold]
    fn recover(&mut self, block: Range<usize>) {
        self.residual.iter_mut().for_each(|residual| residual[block.clone()].fill(0.0));
        if let Some((_, velocities)) = &mut self.momentum {
            velocities[block].iter_mut().filter(|x| !x.is_finite()).for_each(|x| *x = 0.0);
        }
    }
}

#[inline(always)]
fn add(sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

#[inline(always)]
fn subtract(values: &[f32], less: &[f32], differences: &mut [f32]) {
    let (values, less) = (&values[..differences.len()], &less[..differences.len()]);
    for at in 0..differences.len() {
        differences[at] = values[at] - less[at];
    }
}

/// For any type but f32.
#[inline(always)]
fn load<'a>(bytes: &[u8], dtype: DType, values: &'a mut [f32]) -> &'a [f32] {
    match dtype {
        DType::F64 => {
            values.iter_mut().zip(cast_slice::<_, f64>(bytes)).for_each(|(to, &x)| *to = x as f32);
        }
        _ => halves::widen(bytes, dtype, values),
    }
    values
}

#[inline(always)]
fn store(values: &mut [f32], dtype: DType, saturates: bool, out: &mut [u8]) {
    let most: f32 = match dtype {
        DType::F32 => return out.copy_from_slice(cast_slice(values)),
        DType::F64 => {
            let pairs = cast_slice_mut::<_, f64>(out).iter_mut().zip(values);
            return pairs.for_each(|(to, x)| *to = f64::from(*x));
        }
        DType::F16 => half::f16::MAX.into(),
        _ => half::bf16::MAX.into(),
    };
    if saturates && largest(values) > most.to_bits() {
        values.iter_mut().filter(|x| x.is_finite()).for_each(|x| *x = x.clamp(-most, most));
    }
    halves::narrow(values, dtype, out);
}
