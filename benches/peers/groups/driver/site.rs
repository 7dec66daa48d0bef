//! A lab with TLS and authentication, as the Rust driver reaches it. HAProxy passes TLS through;
//! the proxy ends it, and has its own to the database.

use std::fs;

use bson::RawDocumentBuf;
use mongodb::{Client, Collection, Database};
use tempfile::TempDir;

use crate::command::DATABASE;
use crate::dataset::Dataset;
use crate::lab::Lab;
use crate::mongod::{Mongod, SPEC};
use crate::support::{PASSWORD, Spec};

/// The plain collections have a database of their own, where listings and change streams meet no period.
const PLAIN_DATABASE: &str = "plain";
/// Not the proxy's own user, and with no more rights than an application has.
const USER: &str = "app";

pub struct Site {
    rolling: Database,
    plain: Database,
    pub lab: Lab,
    _certificate: TempDir,
}

impl Site {
    pub async fn start(datasets: &[&Dataset]) -> Self {
        let dir = tempfile::tempdir().expect("a directory for the certificate");
        let [trusted, identity] = ["trusted", "identity"].map(|name| format!("{}/{name}.pem", dir.path().display()));
        let signed = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).expect("make a certificate");
        fs::write(&trusted, signed.cert.pem()).expect("write the certificate");
        fs::write(&identity, signed.cert.pem() + &signed.signing_key.serialize_pem()).expect("write the key");

        // Setting the server up takes a connection without TLS.
        let arguments = vec![
            "--tlsMode=allowTLS".into(),
            "--tlsAllowConnectionsWithoutCertificates".into(),
            format!("--tlsCAFile={trusted}"),
            format!("--tlsCertificateKeyFile={identity}"),
        ];
        let mongod = Mongod::start(Spec { auth: true, arguments: arguments.leak(), ..SPEC }).await;
        let tls = format!("tls=true&tlsCAFile={trusted}");
        let upstream = format!("{}&{tls}", mongod.upstream.uri());
        let lab = Lab::configured(mongod, |config| {
            Dataset::with_rules(config.set("upstream", &upstream).set("tls_cert", &identity), datasets)
        })
        .await;

        let log_in = async |address: &str, database| {
            lab.mongod.upstream.create_user(database, USER, &["readWrite"]).await;
            let uri = format!("mongodb://{USER}:{PASSWORD}@{address}/{database}?directConnection=true&w=1&{tls}");
            Client::with_uri_str(uri).await.expect("a valid connection string").database(database)
        };
        let rolling = log_in(&lab.proxy.server.address, DATABASE).await;
        let plain = log_in(&lab.haproxy.address, PLAIN_DATABASE).await;
        let site = Self { rolling, plain, lab, _certificate: dir };
        for dataset in datasets {
            let [rolling, plain] = site.collections(dataset);
            tokio::join!(load(&rolling, dataset), load(&plain, dataset));
            site.lab.settle(dataset).await;
        }
        site
    }

    /// The rolling collection through the proxy, and the plain one behind HAProxy.
    pub fn collections(&self, dataset: &Dataset) -> [Collection<RawDocumentBuf>; 2] {
        [&self.rolling, &self.plain].map(|database| database.collection(&dataset.rolling_name()))
    }
}

pub fn database_of(collection: &Collection<RawDocumentBuf>) -> Database {
    collection.client().database(&collection.namespace().db)
}

async fn load(collection: &Collection<RawDocumentBuf>, dataset: &Dataset) {
    let indexes = dataset.shape.create_indexes(collection.name(), None).body;
    database_of(collection).run_command(indexes).await.expect("create the indexes");
    for documents in dataset.history() {
        collection.insert_many(documents).await.expect("load the history");
    }
}
