//! The names of periods: a template makes them, and tells them again.

use std::fmt::Write;

use jiff::{Timestamp, civil::DateTime, tz::Offset};

use super::{Layout, Slot, Span};
use crate::value::Millis;

/// The fields of a time that a template can hold, the coarsest first.
const FIELDS: [&str; 6] = ["%Y", "%m", "%d", "%H", "%M", "%S"];
/// What `{value}` stands for in the periods of the values that `split_by` does not list.
pub const OTHER_VALUES: &str = "other";
/// What the name of a collection starts with while `$out` fills it, on the server as in the proxy.
pub const OUTPUT_PREFIX: &str = "tmp.agg_out.";
/// The longest ending that the proxy puts on a stem of its own accord.
pub const LONGEST_ENDING: usize = "_p20270102_030405_99".len();

#[derive(Clone, Copy, PartialEq)]
enum Piece<'a> {
    Text(&'a str),
    Collection,
    Value,
    /// By its place in [`FIELDS`].
    Field(usize),
}

fn width(field: usize) -> usize {
    if field == 0 { 4 } else { 2 }
}

fn pieces(mut template: &str) -> impl Iterator<Item = Piece<'_>> {
    let marks = FIELDS.into_iter().enumerate().map(|(at, mark)| (mark, Piece::Field(at)));
    let marks = marks.chain([("{collection}", Piece::Collection), ("{value}", Piece::Value)]);
    std::iter::from_fn(move || {
        let first = &template[..template.chars().next()?.len_utf8()];
        let (mark, piece) =
            marks.clone().find(|(mark, _)| template.starts_with(mark)).unwrap_or((first, Piece::Text(first)));
        template = &template[mark.len()..];
        Some(piece)
    })
}

/// How many of [`FIELDS`] it takes to tell periods of this length apart.
fn fields_for(period: Span) -> usize {
    match period {
        Span::Months(months) => 1 + usize::from(months % 12 != 0),
        Span::Seconds(seconds) => 3 + [86_400, 3600, 60].iter().filter(|unit| seconds % *unit != 0).count(),
    }
}

/// Whether `text` can be part of a collection's name.
pub fn is_nameable(text: &str) -> bool {
    !text.is_empty() && !text.contains(['$', '\0'])
}

/// Why a rule's `name` cannot be used, if it cannot.
pub fn check(template: &str, period: Span, is_split: bool, is_pattern: bool) -> Result<(), String> {
    let has = |wanted| pieces(template).any(|piece| piece == wanted);
    let lacking: Vec<_> = (0..fields_for(period)).filter(|at| !has(Piece::Field(*at))).map(|at| FIELDS[at]).collect();
    Err(if ["%", "{", "}"].into_iter().any(|mark| has(Piece::Text(mark))) {
        format!("`name` can hold only {}, {{collection}} and {{value}} beside plain text", FIELDS.join(", "))
    } else if !is_nameable(template) || template.starts_with("system.") || template.starts_with('.') {
        "`name` must give a name that a collection can have".into()
    } else if !lacking.is_empty() {
        format!("`name` needs {} to tell periods of {period} apart", lacking.join(" and "))
    } else if has(Piece::Value) != is_split {
        "`name` must hold {value} exactly if there is a `split_by`".into()
    } else if is_pattern && !has(Piece::Collection) {
        "`name` needs {collection}, since `namespace` matches several".into()
    } else {
        return Ok(());
    })
}

/// `text` as a regular expression for the server.
pub fn escaped(text: &str) -> String {
    text.chars().flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c])).collect()
}

/// Whether `rest` is what makes a taken name unique, or nothing.
fn is_suffix(rest: &str) -> bool {
    rest.is_empty() || rest.strip_prefix('_').is_some_and(|number| number.len() < 4 && number.parse::<u16>().is_ok())
}

impl Layout {
    /// The template in use, and then those that another `period` would have meant.
    fn name_templates(&self) -> impl Iterator<Item = String> {
        let lead = if self.rule.split_by.is_some() { "{collection}_{value}_p%Y%m%d" } else { "{collection}_p%Y%m%d" };
        let clocks = ["", "_%H%M", "_%H%M%S"];
        let usual = clocks[[0, 0, 0, 0, 1, 1, 2][fields_for(self.period_length())]];
        let defaults = [usual].into_iter().chain(clocks).map(move |clock| [lead, clock].concat());
        self.rule.name.clone().into_iter().chain(defaults)
    }

    /// What `{value}` stands for, by [`Slot::part`].
    fn parts(&self) -> impl Iterator<Item = &str> {
        [OTHER_VALUES].into_iter().chain(self.rule.split_by.iter().flat_map(|split| &split.values).map(String::as_str))
    }

    /// The name of a slot's period, before any suffix that makes it unique.
    pub fn period_name(&self, slot: Slot) -> String {
        let start = Timestamp::from_millisecond(slot.start).unwrap_or_default();
        let mut name = String::new();
        // One that opens ahead of its time, as under `max_size`, is named for its second.
        let is_off_grid = self.period_length().slot(slot.start).is_some_and(|cell| cell.start != slot.start);
        let mut templates = self.name_templates();
        let template = if is_off_grid && self.rule.name.is_none() { templates.last() } else { templates.next() };
        for piece in pieces(&template.unwrap_or_default()) {
            match piece {
                Piece::Text(text) => name += text,
                Piece::Collection => name += &self.prefix,
                Piece::Value => name.extend(self.parts().nth(slot.part.into())),
                Piece::Field(at) => write!(name, "{}", start.strftime(FIELDS[at])).unwrap_or_default(),
            }
        }
        name
    }

    /// The most bytes in a name that [`Layout::period_name`] gives.
    pub fn longest_period_name(&self) -> usize {
        let slots = self.parts().zip(0..).filter_map(|(_, part)| Some(Slot { part, ..self.period_length().slot(0)? }));
        slots.map(|slot| self.period_name(slot).len()).max().unwrap_or(0)
    }

    /// The name of a collection of this kind that the proxy needs beside the periods.
    pub fn helper_name(&self, kind: &str) -> String {
        format!("{}_p{kind}", self.prefix)
    }

    /// The slot whose period could have this name.
    pub fn slot_named(&self, name: &str) -> Option<Slot> {
        let mut readings = self.name_templates().flat_map(|template| {
            self.parts().zip(0..).filter_map(move |(value, part)| Some((self.time_in(name, &template, value)?, part)))
        });
        readings.next().and_then(|(time, part)| Some(Slot { part, ..self.rule.period.slot(time)? }))
    }

    fn time_in(&self, mut name: &str, template: &str, value: &str) -> Option<Millis> {
        let mut fields = [0, 1, 1, 0, 0, 0];
        for piece in pieces(template) {
            name = match piece {
                Piece::Text(text) => name.strip_prefix(text)?,
                Piece::Collection => name.strip_prefix(&self.prefix)?,
                Piece::Value => name.strip_prefix(value)?,
                Piece::Field(at) => {
                    let (digits, rest) = name.split_at_checked(width(at))?;
                    fields[at] = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
                    rest
                }
            };
        }
        let [_, month, day, hour, minute, second] = fields.map(|field: i16| field as i8);
        let time = DateTime::new(fields[0], month, day, hour, minute, second, 0).ok().filter(|_| is_suffix(name))?;
        Some(Offset::UTC.to_timestamp(time).ok()?.as_millisecond())
    }

    /// A regular expression for every name that a period has had, or will get under this rule.
    pub fn names_pattern(&self) -> String {
        let piece = |piece: Piece| match piece {
            Piece::Text(text) => escaped(text),
            Piece::Collection => escaped(&self.prefix),
            Piece::Value => format!("({})", self.parts().map(escaped).collect::<Vec<_>>().join("|")),
            Piece::Field(at) => format!(r"\d{{{}}}", width(at)),
        };
        let made = self.name_templates().map(|template| pieces(&template).map(piece).collect::<String>());
        // A stream must be resumed when its pattern changes, which a new view is no reason for.
        let is_attached =
            |name: &&String| self.slot_named(name).is_none() && self.view_names().all(|view| view != *name);
        let attached = self.aliases.iter().filter(is_attached).map(|name| escaped(name));
        let all: std::collections::BTreeSet<_> =
            made.chain(attached).chain([escaped(&self.helper_name("kept"))]).collect();
        format!(r"({})(_\d+)*", all.into_iter().collect::<Vec<_>>().join("|"))
    }
}

/// What the names of a collection's periods start with, so that none is longer than `longest` bytes.
pub fn prefix_for(collection: &str, longest: usize) -> String {
    let room = longest.saturating_sub(LONGEST_ENDING);
    if collection.len() <= room {
        return collection.to_owned();
    }
    let digest = xxhash_rust::xxh3::xxh3_64(collection.as_bytes()) as u32;
    format!("{}_{digest:08x}", &collection[..collection.floor_char_boundary(room.saturating_sub(9))])
}

/// The logical name and the kind in the name of a collection that the proxy may have made.
pub fn split_period_name(name: &str) -> Option<(&str, &str)> {
    let (stem, suffix) = name.rsplit_once("_p")?;
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let mut parts = suffix.split('_');
    let kind = parts.next().filter(|kind| {
        matches!(*kind, "kept" | "keys" | "empty" | "aside" | "receipts" | "expired")
            || (kind.len() == 8 && is_number(kind))
    })?;
    parts.all(is_number).then_some((stem, kind))
}

/// `name`, and then `name` with each number from 2: the names to try until one is free.
pub fn numbered(name: &str) -> impl Iterator<Item = String> {
    [name.to_owned()].into_iter().chain((2..).map(move |suffix: u32| format!("{name}_{suffix}")))
}
