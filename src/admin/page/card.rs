//! One collection on the page. Pure.

use maud::{Markup, html};

use super::timeline::timeline;
use crate::{
    admin::status::{COLUMNS, Collection, units},
    value::Millis,
};

/// A sentence in which backticks enclose commands and keys.
pub fn notice(text: &str) -> Markup {
    html! {
        p.notice role="status" {
            @for (at, part) in text.split('`').enumerate() {
                @if at % 2 == 1 { code { (part) } } @else { (part) }
            }
        }
    }
}

pub fn legend() -> Markup {
    let keys = [("open", "open"), ("closed", "closed"), ("doomed", "dropped next"), ("expired", "expired and hidden")];
    html! { ul.legend.quiet { @for (class, meaning) in keys { li { span.(class) {} (meaning) } } } }
}

pub fn card(collection: &Collection, now: Millis, is_alone: bool) -> Markup {
    let figures = [
        ("documents", collection.size.map(|size| units::count(size.documents))),
        ("data", collection.size.map(|size| units::bytes(size.data_bytes))),
        ("on disk", collection.size.map(|size| units::bytes(size.disk_bytes))),
        ("next drop", collection.next_drop.map(|time| collection.drop_in_words(time, now))),
    ];
    html! {
        section.collection {
            div.heading {
                div {
                    h2 { (collection.namespace) }
                    p.quiet { "keeps " (collection.rule) }
                    @for text in collection.adjustments(now) { p.quiet { (text.replace('`', "")) } }
                }
                dl {
                    @for (name, figure) in figures {
                        div { dt.quiet { (name) } dd { (figure.as_deref().unwrap_or("–")) } }
                    }
                }
            }
            @for text in collection.notices() { (notice(&text)) }
            div.scroll { (timeline(collection, now)) }
            details open[is_alone] {
                summary { "Periods: " (collection.periods.len()) }
                div.scroll { (table(collection, now)) }
            }
        }
    }
}

fn table(collection: &Collection, now: Millis) -> Markup {
    html! {
        table {
            thead { tr { @for (heading, is_amount) in COLUMNS { th.amount[is_amount] { (heading) } } } }
            tbody {
                @for row in collection.rows(now) {
                    tr { @for (cell, (_, is_amount)) in row.iter().zip(COLUMNS) { td.amount[is_amount] { (cell) } } }
                }
            }
        }
    }
}
