//! A collection's periods along a time line, as SVG: a bar for each, as high as its data are large. Pure.

use std::collections::HashMap;

use maud::{Markup, html};

use crate::{
    admin::status::{Collection, Period, Size, Time, units},
    model::{Retention, Span},
    value::Millis,
};

/// In pixels from the top. Across, all is in percent, so that text keeps its size at any width.
const MARKS: f64 = 16.0;
const FLOOR: f64 = 124.0;
const TALLEST: f64 = 80.0;
/// The height of the row below the bars that each period without dates gets.
const ROW: f64 = 22.0;
/// The least width, in percent, that has room for a size.
const LABELLED: f64 = 6.0;
/// The most dates that fit along the axis on a phone.
const NARROW_TICKS: usize = 3;
/// The least distance, in percent, at which the labels of the retention edge and of now both fit; and on a phone.
const MARKS_APART: f64 = 18.0;
const NARROW_MARKS_APART: f64 = 50.0;

#[derive(Clone, Copy)]
struct Axis {
    from: Millis,
    to: Millis,
}

impl Axis {
    /// Holds the retention and every dated period. A stray time in the base must not squeeze those.
    fn of(collection: &Collection, now: Millis) -> Self {
        let slots = collection.periods.iter().flat_map(|period| [period.start, period.end]);
        let oldest = collection.edge.or(collection.oldest.map(|oldest| oldest.max(Time(0))));
        let times = slots.chain([oldest]).flatten().map(|time| time.0);
        let (from, to) = times.fold((now - 1000, now), |(from, to), time| (time.min(from), time.max(to)));
        let margin = (to - from) / 50;
        Axis { from: from - margin, to: to + margin }
    }

    fn at(self, time: Time) -> f64 {
        (time.0.clamp(self.from, self.to) - self.from) as f64 * 100.0 / (self.to - self.from) as f64
    }

    /// Round times, each with its label.
    fn ticks(self) -> impl Iterator<Item = (f64, String)> {
        let step = Retention::For(Span::Seconds((self.to - self.from) / 1000)).default_period();
        let pattern = match step {
            Span::Months(_) => "%b %Y",
            Span::Seconds(86_400..) => "%b %-d",
            Span::Seconds(3600..) => "%b %-d %R",
            Span::Seconds(_) => "%T",
        };
        let slots = std::iter::successors(step.slot(self.from), move |slot| step.slot(slot.end));
        let ticks = slots.map(move |slot| (self.at(Time(slot.end)), Time(slot.end).format(pattern)));
        ticks.take_while(|(x, _)| *x < 97.0).filter(|(x, _)| *x > 3.0)
    }
}

fn percent(x: f64) -> String {
    format!("{x:.3}%")
}

pub fn timeline(collection: &Collection, now: Millis) -> Markup {
    let axis = Axis::of(collection, now);
    let undated = collection.periods.iter().filter(|period| period.start.is_none());
    let rows: Vec<_> = undated.filter_map(|period| Some((period, period.earliest?, period.latest?))).collect();
    let bottom = FLOOR + ROW * rows.len() as f64;
    let (now_x, edge_x) = (axis.at(Time(now)), collection.edge.map(|edge| axis.at(edge)));
    let (bars, sizes) = bars(collection, axis);
    let gap = edge_x.map_or(100.0, |x| now_x - x);
    let ticks: Vec<_> = axis.ticks().collect();
    let step = ticks.len().div_ceil(NARROW_TICKS).max(1);
    html! {
        svg width="100%" height=(bottom + 24.0) role="img" aria-label="The periods along a time line" {
            (bars)
            @for (row, (period, from, to)) in rows.into_iter().enumerate() {
                @let (x, y) = (axis.at(from).min(99.5), FLOOR + ROW * row as f64 + 4.0);
                (bar(collection, period, [x, (axis.at(to) - x).max(0.5)], [y, ROW - 4.0]))
                text.lane x="0" dx="6" y=(y + 13.0) { (caption(period)) }
            }
            line.axis x1="0" x2="100%" y1=(bottom) y2=(bottom) {}
            @for (at, (x, label)) in ticks.iter().enumerate() {
                @let x = *x;
                line.axis x1=(percent(x)) x2=(percent(x)) y1=(bottom) y2=(bottom + 5.0) {}
                text.tick.wide-only[at % step != step / 2 || !(10.0..90.0).contains(&x)] x=(percent(x)) y=(bottom + 19.0) text-anchor="middle" { (label) }
            }
            @if let Some(x) = edge_x {
                rect.expired x="0" width=(percent(x)) y=(MARKS + 4.0) height=(bottom - MARKS - 4.0) {
                    title { "Expired: hidden at once, and dropped with its period" }
                }
                (mark("edge", "retention edge", false, x, bottom))
            }
            (mark("now", if gap < MARKS_APART { "" } else { "now" }, gap < NARROW_MARKS_APART, now_x, bottom))
            (sizes)
        }
    }
}

/// Periods of one stretch of time, as `split_by` makes them, are stacked. The labels come apart, to be drawn on top of all else.
fn bars(collection: &Collection, axis: Axis) -> (Markup, Markup) {
    let dated = || collection.periods.iter().filter_map(|period| Some((period, period.start?, period.end?)));
    let bytes = |period: &Period| period.size.map_or(0, |size| size.data_bytes);
    let mut totals: HashMap<Millis, i64> = HashMap::new();
    dated().for_each(|(period, start, _)| *totals.entry(start.0).or_default() += bytes(period));
    let scale = TALLEST / totals.values().copied().max().unwrap_or(0).max(1) as f64;
    let mut tops: HashMap<Millis, f64> = HashMap::new();
    let (mut bars, mut labels) = (Vec::new(), Vec::new());
    for (period, start, end) in dated() {
        let (height, top) = ((bytes(period) as f64 * scale).max(3.0), tops.entry(start.0).or_insert(FLOOR));
        let (x, width, total) = (axis.at(start), axis.at(end) - axis.at(start), totals[&start.0]);
        let is_labelled = *top == FLOOR && width >= LABELLED && period.size.is_some();
        *top -= height;
        bars.push(bar(collection, period, [x + width * 0.03, width * 0.94], [*top, height]));
        labels.push(html! {
            @if is_labelled {
                text.size.wide-only x=(percent(x + width / 2.0)) y=(FLOOR - (total as f64 * scale).max(3.0) - 5.0)
                    text-anchor="middle" { (units::bytes(total)) }
            }
        });
    }
    (html! { @for bar in bars { (bar) } }, html! { @for label in labels { (label) } })
}

fn bar(collection: &Collection, period: &Period, [x, width]: [f64; 2], [y, height]: [f64; 2]) -> Markup {
    let state: &str = period.state.into();
    html! {
        rect.period.(state).doomed[collection.goes_next(period)] x=(percent(x)) width=(percent(width))
            y=(format!("{y:.1}")) height=(format!("{height:.1}")) rx="2" { title { (caption(period)) } }
    }
}

fn caption(period: &Period) -> String {
    let amounts =
        |size: Size| format!(", {} documents, {}", units::count(size.documents), units::bytes(size.data_bytes));
    format!("{}: {}{}", period.name, <&str>::from(period.state), period.size.map(amounts).unwrap_or_default())
}

fn mark(class: &str, label: &str, is_wide_only: bool, x: f64, bottom: f64) -> Markup {
    let (anchor, offset) = if x < 60.0 { ("start", 6) } else { ("end", -6) };
    html! {
        g.mark.(class) {
            line x1=(percent(x)) x2=(percent(x)) y1="4" y2=(bottom) {}
            text.wide-only[is_wide_only] x=(percent(x)) dx=(offset) y=(MARKS - 2.0) text-anchor=(anchor) { (label) }
        }
    }
}
