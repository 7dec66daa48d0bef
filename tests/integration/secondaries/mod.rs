//! Read preferences on a set of three with authentication, for an application that is not the proxy's user.

mod members;
mod own_user;

use std::time::Duration;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::options::{ReadPreference, SelectionCriteria};
use mongodb::{Client, Database};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server};
use crate::support::{Config, PASSWORD, Spec, eventually, free_port};

const ANALYTICS: &str = "readPreference=secondary&readPreferenceTags=role:analytics";

/// The first member is the primary. The last is tagged, and cannot be elected.
struct Set {
    scene: Scene,
}

impl Set {
    async fn start(configure: impl FnOnce(Config) -> Config) -> Self {
        let server = Server::Private(Spec { auth: true, ..Spec::replica_set(3) });
        let configure = |config, name: &str| configure(config).rule(&format!("{name}.{EVENTS}"), HOURLY);
        let set = Set { scene: Scene::configured(server, configure).await };
        let role = doc! { "priority": 0, "tags": { "role": "analytics" } };
        set.reconfigure(|members| members[2].extend(role.clone())).await;
        set.scene.fill(4).await;
        set.scene.settled().await;
        set.replicate().await;
        set
    }

    async fn reconfigure(&self, change: impl Fn(&mut Vec<Document>)) {
        let admin = self.scene.direct.client().database("admin");
        eventually("the set takes a new config", async || {
            let mut config = admin.ok(doc! { "replSetGetConfig": 1 }).await.get_document("config").unwrap().clone();
            let mut members = config.list("members").iter().filter_map(|one| one.as_document().cloned()).collect();
            change(&mut members);
            config.extend(doc! { "version": config.number("version").unwrap() + 1, "members": members });
            admin.reply(doc! { "replSetReconfig": config }).await.code().is_none()
        })
        .await;
    }

    /// Waits until every member has every write.
    async fn replicate(&self) {
        self.scene.direct.ok(doc! { "insert": "marks", "documents": [{}], "writeConcern": { "w": 3 } }).await;
    }

    fn address(&self, member: usize) -> &str {
        self.scene.upstream.addresses().nth(member).unwrap()
    }

    /// The test's database on one member, with every right.
    async fn member(&self, member: usize) -> Database {
        let uri = format!("mongodb://root:{PASSWORD}@{}/?directConnection=true", self.address(member));
        Client::with_uri_str(uri).await.unwrap().database(self.scene.name())
    }

    fn uri(&self, options: &str) -> String {
        format!("mongodb://app:{PASSWORD}@{}/{}?{options}", self.scene.proxy.address(), self.scene.name())
    }

    async fn connect(&self, options: &str) -> Database {
        Client::with_uri_str(self.uri(options)).await.unwrap().database(self.scene.name())
    }

    /// How many of the application's commands that match `filter` each member has profiled.
    async fn profiled(&self, filter: Document) -> Vec<i64> {
        let mut counts = Vec::new();
        for member in 0..3 {
            let profile = self.member(member).await.collection::<Document>("system.profile");
            counts.push(profile.count_documents(filter.clone()).await.unwrap() as i64);
        }
        counts
    }

    async fn start_profiling(&self) {
        for member in 0..3 {
            self.member(member).await.ok(doc! { "profile": 2 }).await;
        }
    }
}

/// The documents by descending `_id`, through a cursor and at the client's read preference.
async fn read(database: &Database, collection: &str) -> mongodb::error::Result<Vec<Document>> {
    database.collection(collection).find(doc! {}).sort(doc! { "_id": -1 }).batch_size(1).await?.try_collect().await
}

#[tokio::test]
async fn each_read_goes_where_its_preference_says_and_a_lagging_member_answers_as_it_does_for_a_plain_collection() {
    let set = Set::start(|config| config).await;
    let (app, emptied) = (&set.scene.app, set.scene.home(1).await);
    app.ok(doc! { "insert": "plain", "documents": app.find(doc! {}).await }).await;
    set.replicate().await;
    set.start_profiling().await;
    let cases = [
        ("readPreference=primary", [true, false, false]),
        ("readPreference=primaryPreferred", [true, false, false]),
        (ANALYTICS, [false, false, true]),
        ("readPreference=nearest&readPreferenceTags=role:analytics&maxStalenessSeconds=90", [false, false, true]),
        ("readPreference=secondaryPreferred&readPreferenceTags=role:none", [true, false, false]),
        ("readPreference=secondary", [false, true, true]),
    ];
    for (case, (options, allowed)) in cases.into_iter().enumerate() {
        let reader = set.connect(&format!("{options}&appName=case{case}")).await;
        assert_eq!(read(&reader, EVENTS).await.unwrap(), read(&reader, "plain").await.unwrap());
        assert_eq!(reader.collection::<Document>(EVENTS).count_documents(doc! { "n": 0 }).await.unwrap(), 4);
        let served = set.profiled(doc! { "appName": format!("case{case}") }).await;
        let is_right = served.iter().zip(allowed).all(|(count, is_allowed)| is_allowed || *count == 0);
        assert!(is_right && served.iter().sum::<i64>() > 0, "{options}: {served:?}");
    }

    let (reader, lagging) = (set.connect(ANALYTICS).await, set.member(2).await.client().database("admin"));
    let events = reader.collection::<Document>(EVENTS);
    let (before, mut stream) = (read(&reader, EVENTS).await.unwrap(), events.watch().await.unwrap());
    let mut cursor = events.find(doc! {}).batch_size(1).await.unwrap();
    lagging.ok(doc! { "fsync": 1, "lock": true }).await;
    // The primary measures a period without one document, moves another, and drops the period of a third.
    app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 3 }, "limit": 1 }] }).await;
    set.scene.spread([doc! { "_id": 4 }]).await;
    app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": set.scene.next_hour() } }).await.succeeded();
    set.scene.settled().await;
    set.scene.operate(&format!("period drop NS {emptied} --yes")).await;
    assert_eq!(read(&reader, EVENTS).await.unwrap(), before);
    for document in &before {
        let by_id = doc! { "_id": document.get("_id") };
        assert_eq!(events.find_one(by_id).await.unwrap().as_ref(), Some(document));
    }
    let mut rest = 0;
    while cursor.advance().await.unwrap() {
        rest += 1;
    }
    assert_eq!(rest, 4);

    // A causal read waits for the member, and then sees what it has replayed meanwhile.
    let mut session = reader.client().start_session().await.unwrap();
    events.insert_one(doc! { "_id": 5, "ts": set.scene.next_hour() }).session(&mut session).await.unwrap();
    let unlock = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        lagging.ok(doc! { "fsyncUnlock": 1 }).await
    };
    let (count, _) = tokio::join!(events.count_documents(doc! {}).session(&mut session).into_future(), unlock);
    assert_eq!(count.unwrap(), 4);
    let first = stream.try_next().await.unwrap().unwrap();
    assert_eq!((first.ns.unwrap().coll.unwrap(), first.document_key), (EVENTS.into(), Some(doc! { "_id": 3 })));

    // It also finds a write to a period that the member has yet to hear of, although no other period has changed.
    set.scene.settled().await;
    set.replicate().await;
    lagging.ok(doc! { "fsync": 1, "lock": true }).await;
    events.insert_one(doc! { "_id": 6, "ts": set.scene.next_hour() }).session(&mut session).await.unwrap();
    let unlock = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        lagging.ok(doc! { "fsyncUnlock": 1 }).await
    };
    let (count, _) = tokio::join!(events.count_documents(doc! {}).session(&mut session).into_future(), unlock);
    assert_eq!(count.unwrap(), 5);

    let secondary = SelectionCriteria::from(ReadPreference::Secondary { options: None });
    let insert = reader.run_command(doc! { "insert": EVENTS, "documents": [{}] }).selection_criteria(secondary);
    assert!(insert.await.unwrap_err().to_string().contains("NotWritablePrimary"));
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn causal_read_sees_a_period_that_the_member_replays_while_the_read_waits() {
    let set = Set::start(|config| config).await;
    let (reader, lagging) = (set.connect(ANALYTICS).await, set.member(2).await.client().database("admin"));
    let events = reader.collection::<Document>(EVENTS);
    assert_eq!(events.count_documents(doc! {}).await.unwrap(), 4);
    lagging.ok(doc! { "fsync": 1, "lock": true }).await;
    set.scene.spread([doc! { "_id": 4 }]).await;

    let mut session = reader.client().start_session().await.unwrap();
    events.insert_one(doc! { "_id": 5, "ts": set.scene.next_hour() }).session(&mut session).await.unwrap();
    let unlock = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        lagging.ok(doc! { "fsyncUnlock": 1 }).await
    };
    let (count, _) = tokio::join!(events.count_documents(doc! {}).session(&mut session).into_future(), unlock);
    assert_eq!(count.unwrap(), 6);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn under_advertise_only_published_ports_are_listed() {
    let ports = [(); 4].map(|()| free_port());
    let [listen, advertise] = ["127.0.0.1", "localhost"].map(|host| format!("{host}:{}", ports[0]));
    let mut set = Set::start(|config| config).await;
    let advertised = set.scene.config.clone().set("advertise", &advertise);
    set.scene.restart_proxy(advertised.clone().set("listen", &listen)).await;
    assert_eq!(set.scene.app.ok(doc! { "hello": 1 }).await.list("hosts"), [advertise.as_str().into()]);

    set.scene.restart_proxy(set.scene.config_with(HOURLY)).await;
    let published = format!("{:?}", &ports[1..]);
    set.scene.restart_proxy(advertised.set("listen", &listen).set("member_ports", &published)).await;
    let hello = set.scene.app.ok(doc! { "hello": 1 }).await;
    let listed = [hello.list("hosts"), hello.list("passives")].concat();
    assert_eq!(listed, ports.map(|port| format!("localhost:{port}").into()));
    let reader = Client::with_uri_str(set.uri(ANALYTICS).replace("127.0.0.1", "localhost")).await.unwrap();
    assert_eq!(read(&reader.database(set.scene.name()), EVENTS).await.unwrap().len(), 4);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn other_drivers_read_from_the_tagged_member() {
    let set = Set::start(|config| config).await;
    set.start_profiling().await;
    for driver in ["python", "node", "go", "java"] {
        let mut scenario = tokio::process::Command::new("tests/outside/secondaries/read");
        let uri = set.uri(&format!("{ANALYTICS}&replicaSet=rs0&appName={driver}"));
        assert!(scenario.arg(driver).env("SECONDARY_URI", uri).status().await.unwrap().success(), "{driver}");
        let reads = set.profiled(doc! { "appName": driver, "command.filter.n": 0 }).await;
        assert!(reads[..2] == [0, 0] && reads[2] > 0, "{driver}: {reads:?}");
    }
}
