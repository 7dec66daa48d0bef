//! The figures that have a target, gathered for the end of the run.

use std::cell::RefCell;
use std::fmt;

use crate::chart::Bar;
use crate::report::number;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

impl Target {
    fn is_met_by(self, figure: f64) -> bool {
        match self {
            Self::AtLeast(bound) => figure >= bound,
            Self::AtMost(bound) => figure <= bound,
            Self::Under(bound) => figure < bound,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::Under(bound) => write!(f, "< {bound}"),
        }
    }
}

struct Verdict {
    row: String,
    figure: f64,
    target: Target,
}

#[derive(Default)]
pub struct Summary {
    verdicts: RefCell<Vec<Verdict>>,
    headlines: RefCell<Vec<Bar>>,
}

impl Summary {
    /// `measure` says what the figure is, such as "speed ÷ plain".
    pub fn judge(&self, work: &str, measure: &str, figure: f64, target: Target) {
        self.verdicts.borrow_mut().push(Verdict { row: format!("{work}: {measure}"), figure, target });
    }

    /// Adds a bar to the chart: the proxy does `work` so many times as well as `peer`.
    pub fn headline(&self, work: &str, peer: &'static str, times: f64) {
        self.headlines.borrow_mut().push(Bar { work: work.into(), peer, times });
    }

    pub fn headlines(&self) -> Vec<Bar> {
        self.headlines.borrow().clone()
    }

    pub fn print(&self) {
        let verdicts = self.verdicts.borrow();
        if verdicts.is_empty() {
            return;
        }
        let met = verdicts.iter().filter(|verdict| verdict.target.is_met_by(verdict.figure)).count();
        println!("\n### Summary\n\n{met} of {} targets are met.\n", verdicts.len());
        println!("| Row | Measured | Target | Met |\n| --- | ---: | ---: | --- |");
        for Verdict { row, figure, target } in verdicts.iter() {
            let met = if target.is_met_by(*figure) { "yes" } else { "**no**" };
            println!("| {row} | {} | {target} | {met} |", number(*figure));
        }
    }
}
