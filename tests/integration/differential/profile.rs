//! The kinds of collection that a run can have, and how each is set up.

use bson::{Bson, DateTime, Document, bson, doc};
use mongodb::Database;

use super::classes::Classes;
use super::generator::Generator;
use super::operation::Statement;
use crate::fixture::{
    Commands, DAY, EVENTS, HOUR, HOURLY, Reply, SECOND, Scene, Server, expiring_after, from_now, object_id,
};
use crate::support::gateway::Version;

pub const ORACLE_SUFFIX: &str = "_oracle";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Time {
    /// Dates in `ts` and periods of an hour. Rolls end when the run reaches the present.
    Hours,
    /// Dates in `ts` and periods of a second. Rolls go on among updates of the time.
    Seconds,
    /// ObjectIds in `_id` and periods of an hour.
    ObjectIds,
}

impl Time {
    pub fn period(self) -> i64 {
        if self == Self::Seconds { SECOND } else { HOUR }
    }

    /// Anything up to this time has expired.
    pub fn edge(self) -> DateTime {
        from_now(if self == Self::Seconds { -900 * SECOND } else { -30 * DAY })
    }

    pub fn expired_documents(self) -> Document {
        match self {
            Self::ObjectIds => doc! { "_id": { "$lte": object_id(self.edge(), 0) } },
            _ => doc! { "ts": { "$lte": self.edge() } },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub server: Server,
    pub time: Time,
    pub classes: Option<Classes>,
    /// Has a validator and a unique index of each kind.
    pub constrained: bool,
    /// Its closed periods do without the indexes `group` and `value`, and are compressed.
    pub drops_indexes: bool,
    /// Had documents before it had a rule.
    pub adopted: bool,
    /// Gives up uniqueness between periods and updates of the time, so the run tries neither.
    pub placed_by_time: bool,
    /// The scene's proxy is the last release's, and shares the catalog and the operations with one of this version.
    pub beside_last_release: bool,
}

impl Profile {
    pub fn on(server: Server) -> Self {
        Self {
            server,
            time: Time::Hours,
            classes: None,
            constrained: false,
            drops_indexes: false,
            adopted: false,
            placed_by_time: false,
            beside_last_release: false,
        }
    }

    pub fn expired_documents(self) -> Document {
        self.classes.map_or(self.time.expired_documents(), Classes::expired_documents)
    }

    pub fn is_external(self) -> bool {
        matches!(self.server, Server::External)
    }

    pub fn has_transactions(self) -> bool {
        !matches!(self.server, Server::Standalone)
    }

    pub fn retries_writes(self) -> bool {
        let has_none = matches!(self.server, Server::DocumentDb(version) if version < Version::V8_0_3);
        self.has_transactions() && !has_none && !matches!(self.server, Server::External)
    }

    /// Whether the oracle's errors are worded as the upstream's. A mongos adds to them, and the gateway takes from them.
    pub fn has_exact_errors(self) -> bool {
        !matches!(self.server, Server::DocumentDb(_) | Server::Sharded | Server::External)
    }

    /// Whether the upstream takes `statement` on a plain collection.
    pub fn allows(self, statement: &Statement) -> bool {
        let command = statement.command();
        match (self.server, statement) {
            (Server::DocumentDb(version), _) => version.takes(command) && !command.contains_key("bulkWrite"),
            // A write to one document must name its shard key.
            (Server::Sharded, Statement::Write(write)) if !write.many && !command.contains_key("insert") => {
                let entries =
                    ["updates", "deletes"].iter().flat_map(|list| command.list(list)).filter_map(Bson::as_document);
                let mut filters =
                    entries.map(|entry| entry.at("q._id")).chain(command.get("query").map(|_| command.at("query._id")));
                !command.contains_key("bulkWrite")
                    && !write.picks
                    && filters.all(|id| id.is_some_and(|id| !id.to_string().contains('$')))
            }
            _ => true,
        }
    }

    /// Creates the rolling collection and its oracle.
    pub async fn scene(self, generator: &mut Generator) -> Scene {
        let mut commands = self.schema();
        if self.adopted {
            let documents: Vec<_> = (0..30).map(|_| generator.newest_document()).collect();
            commands.push(doc! { "insert": EVENTS, "documents": documents });
        }
        let mut scene = Scene::configured(self.server, |config, database| {
            let config = if self.beside_last_release { config.for_last_release() } else { config };
            let is_carried = self.classes == Some(Classes::Carried);
            let config = if is_carried { config.env("MONGOROLL_SABOTAGE", "direct-copy") } else { config };
            if self.adopted { config } else { config.rule(&format!("{database}.{EVENTS}"), &self.rule()) }
        })
        .await;
        for command in commands {
            scene.app.ok(command.clone()).await;
            oracle(&scene).ok(command).await;
        }
        if let Server::Sharded = self.server {
            // The first goes around the proxy, as an administrator's would.
            for database in [scene.name(), oracle(&scene).name()] {
                let admin = scene.direct.client().database("admin");
                admin.ok(doc! { "enableSharding": database }).await;
                admin.ok(doc! { "shardCollection": format!("{database}.{EVENTS}"), "key": { "_id": "hashed" } }).await;
            }
        }
        if self.adopted {
            scene.config = scene.config_with(&self.rule());
            scene.config.run_ok(&["apply", "--yes"]).await;
        }
        scene
    }

    pub fn rule(self) -> Vec<(&'static str, &'static str)> {
        let mut rule = match self.time {
            Time::Hours => self.classes.map_or(HOURLY.to_vec(), Classes::rule),
            Time::Seconds => expiring_after("15min").to_vec(),
            Time::ObjectIds => [HOURLY, &[("time_field", "_id")]].concat(),
        };
        rule.extend(self.placed_by_time.then_some(("placement", "time")));
        if self.drops_indexes {
            rule.push(("index_retention", r#"{ group = "0s", value = "0s" }"#));
            rule.extend((!matches!(self.server, Server::DocumentDb(_))).then_some(("compression", "zstd")));
        }
        rule
    }

    fn schema(self) -> Vec<Document> {
        let mut create = doc! { "create": EVENTS };
        let mut indexes = vec![
            doc! { "name": "time", "key": { "ts": 1 } },
            doc! { "name": "group", "key": { "g": 1, "n": -1 } },
            doc! { "name": "value", "key": { "v": 1 } },
        ];
        indexes.extend(self.classes.into_iter().flat_map(Classes::indexes));
        if self.constrained {
            create.insert("validator", doc! { "n": { "$gte": 0 } });
            indexes.extend([
                doc! { "name": "plain", "key": { "plain": 1 }, "unique": true },
                doc! { "name": "compound", "key": { "pair.a": 1, "pair.b": -1 }, "unique": true },
                doc! { "name": "sparse", "key": { "sparse": 1 }, "unique": true, "sparse": true },
                doc! { "name": "multikey", "key": { "multikey": 1 }, "unique": true, "sparse": true },
                doc! {
                    "name": "partial",
                    "key": { "partial": 1 },
                    "unique": true,
                    "partialFilterExpression": { "active": true },
                },
                doc! {
                    "name": "collated",
                    "key": { "collated": 1 },
                    "unique": true,
                    "collation": { "locale": "en", "strength": 2 },
                },
            ]);
        }
        if let Server::DocumentDb(version) = self.server {
            create
                .get_mut("validator")
                .into_iter()
                .for_each(|own| *own = bson!({ "$jsonSchema": { "properties": { "n": { "minimum": 0 } } } }));
            indexes.retain(|index| version.takes(&doc! { "createIndexes": EVENTS, "indexes": [index] }));
        }
        if self.is_external() {
            indexes.retain(|index| !index.contains_key("collation"));
        }
        vec![create, doc! { "createIndexes": EVENTS, "indexes": indexes }]
    }
}

/// The oracle has the collection's name in another database, so one command fits both.
pub fn oracle(scene: &Scene) -> Database {
    scene.direct.client().database(&format!("{}{ORACLE_SUFFIX}", scene.name()))
}

/// The `maxWireVersion` of MongoDB 6.0, and that of 8.0.
pub const WIRE_6_0: i64 = 17;
pub const WIRE_8_0: i64 = 25;

pub async fn wire_version(scene: &Scene) -> i64 {
    scene.direct.ok(doc! { "hello": 1 }).await.number("maxWireVersion").expect("a wire version")
}
