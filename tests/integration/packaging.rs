//! What a shell, a supervisor and a log collector see of the binary.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};

use crate::fixture::{Scene, Server};
use crate::support::{Config, PASSWORD, output_of};

/// The binary, in `dir`, with no `--config` and no environment.
pub fn mongoroll(dir: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mongoroll"));
    command.current_dir(dir).args(args).env_clear();
    command
}

/// Runs it where there is no config file.
pub async fn without_config(args: &[&str], env: &[(&str, &str)]) -> Output {
    let dir = tempfile::tempdir().expect("an empty directory");
    let mut command = mongoroll(dir.path(), args);
    command.envs(env.iter().copied());
    output_of(command).await
}

/// What a run that must have succeeded printed.
pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("text")
}

#[tokio::test]
async fn version_help_and_completions_need_no_config() {
    let version = printed(without_config(&["--version"], &[]).await);
    assert_eq!(version, concat!("mongoroll ", env!("CARGO_PKG_VERSION"), "\n"));
    let secret = [("MONGOROLL_UPSTREAM", "mongodb://user:hunter2@127.0.0.1")];
    for args in [&["--help"][..], &["advise", "--help"], &["status", "--help"]] {
        let help = printed(without_config(args, &secret).await);
        assert!(help.contains("Examples:") && !help.contains("hunter2"), "{help}");
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = printed(without_config(&["completions", shell], &[]).await);
        assert!(script.contains("advise") && script.contains("watch"), "{shell}: {script}");
    }
}

#[tokio::test]
async fn exit_code_tells_the_kind_of_failure() {
    let scene = Scene::hourly(Server::Authenticated).await;
    let login = |login: &str| {
        scene.config.clone().set("upstream", &scene.upstream.uri().replace(&format!("root:{PASSWORD}@"), login))
    };
    let silent = TcpListener::bind("127.0.0.1:0").expect("a port");
    let unreachable = Config::new(&format!("mongodb://{}", silent.local_addr().expect("its address")), "unused");

    for (code, config, args) in [
        (1, scene.config.clone(), &["status", "no.such"][..]),
        (2, scene.config.clone(), &["stats"]),
        (69, unreachable, &["status"]),
        (77, login("root:wrong@"), &["status"]),
        (77, login(""), &["status"]),
        (78, scene.config.clone().set("threads", "0"), &["serve"]),
        (78, scene.config.clone().set("tls_cert", "absent.pem"), &["serve"]),
    ] {
        let output = config.run(args).await;
        assert_eq!(output.status.code(), Some(code), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn fatal_error_is_json_when_the_log_is() {
    let env = [("MONGOROLL_LOG_FORMAT", "json"), ("MONGOROLL_CONFIG", "absent.toml")];

    let output = without_config(&["serve"], &env).await;

    let line: serde_json::Value = serde_json::from_slice(&output.stderr).expect("JSON");
    assert_eq!((output.status.code(), line["level"].as_str()), (Some(78), Some("ERROR")));
    assert!(line["message"].as_str().is_some_and(|message| message.contains("absent.toml")), "{line}");
}

#[tokio::test]
async fn status_runs_from_the_environment_alone_and_serve_does_not() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    let (uri, catalog) = (scene.upstream.uri(), format!("catalog_of_{}", scene.name()));
    let env = [("MONGOROLL_UPSTREAM", uri.as_str()), ("MONGOROLL_CATALOG", &catalog)];

    assert!(printed(without_config(&["status"], &env).await).contains(&scene.home(0).await));
    assert_eq!(without_config(&["serve"], &env).await.status.code(), Some(78));
}
