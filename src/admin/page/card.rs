//! One collection on the page. Pure.

use maud::{Markup, html};

use super::timeline::timeline;
use crate::{
    admin::status::{COLUMNS, Collection, Notice, Waiting, units},
    value::Millis,
};

/// A sentence in which backticks enclose commands and keys.
fn sentence(text: &str) -> Markup {
    html! {
        @for (at, part) in text.split('`').enumerate() {
            @if at % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

pub fn notice(notice: &Notice) -> Markup {
    html! { p.notice.grave[notice.halts_drops] data-cause=(notice.cause) { (sentence(&notice.text)) } }
}

pub fn legend() -> Markup {
    let keys = [("open", "open"), ("closed", "closed"), ("doomed", "dropped next"), ("expired", "expired and hidden")];
    html! { ul.legend.quiet { @for (class, meaning) in keys { li { span.(class) {} (meaning) } } } }
}

pub fn waiting(waiting: &Waiting) -> Markup {
    html! {
        section.waiting id={ "waiting:" (waiting.namespace) } {
            div.line {
                h2 { (waiting.namespace) }
                span.tag { @if waiting.needs_apply { "waits for apply" } @else { "rule not used" } }
            }
            p { (sentence(&waiting.message)) }
        }
    }
}

pub fn card(collection: &Collection, now: Millis, is_alone: bool) -> Markup {
    let figures = [
        ("documents", collection.size.map(|size| units::count(size.documents))),
        ("data", collection.size.map(|size| units::bytes(size.data_bytes))),
        ("on disk", collection.size.map(|size| units::bytes(size.disk_bytes))),
        ("next drop", collection.next_drop_in_words(now)),
        ("it frees", collection.next_drop_disk_bytes.map(units::bytes)),
    ];
    let age = collection.size.and(collection.measured_at).map(|measured| measured.relative_to(now));
    html! {
        section.collection id={ "collection:" (collection.namespace) } {
            div.heading {
                div {
                    h2 { (collection.namespace) }
                    p.quiet { "keeps " (collection.rule) }
                }
                dl {
                    @for (name, figure) in figures {
                        div { dt.quiet { (name) } dd { (figure.as_deref().unwrap_or("–")) } }
                    }
                }
            }
            div.notices {
                @for found in collection.notices() { (notice(&found)) }
                @for text in collection.remarks(now) { p.quiet.remark { (sentence(&text)) } }
            }
            (timeline(collection, now))
            div.foot {
                details open[is_alone] {
                    summary { "Periods: " (collection.periods.len()) }
                    div.scroll { (table(collection, now)) }
                }
                p.age.quiet { @if let Some(age) = age { "measured " (age) } @else { "not measured yet" } }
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
