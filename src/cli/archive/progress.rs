//! Showing how far a restore or an erasure has come: as a bar on a terminal, and else as a line now and then.

use std::{
    cell::Cell,
    io::{IsTerminal, stderr},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::archive::Progress;

const LINE_EVERY: Duration = Duration::from_secs(5);

pub struct Bar {
    bar: ProgressBar,
    last_line: Cell<Instant>,
}

impl Bar {
    pub fn new() -> Self {
        Bar { bar: ProgressBar::new(0), last_line: Cell::new(Instant::now()) }
    }
}

impl Progress for Bar {
    fn begin(&self, stage: &'static str, total: u64) {
        let template = if total == 0 { "{msg}" } else { "{msg} {wide_bar} {human_pos} of {human_len}, {eta} left" };
        self.bar.reset();
        self.bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        self.bar.set_length(total);
        self.bar.set_message(stage);
    }

    fn advance(&self, units: u64) {
        self.bar.inc(units);
        let (done, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
        let is_due = units > 0 && (done == total || self.last_line.get().elapsed() >= LINE_EVERY);
        if is_due && !stderr().is_terminal() {
            eprintln!("{}: {done} of {total}.", self.bar.message());
            self.last_line.set(Instant::now());
        }
    }

    fn end(&self) {
        self.bar.finish_and_clear();
    }
}
