//! A stand-in for a service that takes IAM logins, in front of a server without authentication. It knows one access key,
//! and asks nobody else about it.

use std::io;

use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf, Tag, Value};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::gateway::Message;

pub const ACCESS_KEY: &str = "AKIDSTANDIN";
pub const SESSION_TOKEN: &str = "token";

/// Serves for as long as the runtime runs, and gives its address.
pub async fn start(backend: &str) -> String {
    let (listener, backend) = (TcpListener::bind("127.0.0.1:0").await.expect("bind"), backend.to_owned());
    let address = listener.local_addr().expect("an address").to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client, backend.clone()));
        }
    });
    address
}

async fn serve(mut client: TcpStream, backend: String) -> io::Result<()> {
    let (mut backend, mut is_logged_in) = (TcpStream::connect(backend).await?, false);
    loop {
        let mut request = Message::read(&mut client).await?;
        let body = request.body.clone();
        let payload = body.as_doc().get("payload").and_then(|payload| Doc::at(&payload.bytes[5..]));
        let reply = match (body.as_doc().first().map_or(&b""[..], |(name, _)| name), payload) {
            (b"saslStart", Some(payload)) if body.as_doc().str("mechanism") == Some("MONGODB-AWS") => {
                let nonce = binary(&[&payload.get("r").expect("a nonce").bytes[5..], &[7; 32]].concat());
                step(doc! { "s": Value { tag: Tag::Binary, bytes: &nonce }, "h": "sts.invalid" }, false)
            }
            (b"saslContinue", Some(payload)) if is_signed(payload) => {
                is_logged_in = true;
                step(doc! {}, true)
            }
            (b"saslContinue", _) => doc! { "ok": 0.0, "code": 18, "errmsg": "Authentication failed." },
            (name, _) if is_logged_in || matches!(name, b"hello" | b"isMaster" | b"ismaster") => {
                request.body = body.as_doc().without(&["topologyVersion", "maxAwaitTimeMS"]);
                backend.write_all(&request.encode()).await?;
                Message::read(&mut backend).await?.body.as_doc().without(&["topologyVersion"])
            }
            _ => doc! { "ok": 0.0, "code": 13, "errmsg": "command requires authentication" },
        };
        client.write_all(&request.encode_reply(reply.as_doc())).await?;
    }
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
