//! Why a collection does not roll, expire or reach its archive as its rule says. Pure.
//!
//! The planner's obstacles follow from the layout. To those this adds what the proxies report, and what samples show.

use super::{Collection, Overview, units};
use crate::{
    model::{DelayCause, FailureKind, Layout},
    plan::maintenance::{self, Now, Obstacle},
};

/// A drop takes a moment, and a dead proxy's lease can hold it up. A longer delay than this gets a notice.
const TOLERATED_DELAY_SECONDS: i64 = 30;
/// Some documents are often meant to have no time. A larger share than this is more likely a mistake.
const TOLERATED_UNDATED: f64 = 0.1;

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    /// Its label in the metrics, the log and `status --json`.
    pub cause: &'static str,
    /// The cause and the way out. Backticks enclose commands and keys.
    pub text: String,
    pub halts_drops: bool,
}

impl Notice {
    pub(super) const UNDATED: &str = "undated";

    pub fn new(cause: &'static str, text: String) -> Self {
        Notice { cause, text, halts_drops: false }
    }

    pub fn halting(self) -> Self {
        Notice { halts_drops: true, ..self }
    }
}

/// The gravest first, and no cause twice.
pub(super) fn of(layout: &Layout, clock: &Now, collection: &Collection, overview: &Overview) -> Vec<Notice> {
    let failure = |kind| overview.failure(&layout.namespace, kind);
    let archive = failure(FailureKind::Archive).map(|(host, cause)| {
        let text = format!("Archiving fails on {host}: {cause}. Expired periods stay on disk until they are archived.");
        let halts_drops = collection.retired.iter().any(|retired| retired.waits_for_archive);
        Notice { halts_drops, ..Notice::new("archive_failure", text) }
    });
    let failed = failure(FailureKind::Maintenance).map(|(host, cause)| {
        let text = format!(
            "Maintenance has just failed on {host}: {cause}. It is tried again, and goes on once that cause is gone."
        );
        Notice::new(Obstacle::Delayed(DelayCause::Failure).label(), text)
    });
    let gap = failure(FailureKind::ArchiveGap)
        .map(|(_, cause)| Notice::new("archive_gap", format!("The archive has a gap: {cause}.")));

    let mut notices: Vec<_> = archive.into_iter().chain(failed).collect();
    for obstacle in maintenance::plan(layout, &Default::default(), clock).obstacles {
        if notices.iter().all(|notice| notice.cause != obstacle.label()) {
            let halts_drops = obstacle.halts_expiry();
            notices.push(Notice { halts_drops, ..Notice::new(obstacle.label(), obstacle.to_string()) });
        }
    }
    notices.sort_by_key(|notice| !notice.halts_drops);
    let overdue = overdue(layout, collection, overview, &notices);
    notices.into_iter().chain(overdue).chain(gap).chain(undated(layout, collection)).collect()
}

/// `others` are the notices that may explain the delay.
fn overdue(layout: &Layout, collection: &Collection, overview: &Overview, others: &[Notice]) -> Option<Notice> {
    if collection.overdue_seconds <= TOLERATED_DELAY_SECONDS || others.iter().any(|notice| notice.halts_drops) {
        return None;
    }
    let owner = layout.owner.map(|owner| overview.proxies.iter().find(|proxy| proxy.id == owner));
    let reason = match owner {
        _ if !others.is_empty() => ", for the reason above.".into(),
        _ if overview.proxies.is_empty() => ", since no proxy has a lease.".into(),
        _ if layout.carry.is_some() => {
            ". Documents that are still live are being copied to another period, and the drop follows.".into()
        }
        Some(Some(proxy)) => {
            format!(
                ". The proxy on {} is busy with the collection, and `db.currentOp()` shows with what.",
                proxy.name()
            )
        }
        Some(None) => ". A `mongoroll` command is changing the collection. Let it end, or stop it.".into(),
        None => ". The proxies are busy with other collections, or cannot write to the catalog; see their logs.".into(),
    };
    Some(Notice::new("overdue", format!("A drop is {} overdue{reason}", units::duration(collection.overdue_seconds))))
}

fn undated(layout: &Layout, collection: &Collection) -> Option<Notice> {
    let should_expire = !layout.rule.keeps_forever() || layout.rule.max_size.is_some();
    let undated = collection.undated.filter(|undated| should_expire && undated.count.share() > TOLERATED_UNDATED)?;
    let found = undated.in_words(&layout.rule.time_field);
    Some(Notice::new(Notice::UNDATED, format!("{found} Unless that is meant, {}.", undated.mend())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        admin::status::{Sizes, collection::tests::daily},
        model::{Contents, Delay, Failure, ProxyId, ProxyReport},
        value::{DAY, Millis},
    };

    fn reporting(layout: &Layout, id: ProxyId, kinds: &[FailureKind]) -> Overview {
        let failure =
            |kind: &FailureKind| Failure { namespace: layout.namespace.clone(), kind: *kind, cause: "no room".into() };
        let failures = kinds.iter().map(failure).collect();
        Overview::default().with_report(id, ProxyReport { host: "web-1".into(), failures, ..ProxyReport::default() })
    }

    fn collection<'a>(layout: &'a Layout, now: Millis, overview: &Overview) -> Collection<'a> {
        Collection::new(layout, &Now { now, doubt: None }, &Sizes::default(), overview)
    }

    #[test]
    fn failing_archive_is_named_as_the_cause_of_a_full_collection() {
        let mut layout = daily("events", 3);
        layout.rule.max_periods = 5;
        layout.retire("events_pold", None, Contents::All, None);
        layout.retired[0].unarchived = true;

        let shown = collection(&layout, 3 * DAY, &reporting(&layout, ProxyId::new(), &[FailureKind::Archive]));

        let causes: Vec<_> = shown.obstacles.iter().map(|notice| notice.cause).collect();
        assert_eq!(causes, ["archive_failure", "period_limit", "archive"]);
        assert!(shown.obstacles[0].text.starts_with("Archiving fails on web-1: no room."));
        assert!(shown.obstacles.iter().all(|notice| !notice.text.contains("Raise")), "{:?}", shown.obstacles);
        assert_eq!(shown.next_drop_in_words(3 * DAY).unwrap(), "held back");
    }

    #[test]
    fn reported_failure_replaces_the_planners_which_lacks_the_cause() {
        let mut layout = daily("events", 3);
        layout.delay = Some(Delay::after(None, DelayCause::Failure, 3 * DAY));
        for (kinds, expected) in [(&[][..], "logs have the cause"), (&[FailureKind::Maintenance], "on web-1: no room")]
        {
            let shown = collection(&layout, 3 * DAY + 6000, &reporting(&layout, ProxyId::new(), kinds)).obstacles;
            assert!(
                matches!(&shown[..], [only] if only.cause == "failure" && only.text.contains(expected)),
                "{shown:?}"
            );
        }
    }

    #[test]
    fn overdue_drop_always_has_a_reason() {
        let (mut layout, id) = (daily("events", 3), ProxyId::new());
        let running = reporting(&layout, id, &[]);
        for (owner, overview, expected) in [
            (None, &Overview::default(), "no proxy has a lease"),
            (Some(id), &running, "The proxy on web-1 is busy"),
            (Some(ProxyId::new()), &running, "command is changing"),
            (None, &running, "busy with other collections"),
        ] {
            layout.owner = owner;
            assert_eq!(collection(&layout, 31 * DAY + 20_000, overview).obstacles, []);
            let shown = collection(&layout, 31 * DAY + 40_000, overview).obstacles;
            assert!(
                shown[0].text.starts_with("A drop is 40s overdue") && shown[0].text.contains(expected),
                "{shown:?}"
            );
        }
    }
}
