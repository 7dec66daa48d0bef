//! `count`.

use super::{cursors, find::document};
use crate::{
    doc,
    exec::{
        Call, Result,
        cursor::{Scan, Selection, fan_out},
    },
    model::Period,
    plan::{
        Routing, Selector,
        pipeline::{self, Window},
    },
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf, Tag},
};

/// The skip and limit of a `count`, whose limit may be negative.
pub fn count_window(command: Doc) -> Result<Window, ()> {
    let limit = command
        .get("limit")
        .filter(|limit| limit.tag != Tag::Null)
        .map(|limit| limit.as_int().ok_or(()))
        .transpose()?;
    Ok(Window {
        skip: cursors::amount(command, "skip")?.unwrap_or(0),
        limit: limit.map(i64::saturating_abs).filter(|limit| *limit > 0),
    })
}

pub async fn count(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let (Ok(filter), Ok(window)) = (document(command, "query"), count_window(command)) else {
        return Err(call.malformed().await);
    };
    let (arguments, mut attempt) = (request.arguments(&["query", "skip", "limit"]), 0);
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let (routing, selector) =
            (&scope.routing, Selector::new(&scope.routing.layout, filter, command.doc("collation")));
        let count = Count { routing, periods: routing.search_order(&selector, false), filter, arguments: &arguments };
        let total = if let Some(enough) = if selector.is_point { Some(1) } else { window.end() } {
            count.up_to(call, enough).await?
        } else if let Some(branch) = count.branch(call) {
            count.in_unions(call, branch).await?
        } else {
            count.in_each(call).await?
        };
        if call.stands(&scope, selector.is_point).await? {
            return Ok(doc! { "n": window.count(total) as usize });
        }
        attempt += 1;
    }
}

/// The ways to count the matches of `filter` in `periods`.
struct Count<'a> {
    routing: &'a Routing,
    periods: Vec<&'a Period>,
    filter: Doc<'a>,
    arguments: &'a DocBuf,
}

impl Count<'_> {
    fn command(&self, period: &Period, filter: DocBuf, limit: Option<i64>) -> DocBuf {
        doc! { "count": &period.name, "query": filter, "limit": limit }.and(self.arguments.as_doc())
    }

    /// Period by period, until there are `enough`.
    async fn up_to(&self, call: &mut Call<'_>, enough: i64) -> Result<i64> {
        let mut total = 0;
        for period in &self.periods {
            if total < enough {
                let count = self.command(period, self.routing.live(period, self.filter), Some(enough - total));
                total += call.exchange.run(Role::Read, count).await?.body().int("n").unwrap_or(0);
            }
        }
        Ok(total)
    }

    /// The stages that count in one period, if a union of those is the quicker way.
    fn branch(&self, call: &Call) -> Option<ArrayBuf> {
        let can_unite = call.exchange.can().has_unions() && !call.request().in_transaction();
        let scan = Scan { selection: Selection::Filter(self.filter.to_buf()), arguments: self.arguments.clone() };
        let branch = scan.branch(None)?.with(doc! { "$count": "n" });
        (can_unite && self.periods.len() > 2 && !self.filter.is_empty() && pipeline::fits(&self.periods, &branch))
            .then_some(branch)
    }

    async fn in_unions(&self, call: &mut Call<'_>, branch: ArrayBuf) -> Result<i64> {
        let (upstream, exchange) = (&call.proxy.catalog.upstream, &mut call.exchange);
        let scan = Scan { selection: Selection::Stages(branch), arguments: self.arguments.clone() };
        let counts = scan.fan_out(upstream, exchange, self.routing, &self.periods, true, usize::MAX).await?;
        Ok(counts.unwrap_or_default().as_doc().docs().filter_map(|row| row.int("n")).sum())
    }

    async fn in_each(&self, call: &mut Call<'_>) -> Result<i64> {
        let terms = self.periods.iter().flat_map(|period| match self.routing.expired(period) {
            // The server knows how many documents there are without reading them.
            Some(expired) if self.filter.is_empty() => {
                vec![(1, self.command(period, DocBuf::new(), None)), (-1, self.command(period, expired, None))]
            }
            _ => vec![(1, self.command(period, self.routing.live(period, self.filter), None))],
        });
        let (signs, commands): (Vec<i64>, Vec<_>) = terms.unzip();
        let counts = fan_out(&call.proxy.catalog.upstream, &mut call.exchange, &commands, usize::MAX).await?;
        let counts = counts.unwrap_or_default();
        Ok(counts.as_doc().docs().zip(signs).map(|(reply, sign)| sign * reply.int("n").unwrap_or(0)).sum())
    }
}
