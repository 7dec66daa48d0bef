//! A stand-in for a service that takes IAM logins, in front of a server without authentication. It knows one access key,
//! and asks nobody else about it.

use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf, Tag, Value};

use super::stand_in;

pub const ACCESS_KEY: &str = "AKIDSTANDIN";
pub const SESSION_TOKEN: &str = "token";

/// Serves for as long as the runtime runs, and gives its address.
pub async fn start(backend: &str) -> String {
    let mut is_logged_in = false;
    stand_in::start(backend, move |command| answer(command.as_doc(), &mut is_logged_in)).await
}

/// None for a command that goes on to the server.
fn answer(body: Doc, is_logged_in: &mut bool) -> Option<DocBuf> {
    let payload = body.get("payload").and_then(|payload| Doc::at(&payload.bytes[5..]));
    Some(match (body.first().map_or(&b""[..], |(name, _)| name), payload) {
        (b"saslStart", Some(payload)) if body.str("mechanism") == Some("MONGODB-AWS") => {
            let nonce = binary(&[&payload.get("r").expect("a nonce").bytes[5..], &[7; 32]].concat());
            step(doc! { "s": Value { tag: Tag::Binary, bytes: &nonce }, "h": "sts.invalid" }, false)
        }
        (b"saslContinue", Some(payload)) if is_signed(payload) => {
            *is_logged_in = true;
            step(doc! {}, true)
        }
        (b"saslContinue", _) => doc! { "ok": 0.0, "code": 18, "errmsg": "Authentication failed." },
        (name, _) if *is_logged_in || matches!(name, b"hello" | b"isMaster" | b"ismaster") => return None,
        _ => doc! { "ok": 0.0, "code": 13, "errmsg": "command requires authentication" },
    })
}

fn is_signed(payload: Doc) -> bool {
    let header = payload.str("a").unwrap_or_default();
    header.starts_with(&format!("AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/"))
        && header.contains("x-mongodb-server-nonce")
        && payload.str("t") == Some(SESSION_TOKEN)
}

fn binary(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes()[..], &[0], bytes].concat()
}

fn step(payload: DocBuf, done: bool) -> DocBuf {
    let payload = binary(payload.as_doc().bytes());
    doc! { "conversationId": 1, "done": done, "payload": Value { tag: Tag::Binary, bytes: &payload }, "ok": 1.0 }
}
