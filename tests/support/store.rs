//! A real S3 server, reached through a relay that can fail, corrupt or hold back its requests.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, watch};

use super::{Config, Process, eventually, find_tool, free_port, http_get};

const BUCKET: &str = "cold";
pub const ACCESS_KEY: &str = "archivist";
pub const SECRET_KEY: &str = "not-a-real-secret";

struct Minio {
    _process: Process,
    address: String,
}

impl Minio {
    async fn start() -> Self {
        let (dir, address) = (tempfile::tempdir().expect("a data directory"), format!("127.0.0.1:{}", free_port()));
        fs::create_dir_all(dir.path().join("data").join(BUCKET)).expect("make the bucket");
        let mut command = Command::new(find_tool("minio", None));
        command
            .args(["server", "data", "--quiet", "--address", &address, "--certs-dir", "certs"])
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"].map(|name| (name, "off")))
            .env("HOME", dir.path());
        let process = Process::spawn(&mut command, dir);
        eventually("minio is ready", async || {
            assert!(!process.has_exited(), "minio exited:\n{}", process.last_words());
            TcpStream::connect(&address).await.is_ok() && http_get(&address, "/minio/health/cluster").await.0 == 200
        })
        .await;
        Self { _process: process, address }
    }
}

/// Picks the requests with this method whose path and query hold this text.
pub type Request = (&'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Every connection is cut.
    Down,
    /// These requests get status 507.
    Refuse(Request),
    /// One bit is wrong in the replies to these.
    Corrupt(Request),
    /// The first such request waits until the fault is over.
    Hold(Request),
}

#[derive(Clone, Copy, Default)]
struct Weather {
    fault: Option<Fault>,
    /// How many requests the fault has met.
    hits: usize,
}

/// A prefix of the test's own, on a server that it shares.
pub struct Bucket {
    pub url: String,
    endpoint: String,
    weather: Arc<watch::Sender<Weather>>,
    /// Does not go through the relay.
    direct: PrefixStore<AmazonS3>,
}

impl Bucket {
    pub async fn new() -> Self {
        static SERVER: OnceCell<Minio> = OnceCell::const_new();
        let server = &SERVER.get_or_init(Minio::start).await.address;
        #[allow(deprecated, reason = "it is the provider that the proxy uses")]
        tokio_rustls::rustls::crypto::ring::default_provider().install_default().ok();
        let direct = AmazonS3Builder::new().with_endpoint(format!("http://{server}")).with_allow_http(true);
        let direct = direct.with_access_key_id(ACCESS_KEY).with_secret_access_key(SECRET_KEY).with_bucket_name(BUCKET);
        let prefix = bson::oid::ObjectId::new().to_hex();
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port for the relay");
        let bucket = Self {
            url: format!("s3://{BUCKET}/{prefix}"),
            endpoint: format!("http://{}", listener.local_addr().expect("the relay's address")),
            weather: Arc::default(),
            direct: PrefixStore::new(direct.build().expect("an S3 client"), prefix),
        };
        let weather = bucket.weather.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, weather.clone()));
            }
        });
        bucket
    }

    /// `config` with the endpoint, and with no source of credentials but the files given here.
    pub fn reach_with_files(&self, config: Config, credentials: &str) -> Config {
        let config = config.env("AWS_ENDPOINT_URL_S3", &self.endpoint).env("AWS_METADATA_ENDPOINT", &self.endpoint);
        config.env("AWS_SHARED_CREDENTIALS_FILE", credentials).env("AWS_CONFIG_FILE", "/dev/null").env("NO_PROXY", "*")
    }

    /// `config` with the endpoint and the credentials.
    pub fn reach(&self, config: Config) -> Config {
        let config = self.reach_with_files(config, "/dev/null");
        config.env("AWS_ACCESS_KEY_ID", ACCESS_KEY).env("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    }

    /// Ends the last fault, and starts this one.
    pub fn set(&self, fault: impl Into<Option<Fault>>) {
        self.weather.send_replace(Weather { fault: fault.into(), hits: 0 });
    }

    pub async fn until_hit(&self, times: usize) {
        let what = format!("{times} requests have met {:?}", self.weather.borrow().fault);
        eventually(&what, async || self.weather.borrow().hits >= times).await;
    }

    pub async fn keys(&self) -> Vec<String> {
        self.direct.list(None).map_ok(|found| found.location.into()).try_collect().await.expect("list the bucket")
    }

    pub async fn delete(&self, key: &str) {
        self.direct.delete(&object_store::path::Path::parse(key).expect("a key")).await.expect("delete an object");
    }

    pub async fn get(&self, key: &str) -> Bytes {
        let key = object_store::path::Path::parse(key).expect("a key");
        self.direct.get(&key).await.expect("get an object").bytes().await.expect("read an object")
    }
}

/// A client waits for each reply, so a request always starts a read.
async fn relay(mut client: TcpStream, server: &str, weather: Arc<watch::Sender<Weather>>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut up, mut down, mut corrupts) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        tokio::select! {
            read = client.read(&mut up) => {
                let bytes = &up[..read?];
                if bytes.is_empty() {
                    return Ok(());
                }
                match meet(&weather, bytes) {
                    Some(Fault::Down) => return Ok(()),
                    Some(Fault::Refuse(_)) => {
                        let refusal = b"HTTP/1.1 507 Insufficient Storage\r\nconnection: close\r\n\r\n";
                        return client.write_all(refusal).await;
                    }
                    Some(Fault::Corrupt(_)) => corrupts = true,
                    held @ Some(Fault::Hold(_)) => drop(weather.subscribe().wait_for(|now| now.fault != held).await),
                    None => {}
                }
                server.write_all(bytes).await?;
            }
            read = server.read(&mut down) => {
                let bytes = &mut down[..read?];
                if !bytes.ends_with(b"\r\n\r\n") && let Some(last) = bytes.last_mut() {
                    *last ^= u8::from(std::mem::take(&mut corrupts));
                }
                if bytes.is_empty() {
                    return Ok(());
                }
                client.write_all(bytes).await?;
            }
        }
    }
}

/// The fault that meets the request which `bytes` may start.
fn meet(weather: &watch::Sender<Weather>, bytes: &[u8]) -> Option<Fault> {
    let line = String::from_utf8_lossy(bytes.split(|byte| *byte == b'\r').next()?);
    let is = |(method, text): Request| line.starts_with(method) && line.contains(text) && line.ends_with("HTTP/1.1");
    let mut met = None;
    weather.send_modify(|weather| {
        met = weather.fault.filter(|fault| match *fault {
            Fault::Down => true,
            Fault::Refuse(request) | Fault::Corrupt(request) => is(request),
            Fault::Hold(request) => is(request) && weather.hits == 0,
        });
        weather.hits += usize::from(met.is_some());
    });
    met
}
