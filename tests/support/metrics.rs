//! Scraping the metrics listener.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::in_time;

/// One scrape, in Prometheus's text format.
#[derive(Debug)]
pub struct Metrics(String);

impl Metrics {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    /// The sum of every series of a metric; zero if there is none.
    pub fn total(&self, name: &str) -> f64 {
        self.series(name, &[]).sum()
    }

    /// The values of the series of a metric that carry all of `labels`.
    pub fn series(&self, name: &str, labels: &[(&str, &str)]) -> impl Iterator<Item = f64> {
        self.0.lines().filter_map(move |line| {
            let (series, value) = line.rsplit_once(' ')?;
            let (metric, present) = series.split_once('{').unwrap_or((series, ""));
            let carries = |(key, value): &(&str, &str)| present.contains(&format!("{key}=\"{value}\""));
            (metric == name && labels.iter().all(carries)).then(|| value.parse().expect("a sample value"))
        })
    }
}

/// Status and body. HTTP/1.0 rules out chunks and keep-alive.
pub async fn http_get(address: &str, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).await.expect("connect for HTTP");
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.expect("send the request");
    let mut response = String::new();
    in_time(path, stream.read_to_string(&mut response)).await.expect("read the response");
    let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
    let status = head.split(' ').nth(1).and_then(|status| status.parse().ok());
    (status.expect("an HTTP status"), body.into())
}
