//! Markdown on standard output. Rows are printed as they are measured.

use std::ffi::OsStr;
use std::process::Command;

use crate::hops::INSTALL_HAPROXY;
use crate::support::find_tool;
use crate::{SCALE, procfs};

pub fn print_setting() {
    let mongod = version(find_tool("mongod", None), "--version").expect("mongod's version");
    let haproxy = version("haproxy", "-v").expect(INSTALL_HAPROXY);
    println!(
        "Measured on {}, at scale {}. MongoDB {mongod} as a one-member replica set, HAProxy \
         {haproxy}, everything on loopback, `w: 1`.",
        procfs::hardware(),
        *SCALE,
    );
    if cfg!(debug_assertions) {
        println!("\n**This is not an optimised build: the figures mean nothing.**");
    }
}

/// Both programs put it in the third word.
fn version(program: impl AsRef<OsStr>, flag: &str) -> Option<String> {
    let output = Command::new(program).arg(flag).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    Some(text.split_whitespace().nth(2)?.trim_start_matches('v').into())
}

/// Starts a table whose first column names the work and whose others hold figures.
pub fn print_table(title: &str, note: &str, columns: &[&str]) {
    println!("\n### {title}\n\n{note}\n");
    println!("| Work | {} |", columns.join(" | "));
    println!("| --- |{}", " ---: |".repeat(columns.len()));
}

/// NaN leaves a cell empty.
pub fn print_row(work: &str, figures: &[f64]) {
    let cells: Vec<_> = figures.iter().copied().map(cell).collect();
    println!("| {work} | {} |", cells.join(" | "));
}

fn cell(figure: f64) -> String {
    match figure {
        0.0 => "0".into(),
        ..10.0 => format!("{figure:.2}"),
        ..100.0 => format!("{figure:.1}"),
        100.0.. => with_commas(figure.round() as u64),
        _ => String::new(),
    }
}

fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}
