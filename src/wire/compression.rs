//! OP_COMPRESSED.

use std::io::{self, Read, Write};

use bytes::Bytes;

use super::frame::{HEADER, MAX_FRAME};

const OP_COMPRESSED: [u8; 4] = 2012_i32.to_le_bytes();
/// The bytes after the header: the original opcode, the original size without the header, and the compressor.
const PREAMBLE: usize = 9;

/// A compressor, whose discriminant is its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compressor {
    Noop = 0,
    Snappy = 1,
    Zlib = 2,
    Zstd = 3,
}

fn invalid(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("malformed compressed message: {cause}"))
}

impl Compressor {
    /// The names under which a handshake offers them.
    pub const NAMES: [&str; 3] = ["snappy", "zlib", "zstd"];

    /// The size that a compressed frame declares, unless that is more than any may have.
    pub fn unpacked_size(frame: &[u8]) -> Option<usize> {
        let size = frame.get(HEADER + 4..).filter(|_| frame[12..HEADER] == OP_COMPRESSED)?.first_chunk()?;
        Some(u32::from_le_bytes(*size) as usize).filter(|size| *size <= MAX_FRAME - HEADER)
    }

    /// The frame inside `frame` and how it was compressed, or `frame` itself. No more is ever
    /// unpacked than it declares, and it may declare no more than any frame may have.
    pub fn unpack(frame: Bytes) -> io::Result<(Bytes, Option<Self>)> {
        if frame.get(12..HEADER) != Some(&OP_COMPRESSED) {
            return Ok((frame, None));
        }
        let (preamble, packed) = frame[HEADER..].split_first_chunk::<PREAMBLE>().ok_or_else(|| invalid("truncated"))?;
        let [a, b, c, d, .., number] = *preamble;
        let size = Self::unpacked_size(&frame).ok_or_else(|| invalid("it unpacks to more than a message may hold"))?;
        let compressor = [Self::Noop, Self::Snappy, Self::Zlib, Self::Zstd].get(usize::from(number)).copied();
        let compressor = compressor.ok_or_else(|| invalid("unknown compressor"))?;
        let mut inner = [&((HEADER + size) as u32).to_le_bytes(), &frame[4..12], &[a, b, c, d]].concat();
        let mut append = |reader: &mut dyn Read| reader.take(size as u64 + 1).read_to_end(&mut inner);
        let unpacked = match compressor {
            Self::Noop => append(&mut &*packed),
            Self::Snappy if snap::raw::decompress_len(packed).ok() != Some(size) => Ok(usize::MAX),
            Self::Snappy => append(&mut &snap::raw::Decoder::new().decompress_vec(packed).unwrap_or_default()[..]),
            Self::Zlib => append(&mut flate2::bufread::ZlibDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                // A frame may ask for a window of 128 MB, which no message needs.
                decoder.window_log_max(26)?;
                append(&mut decoder)
            }
        };
        match unpacked {
            Ok(length) if length == size => Ok((inner.into(), Some(compressor))),
            _ => Err(invalid("it does not unpack to its declared size")),
        }
    }

    /// The OP_COMPRESSED frame that holds `frame`.
    pub fn pack(self, frame: &[u8]) -> io::Result<Vec<u8>> {
        let (header, content) = frame.split_at(HEADER);
        let packed = match self {
            Self::Noop => content.to_vec(),
            Self::Snappy => snap::raw::Encoder::new().compress_vec(content)?,
            Self::Zlib => {
                let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(content)?;
                encoder.finish()?
            }
            Self::Zstd => zstd::bulk::compress(content, 1)?,
        };
        let length = ((HEADER + PREAMBLE + packed.len()) as u32).to_le_bytes();
        let unpacked_size = (content.len() as u32).to_le_bytes();
        Ok([&length, &header[4..12], &OP_COMPRESSED, &header[12..], &unpacked_size, &[self as u8], &packed].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{doc, wire::encode_request};

    #[test]
    fn frame_that_unpacks_to_more_than_it_declares_is_refused() {
        let frame = encode_request(doc! { "ping": "x".repeat(100_000) }.as_doc(), None);
        for compressor in [Compressor::Noop, Compressor::Snappy, Compressor::Zlib, Compressor::Zstd] {
            let mut packed = compressor.pack(&frame).unwrap();
            assert_eq!(Compressor::unpack(packed.clone().into()).unwrap(), (frame.clone().into(), Some(compressor)));
            for declared in [1000, u32::MAX] {
                packed[HEADER + 4..][..4].copy_from_slice(&declared.to_le_bytes());
                assert!(Compressor::unpack(packed.clone().into()).is_err(), "{compressor:?}");
            }
        }
    }
}
