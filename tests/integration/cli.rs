//! The subcommands, and what they say about a faulty config.

use bson::doc;

use crate::fixture::{HOURLY, Scene, Server};
use crate::support::Signal;

#[tokio::test]
async fn status_lists_the_periods_as_json() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(2).await;

    let status = scene.config.run_ok(&["status", "--json"]).await;

    serde_json::from_str::<serde_json::Value>(&status).expect("JSON");
    for name in [scene.namespace(), scene.home(0).await, scene.home(1).await] {
        assert!(status.contains(&name), "{name} is not in {status}");
    }
}

#[tokio::test]
async fn password_is_never_printed() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(1).await;

    let process = scene.proxy.process();
    for output in [process.stdout(), process.stderr(), scene.config.run_ok(&["status"]).await] {
        assert!(!output.contains(crate::support::PASSWORD), "{output}");
    }
}

#[tokio::test]
async fn faulty_rule_is_refused_with_its_cause() {
    let scene = Scene::without_rules(Server::Standalone).await;
    for (key, value, expected) in [
        ("retension", "30d", &["retension", "line"][..]),
        ("retention", "6m", &["min", "mo"]),
        ("period", "1s", &["max_periods"]),
        ("placement", "anywhere", &["current", "time"]),
    ] {
        let output = scene.config_with(&[HOURLY, &[(key, value)]].concat()).run(&["check"]).await;

        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "{key} = {value:?} was accepted");
        assert!(expected.iter().all(|word| message.contains(word)), "{key} = {value:?}: {message}");
    }
}

#[tokio::test]
async fn environment_overrides_the_file() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;

    let config =
        scene.config.clone().set("catalog", "unused").env("MONGOROLL_CATALOG", &format!("catalog_of_{}", scene.name()));

    assert!(config.run_ok(&["status", "--json"]).await.contains(&scene.home(0).await));
}

#[tokio::test]
async fn catalog_of_a_newer_format_is_refused() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    scene.proxy.process().signal(Signal::KILL);
    scene.edit_layout(doc! { "format": 3 }).await;

    for subcommand in ["serve", "check", "status"] {
        let output = scene.config.run(&[subcommand]).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains("has format 3"), "{subcommand}: {message}");
    }
}
