//! OP_MSG, and the OP_QUERY and OP_REPLY of old handshakes.

use bytes::{BufMut, Bytes};

use super::frame::HEADER;
use crate::value::{Doc, DocBuf};

const OP_REPLY: i32 = 1;
const OP_QUERY: i32 = 2004;
const OP_MSG: i32 = 2013;

const CHECKSUM_PRESENT: u32 = 1;
const MORE_TO_COME: u32 = 1 << 1;
const EXHAUST_ALLOWED: u32 = 1 << 16;
/// Unknown bits in the low half must be refused; those in the high half are ignored.
const UNKNOWN_REQUIRED: u32 = 0xffff & !(CHECKSUM_PRESENT | MORE_TO_COME);

#[derive(Debug, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(&'static str);

impl From<Malformed> for std::io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opcode {
    Msg,
    /// OP_QUERY, or the OP_REPLY that answers it.
    Legacy,
}

/// A named run of documents beside the body of an OP_MSG.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub name: &'a [u8],
    bytes: &'a [u8],
}

impl<'a> Sequence<'a> {
    pub fn docs(self) -> impl Iterator<Item = Doc<'a>> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || Doc::at(rest).inspect(|doc| rest = &rest[doc.bytes().len()..]))
    }

    fn is_valid(self) -> bool {
        let valid = self.docs().take_while(|doc| doc.is_valid());
        valid.map(|doc| doc.bytes().len()).sum::<usize>() == self.bytes.len()
    }
}

/// A view of one frame.
pub struct Message<'a> {
    pub frame: &'a [u8],
    pub id: i32,
    pub opcode: Opcode,
    flags: u32,
    pub body: Doc<'a>,
    pub sequences: Vec<Sequence<'a>>,
}

fn int_at(bytes: &[u8], at: usize) -> Result<i32, Malformed> {
    let int = bytes.get(at..).and_then(<[u8]>::first_chunk);
    int.map(|int| i32::from_le_bytes(*int)).ok_or(Malformed("truncated"))
}

fn doc_at(bytes: &[u8], at: usize) -> Result<Doc<'_>, Malformed> {
    bytes.get(at..).and_then(Doc::at).ok_or(Malformed("a document overruns its message"))
}

fn split_name(bytes: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let end = bytes.iter().position(|&byte| byte == 0).ok_or(Malformed("unterminated name"))?;
    Ok((&bytes[..end], &bytes[end + 1..]))
}

impl<'a> Message<'a> {
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let (id, flags) = (int_at(frame, 4)?, int_at(frame, HEADER)? as u32);
        let legacy = |body| Message { frame, id, opcode: Opcode::Legacy, flags: 0, body, sequences: Vec::new() };
        match int_at(frame, 12)? {
            OP_MSG => Self::parse_sections(frame, id, flags),
            OP_QUERY => {
                let query = doc_at(split_name(&frame[HEADER + 4..])?.1, 8)?;
                Ok(legacy(query.doc("$query").unwrap_or(query)))
            }
            OP_REPLY => Ok(legacy(doc_at(frame, HEADER + 20)?)),
            _ => Err(Malformed("only OP_MSG and the OP_QUERY handshake are spoken")),
        }
    }

    fn parse_sections(frame: &'a [u8], id: i32, flags: u32) -> Result<Self, Malformed> {
        if flags & UNKNOWN_REQUIRED != 0 {
            return Err(Malformed("unknown required flag"));
        }
        let mut rest = &frame[HEADER + 4..];
        if flags & CHECKSUM_PRESENT != 0 {
            let (sections, checksum) = rest.split_last_chunk().ok_or(Malformed("truncated"))?;
            if crc32c::crc32c(&frame[..frame.len() - 4]) != u32::from_le_bytes(*checksum) {
                return Err(Malformed("wrong checksum"));
            }
            rest = sections;
        }
        let (mut body, mut sequences) = (None, Vec::new());
        while let Some((kind, section)) = rest.split_first() {
            let length = int_at(section, 0)? as usize;
            let content = section.get(4..length).ok_or(Malformed("a section overruns its message"))?;
            match kind {
                0 if body.is_none() => body = Some(doc_at(section, 0)?),
                1 if sequences.len() < 2 => {
                    let (name, bytes) = split_name(content)?;
                    sequences.push(Sequence { name, bytes });
                }
                _ => return Err(Malformed("unexpected section")),
            }
            rest = &section[length..];
        }
        Ok(Message { frame, id, opcode: Opcode::Msg, flags, body: body.ok_or(Malformed("no body"))?, sequences })
    }

    /// In a request: no reply is wanted. In a reply: another follows unasked.
    pub fn more_to_come(&self) -> bool {
        self.flags & MORE_TO_COME != 0
    }

    pub fn exhaust_allowed(&self) -> bool {
        self.flags & EXHAUST_ALLOWED != 0
    }

    /// Whether all the BSON in the message is well formed.
    pub fn is_valid(&self) -> bool {
        self.body.is_valid() && self.sequences.iter().all(|sequence| sequence.is_valid())
    }

    /// The documents under `name`, whether sent as a sequence or as an array in the body.
    /// `None` when they are missing, sent both ways, or not all documents.
    pub fn documents(&self, name: &str) -> Option<Vec<Doc<'a>>> {
        match (self.sequences.iter().find(|sequence| sequence.name == name.as_bytes()), self.body.get(name)) {
            (Some(sequence), None) => Some(sequence.docs().collect()),
            (None, Some(array)) => array.as_array()?.values().map(|value| value.as_doc()).collect(),
            _ => None,
        }
    }

    /// This request with another body. It loses its checksum, which would no longer hold.
    pub fn with_body(&self, body: Doc) -> Vec<u8> {
        self.encode(body, self.flags & !CHECKSUM_PRESENT, &self.sequences)
    }

    /// This request, asking for exactly one reply.
    pub fn awaiting_reply(&self) -> Vec<u8> {
        self.encode(self.body, 0, &self.sequences)
    }

    /// This request with another body, and each document of a named sequence replaced. It asks for exactly one reply.
    pub fn rewritten(&self, body: Doc, mut replace: impl FnMut(&[u8], Doc) -> DocBuf) -> Vec<u8> {
        let mut frame = self.encode(body, 0, &[]);
        for sequence in &self.sequences {
            let docs: Vec<_> = sequence.docs().map(|doc| replace(sequence.name, doc)).collect();
            put_sequence(&mut frame, sequence.name, docs.iter().map(|doc| doc.as_doc().bytes()));
        }
        seal(&mut frame, 0);
        frame
    }

    fn encode(&self, body: Doc, flags: u32, sequences: &[Sequence]) -> Vec<u8> {
        let mut frame = self.frame[..HEADER].to_vec();
        match self.opcode {
            Opcode::Msg => {
                frame.put_u32_le(flags);
                frame.put_u8(0);
            }
            Opcode::Legacy => frame.put_slice(b"\0\0\0\0admin.$cmd\0\0\0\0\0\xff\xff\xff\xff"),
        }
        frame.put_slice(body.bytes());
        for sequence in sequences {
            put_sequence(&mut frame, sequence.name, [sequence.bytes].into_iter());
        }
        seal(&mut frame, 0);
        frame
    }
}

fn put_header(frame: &mut impl BufMut, length: usize, id: i32, answers: i32, opcode: i32) {
    [length as i32, id, answers, opcode].into_iter().for_each(|int| frame.put_i32_le(int));
}

fn put_sequence<'a>(frame: &mut Vec<u8>, name: &[u8], parts: impl Iterator<Item = &'a [u8]>) {
    frame.put_u8(1);
    let start = frame.len();
    frame.put_i32_le(0);
    frame.put_slice(name);
    frame.put_u8(0);
    parts.for_each(|part| frame.put_slice(part));
    seal(frame, start);
}

/// Writes the length of everything from `start` on at `start`.
fn seal(frame: &mut [u8], start: usize) {
    let length = (frame.len() - start) as i32;
    frame[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// The documents that a command carries beside its body, if any, with the name of their sequence.
pub type Attached<'a> = Option<(&'a str, &'a [Doc<'a>])>;

/// An OP_MSG request.
pub fn encode_request(body: Doc, sequence: Attached) -> Vec<u8> {
    let docs = sequence.map_or(&[][..], |(_, docs)| docs).iter().map(|doc| doc.bytes());
    let mut frame = Vec::with_capacity(64 + body.bytes().len() + docs.clone().map(<[u8]>::len).sum::<usize>());
    put_header(&mut frame, 0, 1, 0, OP_MSG);
    frame.put_slice(&[0; 5]);
    frame.put_slice(body.bytes());
    if let Some((name, _)) = sequence {
        put_sequence(&mut frame, name.as_bytes(), docs);
    }
    seal(&mut frame, 0);
    frame
}

/// An OP_MSG request that gets no reply.
pub fn encode_unanswered(body: Doc, sequence: Attached) -> Vec<u8> {
    let mut frame = encode_request(body, sequence);
    frame[HEADER..][..4].copy_from_slice(&MORE_TO_COME.to_le_bytes());
    frame
}

/// The bytes that go before `body` in a reply numbered `id` to the message numbered `answers`.
pub fn encode_prefix(opcode: Opcode, id: i32, answers: i32, more_to_come: bool, body: Doc) -> Vec<u8> {
    let mut prefix = Vec::with_capacity(HEADER + 20);
    match opcode {
        Opcode::Msg => {
            put_header(&mut prefix, HEADER + 5 + body.bytes().len(), id, answers, OP_MSG);
            prefix.put_u32_le(if more_to_come { MORE_TO_COME } else { 0 });
            prefix.put_u8(0);
        }
        Opcode::Legacy => {
            put_header(&mut prefix, HEADER + 20 + body.bytes().len(), id, answers, OP_REPLY);
            prefix.put_slice(&[0; 16]);
            prefix.put_i32_le(1);
        }
    }
    prefix
}

/// A reply made for a frame of which only the `start` was kept. It answers that frame, or replaces it if it `is_reply`.
/// None if the sender waits for no reply, or more replies follow.
pub fn reply_to(start: &[u8], is_reply: bool, body: Doc) -> Option<Vec<u8>> {
    let opcode = int_at(start, 12).ok()?;
    if opcode == OP_MSG && int_at(start, HEADER).ok()? as u32 & MORE_TO_COME != 0 {
        return None;
    }
    let opcode = if matches!(opcode, OP_QUERY | OP_REPLY) { Opcode::Legacy } else { Opcode::Msg };
    let prefix = encode_prefix(opcode, 0, int_at(start, if is_reply { 8 } else { 4 }).ok()?, false, body);
    Some([&prefix, body.bytes()].concat())
}

/// The body of a reply, sharing its frame's memory.
#[derive(Clone)]
pub struct Reply(Bytes);

impl From<Doc<'_>> for Reply {
    fn from(body: Doc) -> Self {
        Reply(Bytes::copy_from_slice(body.bytes()))
    }
}

impl Reply {
    pub fn parse(frame: &Bytes) -> Result<Self, Malformed> {
        Ok(Reply(frame.slice_ref(Message::parse(frame)?.body.bytes())))
    }

    pub fn body(&self) -> Doc<'_> {
        Doc::at(&self.0).unwrap_or(Doc::EMPTY)
    }

    pub fn is_ok(&self) -> bool {
        self.body().flag("ok")
    }

    /// A document inside the body, kept alive without a copy.
    pub fn share(&self, part: Doc) -> Bytes {
        if part.is_empty() { Bytes::from_static(Doc::EMPTY.bytes()) } else { self.0.slice_ref(part.bytes()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::doc;

    fn insert() -> Vec<u8> {
        let (a, b) = (doc! { "_id": 1 }, doc! { "_id": "two" });
        encode_request(doc! { "insert": "c", "$db": "d" }.as_doc(), Some(("documents", &[a.as_doc(), b.as_doc()])))
    }

    #[test]
    fn sequence_survives_a_new_body() {
        let frame = Message::parse(&insert()).unwrap().with_body(doc! { "insert": "e" }.as_doc());
        let message = Message::parse(&frame).unwrap();
        assert_eq!(message.body.str("insert"), Some("e"));
        assert_eq!(format!("{:?}", message.documents("documents").unwrap()), r#"[{ _id: 1 }, { _id: "two" }]"#);
    }

    proptest! {
        #[test]
        fn damaged_frame_is_refused_or_stays_inside_itself(at in 0..200usize, byte: u8, cut in 0..30usize) {
            let mut frame = insert();
            let at = at % frame.len();
            frame[at] = byte;
            frame.truncate(frame.len() - cut);
            if let Ok(message) = Message::parse(&frame) {
                let docs = message.documents("documents").unwrap_or_default();
                let size: usize = docs.iter().chain([&message.body]).map(|doc| doc.bytes().len()).sum();
                prop_assert!(size < frame.len());
            }
        }
    }
}
