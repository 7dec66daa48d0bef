//! Telling an operator how far a long command has come.

pub trait Progress {
    /// Starts a stage of `total` units of work; zero if that is not known.
    fn begin(&self, stage: &'static str, total: u64);
    fn advance(&self, units: u64);
    /// Ends the stage, so that other output can follow.
    fn end(&self);
}
