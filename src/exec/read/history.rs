//! How many periods recent reads have needed, so that the next of the same shape can open as many at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SLOTS: usize = 512;
/// The bits of a slot that hold the last three numbers of periods, a byte each. The others tell the shape.
const NUMBERS: u64 = 0xff_ffff;

/// A fixed table, in which shapes may displace each other and updates may be lost: a wrong guess costs only time.
pub struct History(Box<[AtomicU64]>);

impl Default for History {
    fn default() -> Self {
        History((0..SLOTS).map(|_| AtomicU64::new(0)).collect())
    }
}

impl History {
    fn slot(&self, shape: u64) -> &AtomicU64 {
        &self.0[shape as usize % SLOTS]
    }

    fn numbers(&self, shape: u64) -> Option<u64> {
        let slot = self.slot(shape).load(Relaxed);
        (slot & !NUMBERS == shape & !NUMBERS).then_some(slot & NUMBERS)
    }

    /// The median of the last three, so that one unusual read misleads no other.
    pub fn periods_needed(&self, shape: u64) -> Option<usize> {
        let [a, b, c, ..] = self.numbers(shape)?.to_le_bytes();
        Some(a.clamp(b.min(c), b.max(c)).into())
    }

    pub fn note(&self, shape: u64, periods: usize) {
        let periods = periods.clamp(1, u8::MAX.into()) as u64;
        let earlier = self.numbers(shape).unwrap_or(periods << 8 | periods);
        self.slot(shape).store(shape & !NUMBERS | (earlier << 8 | periods) & NUMBERS, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guess_follows_two_reads_but_not_one() {
        let (history, shape) = (History::default(), 7 << 40);
        assert_eq!(history.periods_needed(shape), None);
        for (needed, guess) in [(3, 3), (20, 3), (3, 3), (900, 20), (900, 255), (1, 255), (1, 1)] {
            history.note(shape, needed);
            assert_eq!(history.periods_needed(shape), Some(guess), "after {needed}");
        }
        assert_eq!(history.periods_needed(8 << 40), None, "another shape in the same slot");
    }
}
