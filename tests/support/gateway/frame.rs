//! Messages as bytes: OP_MSG, and the OP_QUERY with which some drivers open.

use std::io;

use mongoroll::value::{ArrayBuf, Doc, DocBuf};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const OP_REPLY: u32 = 1;
const OP_QUERY: u32 = 2004;
const OP_MSG: u32 = 2013;
const HEADER: usize = 16;
const LARGEST: usize = 48_000_000;
const CHECKSUM: u32 = 1;
const MORE_TO_COME: u32 = 1 << 1;

pub struct Message {
    id: u32,
    is_legacy: bool,
    pub expects_reply: bool,
    pub body: DocBuf,
    /// The sections that hold document sequences, as they came.
    sequences: Vec<u8>,
    /// The sequences as arrays, but for an insert's documents, in which nothing is an operator.
    statements: DocBuf,
}

impl Message {
    pub fn new(body: DocBuf) -> Self {
        Self { id: 0, is_legacy: false, expects_reply: true, body, sequences: Vec::new(), statements: DocBuf::new() }
    }

    pub async fn read(stream: &mut TcpStream) -> io::Result<Self> {
        let length = stream.read_u32_le().await? as usize;
        if !(HEADER..=LARGEST).contains(&length) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame = vec![0; length];
        stream.read_exact(&mut frame[4..]).await?;
        Self::parse(&frame).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(frame: &[u8]) -> Option<Self> {
        let mut message = Self { id: word(frame, 4)?, ..Self::new(DocBuf::new()) };
        let (flags, payload) = (word(frame, HEADER)?, frame.get(HEADER + 4..)?);
        match word(frame, 12)? {
            OP_QUERY => {
                let (namespace, rest) = name(payload)?;
                let query = Doc::at(rest.get(8..)?)?;
                message.body = query.doc("$query").unwrap_or(query).set("$db", namespace.strip_suffix(".$cmd")?);
                message.is_legacy = true;
            }
            OP_MSG => {
                let end = payload.len().checked_sub(if flags & CHECKSUM == 0 { 0 } else { 4 })?;
                message.take_sections(&payload[..end])?;
                message.expects_reply = flags & MORE_TO_COME == 0;
            }
            _ => return None,
        }
        Some(message)
    }

    fn take_sections(&mut self, mut sections: &[u8]) -> Option<()> {
        while let Some(&kind) = sections.first() {
            let section;
            (section, sections) = sections.split_at_checked(1 + word(sections, 1)? as usize)?;
            if kind == 0 {
                self.body = Doc::at(&section[1..])?.to_buf();
                continue;
            }
            self.sequences.extend_from_slice(section);
            let (field, mut documents) = name(section.get(5..)?)?;
            if field != "documents" {
                let mut statements = ArrayBuf::default();
                while let Some(statement) = Doc::at(documents) {
                    statements.push(statement);
                    documents = &documents[statement.bytes().len()..];
                }
                self.statements.push(field, statements);
            }
        }
        Some(())
    }

    /// The body with the update and delete statements in it, however they were sent.
    pub fn command(&self) -> DocBuf {
        self.body.clone().and(self.statements.as_doc())
    }

    pub fn size(&self) -> usize {
        self.body.size() + self.sequences.len()
    }

    /// As an OP_MSG that allows no exhaust cursor, so that it gets one reply at most.
    pub fn encode(&self) -> Vec<u8> {
        let flags = if self.expects_reply { 0 } else { MORE_TO_COME };
        frame(0, OP_MSG, &[&flags.to_le_bytes(), &[0], self.body.as_doc().bytes(), &self.sequences])
    }

    pub fn encode_reply(&self, reply: Doc) -> Vec<u8> {
        if self.is_legacy {
            frame(self.id, OP_REPLY, &[&[0; 16], &1_u32.to_le_bytes(), reply.bytes()])
        } else {
            frame(self.id, OP_MSG, &[&[0; 5], reply.bytes()])
        }
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A C string, and what follows it.
fn name(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let end = bytes.iter().position(|&byte| byte == 0)?;
    Some((str::from_utf8(&bytes[..end]).ok()?, &bytes[end + 1..]))
}

fn frame(response_to: u32, op_code: u32, parts: &[&[u8]]) -> Vec<u8> {
    let payload = parts.concat();
    let header = [(HEADER + payload.len()) as u32, 1, response_to, op_code];
    [header.map(u32::to_le_bytes).as_flattened(), &payload].concat()
}
