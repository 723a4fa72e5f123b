//! Fuzzes the parser of compression settings, and every codec's payloads.

use super::input::FuzzInput;
use crate::compute::codec::{
    Codec, CodecScratch, CodecTag, Compression, Format, Sender, Sink, Usage,
};
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues};

pub(super) const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

pub fn codecs(bytes: &[u8]) {
    if let Ok(compression) = String::from_utf8_lossy(bytes).parse::<Compression>() {
        assert_eq!(compression.to_string().parse(), Ok(compression));
        let codec_tag = CodecTag::new(compression, Usage::Wire);
        assert_eq!(CodecTag::decode(codec_tag.encode()), Some(codec_tag));
    }
    let input = &mut FuzzInput(bytes);
    let codec = codec(input);
    let dtype = input.pick(&FLOATS);
    let len = if input.one_in(8) { input.below(9000) } else { input.below(600) };
    let format = Format { codec, dtype, start: input.below(1 << 16), len, nonce: input.word() };
    let zeros = |dtype, len| OwnedValues::zeros(Layout { dtype, len }).unwrap();
    let mut elements = zeros(dtype, len);
    let mut floats = vec![0.0; len];
    let mut payload = zeros(DType::U8, format.bytes_max());
    let payload = payload.bytes_mut();
    let mut scratch = CodecScratch::default();

    input.fill(elements.bytes_mut());
    let residual = input.one_in(2).then_some(&mut floats[..]);
    let sender = Sender { residual, extrapolates: input.one_in(2), ..Sender::default() };
    let used = scratch.encode(format, elements.as_values(), sender, payload);
    assert_eq!(scratch.decode(format, &payload[..used], Sink::Floats(&mut floats)), Ok(()));

    // The first block keeps its tag, which chance would rarely get right.
    if input.one_in(2) {
        input.fill(payload.get_mut(4..).unwrap_or_default());
    }
    input.damage(&mut payload[..used]);
    let end = if input.one_in(8) { input.below(payload.len() + 1) } else { used };
    let start = usize::from(input.one_in(32)).min(end);
    let sink = match input.below(4) {
        0 => Sink::Floats(&mut floats),
        1 => Sink::Add(&mut floats, f32::from_le_bytes(input.array())),
        2 if !dtype.is_narrow() => Sink::Step(elements.bytes_mut()),
        _ => Sink::Set { elements: elements.bytes_mut(), saturates: input.one_in(2) },
    };
    let _ = scratch.decode(format, &payload[start..end], sink);
}

/// Picks any codec that a frame header can ask for.
fn codec(input: &mut FuzzInput) -> Codec {
    match compression(input).codec {
        Codec::TwoBit { threshold } if input.one_in(2) => {
            Codec::Tally { unit: threshold, most: 1 + input.below(127) as u8, slack: 0.01 }
        }
        codec => codec,
    }
}

/// Picks any valid compression setting.
pub(super) fn compression(input: &mut FuzzInput) -> Compression {
    let number = if input.one_in(4) {
        f32::from_le_bytes(input.array()).into()
    } else {
        f64::from(input.byte()) / 256.0
    };
    let levels = input.byte() / 2;
    let compression = input.pick(&[
        Compression::f16(),
        Compression::bf16(),
        Compression::int8(),
        Compression::one_bit(),
        Compression::two_bit(number),
        Compression::top_k(number),
        Compression::random_k(number),
        Compression::dithering(levels),
        Compression::natural_dithering(levels),
    ]);
    let compression = compression.error_feedback(input.one_in(2));
    compression.check().map_or(Compression::none(), |()| compression)
}
