//! The layering of the code: imports go one way, and the pure modules import no I/O.

mod graph;
mod tokens;

use std::fs;
use std::path::Path;

use graph::{Graph, Name, describe};

fn graph(root: &str) -> Graph {
    Graph::of_crate(&Path::new(env!("CARGO_MANIFEST_DIR")).join(root))
}

fn name(path: &str) -> Name {
    path.split("::").map(String::from).collect()
}

#[track_caller]
fn assert_none(findings: Vec<String>) {
    assert!(findings.is_empty(), "\n{}", findings.join("\n"));
}

/// At any depth.
fn circles_within(graph: &Graph, parent: &str) -> Vec<String> {
    let parent = name(parent);
    assert!(graph.modules_under(&parent).count() > 1, "{parent:?} has no submodules");
    graph.modules_under(&parent).flat_map(|module| graph.circles(module)).collect()
}

fn io_in(graph: &Graph, parent: &str) -> Vec<String> {
    let pure = ["model", "plan", "value", "wire", "upstream::capabilities"];
    let pure = pure.map(|module| name(&format!("crate::{module}")));
    let io = ["tokio", "tokio_util", "mongodb", "std::fs", "std::net", "std::process", "std::thread"].map(name);
    let is_io = |(_, to): &&(Name, Name)| match &to[..] {
        // The crate's root has only macros.
        [root, _, ..] if root == "crate" => !pure.iter().any(|pure| to.starts_with(pure)),
        _ => io.iter().any(|io| to.starts_with(io)),
    };
    graph.imports(&name(parent)).iter().filter(is_io).map(describe).collect()
}

#[test]
fn modules_of_the_crate_form_no_circle() {
    assert_none(graph("src/lib.rs").circles(&name("crate")));
}

#[test]
fn files_of_archive_form_no_circle() {
    assert_none(circles_within(&graph("src/lib.rs"), "crate::archive"));
}

#[test]
fn files_of_command_form_no_circle() {
    assert_none(circles_within(&graph("src/lib.rs"), "crate::command"));
}

#[test]
fn files_of_the_benchmark_form_no_circle() {
    assert_none(circles_within(&graph("benches/peers/main.rs"), "crate"));
}

#[test]
fn plans_and_the_model_import_no_io() {
    let graph = graph("src/lib.rs");
    assert_none([io_in(&graph, "crate::model"), io_in(&graph, "crate::plan")].concat());
}

#[test]
fn circles_and_io_are_found_behind_re_exports_but_not_in_comments_or_tests() {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("imports");
    fs::create_dir_all(&directory).unwrap();
    for (file, source) in [
        ("lib.rs", "mod exec; mod model; mod plan; pub use self::{exec::Run as Go};"),
        ("exec.rs", "use super::{model, plan::{self, Plan}};"),
        ("plan.rs", "use std::{fmt, fs}; fn f() { crate::Go::new('\"'); tokio::spawn(); }"),
        (
            "model.rs",
            "// crate::exec::Run\nconst A: &str = \"\\\" tokio::io\"; #[cfg(test)] mod tests { use crate::exec; }",
        ),
    ] {
        fs::write(directory.join(file), source).unwrap();
    }
    let graph = Graph::of_crate(&directory.join("lib.rs"));

    assert_eq!(circles_within(&graph, "crate"), ["crate::exec imports crate::plan", "crate::plan imports crate::exec"]);
    let io = ["crate::exec", "std::fs", "tokio::spawn"].map(|import| format!("crate::plan imports {import}"));
    assert_eq!((io_in(&graph, "crate::plan"), io_in(&graph, "crate::model")), (io.to_vec(), vec![]));
}
