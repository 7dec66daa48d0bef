//! What a scrape returns: all that the `metrics` macros have recorded, and the state of the catalog.

mod catalog;
mod names;
mod recorder;
mod text;

use std::sync::Arc;

use anyhow::Result;
use metrics::gauge;

pub use self::recorder::Recorder;
use super::running::Running;

/// Makes the process's recorder.
pub fn install() -> Result<Arc<Recorder>> {
    let recorder = Arc::new(Recorder::new());
    metrics::set_global_recorder(recorder.clone())?;
    names::describe();
    gauge!("mongoroll_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(recorder)
}

/// `running` is none until the catalog has been read.
pub fn render(recorder: &Recorder, running: Option<&Running>) -> String {
    let mut text = String::new();
    if let Some(running @ Running { roller, .. }) = running {
        let waiting = roller.rules.waiting().iter().filter(|waiting| waiting.needs_apply()).count();
        gauge!("mongoroll_lease_held").set(u8::from(roller.catalog.term().is_some()));
        gauge!("mongoroll_clock_in_doubt").set(u8::from(roller.catalog.upstream.clock_doubt().is_some()));
        gauge!("mongoroll_changes_waiting").set(waiting as f64);
        catalog::write(&mut text, running);
    }
    recorder.write(&mut text);
    text
}
