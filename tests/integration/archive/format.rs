//! What an archive holds, and who can read it.

use std::fs;
use std::process::Command;

use bson::{Bson, Document, doc};

use super::site::{Site, files, noise, succeeded, url_of};
use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, expiring_after, from_now};
use crate::support::store::{ACCESS_KEY, SECRET_KEY};
use crate::support::{Config, eventually, find_tool, output_of};

async fn mongorestore(scene: &Scene, volume: &std::path::Path, arguments: &[&str]) {
    let mut command = Command::new(find_tool("mongorestore", None));
    command.args(["--uri", &scene.upstream.uri(), "--gzip", "--stopOnError", "--dir"]).arg(volume).args(arguments);
    succeeded(output_of(command).await);
}

#[tokio::test]
async fn period_in_s3_comes_back_byte_for_byte_by_restore_and_by_mongorestore() {
    let (site, bucket) = Site::in_bucket().await;
    site.app.ok(doc! { "create": EVENTS, "validator": { "n": { "$exists": true } } }).await;
    site.app.create_index("expiry", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 1 }).await.succeeded();
    site.app.create_index("number", doc! { "key": { "n": -1, "a": 1 }, "unique": true }).await.succeeded();
    let odd = doc! { "z": -0.0, "nan": f64::NAN, "long": 1_i64, "decimal": Bson::Decimal128("1.50".parse().unwrap()) };
    // More than one part of an upload.
    let documents = (0..90).map(|n| doc! { "_id": n, "n": n, "odd": &odd, "noise": noise(100_000) });
    let written = site.write(documents).await;
    site.until_dropped(0).await;
    assert!(site.metric("written_bytes_total").await > Some(9e6));
    assert_eq!(site.metric("store_up").await, Some(1.0));

    // With no catalog and no config, and the credentials in a profile.
    let scratch = tempfile::tempdir().unwrap();
    let profile = scratch.path().join("credentials");
    fs::write(&profile, format!("[cold]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"))
        .unwrap();
    let config = bucket.reach_with_files(Config::new("", ""), profile.to_str().unwrap()).env("AWS_PROFILE", "cold");
    let (from, into, uri) = (site.namespace(), format!("{}.ours", site.name()), site.upstream.uri());
    let (mut restore, _) = config.command(&["archive", "restore", &from, "--into", &into, "--url", &site.url]);
    restore.args(["--upstream", &uri]).env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY");
    let said = succeeded(output_of(restore).await);
    assert!(said.contains("Restored 90 documents"), "{said}");

    for key in bucket.keys().await {
        let Some((_, file)) = key.split_once("/dump1/") else { continue };
        let path = scratch.path().join("dump").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bucket.get(&key).await).unwrap();
    }
    let renamed = ["--nsFrom", &from, "--nsTo", &format!("{}.theirs", site.name())];
    mongorestore(&site, &scratch.path().join("dump"), &renamed).await;

    for name in ["ours", "theirs"] {
        site.assert_holds(name, &written).await;
        let mut indexes = site.direct.rows(doc! { "listIndexes": name }).await;
        indexes.sort_by_key(|index| index.text("name").map(String::from));
        let index = |name, key: Document| doc! { "v": 2, "key": key, "name": name };
        let expected =
            [("_id_", doc! { "_id": 1 }), ("expiry", doc! { "ts": 1 }), ("number", doc! { "n": -1, "a": 1 })];
        assert_eq!(indexes, expected.map(|(name, key)| index(name, key)), "{name}");
        let listed = site.direct.rows(doc! { "listCollections": 1, "filter": { "name": name } }).await;
        assert_eq!(listed[0].at("options"), Some(&doc! {}.into()), "{name}");
    }
}

#[tokio::test]
async fn survivors_stay_out_of_the_archive_and_an_odd_name_stays_a_name() {
    const NAME: &str = "x/../é a+b%2F";
    let directory = tempfile::tempdir().unwrap();
    let archive = format!("{{ url = '{}' }}", url_of(directory.path()));
    let rule = [&expiring_after("1s")[..], &[("archive", &archive)]].concat();
    let scene = Scene::configured(Server::Standalone, |config, db| config.rule(&format!("{db}.{NAME}"), &rule)).await;
    let (expiring, undated) = (doc! { "_id": 1, "ts": from_now(0) }, doc! { "_id": 2 });
    scene.app.ok(doc! { "insert": NAME, "documents": [&expiring, &undated] }).await;
    eventually("the period is dropped", async || scene.holders(doc! { "_id": 1 }).await.is_empty()).await;
    assert_eq!(scene.app.rows(doc! { "find": NAME }).await, [undated]);

    let [manifest] = &files(directory.path(), "manifest.json")[..] else { panic!("not one archive") };
    assert!(manifest.starts_with(directory.path().join("periods").join(scene.name()).join("x%2F..%2Fé%20a%2Bb%252F")));
    let copy = format!("{}_copy", scene.name());
    let renamed = ["--nsFrom", &format!("{}.*", scene.name()), "--nsTo", &format!("{copy}.*")];
    mongorestore(&scene, &manifest.with_file_name("dump1"), &renamed).await;
    assert_eq!(scene.direct.client().database(&copy).rows(doc! { "find": NAME }).await, [expiring]);
}
