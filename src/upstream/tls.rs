//! TLS with rustls, for the sockets that the proxy opens and for those that it accepts.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use mongodb::options::TlsOptions;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        crypto::{self, CryptoProvider},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

/// The cryptography that the `mongodb` crate uses too, for the proxy's own connections.
#[allow(deprecated, reason = "it lacks post-quantum key exchange, but another would be a second crypto library")]
pub fn provider() -> Arc<CryptoProvider> {
    crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let found = found.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path)
        .with_context(|| format!("cannot read an unencrypted private key from {}", path.display()))
}

fn encrypted_key(path: &Path, password: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let sections = pem::parse_many(std::fs::read(path)?)?;
    let section = sections.iter().find(|section| section.tag() == "ENCRYPTED PRIVATE KEY");
    let section = section.context("it has no encrypted PKCS #8 key; `openssl pkcs8 -topk8` converts an older one")?;
    let key = pkcs8::EncryptedPrivateKeyInfoRef::try_from(section.contents())?.decrypt(password);
    Ok(PrivateKeyDer::Pkcs8(
        key.context("`tlsCertificateKeyFilePassword` does not decrypt it")?.as_bytes().to_vec().into(),
    ))
}

/// Verifies the upstream as the connection string's `tls` options say.
pub(super) fn connector(options: &TlsOptions) -> Result<TlsConnector> {
    ensure!(
        options.allow_invalid_certificates != Some(true),
        "the upstream's certificate is always verified; give its issuer in `tlsCAFile` instead of turning that off"
    );
    let mut roots = RootCertStore::empty();
    match &options.ca_file_path {
        Some(path) => drop(roots.add_parsable_certificates(certificates(path)?)),
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match &options.cert_key_file_path {
        Some(path) => {
            let key = match &options.tls_certificate_key_file_password {
                Some(password) => {
                    encrypted_key(path, password).with_context(|| format!("cannot read the key in {}", path.display()))
                }
                None => key(path),
            };
            builder.with_client_auth_cert(certificates(path)?, key?)?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

/// Presents a certificate chain to clients. The two files may be one.
pub fn acceptor(chain: &Path, private_key: &Path) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(chain)?, key(private_key)?);
    Ok(Arc::new(config.with_context(|| format!("{} is not the key of {}", private_key.display(), chain.display()))?)
        .into())
}
