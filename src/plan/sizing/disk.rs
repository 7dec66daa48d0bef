//! Keeping a collection within `max_size`: when to close the open period, and which periods expire early.
//!
//! The server writes a collection to disk at checkpoints, a minute apart. Until then a period's size on disk is
//! estimated from its data, by the ratio that older periods show. With no such period, nothing expires on a guess.

use crate::{
    model::{CLOCK_MARGIN, Layout, Overflow, Period, Size, Trimming},
    value::Millis,
};

/// The open period is closed when it has one part in this many of the cap.
pub const PERIODS_IN_A_CAP: i64 = 16;
/// Early expiry leaves at least this share of the cap.
const LEAST_KEPT: f64 = 0.7;
/// An overflow is reported from this share on.
const MOST_KEPT: f64 = 1.1;
/// How long it takes from a measurement to the drop. What is written meanwhile must fit too.
const DROP_TIME: f64 = 2500.0;

/// What is known of one period.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    pub size: Size,
    /// All of it has reached the disk.
    pub is_flushed: bool,
    /// It has documents that can expire.
    pub can_expire: bool,
}

/// The bytes on disk for each byte of data, in the flushed periods that are large and that deletes have not thinned.
fn ratio(periods: &[(&Period, &Measured)], share: i64) -> Option<f64> {
    let is_typical = |(period, Measured { size, is_flushed, .. }): &&(&Period, &Measured)| {
        let is_whole = period.zone.as_ref().is_some_and(|zone| size.documents >= zone.documents - zone.documents / 10);
        *is_flushed && is_whole && size.disk_bytes.max(size.data_bytes) >= share / 4
    };
    let total: Size = periods.iter().filter(is_typical).map(|(_, measured)| measured.size).sum();
    (total.data_bytes > 0).then(|| total.disk_bytes as f64 / total.data_bytes as f64)
}

/// Whether `period` has expired early and will be dropped, even if it must first wait its turn for a carry.
fn is_leaving(layout: &Layout, period: &Period) -> bool {
    period.expires_early_at.is_some() && (!period.is_swept_early || layout.is_carried(period))
}

/// `measured` has an entry for each period of `layout`. Retired collections do not count: dropping them is under way,
/// and if an archive holds that back, the live periods must not pay for it.
pub fn trimming(layout: &Layout, cap: i64, measured: &[Measured], now: Millis) -> Trimming {
    let mut periods: Vec<_> = layout.periods.iter().zip(measured).collect();
    let (share, open) = (cap / PERIODS_IN_A_CAP, layout.open());
    let (ratio, cap) = (ratio(&periods, share), cap as f64);
    let estimate = |Measured { size, is_flushed, .. }: &Measured, ratio: f64| {
        (size.disk_bytes as f64).max(if *is_flushed { 0.0 } else { size.data_bytes as f64 * ratio })
    };
    let on_disk = |measured: &Measured| estimate(measured, ratio.unwrap_or(0.0));
    let (own, opened) =
        (&measured[layout.position(open)], layout.periods.iter().rev().find_map(|period| period.closed_at));
    let is_full = own.size.documents > 0 && estimate(own, ratio.unwrap_or(1.0)) >= share as f64;
    let growth = opened.map_or(0.0, |opened| on_disk(own) * DROP_TIME / (now - opened).max(CLOCK_MARGIN) as f64);

    periods.retain(|(period, _)| !is_leaving(layout, period));
    let can_go = |(period, measured): &&(&Period, &Measured)| measured.can_expire && period.expires_early_at.is_none();
    let mut total: f64 = periods.iter().map(|(_, measured)| on_disk(measured)).sum();
    let permanent = total - periods.iter().filter(can_go).map(|(_, measured)| on_disk(measured)).sum::<f64>();
    // A sweep frees no disk, so what it deletes must not pass for documents that are kept.
    let dead = |Measured { size, can_expire, .. }: &Measured| {
        let live = if *can_expire { 0.0 } else { size.data_bytes as f64 * ratio.unwrap_or(0.0) };
        (size.disk_bytes as f64 - live).max(0.0)
    };
    let swept: f64 = periods.iter().filter(|(period, _)| period.is_swept_early).map(|(_, it)| dead(it)).sum();
    let mut surplus = Vec::new();
    for (period, measured) in
        periods.iter().filter(can_go).filter(|(period, _)| period.is_closed() && !layout.is_halted())
    {
        if total + growth.min(cap / 4.0) <= cap || total - swept - on_disk(measured) < LEAST_KEPT * cap {
            break;
        }
        total -= on_disk(measured);
        surplus.push(period.name.clone());
    }
    let overflow = match () {
        _ if permanent > LEAST_KEPT * cap || (total > MOST_KEPT * cap && total - swept <= cap) => {
            Some(Overflow::Permanent)
        }
        _ if total > MOST_KEPT * cap && !layout.is_halted() && !is_full => Some(Overflow::LargePeriod),
        _ => None,
    };
    Trimming { full: is_full.then(|| open.name.clone()), surplus, overflow }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{layout, noon};

    /// Under a cap of 1,600. Each word is a period's bytes of data, which take half as many on disk. A `?` marks one that
    /// is not on disk yet, and a `!` one that cannot expire.
    fn trim(sizes: &str, edit: fn(&mut Layout)) -> (bool, usize, Option<Overflow>) {
        let measure = |word: &str| {
            let (data_bytes, is_flushed) = (word.trim_end_matches(['?', '!']).parse().unwrap(), !word.contains('?'));
            let size = Size { documents: 100, data_bytes, disk_bytes: if is_flushed { data_bytes / 2 } else { 0 } };
            Measured { size, is_flushed, can_expire: !word.contains('!') }
        };
        let measured: Vec<_> = sizes.split(' ').map(measure).collect();
        let mut layout = layout("", Vec::new(), measured.len() as i64);
        edit(&mut layout);
        let found = trimming(&layout, 1600, &measured, noon(measured.len() as i64 - 1));
        (found.full.is_some(), found.surplus.len(), found.overflow)
    }

    #[test]
    fn oldest_periods_go_until_the_rest_fits() {
        let as_it_is: fn(&mut Layout) = |_| {};
        for (sizes, edit, expected) in [
            ("800 800 800 600 100?", as_it_is, (false, 0, None)),
            ("200 200 800 800 800 600 100?", as_it_is, (false, 2, None)),
            ("200 200 800? 800? 800? 500? 200?", as_it_is, (true, 2, None)),
            ("9000? 9000? 100?", as_it_is, (true, 0, None)),
            ("200 200 800 800 800 600 100?", |layout| layout.paused = true, (false, 0, None)),
            ("9000 800 10?", as_it_is, (false, 0, Some(Overflow::LargePeriod))),
            ("9000 800 800 800 10?", as_it_is, (false, 1, None)),
            ("4000! 200 200 10?", as_it_is, (false, 2, Some(Overflow::Permanent))),
            (
                "400 200 800 800 800 400 100?",
                |layout| layout.edit("p0", |p0| p0.expires_early_at = Some(1)),
                (false, 0, None),
            ),
            // The oldest waits for the carry of another period.
            (
                "800 400 400 400 400 400 400 400 100?",
                |layout| layout.edit("p0", |p0| (p0.expires_early_at, p0.review_at) = (Some(1), Some(noon(9)))),
                (false, 0, None),
            ),
            // The oldest is being swept. The next goes, but no more, since 70% of the cap stays live.
            (
                "1600 400 400 400 400 400 400 400 100?",
                |layout| layout.edit("p0", |p0| (p0.expires_early_at, p0.is_swept_early) = (Some(1), true)),
                (false, 1, Some(Overflow::Permanent)),
            ),
        ] {
            assert_eq!(trim(sizes, edit), expected, "{sizes}");
        }
    }
}
