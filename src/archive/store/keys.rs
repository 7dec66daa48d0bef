//! Where things are in a store. Pure.

use std::fmt::Write;

use bson::oid::ObjectId;
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use object_store::path::{Path, PathPart};
use sha2::{Digest, Sha256};

use crate::{
    model::Namespace,
    value::{Millis, hex},
};

pub const OWNER: &str = "owner.json";
pub const MANIFEST: &str = "manifest.json";
pub const PERIODS: &str = "periods";
const PARQUET: &str = "parquet";
const CHANGES: &str = "changes";
/// How many folders of a key, as in `periods/db/collection`, stay when their objects have gone.
pub const SHARED_DEPTH: usize = 3;

const STAMP: &str = "%Y%m%dT%H%M%S%3fZ";
/// The longest name that leaves room for `.metadata.json.gz` in 255 bytes, and how much of a longer one
/// is kept. `mongorestore` knows a shortened name by this length and the `%24` in it.
const LONGEST: usize = 238;
const KEPT: usize = 208;

/// A user's name as one part of a key: readable, and unable to mean anything to a store or to `mongorestore`.
fn escape(name: &str) -> String {
    let (mut escaped, mut kept) = (String::new(), 0);
    for c in name.chars() {
        if c.is_alphanumeric() || matches!(c, '_' | '-') || (c == '.' && !escaped.is_empty()) {
            escaped.push(c);
        } else {
            c.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| _ = write!(escaped, "%{byte:02X}"));
        }
        kept = if escaped.len() <= KEPT { escaped.len() } else { kept };
    }
    if escaped.len() >= LONGEST {
        escaped = format!("{}%24{}", &escaped[..kept], hex(&Sha256::digest(name)));
        escaped.truncate(LONGEST);
    }
    escaped
}

/// `folder` and then `relative`, which is taken as it is. No part of it can lead out of `folder`.
pub fn within(folder: &Path, relative: &str) -> Path {
    let parts = relative.split('/').map(|part| PathPart::parse(part).unwrap_or_else(|_| part.into()));
    folder.parts().chain(parts).collect()
}

fn name_of(namespace: &Namespace) -> String {
    format!("{}/{}", escape(namespace.db()), escape(namespace.collection()))
}

/// The folder that has a folder for each archive of a collection.
pub fn archives(namespace: &Namespace) -> Path {
    within(&PERIODS.into(), &name_of(namespace))
}

pub fn archive(namespace: &Namespace, id: &str) -> Path {
    within(&archives(namespace), id)
}

/// The documents and the metadata of a volume, in its archive's folder, as `mongodump --gzip` names them.
/// A volume that replaces another has a `revision`.
pub fn volume(namespace: &Namespace, number: usize, revision: Option<ObjectId>) -> [String; 2] {
    let revision = revision.map(|revision| format!("-{revision}")).unwrap_or_default();
    ["bson", "metadata.json"].map(|kind| format!("dump{number}{revision}/{}.{kind}.gz", name_of(namespace)))
}

/// Whether [`volume`] can have made `relative`.
pub fn is_of_a_volume(namespace: &Namespace, relative: &str) -> bool {
    let folder = relative.split('/').next().and_then(|folder| folder.strip_prefix("dump")).unwrap_or_default();
    let (number, revision) = folder.split_once('-').unwrap_or((folder, ""));
    number
        .parse()
        .is_ok_and(|number| volume(namespace, number, revision.parse().ok()).iter().any(|key| key == relative))
}

fn format(time: Millis, format: &str) -> String {
    Timestamp::from_millisecond(time).unwrap_or_default().strftime(format).to_string()
}

/// A unique name that sorts by time, so that no object is ever written over.
pub fn new_id(now: Millis) -> String {
    format!("{}-{}", format(now, STAMP), ObjectId::new())
}

/// When [`new_id`] made `id`; none if it did not.
pub fn time_of_id(id: &str) -> Option<Millis> {
    let (stamp, _) = id.split_once('-').filter(|(_, unique)| ObjectId::parse_str(unique).is_ok())?;
    Some(Offset::UTC.to_timestamp(DateTime::strptime(STAMP, stamp).ok()?).ok()?.as_millisecond())
}

/// The folder of a collection's Parquet copies.
pub fn parquet(namespace: &Namespace) -> Path {
    within(&PARQUET.into(), &name_of(namespace))
}

/// The folder for the day that holds `time`, as Hive names a partition.
pub fn partition(time: Option<Millis>) -> String {
    format!("date={}", time.map_or("__HIVE_DEFAULT_PARTITION__".into(), |time| format(time, "%F")))
}

/// A new file of the archive `id`, within [`parquet`].
pub fn new_parquet_file(partition: &str, id: &str) -> String {
    format!("{partition}/{id}-{}.parquet", ObjectId::new())
}

/// The id of a Parquet file's archive; none for a key that [`new_parquet_file`] did not make.
pub fn archive_of_parquet_file(key: &Path) -> Option<&str> {
    let (id, unique) = key.filename()?.strip_suffix(".parquet")?.rsplit_once('-')?;
    (is_in_a_partition(key) && ObjectId::parse_str(unique).is_ok()).then_some(id)
}

fn is_in_a_partition(key: &Path) -> bool {
    let is_partition = |folder: Path| folder.filename().is_some_and(|name| name.starts_with("date="));
    key.parts_count() == SHARED_DEPTH + 2 && key.parent().is_some_and(is_partition)
}

pub fn changes(namespace: &Namespace) -> Path {
    within(&CHANGES.into(), &name_of(namespace))
}

/// A new file for the changes of the day that holds `time`.
pub fn new_change_file(namespace: &Namespace, time: Millis, generation: Millis, now: Millis) -> Path {
    within(&changes(namespace), &format!("{}/{}", partition(Some(time)), change_file_name(generation, now)))
}

/// A new key beside that of a change file, for which [`read_change_file`] gives the same.
pub fn replacement_of_change_file(key: &Path) -> Option<Path> {
    let (written, generation) = read_change_file(key)?;
    Some(within(&key.parent()?, &change_file_name(generation, written)))
}

fn change_file_name(generation: Millis, now: Millis) -> String {
    format!("{}-{generation}.jsonl.gz", new_id(now))
}

/// What an erasure has yet to remove from change files.
pub fn erasure_plan(namespace: &Namespace) -> Path {
    within(&changes(namespace), "erasure.json")
}

/// When a change file was written, and its generation; none for a key that [`new_change_file`] did not make.
pub fn read_change_file(key: &Path) -> Option<(Millis, Millis)> {
    let (id, generation) = key.filename()?.strip_suffix(".jsonl.gz")?.rsplit_once('-')?;
    is_in_a_partition(key).then_some((time_of_id(id)?, generation.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_readable_and_in_their_folder() {
        let key = |collection| archives(&Namespace::new("app", collection)).to_string();
        assert_eq!(key("événements.v2"), "periods/app/événements.v2");
        assert_eq!(key("../a b+%2F#1"), "periods/app/%2E.%2Fa%20b%2B%252F%231");
        assert_eq!(key(".."), "periods/app/%2E.");
        assert_eq!(within(&"a".into(), "../b").to_string(), "a/%2E%2E/b");
    }

    #[test]
    fn long_names_fit_a_file_system_and_stay_distinct() {
        let [one, other] = ["a", "b"].map(|last| escape(&("é/".repeat(80) + last)));
        assert_eq!((one.len(), other.len()), (LONGEST, LONGEST));
        assert_ne!(one, other);
    }

    #[test]
    fn only_our_own_volumes_are_recognised() {
        let namespace = Namespace::new("app", "events");
        for key in [None, Some(ObjectId::new())].into_iter().flat_map(|revision| volume(&namespace, 12, revision)) {
            assert!(is_of_a_volume(&namespace, &key), "{key}");
            for (ours, theirs) in [(".gz", ".gz.bak"), ("/app", "-copy/app"), ("dump", "copy"), ("events", "other")] {
                assert!(!is_of_a_volume(&namespace, &key.replace(ours, theirs)), "{key} with {theirs}");
            }
        }
    }

    #[test]
    fn only_our_own_change_files_are_recognised() {
        let key = new_change_file(&Namespace::new("app", "events"), 0, 7, 86_400_123);
        assert!(key.as_ref().starts_with("changes/app/events/date=1970-01-01/19700102T000000123Z-"), "{key}");
        assert_eq!(read_change_file(&key), Some((86_400_123, 7)));
        for (ours, theirs) in [(".gz", ".gz.bak"), ("date=", "copy/date="), ("date=", "day="), ("Z-", "Z-x")] {
            assert_eq!(read_change_file(&key.as_ref().replace(ours, theirs).into()), None, "{theirs}");
        }
    }
}
