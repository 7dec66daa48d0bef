//! A writer to one period, while a dashboard that must show its writes is refreshed.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::events::Events;
use super::panels::{hit, hits};
use super::refresh::{Viewer, millis};
use crate::rounds::median;

const REFRESHES: usize = 3;
const PAUSE: Duration = Duration::from_millis(100);
/// The writer stops by itself if a wrong answer has ended the dashboard.
const PATIENCE: Duration = Duration::from_secs(30);

/// The mean milliseconds of an update by `_id` in the `period`th period, and the median of a refresh meanwhile.
pub fn measure(events: &Events, period: u64, [mut writer, mut reader]: [Viewer; 2]) -> [f64; 2] {
    let mut shown = || {
        let reply = reader.connection.run(hits(&reader.collection));
        let rows = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch")).expect("a batch");
        rows[0].as_document().and_then(|row| row.get_i32("hits").ok()).expect("a sum")
    };
    let before = shown();
    let (acknowledged, is_over, start) = (AtomicI32::new(0), AtomicBool::new(false), Instant::now());
    let refreshes = thread::scope(|scope| {
        scope.spawn(|| {
            let per_period = events.dataset.per_period;
            for n in (0..).take_while(|_| !is_over.load(SeqCst) && start.elapsed() < PATIENCE) {
                let update = hit(events, &writer.collection, period * per_period + n % per_period);
                let request = writer.connection.encode(update);
                writer.connection.send(&request);
                acknowledged.fetch_add(1, SeqCst);
            }
        });
        let refreshes = [(); REFRESHES].map(|()| {
            thread::sleep(PAUSE);
            let (least, start) = (acknowledged.load(SeqCst), Instant::now());
            let (seen, time) = (shown() - before, millis(start.elapsed()));
            assert!(seen >= least, "the dashboard shows {seen} of {least} acknowledged writes");
            time
        });
        is_over.store(true, SeqCst);
        refreshes
    });
    let (time, written) = (millis(start.elapsed()), acknowledged.into_inner());
    assert_eq!(shown() - before, written, "writes that the dashboard shows in the end");
    [time / f64::from(written), median(refreshes.into_iter())]
}
