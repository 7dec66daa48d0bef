//! A guess at where one connection's next write will find its document.

/// Whether the open period has lately had the documents that could also have been in a closed one. It takes two misses
/// in a row to change a firm guess.
pub struct OpenPeriodHits(u8);

impl Default for OpenPeriodHits {
    fn default() -> Self {
        OpenPeriodHits(2)
    }
}

impl OpenPeriodHits {
    pub fn are_likely(&self) -> bool {
        self.0 >= 2
    }

    pub fn note(&mut self, is_hit: bool) {
        self.0 = if is_hit { (self.0 + 1).min(3) } else { self.0.saturating_sub(1) };
    }
}
