//! Frames: the length-prefixed messages that a byte stream is cut into.

use std::io;

/// The server's `maxMessageSizeBytes`.
pub const MAX_FRAME: usize = 48_000_000;
/// The server's `maxBsonObjectSize`.
pub const MAX_DOCUMENT: usize = 16 * 1024 * 1024;

pub const HEADER: usize = 16;

/// The length, header included, of the frame that starts with `bytes`, once they tell it.
pub fn frame_length(bytes: &[u8]) -> io::Result<Option<usize>> {
    let Some(length) = bytes.first_chunk().map(|length| u32::from_le_bytes(*length) as usize) else { return Ok(None) };
    if !(HEADER..=MAX_FRAME).contains(&length) {
        let cause = format!("a message of {length} bytes is outside {HEADER} to {MAX_FRAME}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok(Some(length))
}
