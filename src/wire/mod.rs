//! The MongoDB wire protocol: frames, messages and error documents. Pure.

mod compression;
mod error;
mod frame;
mod message;
mod write_reply;

pub use compression::Compressor;
pub use error::{Code, Refusal, is_concern_timeout, is_duplicate, is_overload, was_not_run, wrote_nothing};
pub use frame::{HEADER, MAX_DOCUMENT, MAX_FRAME, frame_length};
pub use message::{Attached, Message, Opcode, Reply, encode_prefix, encode_request, encode_unanswered, reply_to};
pub use write_reply::{BatchResult, WriteReply};
