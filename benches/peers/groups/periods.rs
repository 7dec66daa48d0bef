//! Whether the commonest operations cost the same with a thousand periods as with thirty. Each
//! has its own proxy and mongod, so that the many periods weigh on one side only.

use std::time::Instant;

use crate::dataset::{DAY, Dataset, PERIODS, Shape};
use crate::lab::Lab;
use crate::measure::{Contest, Parity, Workload};
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};
use crate::workloads::{find_by_id, insert, latest_50};

const FLAT: Target = Target::AtMost(1.2);

type Work = fn(&Dataset) -> Workload<'_>;

pub async fn run(selection: &Selection, summary: &Summary) {
    let count = scaled(1_000).max(PERIODS + 1);
    let works: [(_, Work); 3] =
        [("Find by ObjectId", find_by_id), ("Latest 50", latest_50), ("Insert", |lines| insert(lines, 1))];
    let named = works.into_iter().map(|(work, workload)| (format!("{work} at {count} periods"), workload));
    let rows: Vec<_> = named.filter(|row| selection.wants(&row.0)).collect();
    if rows.is_empty() {
        return;
    }
    let load = async |periods| {
        let lines = Dataset::new("lines", Shape::Line, 100).over(periods, DAY);
        let lab = Lab::start(&[&lines]).await;
        let start = Instant::now();
        lines.load(&lab.rolling(&lines));
        let each = start.elapsed() / periods as u32;
        lab.settle(&lines).await;
        (lines, lab, each)
    };
    let ((many, many_lab, many_roll), (few, few_lab, few_roll)) = (load(count).await, load(PERIODS).await);

    let mut table = Table::new(
        "Many periods, µs",
        &format!(
            "One connection, and {} documents with a time index in each period. Loading took {few_roll:.0?} \
             a period for {PERIODS} of them, and {many_roll:.0?} for {count}.",
            many.per_period
        ),
        &["Time at 30", "Time", "Ratio", "Proxy's CPU at 30", "Proxy's CPU", "Ratio"],
    );
    for (work, workload) in rows {
        let (peers, workloads) = ([many_lab.rolling(&many), few_lab.rolling(&few)], [&many, &few].map(workload));
        let sides = [0, 1].map(|side| (&peers[side], &workloads[side]));
        let figures = Contest::new(1, Parity::Operations, &sides).run().await;
        let (many, few) = (figures[0], figures[1]);
        let (time, cpu) = (many.micros() / few.micros(), many.cpu_micros / few.cpu_micros);
        table.row(&work, &[few.micros(), many.micros(), time, few.cpu_micros, many.cpu_micros, cpu]);
        summary.judge(&work, "time ÷ that at 30", time, FLAT);
        summary.judge(&work, "proxy's CPU ÷ that at 30", cpu, FLAT);
    }
}
