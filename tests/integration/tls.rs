//! TLS to the upstream and on the listener.

use std::fs;

use bson::doc;
use mongodb::{Client, Database};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::fixture::{Commands, HOURLY, Reply, hours_ago};
use crate::support::{Config, PASSWORD, Proxy, Signal, Spec, Upstream, eventually};

/// A certificate authority, with its files.
struct Authority {
    dir: TempDir,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { dir: tempfile::tempdir().unwrap(), issuer };
        fs::write(authority.path("ca"), authority.issuer.pem()).unwrap();
        authority
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}.pem", self.dir.path().display())
    }

    /// The path of a new certificate for this machine, with its key.
    fn issue(&self, name: &str) -> String {
        let (mut params, key) =
            (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        fs::write(self.path(name), params.signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem()).unwrap();
        self.path(name)
    }
}

async fn database(uri: String) -> Database {
    Client::with_uri_str(uri).await.unwrap().database("app")
}

/// A refused handshake shows only as a timeout, so this one is short.
async fn answers(uri: String) -> bool {
    database(uri + "&serverSelectionTimeoutMS=1000").await.run_command(doc! { "ping": 1 }).await.is_ok()
}

async fn rolls_and_reads(app: &Database) {
    for id in 0..3 {
        app.insert(doc! { "_id": id, "ts": hours_ago(9 - id) }).await.succeeded();
    }
    assert_eq!(app.ids(doc! {}).await, [0, 1, 2]);
}

#[tokio::test]
async fn upstream_is_verified_and_its_client_certificate_logs_no_client_in() {
    let authority = Authority::new();
    let (ca, server) = (authority.path("ca"), authority.issue("server"));
    let arguments =
        ["--tlsMode", "allowTLS", "--tlsCAFile", &ca, "--tlsCertificateKeyFile", &server].map(str::to_owned);
    let upstream = Upstream::start(Spec { arguments: Vec::from(arguments).leak(), ..Spec::STANDALONE }).await;
    let admin = upstream.client().await.database("admin");
    admin.client().database("$external").ok(doc! { "createUser": "CN=proxy", "roles": [] }).await;
    let trusting = |ca: &str| {
        let uri =
            format!("{}?tls=true&tlsCAFile={ca}&tlsCertificateKeyFile={}", upstream.uri(), authority.issue("proxy"));
        Config::new(&uri, "catalog").rule("app.events", HOURLY)
    };

    let proxy = Proxy::start(&trusting(&ca)).await;
    let client = proxy.client().await;
    rolls_and_reads(&client.database("app")).await;
    let login = doc! { "authenticate": 1, "mechanism": "MONGODB-X509" };
    assert_eq!(client.database("$external").reply(login).await.code(), Some(334));
    let speculative = doc! {
        "hello": 1,
        "speculativeAuthenticate": { "authenticate": 1, "mechanism": "MONGODB-X509", "db": "$external" },
    };
    assert!(!client.database("admin").ok(speculative).await.contains_key("speculativeAuthenticate"));

    let stranger = Authority::new();
    let refused = trusting(&stranger.path("ca")).run(&["check"]).await;
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && message.contains("certificate"), "{message}");
}

#[tokio::test]
async fn proxy_logs_in_by_a_certificate_whose_key_has_a_password_and_lends_no_client_that_login() {
    let authority = Authority::new();
    let (ca, server, own) = (authority.path("ca"), authority.issue("server"), authority.issue("proxy"));
    let encrypt = ["pkcs8", "-topk8", "-in", &own, "-passout", "pass:sesame"];
    let key = std::process::Command::new("openssl").args(encrypt).output().expect("openssl").stdout;
    let certificate = fs::read_to_string(&own).unwrap().split("-----BEGIN PRIVATE").next().unwrap().to_owned();
    fs::write(&own, [certificate.into_bytes(), key].concat()).unwrap();
    let arguments =
        ["--tlsMode", "allowTLS", "--tlsCAFile", &ca, "--tlsCertificateKeyFile", &server].map(str::to_owned);
    let upstream = Upstream::start(Spec { arguments: Vec::from(arguments).leak(), ..Spec::AUTHENTICATED }).await;
    upstream.create_user("app", "app", &["readWrite"]).await;
    let user = doc! { "createUser": "CN=proxy", "roles": [{ "role": "root", "db": "admin" }] };
    upstream.client().await.database("$external").ok(user).await;
    let config = |password: &str| {
        let tls =
            format!("tls=true&tlsCAFile={ca}&tlsCertificateKeyFile={own}&tlsCertificateKeyFilePassword={password}");
        let uri = format!("mongodb://{}/?authMechanism=MONGODB-X509&{tls}", upstream.address());
        Config::new(&uri, "catalog").rule("app.events", HOURLY)
    };

    let proxy = Proxy::start(&config("sesame")).await;
    rolls_and_reads(&database(format!("mongodb://app:{PASSWORD}@{}/app", proxy.address())).await).await;
    assert!(proxy.metrics().await.total("mongoroll_rolls_total") > 0.0);
    assert_eq!(proxy.client().await.database("app").reply(doc! { "find": "events" }).await.code(), Some(13));
    let refused = config("wrong").run(&["check"]).await;
    assert!(String::from_utf8_lossy(&refused.stderr).contains("`tlsCertificateKeyFilePassword` does not decrypt"));
}

#[tokio::test]
async fn listener_serves_tls_and_takes_a_new_certificate_on_sighup() {
    let (old, new, upstream) = (Authority::new(), Authority::new(), Upstream::start(Spec::STANDALONE).await);
    let certificate = old.issue("proxy");
    let proxy =
        Proxy::start(&Config::new(&upstream.uri(), "catalog").set("tls_cert", &certificate).rule("app.events", HOURLY))
            .await;
    let trusting = |authority: &Authority| format!("{}&tlsCAFile={}", proxy.uri(), authority.path("ca"));

    rolls_and_reads(&database(trusting(&old)).await).await;
    assert!(!answers(proxy.uri().replace("tls=true", "tls=false")).await);
    assert!(!answers(trusting(&new)).await);

    fs::copy(new.issue("proxy"), certificate).unwrap();
    proxy.process().signal(Signal::HUP);
    eventually("the new certificate is in use", async || answers(trusting(&new)).await).await;
}
