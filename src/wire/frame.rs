//! Cuts a byte stream into length-prefixed frames.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

/// The server's `maxMessageSizeBytes`.
pub const MAX_FRAME: usize = 48_000_000;
/// The server's `maxBsonObjectSize`.
pub const MAX_DOCUMENT: usize = 16 * 1024 * 1024;
pub(super) const HEADER: usize = 16;

const BUFFER: usize = 16 * 1024;

/// Yields whole frames, header included.
pub struct FrameCodec;

impl Decoder for FrameCodec {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let Some(&length) = buffer.first_chunk() else {
            buffer.reserve(BUFFER);
            return Ok(None);
        };
        let length = u32::from_le_bytes(length) as usize;
        if !(HEADER..=MAX_FRAME).contains(&length) {
            let cause = format!("a message of {length} bytes is outside {HEADER} to {MAX_FRAME}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        if buffer.len() < length {
            buffer.reserve(length - buffer.len());
            return Ok(None);
        }
        let frame = buffer.split_to(length).freeze();
        if length > 4 * BUFFER {
            // An idle connection must not keep the allocation of its largest message.
            *buffer = BytesMut::from(&buffer[..]);
        }
        Ok(Some(frame))
    }
}
