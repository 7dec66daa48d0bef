//! Unites the distinct values of several periods.

use crate::{
    array, doc,
    exec::{
        Call, Result, cache,
        cursor::{Rows, drain, on_rows},
        fanout,
    },
    model::Layout,
    plan::{Routing, read::FanOut},
    value::{ArrayBuf, Doc, Value, compare},
    wire::{MAX_DOCUMENT, Refusal},
};

/// The most periods whose replies are held at once, if each is as large as the whole result may be.
const LARGE_AT_ONCE: usize = 8;

/// If the values are `collated`, only the server can tell which are equal.
pub async fn run(call: &mut Call<'_>, routing: &Routing, parts: FanOut, collated: bool) -> Result<Rows> {
    let merge = |replies: Doc| Some(array![doc! { "values": united(replies.docs()) }]);
    let mut replies = cache::rows(call, routing, &parts, &merge, usize::MAX).await?;
    if replies.is_none() {
        replies = fanout::uncached(call, routing, &parts, LARGE_AT_ONCE * MAX_DOCUMENT).await?;
    }
    let mut values = match replies {
        // Under a collation the server's order is kept for one period, and made anew for several.
        Some(replies) if parts.periods.len() == 1 => values_in(replies.as_doc().docs()).collect(),
        Some(replies) => within_limit(united(replies.as_doc().docs()))?,
        None => a_few_at_a_time(call, routing, &parts).await?,
    };
    if collated && parts.periods.len() > 1 {
        values = collate(call, &routing.layout, values.as_doc(), parts.scan.arguments.as_doc()).await?;
    }
    Ok(Rows::Ready([doc! { "values": values }].into()))
}

async fn a_few_at_a_time(call: &mut Call<'_>, routing: &Routing, parts: &FanOut) -> Result<ArrayBuf> {
    let mut values = ArrayBuf::default();
    for some in parts.periods.chunks(LARGE_AT_ONCE) {
        let some = FanOut { scan: parts.scan.clone(), periods: some.to_vec(), ..*parts };
        let replies = fanout::uncached(call, routing, &some, usize::MAX).await?.unwrap_or_default();
        let earlier = doc! { "values": values };
        values = within_limit(united([earlier.as_doc()].into_iter().chain(replies.as_doc().docs())))?;
    }
    Ok(values)
}

fn values_in<'a>(replies: impl Iterator<Item = Doc<'a>>) -> impl Iterator<Item = Value<'a>> {
    replies.flat_map(|reply| reply.array("values").values())
}

/// The values of `replies`, in order and without repeats.
fn united<'a>(replies: impl Iterator<Item = Doc<'a>>) -> ArrayBuf {
    let mut values: Vec<_> = values_in(replies).collect();
    // The sort only has to merge runs.
    values.sort_by(|a, b| compare(*a, *b));
    values.dedup_by(|a, b| compare(*a, *b).is_eq());
    values.into_iter().collect()
}

fn within_limit(values: ArrayBuf) -> Result<ArrayBuf, Refusal> {
    match values.as_doc().values().map(|value| value.bytes.len() + 8).sum::<usize>() > MAX_DOCUMENT {
        true => Err(Refusal::at_location(17217, "distinct too big, 16mb cap".into())),
        false => Ok(values),
    }
}

/// `values` in order and without repeats under the collation.
async fn collate(call: &mut Call<'_>, layout: &Layout, values: Doc<'_>, options: Doc<'_>) -> Result<ArrayBuf> {
    // Wrapped, arrays and undefined stay as they are.
    let rows: ArrayBuf = values.values().map(|value| doc! { "v": doc! { "v": value } }).collect();
    let tail = array![doc! { "$group": doc! { "_id": "$v" } }, doc! { "$sort": doc! { "_id": 1 } }];
    let (collection, stages) = on_rows(&mut call.exchange, layout, &rows, tail.as_doc()).await?;
    let group = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! {} };
    let rows = drain(&mut call.exchange, group.with("collation", options.get("collation"))).await?;
    Ok(rows.iter().filter_map(|row| row.as_doc().doc("_id")?.get("v")).collect())
}
