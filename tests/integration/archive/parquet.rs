//! The Parquet copy, as DuckDB reads it with the query that the manual shows.

use std::fs;
use std::path::Path;

use bson::{Binary, Bson, DateTime, Document, doc, oid::ObjectId, spec::BinarySubtype};
use serde_json::{Value, json};

use super::site::{Site, assert_fails, duckdb, files, succeeded, url_of};
use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Server, expiring_after};
use crate::support::eventually;
use crate::support::store::{Bucket, Fault};

const PARQUET: &str = ", parquet = true";

/// Runs `query` on the view `events` of the manual.
#[track_caller]
fn query(site: &Site, root: &Path, query: &str) -> Value {
    let manual = include_str!("../../../docs/archive.md");
    let view = manual[manual.find("CREATE VIEW events").unwrap()..].split(';').next().unwrap();
    let folder = root.join("parquet").join(site.name()).join(EVENTS);
    duckdb(&format!("{}; {query}", view.replace("s3://bucket/prefix/parquet/app/events", folder.to_str().unwrap())))
}

/// The columns of one document, with the JSON in `_rest` parsed.
fn row(site: &Site, root: &Path, id: i32, columns: &str) -> Value {
    let row = format!("SELECT {columns}, _rest::JSON AS _rest FROM events WHERE _id = {id}");
    query(site, root, &format!("SELECT to_json(found) AS row FROM ({row}) AS found"))[0]["row"].take()
}

#[tokio::test]
async fn periods_with_different_fields_are_read_together_with_no_value_lost() {
    let directory = tempfile::tempdir().unwrap();
    let (root, url) = (directory.path(), url_of(directory.path()));
    let site = Site::new(Server::Standalone, HOURLY, &url, PARQUET, |config| config).await;
    let start = site.next_hour().timestamp_millis();
    // Three days, the newest document first.
    let event = |id: i32| {
        let (ts, mixed) = (DateTime::from_millis(start - i64::from(id) * DAY / 100), [Bson::Int32(id), "x".into()]);
        let request = doc! { "method": "GET", "size": { "bytes": id } };
        doc! { "_id": id, "ts": ts, "status": 200, "request": request, "mixed": &mixed[id as usize % 2], "price": 1 }
    };
    let mut first: Vec<_> = (0..201).map(event).collect();
    first[1].extend(doc! { "rare": 7, "status": null, "request": { "method": "PUT", "rare": [1] } });
    first[2].remove("ts");
    site.archive(&first).await;
    let binary = |subtype, bytes: &[u8]| Binary { subtype, bytes: bytes.into() };
    let typed = doc! {
        "_id": 1000, "ts": site.next_hour(), "status": "ok", "request": "none", "price": 1.5, "date": true,
        "oid": ObjectId::from_bytes([0xab; 12]), "uuid": binary(BinarySubtype::Uuid, &[0x11; 16]),
        "blob": binary(BinarySubtype::Generic, b"hi"), "decimal": Bson::Decimal128("1.50".parse().unwrap()),
        "long": i64::MAX, "far": DateTime::MAX, "grid": [[1, 2], [], [3]], "items": [{ "n": 1, "tags": ["a", "b"] }, { "n": 2 }],
    };
    site.archive(&[typed]).await;

    let sums = "SELECT count(*) AS n, sum(request.size.bytes)::INT AS bytes, sum(price) AS price, count(date) AS dated FROM events";
    assert_eq!(query(&site, root, sums), json!([{ "n": 202, "bytes": 20_099, "price": 202.5, "dated": 201 }]));
    let expected = json!({
        "status": null, "request": { "method": "PUT", "size": null }, "ms": start - DAY / 100, "is_dated": true,
        "_rest": { "status": null, "request": { "rare": [1] }, "mixed": "x", "rare": 7 },
    });
    let dated = "_time = ts AND date = make_timestamp(epoch_us(ts))::DATE AS is_dated";
    assert_eq!(row(&site, root, 1, &format!("status, request, epoch_ms(ts) AS ms, {dated}")), expected);
    let expected = json!({
        "status_string": "ok", "request_string": "none", "date_bool": true, "oid": "ab".repeat(12),
        "uuid": "11111111-1111-1111-1111-111111111111", "blob": "hi", "decimal": "1.50", "long": i64::MAX,
        "grid": [[1, 2], [], [3]], "items": [{ "n": 1, "tags": ["a", "b"] }, { "n": 2, "tags": null }],
        "_rest": { "far": { "$date": { "$numberLong": i64::MAX.to_string() } } },
    });
    let columns = r#"status_string, request_string, date_bool, oid, uuid, blob, "decimal", long, grid, items"#;
    assert_eq!(row(&site, root, 1000, columns), expected);

    // An erasure writes only the day that holds the match again.
    let before = files(root, ".parquet");
    site.config.run_ok(&["archive", "erase", &site.namespace(), "--filter", r#"{"_id": 200}"#, "--yes"]).await;
    let after = files(root, ".parquet");
    assert_eq!((before.len(), before.iter().filter(|file| !after.contains(file)).count()), (5, 1));
    assert_eq!(
        query(&site, root, "SELECT count(*) AS n, max(request.size.bytes) AS last FROM events"),
        json!([{ "n": 201, "last": 199 }])
    );

    // The dump alone is enough for a restore.
    site.operate("archive verify NS").await;
    fs::write(&after[0], "rot").unwrap();
    assert_fails(site.config.run(&["archive", "verify", &site.namespace()]).await, ".parquet is damaged");
    succeeded(site.restore("back", &[]).await);
}

#[tokio::test]
#[ignore = "slow"]
async fn shuffled_period_of_several_row_groups_is_in_the_order_of_time() {
    let directory = tempfile::tempdir().unwrap();
    let rule = [HOURLY, &[("time_format", "epoch_ms")]].concat();
    let site = Site::new(Server::Standalone, &rule, &url_of(directory.path()), PARQUET, |config| config).await;
    let start = site.next_hour().timestamp_millis();
    let event = |id: i64| doc! { "_id": id, "ts": start - id * 7919 % 4000, "pad": "x".repeat(10_000) };
    site.app.insert(doc! { "ts": start - DAY }).await;
    site.events().insert_many((0..4000).map(event).collect::<Vec<Document>>()).await.unwrap();
    let period = site.home(0).await;
    site.app.insert(doc! { "ts": site.next_hour().timestamp_millis() }).await;
    site.settled().await;
    site.operate(&format!("period drop NS {period} --yes")).await;
    eventually("the period is archived", async || site.archived().await == 4000).await;

    let [file] = &files(directory.path(), ".parquet")[..] else { panic!("not one file") };
    let times = duckdb(&format!("SELECT epoch_ms(_time) AS ms FROM '{}'", file.display()));
    assert!(times.as_array().unwrap().iter().map(|row| row["ms"].as_i64().unwrap()).eq(start - 3999..=start));
    let groups = "SELECT count(stats_min_value) AS n FROM parquet_metadata('FILE') WHERE path_in_schema = '_time'";
    assert_eq!(duckdb(&groups.replace("FILE", file.to_str().unwrap())), json!([{ "n": 3 }]));
}

#[tokio::test]
#[ignore = "waits for a lease, and for the archive's retention"]
async fn copy_in_s3_goes_with_an_attempt_that_died_and_with_its_archive() {
    let bucket = Bucket::new().await;
    let keys = ", parquet = true, retention = '8s'";
    let mut site =
        Site::new(Server::ReplicaSet, &expiring_after("1s"), &bucket.url, keys, |config| bucket.reach(config)).await;
    let copies = async || bucket.keys().await.into_iter().filter(|key| key.ends_with(".parquet")).collect::<Vec<_>>();
    bucket.set(Fault::Hold(("GET", ".parquet")));
    site.write_ids(0..3).await;
    bucket.until_hit(1).await;
    let abandoned = copies().await;
    site.scene.replace_proxy(site.config.clone()).await;
    site.until_dropped(0).await;

    let published = copies().await;
    assert!(abandoned.len() == 1 && published.len() == 1 && published != abandoned, "{abandoned:?} {published:?}");
    eventually("the archive is pruned", async || bucket.keys().await == ["owner.json"]).await;
}
