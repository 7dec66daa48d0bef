//! The set and the proxy change while one driver goes on reading.

use bson::{Document, doc};
use mongodb::{Client, Database};

use super::{ANALYTICS, Set, read};
use crate::fixture::{Commands, EVENTS, Reply};
use crate::support::{Proxy, Signal, eventually, free_port};

async fn until_reads(reader: &Database, succeed: bool, why: &str) {
    eventually(why, async || read(reader, EVENTS).await.is_ok_and(|rows| rows.len() == 4) == succeed).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn driver_follows_members_that_are_hidden_removed_added_elected_and_lost() {
    let listen = format!("127.0.0.1:{}", free_port());
    let mut set = Set::start(|config| config.set("listen", &listen)).await;
    let quick = "serverSelectionTimeoutMS=1000&heartbeatFrequencyMS=500";
    let reader = set.connect(&format!("{ANALYTICS}&{quick}")).await;
    until_reads(&reader, true, "the member is found").await;

    for hidden in [true, false] {
        set.reconfigure(|members| drop(members[2].insert("hidden", hidden))).await;
        until_reads(&reader, !hidden, "hiding is seen").await;
    }
    set.reconfigure(|members| members.truncate(2)).await;
    until_reads(&reader, false, "the member has gone").await;
    let added = doc! { "_id": 7, "host": set.address(2), "priority": 0, "tags": { "role": "analytics" } };
    set.reconfigure(|members| members.push(added.clone())).await;
    until_reads(&reader, true, "the member is back").await;

    set.scene.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || set.scene.proxy.process().has_exited()).await;
    set.scene.proxy = Proxy::start(&set.scene.config).await;
    until_reads(&reader, true, "the new proxy's ports are found").await;

    // A cursor on the member that is elected goes on, and the old primary becomes readable as a secondary.
    set.reconfigure(|members| {
        for (at, member) in members[..2].iter_mut().enumerate() {
            member.insert("tags", doc! { "at": at.to_string() });
        }
    })
    .await;
    let on = async |at| set.connect(&format!("readPreference=secondary&readPreferenceTags=at:{at}&{quick}")).await;
    let (first, second) = (on(0).await, on(1).await);
    until_reads(&second, true, "the tags are seen").await;
    // Directly, since this driver sends no `getMore` to a member that is neither primary nor secondary.
    let hello =
        second.run_command(doc! { "hello": 1 }).selection_criteria(second.selection_criteria().unwrap().clone());
    let own_port = set.uri("directConnection=true").replace(&listen, hello.await.unwrap().text("me").unwrap());
    let own_port = Client::with_uri_str(own_port).await.unwrap().database(set.scene.name());
    let mut cursor = own_port.collection::<Document>(EVENTS).find(doc! {}).batch_size(1).await.unwrap();
    let elected = set.member(1).await.client().database("admin");
    eventually("it is elected", async || elected.reply(doc! { "replSetStepUp": 1 }).await.code().is_none()).await;
    until_reads(&first, true, "the old primary is a secondary").await;
    until_reads(&second, false, "the new primary is no secondary").await;
    let mut rows = 0;
    while cursor.advance().await.unwrap() {
        rows += 1;
    }
    assert_eq!(rows, 4);
    first.collection("plain").insert_one(doc! {}).await.unwrap();

    for member in set.scene.upstream.processes().take(2) {
        member.signal(Signal::KILL);
    }
    let has_lease = async || set.scene.proxy.metrics().await.total("mongoroll_lease_held") > 0.0;
    eventually("the lease has lapsed", async || !has_lease().await).await;
    assert_eq!(read(&reader, EVENTS).await.unwrap().len(), 4);
    assert_eq!(reader.collection::<Document>(EVENTS).count_documents(doc! { "n": 0 }).await.unwrap(), 4);
    read(&reader, "plain").await.unwrap();
}
