//! Layouts for the tests of planners.

use super::{Layout, Namespace, Period, Placement, Range, Rule, Slot, Template, Times, Zone};
use crate::{
    config::Config,
    value::{DAY, Date, DocBuf, Millis, Put, ValueBuf},
};

/// The rule of `app.events` with 30 days by `ts` in daily periods, unless the TOML in `keys` says otherwise.
pub fn rule(keys: &str) -> Rule {
    let mut table: toml::Table = "time_field = 'ts'\nretention = '30d'\nperiod = '1d'".parse().unwrap();
    table.extend(keys.parse::<toml::Table>().unwrap());
    table.insert("namespace".into(), "app.events".into());
    let config = format!("upstream = 'mongodb://h'\ncollection = [{}]", toml::Value::Table(table));
    Config::parse(&config, |_| None).unwrap().rules.find(&Namespace::new("app", "events")).unwrap().clone()
}

/// The slot of a day, counted from the start of 1970.
pub fn day(day: i64) -> Slot {
    Slot { start: day * DAY, end: (day + 1) * DAY, part: 0 }
}

pub fn noon(day: i64) -> Millis {
    day * DAY + DAY / 2
}

/// `app.events` under [`rule`], with periods `p0`, `p1` and so on for the first `days` of 1970.
///
/// Under `placement = "time"` the base comes first, and all are open. Otherwise the base has been retired and the last
/// period is open. Closed period `pN` has been measured: its times fill its day, and its `_id`s run from N00 to N99.
pub fn layout(keys: &str, indexes: Vec<DocBuf>, days: i64) -> Layout {
    let template = Template::new(DocBuf::new(), indexes);
    let mut layout = Layout::new(Namespace::new("app", "events"), rule(keys), template, 255);
    let by_time = layout.rule.placement == Placement::Time;
    let period = |at| {
        let mut period = Period::new(format!("p{at}"), None, Some(day(at)));
        if !by_time && at + 1 < days {
            period.zone = Some(zone(at));
            period = period.closed(day(at).end);
        }
        period
    };
    layout.edit_periods(|periods| {
        periods.retain(|_| by_time);
        periods.extend((0..days).map(period));
    });
    layout
}

fn zone(at: i64) -> Zone {
    fn range(path: &str, min: impl Put, max: impl Put) -> Range {
        Range { path: path.into(), min: ValueBuf::new(min), max: ValueBuf::new(max) }
    }
    let (earliest, latest) = (day(at).start, day(at).end - 1);
    let ranges = vec![range("ts", Date(earliest), Date(latest)), range("_id", at * 100, at * 100 + 99)];
    Zone { times: Some(Times { earliest, latest }), ranges, documents: 100, ..Zone::default() }
}
