//! Markdown on standard output. Rows are printed as they are measured.

use std::ffi::OsStr;
use std::process::Command;

use crate::hops::INSTALL_HAPROXY;
use crate::procfs;
use crate::settings::{self, SCALE};
use crate::support::find_tool;

pub fn print_setting() {
    let mongod = version(find_tool("mongod", None), "--version").expect("mongod's version");
    let haproxy = version("haproxy", "-v").expect(INSTALL_HAPROXY);
    println!(
        "Measured on {}, at scale {}. MongoDB {mongod} as a one-member replica set, HAProxy \
         {haproxy}, everything on loopback, `w: 1`.",
        procfs::hardware(),
        *SCALE,
    );
    if let Some(binary) = settings::proxy_binary() {
        println!("\nThe proxy is `{}`.", binary.display());
    }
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

/// A table whose first column names the work and whose others hold figures. Without rows, it
/// prints nothing.
pub struct Table {
    head: Option<String>,
}

impl Table {
    pub fn new(title: &str, note: &str, columns: &[&str]) -> Self {
        let (names, rules) = (columns.join(" | "), " ---: |".repeat(columns.len()));
        Self { head: Some(format!("\n### {title}\n\n{note}\n\n| Work | {names} |\n| --- |{rules}")) }
    }

    pub fn row(&mut self, work: &str, figures: &[f64]) {
        if let Some(head) = self.head.take() {
            println!("{head}");
        }
        let cells: Vec<_> = figures.iter().copied().map(number).collect();
        println!("| {work} | {} |", cells.join(" | "));
    }
}

/// Two or three significant digits, or all of a whole number. NaN gives nothing.
pub fn number(figure: f64) -> String {
    match figure {
        0.0 => "0".into(),
        0.0..0.1 => format!("{figure:.*}", (1.0 - figure.log10().floor()) as usize),
        ..10.0 => format!("{figure:.2}"),
        ..100.0 => format!("{figure:.1}"),
        f64::INFINITY => "∞".into(),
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
