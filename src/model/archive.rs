//! A rule's `archive`: where expired documents go instead of vanishing.

use std::num::NonZeroU32;

use object_store::path::Path;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Retention, Span};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub url: String,
    /// How long an object stays in the store, counted from when it was written.
    #[serde(default = "forever")]
    pub retention: Retention,
    #[serde(default)]
    pub stream: bool,
    #[serde(default = "stream_interval")]
    pub stream_interval: Span,
    /// Each archive also gets a Parquet copy. Version 0.1.0 refuses a layout that has this key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub parquet: bool,
    /// Caps the reading of whole periods.
    pub max_mb_per_s: Option<NonZeroU32>,
}

fn forever() -> Retention {
    Retention::Forever
}

/// The default leaves room within a minute for a proxy to die, its lease to run out, and another to catch up.
fn stream_interval() -> Span {
    Span::Seconds(20)
}

/// What an archive's URL names.
#[derive(Debug, PartialEq)]
pub struct Location {
    /// None for the file system.
    pub bucket: Option<String>,
    pub prefix: Path,
}

impl Archive {
    /// Why the config's table cannot be used, if it cannot.
    pub fn check(&self) -> Result<(), String> {
        Self::locate(&self.url)?;
        if matches!(self.retention, Retention::For(span) if span.longest() == 0) {
            return Err("`archive.retention` must be at least 1s; to keep nothing, remove `archive`".into());
        }
        if !(1000..=3_600_000).contains(&self.stream_interval.longest()) {
            return Err("`archive.stream_interval` must be from 1s to 1h".into());
        }
        Ok(())
    }

    /// Parses an archive's URL. An error does not quote it, since a user may have put a secret there.
    pub fn locate(url: &str) -> Result<Location, String> {
        let malformed = || "an archive's `url` must be s3://bucket/prefix or file:///absolute/directory".to_owned();
        let url = Url::parse(url).map_err(|_| malformed())?;
        if !url.username().is_empty() || url.password().is_some() || url.port().is_some() || url.query().is_some() {
            return Err("an archive's `url` takes no credentials, port or options; set AWS_ACCESS_KEY_ID, \
                        AWS_SECRET_ACCESS_KEY or AWS_ENDPOINT_URL in the environment"
                .into());
        }
        match (url.scheme(), url.host_str(), url.fragment(), Path::from_url_path(url.path())) {
            ("s3", bucket @ Some(_), None, Ok(prefix)) | ("file", bucket @ None, None, Ok(prefix)) => {
                Ok(Location { bucket: bucket.map(str::to_owned), prefix })
            }
            _ => Err(malformed()),
        }
    }

    /// Whether going from `old` to this destroys nothing, and so needs no `mongoroll apply`.
    pub fn keeps_all_of(&self, old: &Archive) -> bool {
        // Another store may hold what was archived there before, under a longer retention.
        self.retention.covers(if self.url == old.url { old.retention } else { Retention::Forever })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(table: &str) -> Result<(), String> {
        toml::from_str::<Archive>(table).map_err(|error| error.to_string())?.check()
    }

    #[test]
    fn url_names_a_bucket_or_a_directory() {
        let bucket = Location { bucket: Some("cold".into()), prefix: "a b/c".into() };
        assert_eq!(Archive::locate("s3://cold/a%20b/c/"), Ok(bucket));
        assert_eq!(Archive::locate("file:///var/a b"), Ok(Location { bucket: None, prefix: "var/a b".into() }));
        for url in ["/var/cold", "file://var/cold", "gs://cold", "s3:///prefix", "s3://cold/a//b", "s3://cold/a#b"] {
            assert!(Archive::locate(url).unwrap_err().contains("must be s3://"), "{url}");
        }
    }

    #[test]
    fn secret_in_the_url_is_refused_and_not_repeated() {
        let error = Archive::locate("s3://key:hunter2@cold/prefix").unwrap_err();
        assert!(error.contains("AWS_SECRET_ACCESS_KEY") && !error.contains("hunter2"));
    }

    #[test]
    fn zeros_are_refused() {
        assert_eq!(check("url = 's3://cold'"), Ok(()));
        for (key, zero) in [("retention", "'0s'"), ("stream_interval", "'0s'"), ("max_mb_per_s", "0")] {
            assert!(check(&format!("url = 's3://cold'\n{key} = {zero}")).unwrap_err().contains(key));
        }
    }
}
