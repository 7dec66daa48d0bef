//! What an operator's commands need, and say, where a rule has an archive.

use bson::doc;

use super::site::{Site, assert_fails, succeeded, url_of};
use crate::fixture::{Commands, HOURLY, Server, hours_ago};
use crate::support::{PASSWORD, Process, Signal, eventually};

#[tokio::test]
async fn least_roles_of_the_manual_suffice_for_check_and_restore() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::Authenticated, HOURLY, &url_of(directory.path()), "", |config| config).await;
    site.archive(&[doc! { "_id": 0, "ts": hours_ago(300) }]).await;
    let (db, admin) = (site.name(), site.direct.client().database("admin"));
    let (scratch, name) = (format!("scratch_{db}"), format!("proxy_{db}"));
    let role = |role: &str, db: &str| doc! { "role": role, "db": db };
    let on_cluster = doc! { "resource": { "cluster": true }, "actions": ["inprog", "killAnySession"] };
    let roles = vec![role("readWrite", db), role("dbAdmin", db), role("readWrite", site.catalog().name())];
    admin.ok(doc! { "createRole": &name, "privileges": [on_cluster], "roles": roles }).await;
    admin.ok(doc! { "createUser": &name, "pwd": PASSWORD, "roles": [&name] }).await;
    let config = site.config.clone().set("upstream", &site.upstream.uri().replace("root:", &format!("{name}:")));
    let restore = ["archive", "restore", &site.namespace(), "--into", &format!("{scratch}.january")];

    assert!(config.run_ok(&["check"]).await.contains("These clients are connected directly"));
    assert_fails(config.run(&restore).await, &format!("Give the user the role readWrite on {scratch}"));
    admin.ok(doc! { "grantRolesToUser": &name, "roles": [role("readWrite", &scratch)] }).await;
    assert!(succeeded(config.run(&restore).await).contains("Restored 1 document into"));
}

#[tokio::test]
async fn unroll_says_that_it_waits_for_a_proxy_to_archive() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::ReplicaSet, HOURLY, &url_of(directory.path()), "", |config| config).await;
    site.fill(1).await;
    site.app.insert(doc! { "ts": crate::fixture::expired() }).await;
    site.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || site.proxy.process().has_exited()).await;

    let (mut command, dir) = site.config.command(&["unroll", &site.namespace(), "--yes"]);
    let unroll = Process::spawn(&mut command, dir);

    eventually("it says why it waits", async || unroll.stderr().contains("Waiting for a proxy to archive")).await;
    let _proxy = site.another_proxy(&site.config).await;
    eventually("it ends", async || unroll.stdout().contains("is a plain collection")).await;
}
