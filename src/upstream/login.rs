//! Logging a socket in as the proxy's own user.

use anyhow::{Context, Result, bail, ensure};
use md5::{Digest, Md5};
use mongodb::options::{AuthMechanism, Credential};
use rsasl::prelude::{Mechname, SASLClient, SASLConfig};

use super::{Link, accepted};
use crate::{
    doc,
    value::{Tag, Value, hex},
};

const SHA_1: &str = "SCRAM-SHA-1";
const SHA_256: &str = "SCRAM-SHA-256";

pub(super) async fn log_in(link: &mut Link, credential: Option<&Credential>, is_load_balanced: bool) -> Result<()> {
    let user = credential.and_then(|credential| credential.username.as_deref());
    let db = credential.and_then(|credential| credential.source.as_deref()).unwrap_or("admin");
    let name = doc! { "name": "mongoroll" };
    let client = doc! { "application": &name, "driver": name.clone().with("version", env!("CARGO_PKG_VERSION")), "os": doc! { "type": std::env::consts::OS } };
    let hello = doc! { "hello": 1, "client": client, "saslSupportedMechs": user.map(|user| format!("{db}.{user}")), "$db": "admin" };
    let hello = hello.with("loadBalanced", is_load_balanced.then_some(true));
    let hello = accepted(link.run(hello.as_doc(), None).await?)?;
    let Some(credential) = credential else { return Ok(()) };

    let (user, password) = user.zip(credential.password.as_deref()).context("the proxy's user has no password")?;
    let offers_sha_256 = hello.body().array("saslSupportedMechs").values().any(|name| name.as_str() == Some(SHA_256));
    let (mechanism, password) = match credential.mechanism {
        Some(AuthMechanism::ScramSha256) => (SHA_256, password.to_owned()),
        None if offers_sha_256 => (SHA_256, password.to_owned()),
        Some(AuthMechanism::ScramSha1) | None => (SHA_1, hex(&Md5::digest(format!("{user}:mongo:{password}")))),
        Some(_) => bail!("the proxy's user does not log in by SCRAM"),
    };
    let client = SASLClient::new(SASLConfig::with_credentials(None, user.to_owned(), password)?);
    let mut session = client.start_suggested(&[Mechname::parse(mechanism.as_bytes())?])?;

    let mut command = doc! { "saslStart": 1, "mechanism": mechanism };
    let (mut challenge, mut is_verified) = (None::<Vec<u8>>, false);
    loop {
        let mut answer = Vec::new();
        if !is_verified {
            // Hashing the password takes milliseconds.
            (session, answer, is_verified) = tokio::task::spawn_blocking(move || {
                let state = session.step(challenge.as_deref(), &mut answer)?;
                anyhow::Ok((session, answer, state.is_finished()))
            })
            .await??;
        }
        if command.as_doc().is_empty() {
            ensure!(is_verified, "the server has not proved that it knows the password");
            return Ok(());
        }
        let payload = [&(answer.len() as u32).to_le_bytes()[..], &[0], &answer].concat();
        command = command.with("payload", Value { tag: Tag::Binary, bytes: &payload }).with("$db", db);
        let reply = accepted(link.run(command.as_doc(), None).await?)?;
        let body = reply.body();
        challenge = body.get("payload").and_then(|payload| payload.bytes.get(5..)).map(<[u8]>::to_vec);
        command = if body.flag("done") {
            doc! {}
        } else {
            doc! { "saslContinue": 1, "conversationId": body.get("conversationId") }
        };
    }
}
