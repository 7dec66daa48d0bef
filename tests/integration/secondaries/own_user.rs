//! What a client gains by being the proxy's own user: secondaries where the proxy presents itself as a router, and further sockets.

use bson::doc;
use futures_util::TryStreamExt;
use mongodb::Client;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server};
use crate::support::{PASSWORD, Spec, eventually};

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn router_sends_its_own_user_to_a_secondary_and_refuses_others_what_it_cannot_honour() {
    let spec = Spec { auth: true, ..Spec::replica_set(3) };
    let configure = |config: crate::support::Config, name: &str| {
        config.set("present_as", "router").rule(&format!("{name}.{EVENTS}"), HOURLY)
    };
    let scene = Scene::configured(Server::Private(spec), configure).await;
    scene.fill(4).await;
    scene.app.ok(doc! { "insert": "plain", "documents": [{ "_id": 0 }, { "_id": 1 }, { "_id": 2 }], "writeConcern": { "w": 3 } }).await;
    let connect = async |login: &str, options: &str| {
        let uri = format!("mongodb://{login}:{PASSWORD}@{}/?{options}", scene.proxy.address());
        Client::with_uri_str(uri).await.unwrap().database(scene.name())
    };
    // Only the primary has the profiler on, so it shows which reads came there.
    scene.direct.ok(doc! { "profile": 2 }).await;
    let on_primary = async |comment: &str| {
        scene.direct.ok(doc! { "count": "system.profile", "query": { "command.comment": comment } }).await.number("n")
    };

    let admin = scene.direct.client().database("admin");
    let mut set = admin.ok(doc! { "replSetGetConfig": 1 }).await.get_document("config").unwrap().clone();
    set.insert("version", set.number("version").unwrap() + 1);
    for member in set.get_array_mut("members").unwrap() {
        member.as_document_mut().unwrap().insert("tags", doc! { "dc": "east" });
    }
    admin.ok(doc! { "replSetReconfig": set }).await;
    let own = connect("root", "readPreference=secondary&readPreferenceTags=dc:east").await;
    let plain = own.collection::<bson::Document>("plain");
    eventually("the proxy has seen the tags", async || plain.find_one(doc! {}).await.is_ok()).await;
    let as_app = async |options| connect("app", &format!("{options}&authSource={}", scene.name())).await;
    for options in ["readPreference=secondary", "readPreference=nearest&readPreferenceTags=dc:west"] {
        let error = as_app(options).await.collection::<bson::Document>("plain").find_one(doc! {}).await.unwrap_err();
        assert!(error.to_string().contains("set `advertise` and `member_ports`"), "{error}");
    }
    let other = as_app("readPreference=secondaryPreferred").await;
    for (database, comment) in [(&own, "own"), (&other, "other")] {
        for (name, count) in [(EVENTS, 4), ("plain", 3)] {
            let collection = database.collection::<bson::Document>(name);
            let cursor =
                collection.find(doc! {}).sort(doc! { "_id": -1 }).batch_size(1).comment(comment).await.unwrap();
            let rows: Vec<_> = cursor.try_collect().await.unwrap();
            assert!(rows.iter().map(|row| row.number("_id").unwrap()).eq((0..count).rev()), "{rows:?}");
            assert_eq!(collection.count_documents(doc! {}).comment(comment).await.unwrap(), count as u64);
        }
    }
    assert_eq!(on_primary("own").await, Some(0));
    assert!(on_primary("other").await > Some(0));

    let nowhere = connect("root", "readPreference=secondary&readPreferenceTags=dc:none&retryReads=false").await;
    let error = nowhere.collection::<bson::Document>(EVENTS).find_one(doc! {}).await.unwrap_err();
    assert!(error.to_string().contains("FailedToSatisfyReadPreference"), "{error}");
}

#[tokio::test]
async fn further_sockets_log_in_by_either_mechanism() {
    for mechanism in ["SCRAM-SHA-1", "SCRAM-SHA-256"] {
        let mut scene = Scene::without_rules(Server::Authenticated).await;
        let (admin, user) = (scene.direct.client().database("admin"), scene.name().to_owned());
        admin.ok(doc! { "createUser": &user, "pwd": PASSWORD, "roles": ["root"], "mechanisms": [mechanism] }).await;
        scene
            .restart_proxy(scene.config_with(HOURLY).set("upstream", &scene.upstream.uri().replace("root", &user)))
            .await;
        scene.fill(6).await;
        let client =
            Client::with_uri_str(format!("mongodb://{user}:{PASSWORD}@{}", scene.proxy.address())).await.unwrap();

        assert_eq!(
            client.database(scene.name()).ok(doc! { "count": EVENTS, "query": { "n": 0 } }).await.number("n"),
            Some(6)
        );

        let own = doc! { "$match": { "effectiveUsers.user": &user, "clientMetadata.driver.name": "mongoroll" } };
        let listing = doc! { "aggregate": 1, "pipeline": [{ "$currentOp": { "allUsers": true, "idleConnections": true } }, own], "cursor": {} };
        eventually("they have logged in", async || admin.rows(listing.clone()).await.len() >= 2).await;
        assert_eq!(client.database(scene.name()).ok(doc! { "count": EVENTS }).await.number("n"), Some(6));
    }
}
