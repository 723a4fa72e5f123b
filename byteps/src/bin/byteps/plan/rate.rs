//! A link's rate, as people and their tools write it.

/// The accepted rates, in bytes a second: 1 kbit/s to 1000 Tbit/s.
const RATES: std::ops::RangeInclusive<f64> = 125.0..=125e12;

const EXPECTED: &str = "expected a number and a unit, such as 25gbit, 400Mbit/s or 3GB/s";

/// Parses a rate into bytes a second. A spelling that some take for bits and others for bytes is
/// refused.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let digits_end = text.rfind(|c: char| c.is_ascii_digit()).ok_or(EXPECTED)? + 1;
    let (number, unit) = (text[..digits_end].trim(), text[digits_end..].trim());
    if number.contains(',') {
        return Err("write a point for decimals, and nothing between thousands".into());
    }
    let count: f64 = number.parse().map_err(|_| EXPECTED)?;

    let (prefix, scale, unit) = split_prefix(unit);
    let (name, per_second) = split_per_second(unit);
    let bytes = match (name.to_ascii_lowercase().as_str(), name) {
        ("bit" | "bits", _) => 1.0 / 8.0,
        // The case of a B means something only in text that has both cases: to tc, "mbps" is
        // megabytes.
        (_, "b") if prefix.starts_with(char::is_uppercase) => 1.0 / 8.0,
        (_, "B") if per_second.contains('s') => 1.0,
        ("b" | "", _) => {
            let prefix = if prefix.is_empty() { "G".into() } else { prefix.to_uppercase() };
            let prefix = prefix.replace('I', "i");
            return Err(format!(
                "that may be bits or bytes; write {number}{prefix}bit or {number}{prefix}B/s"
            ));
        }
        ("byte" | "bytes", _) => {
            return Err("tools differ on what a megabyte is; write MB/s, MiB/s or Mbit".into());
        }
        ("be", _) => {
            return Err("that is a line rate; give its TCP payload, about 94%, in gbit".into());
        }
        _ => return Err(EXPECTED.into()),
    };
    let rate = count * scale * bytes;
    if RATES.contains(&rate) { Ok(rate) } else { Err("it must be from 1kbit to 1000tbit".into()) }
}

/// Splits a unit into its prefix, such as `G` or `Mi`, the prefix's factor, and the rest.
fn split_prefix(unit: &str) -> (&str, f64, &str) {
    let Some(power) = ["k", "m", "g", "t"].iter().position(|p| strip(unit, p).is_some()) else {
        return ("", 1.0, unit);
    };
    let (len, base) = if strip(&unit[1..], "i").is_some() { (2, 1024f64) } else { (1, 1000.0) };
    (&unit[..len], base.powi(power as i32 + 1), &unit[len..])
}

fn strip<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(start.len())?;
    head.eq_ignore_ascii_case(start).then_some(rest)
}

fn split_per_second(unit: &str) -> (&str, &str) {
    let lower = unit.to_ascii_lowercase();
    let name = ["/sec", "/s", "ps"].iter().find_map(|end| lower.strip_suffix(end));
    unit.split_at(name.map_or(unit.len(), str::len))
}
