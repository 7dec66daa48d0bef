//! Lookups by indexed fields that get automatic key filters, while another proxy changes those fields in every way.

use bson::{Bson, Document, bson, doc};

use super::operation::{Operation, Statement, Write};
use super::profile::oracle;
use super::{Generator, Pair, Profile, seed};
use crate::fixture::{Commands, EVENTS, Server, setting};
use crate::support::gateway::Version;

/// Each is named for its kind of index.
const FIELDS: [&str; 6] = ["single", "many", "in.sparse", "some", "second", "folded"];
const PERIODS: usize = 9;

fn indexes() -> [Document; 6] {
    [
        doc! { "name": "single", "key": { "single": 1 } },
        doc! { "name": "many", "key": { "many": -1, "n": 1 } },
        doc! { "name": "in", "key": { "in.sparse": 1 }, "sparse": true },
        doc! { "name": "some", "key": { "some": 1 }, "partialFilterExpression": { "g": { "$gt": 2 } } },
        doc! { "name": "second", "key": { "tenant": 1, "second": 1 } },
        doc! { "name": "folded", "key": { "folded": 1 }, "collation": { "locale": "en", "strength": 2 } },
    ]
}

/// The value with this serial number. Numbers are looked up as another type than they are stored.
fn key(serial: i32, is_stored: bool) -> Bson {
    match serial % 3 {
        0 => format!("Key{serial}").into(),
        1 if is_stored => serial.into(),
        1 => f64::from(serial).into(),
        _ => bson!({ "part": serial }),
    }
}

fn lookup(field: &str, condition: impl Into<Bson>) -> Document {
    let mut filter = doc! { field: condition };
    filter.extend((field == "second").then(|| ("tenant".into(), 1.into())));
    filter
}

fn write(command: Document, many: bool) -> Statement {
    Statement::Write(Write { command, many, ..Write::default() })
}

impl Generator {
    /// A document that has the key of `serial` in each of the fields.
    fn keyed_document(&mut self, serial: i32) -> Document {
        let (mut document, key) = (self.newest_document(), key(serial, true));
        let inner = if serial % 2 == 0 { bson!({ "sparse": &key }) } else { bson!([{}, { "sparse": [&key] }]) };
        document.extend(doc! { "single": &key, "many": ["common", &key], "in": inner, "some": &key });
        document.extend(doc! { "tenant": 1, "second": &key, "folded": &key });
        document
    }

    /// A write that gives `field` of the `document` the `new` key.
    fn rekey(&mut self, document: &Document, field: &str, new: Bson) -> Operation {
        let (root, id) = (field.split('.').next().unwrap(), document.get("_id"));
        let whole = if root == field { new.clone() } else { bson!([{ "sparse": &new }]) };
        let update = match self.dice.below(5) {
            0 => bson!([{ "$set": { root: { "$literal": whole } } }]),
            1 => {
                let mut replacement = document.clone();
                replacement.insert(root, whole);
                replacement.into()
            }
            2 if field == "many" => bson!({ "$push": { field: &new } }),
            3 if field == "many" => bson!({ "$set": { "many.0": &new } }),
            _ => bson!({ "$set": { root: whole } }),
        };
        let (is_replacement, filter) =
            (update.as_document().is_some_and(|u| u.contains_key("_id")), doc! { "_id": id });
        let entry = doc! { "q": &filter, "u": &update };
        let statement = match self.dice.below(4) {
            0 => write(doc! { "findAndModify": EVENTS, "query": filter, "update": update, "new": true }, false),
            1 if !is_replacement => {
                write(doc! { "update": EVENTS, "updates": [{ "q": filter, "u": update, "multi": true }] }, true)
            }
            2 => write(
                doc! { "update": EVENTS, "updates": [{ "q": filter, "u": { "$inc": { "n": 1 } } }, entry] },
                false,
            ),
            _ => write(doc! { "update": EVENTS, "updates": [entry] }, false),
        };
        match statement {
            _ if !self.profile.allows(&statement) => self.rekey(document, field, new),
            _ if self.profile.has_transactions() && self.dice.percent(15) => {
                Operation::Transaction { statements: vec![statement], commit: true }
            }
            _ => Operation::Single(statement),
        }
    }

    /// A read or write of whatever has the key of `serial` in `field`.
    fn by_key(&mut self, field: &str, serial: i32) -> Operation {
        let value = key(serial, false);
        let filter = lookup(field, if self.dice.percent(70) { value } else { bson!({ "$in": [value, "absent"] }) });
        let count = doc! { "$inc": { "seen": 1 } };
        Operation::Single(match self.dice.below(6) {
            0 => Statement::Count(doc! { "count": EVENTS, "query": filter }),
            1 => {
                let command = doc! { "aggregate": EVENTS, "pipeline": [{ "$match": filter }], "cursor": {} };
                Statement::Aggregate { command, sorted: false }
            }
            2 => write(doc! { "update": EVENTS, "updates": [{ "q": filter, "u": count, "multi": true }] }, true),
            3 if serial % 3 == 0 && self.profile.has_exact_errors() => {
                let (filter, collation) =
                    (lookup(field, format!("KEY{serial}")), doc! { "locale": "en", "strength": 2 });
                Statement::Find(doc! { "find": EVENTS, "filter": filter, "collation": collation })
            }
            _ => Statement::Find(doc! { "find": EVENTS, "filter": filter }),
        })
    }
}

async fn check(pair: &mut Pair, operation: &Operation) {
    if let Err(mismatch) = pair.check(operation).await {
        panic!("DIFFERENTIAL_SEED={}\n{operation}\n{mismatch}", seed());
    }
}

async fn agrees_with_the_oracle(server: Server) {
    let profile = Profile::on(server);
    let mut generator = Generator::new(seed(), profile);
    let scene = profile.scene(&mut generator).await;
    let (second, app) = scene.another_proxy(&scene.config).await;
    let mut fields = Vec::new();
    for (field, index) in FIELDS.into_iter().zip(indexes()) {
        let command = doc! { "createIndexes": EVENTS, "indexes": [index] };
        if profile.allows(&write(command.clone(), true)) {
            scene.app.ok(command.clone()).await;
            oracle(&scene).ok(command).await;
            fields.push(field);
        }
    }
    let mut pairs = [
        Pair::through(&scene.app, &app, &scene, profile).await,
        Pair::through(&app, &scene.app, &scene, profile).await,
    ];

    let mut documents = Vec::new();
    for _ in 0..PERIODS {
        generator.timeline.advance(&mut generator.dice).await;
        let serials = [(); 2].map(|()| generator.serial());
        let batch = serials.map(|serial| generator.keyed_document(serial));
        let insert = write(doc! { "insert": EVENTS, "documents": &batch[..] }, false);
        check(&mut pairs[0], &Operation::Single(insert)).await;
        documents.extend(serials.into_iter().zip(batch));
    }
    generator.timeline.reach_the_present();
    scene.settled().await;
    for (field, app) in fields.iter().zip([&scene.app, &app].into_iter().cycle()) {
        scene.look_up_until_pruned(app, lookup(field, "absent"), 1).await;
    }

    // A filter outlasts its index.
    for database in [&app, &oracle(&scene)] {
        database.ok(doc! { "dropIndexes": EVENTS, "index": "single" }).await;
    }

    // Each of these writes names one document, so that the other periods keep their filters.
    for (step, (old, document)) in documents.iter().enumerate() {
        for field in [(); 2].map(|()| generator.dice.pick(&fields)) {
            let new = generator.serial();
            check(&mut pairs[step % 2], &generator.by_key(field, *old)).await;
            check(&mut pairs[step % 2], &generator.rekey(document, field, key(new, true))).await;
            check(&mut pairs[1 - step % 2], &generator.by_key(field, new)).await;
        }
    }
    let withdrawn = second.metrics().await.total("mongoroll_key_filters_withdrawn");
    assert!(withdrawn >= PERIODS as f64, "only {withdrawn} filters were in the way of a write");
    for step in 0..setting("DIFFERENTIAL_STEPS", 400) as usize / 10 {
        check(&mut pairs[step % 2], &generator.operation()).await;
        let (field, serial) = (generator.dice.pick(&fields), generator.dice.pick(&documents).0);
        check(&mut pairs[1 - step % 2], &generator.by_key(field, serial)).await;
    }
}

#[tokio::test]
async fn as_an_ordinary_user() {
    agrees_with_the_oracle(Server::Authenticated).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_standalone() {
    agrees_with_the_oracle(Server::Standalone).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_sharded_cluster() {
    agrees_with_the_oracle(Server::Sharded).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_documentdb_8() {
    agrees_with_the_oracle(Server::DocumentDb(Version::V8_0_3)).await;
}
