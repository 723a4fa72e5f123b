//! Parses and prints a compression setting: `CODEC[:PARAMETER][,OPTION]...`.

use std::fmt;
use std::str::FromStr;

use super::{Codec, Compression};
use crate::error::{Error, Result};

const CODECS: &str = "the codecs are none, f16, bf16, int8, onebit, 2bit:THRESHOLD, topk:FRACTION, \
                      randomk:FRACTION, dithering:LEVELS and natural:LEVELS";
const OPTIONS: &str = "the options are feedback, no-feedback, momentum=M and seed=N";

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        let mut parts = lower.split(',').map(|part| match part.split_once([':', '=']) {
            Some((name, value)) => (name.trim().replace(['-', '_'], ""), Some(value.trim())),
            None => (part.trim().replace(['-', '_'], ""), None),
        });
        let (name, parameter) = parts.next().unwrap_or_default();
        let refusal = |why| Error::input(format_args!("{text:?} is no compression: {why}"));
        let mut compression = codec(&name, parameter).map_err(refusal)?;
        for (name, value) in parts {
            compression = with_option(compression, &name, value).map_err(refusal)?;
        }
        compression.check()?;
        Ok(compression)
    }
}

fn number<T: FromStr>(text: Option<&str>, why: &'static str) -> Result<T, &'static str> {
    text.and_then(|text| text.parse().ok()).ok_or(why)
}

fn codec(name: &str, parameter: Option<&str>) -> Result<Compression, &'static str> {
    let fraction = || {
        let percent = parameter.and_then(|text| text.strip_suffix('%'));
        let why = "give the fraction to send, as in topk:0.01 or randomk:10%";
        Ok(number::<f64>(percent.or(parameter), why)? / if percent.is_some() { 100.0 } else { 1.0 })
    };
    let levels = || number(parameter, "give from 1 to 127 levels, as in dithering:7");
    let plain = |compression| parameter.map_or(Ok(compression), |_| Err("it takes no parameter"));
    match name {
        "none" => plain(Compression::none()),
        "f16" | "fp16" => plain(Compression::f16()),
        "bf16" => plain(Compression::bf16()),
        "int8" => plain(Compression::int8()),
        "onebit" | "1bit" => plain(Compression::one_bit()),
        // The threshold's default is MXNet's.
        "2bit" | "twobit" => {
            number(parameter.or(Some("0.5")), "give the threshold, as in 2bit:0.5")
                .map(Compression::two_bit)
        }
        "topk" => fraction().map(Compression::top_k),
        "randomk" => fraction().map(Compression::random_k),
        "dithering" => levels().map(Compression::dithering),
        "natural" => levels().map(Compression::natural_dithering),
        _ => Err(CODECS),
    }
}

fn with_option(
    compression: Compression,
    name: &str,
    value: Option<&str>,
) -> Result<Compression, &'static str> {
    Ok(match (name, value) {
        ("feedback", None) => compression.error_feedback(true),
        ("nofeedback", None) => compression.error_feedback(false),
        ("momentum", _) => {
            compression.momentum(number(value, "give a number, as in momentum=0.9")?)
        }
        ("seed", _) => compression.seed(number(value, "give a whole number, as in seed=7")?),
        _ => return Err(OPTIONS),
    })
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = match self.codec {
            Codec::Exact | Codec::Tally { .. } => "none".into(),
            Codec::F16 => "f16".into(),
            Codec::Bf16 => "bf16".into(),
            Codec::Int8 => "int8".into(),
            Codec::OneBit => "onebit".into(),
            Codec::TwoBit { threshold } => format!("2bit:{threshold:?}"),
            Codec::TopK { fraction } => format!("topk:{fraction:?}"),
            Codec::RandomK { fraction } => format!("randomk:{fraction:?}"),
            Codec::Dithering { levels } => format!("dithering:{levels}"),
            Codec::Natural { levels } => format!("natural:{levels}"),
        };
        if self.has_feedback != Self::of(self.codec).has_feedback {
            text += if self.has_feedback { ",feedback" } else { ",no-feedback" };
        }
        if self.momentum != 0.0 {
            text += &format!(",momentum={:?}", self.momentum);
        }
        if self.seed != 0 {
            text += &format!(",seed={}", self.seed);
        }
        f.pad(&text)
    }
}

impl fmt::Debug for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compression({self})")
    }
}
