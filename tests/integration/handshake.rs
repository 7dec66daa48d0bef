//! What the proxy calls itself, and that no driver finds its way around it.

use bson::{Document, doc};
use mongodb::Client;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, flag};
use crate::support::free_port;

/// The reply to `hello`, which must never give away the upstream.
async fn hello(scene: &Scene) -> Document {
    let reply = scene.wire().await.run(doc! { "hello": 1 }).await.succeeded();
    assert!(!reply.to_string().contains(scene.upstream.address()), "{reply}");
    assert!(reply.get_bool("isWritablePrimary").unwrap());
    reply
}

async fn replica_set_with(key: &str, value: &str) -> Scene {
    Scene::configured(Server::ReplicaSet, |config, database| {
        config.set(key, value).rule(&format!("{database}.{EVENTS}"), HOURLY)
    })
    .await
}

#[tokio::test]
async fn standalone_presents_as_a_standalone() {
    let hello = hello(&Scene::hourly(Server::Standalone).await).await;

    assert_eq!((hello.at("setName"), hello.at("hosts"), hello.at("msg")), (None, None, None));
}

#[tokio::test]
async fn replica_set_on_loopback_presents_as_a_set_of_one() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let address = scene.proxy.address();

    let hello = hello(&scene).await;

    assert_eq!(hello.text("setName"), scene.upstream.set_name());
    assert_eq!(hello.list("hosts"), [address.into()]);
    assert_eq!((hello.text("me"), hello.text("primary"), hello.text("msg")), (Some(address), Some(address), None));
}

#[tokio::test]
async fn advertised_address_is_the_sets_one_member() {
    let port = free_port();
    let advertised = format!("localhost:{port}");
    let scene = Scene::configured(Server::ReplicaSet, |config, _| {
        config.set("listen", &format!("127.0.0.1:{port}")).set("advertise", &advertised)
    })
    .await;

    assert_eq!(hello(&scene).await.list("hosts"), [advertised.into()]);
}

#[tokio::test]
async fn router_presentation_has_no_set_name_and_serves_transactions() {
    let scene = replica_set_with("present_as", "router").await;
    scene.fill(2).await;

    let hello = hello(&scene).await;
    let mut session = scene.app.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    scene.events().delete_many(doc! {}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();

    assert_eq!((hello.text("msg"), hello.at("setName"), hello.at("hosts")), (Some("isdbgrid"), None, None));
    assert!(scene.app.find(doc! {}).await.is_empty());
}

#[tokio::test]
async fn driver_that_discovers_the_set_stays_on_the_proxy() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(3).await;
    for options in ["", "replicaSet=rs0", "directConnection=true", "replicaSet=rs0&readPreference=secondaryPreferred"] {
        let client = Client::with_uri_str(format!("mongodb://{}/?{options}", scene.proxy.address())).await.unwrap();
        let events = client.database(scene.name()).collection::<Document>(EVENTS);

        // Around the proxy there is only the empty base.
        assert_eq!(events.count_documents(doc! {}).await.unwrap(), 3, "with {options:?}");
    }
}

#[tokio::test]
async fn legacy_handshake_gets_a_legacy_reply() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    let client = doc! { "driver": { "name": "test", "version": "1" }, "os": { "type": "any" } };
    for name in ["isMaster", "ismaster"] {
        let mut wire = scene.wire().await;
        let request = wire.send_legacy(doc! { name: 1, "helloOk": true, "client": &client }).await;

        let reply = wire.receive().await;

        assert!(reply.legacy && reply.response_to == request, "{reply:?}");
        assert!(reply.body.get_bool("ismaster").unwrap() && reply.body.get_bool("helloOk").unwrap());
        assert_eq!(reply.body.list("hosts"), [scene.proxy.address().into()]);
        assert_eq!(wire.run(doc! { "find": EVENTS }).await.batch().len(), 2);
    }
}

#[tokio::test]
async fn streaming_hello_waits_and_keeps_presenting_the_proxy() {
    const WAIT: std::time::Duration = std::time::Duration::from_millis(60);
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let version = hello(&scene).await.get("topologyVersion").cloned().expect("a topology version");
    let mut wire = scene.wire().await;
    let began = std::time::Instant::now();

    let watch =
        doc! { "hello": 1, "topologyVersion": version, "maxAwaitTimeMS": WAIT.as_millis() as i64, "$db": "admin" };
    let mut previous = wire.send(flag::EXHAUST_ALLOWED, watch, None).await;
    for _ in 0..3 {
        let message = wire.receive().await;
        assert!(message.more_to_come && message.response_to == previous, "{message:?}");
        assert_eq!(message.body.list("hosts"), [scene.proxy.address().into()]);
        previous = message.id;
    }

    assert!(began.elapsed() >= 2 * WAIT, "a monitor would spin");
}
