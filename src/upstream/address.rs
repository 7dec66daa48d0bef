//! The connection string of the upstream.

use anyhow::{Context, Result, anyhow, bail, ensure};
use mongodb::options::{ClientOptions, ConnectionString, ServerAddress};

/// Options of other drivers that mean nothing to the proxy.
const IGNORED: [&str; 5] = ["compressors", "zlibCompressionLevel", "socketTimeoutMS", "timeoutMS", "waitQueueMultiple"];

/// What an option asks for that the proxy cannot do, with the way out.
fn unsupported(key: &str, value: &str) -> Option<&'static str> {
    let has = |word: &str| value.to_ascii_lowercase().contains(word);
    match key.to_ascii_lowercase().as_str() {
        "authmechanism" if has("gssapi") || has("mongodb-cr") => {
            Some("this login for the proxy's own user; use SCRAM, MONGODB-X509, MONGODB-AWS or PLAIN")
        }
        "authmechanismproperties" if has("environment") && (has("azure") || has("gcp")) => {
            Some("OIDC tokens from Azure or Google Cloud; use ENVIRONMENT:k8s, or another login")
        }
        "proxyhost" => Some("a SOCKS5 proxy; let mongoroll reach the database directly"),
        _ => None,
    }
}

pub fn parse_address(text: &str) -> Result<ConnectionString> {
    let (address, options) = text.split_once('?').unwrap_or((text, ""));
    let mut kept = Vec::new();
    for option in options.split('&').filter(|option| !option.is_empty()) {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        if let Some(cause) = unsupported(key, value) {
            bail!("the connection string has `{key}`, but mongoroll does not support {cause}");
        }
        kept.extend((!IGNORED.iter().any(|ignored| key.eq_ignore_ascii_case(ignored))).then_some(option));
    }
    let text = if kept.is_empty() { address.to_owned() } else { format!("{address}?{}", kept.join("&")) };
    let cause = |error: mongodb::error::Error| match may_hold_secret(options) {
        true => anyhow!(
            "the cause is not shown, since it could quote a secret; check the options, and percent-encode each password and token"
        ),
        false => anyhow!(*error.kind),
    };
    ConnectionString::parse(text).map_err(cause).context("`upstream` is not a MongoDB connection string")
}

/// The driver quotes what it cannot read, other than the user and password. But a `?` in that password makes the rest
/// of it pass for `options`, and a `&` does so in an option's own secret.
fn may_hold_secret(options: &str) -> bool {
    let options = options.to_ascii_lowercase();
    ["@", "password", "authmechanismproperties"].iter().any(|sign| options.contains(sign))
}

/// The driver's options, with the hosts of a `mongodb+srv://` address looked up.
pub(super) async fn options_of(text: &str) -> Result<ClientOptions> {
    let options = ClientOptions::parse(parse_address(text)?).await.map_err(|error| *error.kind);
    let options = options.context("cannot use `upstream`")?;
    let is_tcp = options.hosts.iter().all(|host| matches!(host, ServerAddress::Tcp { .. }));
    ensure!(is_tcp, "mongoroll does not support a Unix socket in `upstream`; give a host and a port");
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_string_is_never_quoted_where_it_has_a_secret() {
        for rest in [
            "u:secret?secret@h/",
            "u:1?secret=secret@h/",
            "u:secret@secret?secret@h/",
            "u:secret/secret@h/",
            "h/?tlsCertificateKeyFilePassword=a&secret",
            "h/?authMechanism=MONGODB-AWS&authMechanismProperties=AWS_SESSION_TOKEN=secret",
        ] {
            let error = format!("{:#}", parse_address(&format!("mongodb://{rest}")).unwrap_err());
            assert!(!error.replace("quote a secret", "").contains("secret"), "{rest}: {error}");
        }
        let error = parse_address("mongodb://u:secret@h/?tsl=true").unwrap_err();
        assert!(format!("{error:#}").contains("tsl"), "{error:#}");
    }

    #[test]
    fn what_is_unsupported_is_refused_by_name_and_without_the_password() {
        for (options, refused) in [
            ("authMechanism=MONGODB-AWS&authSource=$external&timeoutMS=5", None),
            ("tlsCertificateKeyFile=a.pem&tlsCertificateKeyFilePassword=secret", None),
            ("loadBalanced=true", None),
            ("authMechanism=GSSAPI", Some("`authMechanism`")),
            ("authMechanism=MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:azure", Some("Azure")),
            ("proxyHost=h&proxyPassword=secret", Some("SOCKS5")),
        ] {
            let error =
                parse_address(&format!("mongodb://u:secret@h/?{options}")).err().map(|error| format!("{error:#}"));
            assert_eq!(error.is_some(), refused.is_some(), "{options}: {error:?}");
            assert!(error.zip(refused).is_none_or(|(error, name)| error.contains(name) && !error.contains("secret")));
        }
    }
}
