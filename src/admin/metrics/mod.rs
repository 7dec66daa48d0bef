//! What a scrape returns: all that the `metrics` macros have recorded, and the state of the catalog.

mod catalog;
mod names;
mod recorder;
mod text;

use std::sync::Arc;

use anyhow::Result;
use metrics::gauge;

pub use self::recorder::Recorder;
use super::survey::Findings;
use crate::roller::Roller;

/// Makes the process's recorder.
pub fn install() -> Result<Arc<Recorder>> {
    let recorder = Arc::new(Recorder::new());
    metrics::set_global_recorder(recorder.clone())?;
    names::describe();
    gauge!("mongoroll_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(recorder)
}

/// `roller` is none until the catalog has been read.
pub fn render(recorder: &Recorder, roller: Option<&Roller>, findings: &Findings) -> String {
    let mut text = String::new();
    if let Some(roller) = roller {
        gauge!("mongoroll_lease_held").set(u8::from(roller.catalog.term().is_some()));
        gauge!("mongoroll_clock_in_doubt").set(u8::from(roller.catalog.upstream.clock_doubt().is_some()));
        gauge!("mongoroll_changes_waiting").set(roller.rules.waiting() as f64);
        catalog::write(&mut text, &roller.catalog, findings);
    }
    recorder.write(&mut text);
    text
}
