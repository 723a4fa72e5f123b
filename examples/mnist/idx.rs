//! Reads IDX, the format of MNIST's files.
//!
//! A file starts with two zero bytes, a type code and the number of dimensions. Each dimension's
//! length follows as a big-endian `u32`, and then the elements.

use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;

/// An array of bytes with `N` dimensions.
pub struct Array<const N: usize> {
    pub shape: [usize; N],
    pub bytes: Vec<u8>,
}

/// Reads a whole file. Whether it is gzipped is told from its content, because browsers unpack a
/// download and keep the `.gz`.
pub fn read<const N: usize>(mut file: impl BufRead) -> Result<Array<N>> {
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        parse(MultiGzDecoder::new(file))
    } else {
        parse(file)
    }
}

fn parse<const N: usize>(mut file: impl Read) -> Result<Array<N>> {
    let mut word = || {
        let mut word = [0; 4];
        match file.read_exact(&mut word) {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
                bail!("its header is cut off")
            }
            result => Ok(result.map(|()| word)?),
        }
    };
    match word()? {
        [0, 0, UNSIGNED_BYTES, found] if usize::from(found) == N => {}
        [0, 0, UNSIGNED_BYTES, found] => bail!("it has {found} dimension(s), not {N}"),
        [0, 0, code @ 0x09..=0x0e, _] => bail!("its elements are of type {code:#04x}, not bytes"),
        start => bail!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()),
    }
    let mut shape = [0; N];
    for length in &mut shape {
        *length = u32::from_be_bytes(word()?) as usize;
    }

    // The header is not trusted with an allocation. Asking for one byte more than it promises
    // finds what follows the data, and makes the decoder verify gzip's checksum.
    let promised = shape.iter().map(|&length| length as u128).product::<u128>();
    let mut bytes = Vec::new();
    file.take(u64::try_from(promised + 1).unwrap_or(u64::MAX)).read_to_end(&mut bytes)?;
    let found = bytes.len() as u128;
    ensure!(found >= promised, "it is cut off after {found} of {promised} bytes of data");
    ensure!(found == promised, "it goes on after the {promised} bytes that its header promises");
    Ok(Array { shape, bytes })
}
