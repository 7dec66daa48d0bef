//! Runs a [`SamplePlan`], in three round trips unless many draws miss.

use super::rows::prepared;
use crate::{
    exec::{Call, Result, cursor::Rows},
    plan::{Routing, read::SamplePlan},
    upstream::Role,
    value::{Doc, DocBuf, ValueBuf},
    wire::{Code, Reply},
};

pub async fn run(call: &mut Call<'_>, routing: &Routing, plan: SamplePlan) -> Result<Rows> {
    // Pipelined commands would each choose a snapshot of their own.
    let drawn = if call.request().reads_snapshot() { None } else { draw(call, routing, &plan).await? };
    Ok(match drawn {
        Some(drawn) => prepared(call, routing, plan.on_drawn(routing, &drawn), 1),
        None => prepared(call, routing, plan.union, plan.periods.len()),
    })
}

/// The periods and `_id`s of enough live documents. None if they cannot be had cheaply, or if the server refuses a
/// command, as it does under `apiStrict`. Where the client has no right to read, the union then says so.
async fn draw(call: &mut Call<'_>, routing: &Routing, plan: &SamplePlan) -> Result<Option<Vec<(usize, ValueBuf)>>> {
    let ends = send(call, plan.ends(routing)).await?;
    let records = plan.records(routing, ends.iter().take_while(|reply| reply.is_ok()).map(row_of));
    let Some(records) = records.filter(|records| plan.most_draws(records) >= plan.next_draws(0, 0)) else {
        return Ok(None);
    };
    let draws = rand::seq::index::sample(&mut rand::rng(), records.count(), plan.most_draws(&records)).into_vec();
    let (mut drawn, mut found) = (0, Vec::new());
    while found.len() < plan.wanted() && drawn < draws.len() {
        let next = draws[drawn..].iter().take(plan.next_draws(drawn, found.len()));
        drawn += next.len();
        let (periods, commands): (Vec<_>, _) = next.filter_map(|nth| records.draw(routing, *nth)).unzip();
        for (at, reply) in periods.into_iter().zip(send(call, commands).await?) {
            if !reply.is_ok() && !Code::KeyNotFound.is_in(reply.body()) {
                return Ok(None);
            }
            let live = row_of(&reply).filter(|row| routing.is_live(&routing.layout.periods[at], *row));
            found.extend(live.and_then(|row| row.get("_id")).map(|id| (at, ValueBuf::new(id))));
        }
    }
    Ok((found.len() >= plan.wanted()).then_some(found))
}

async fn send(call: &mut Call<'_>, commands: Vec<DocBuf>) -> Result<Vec<Reply>> {
    call.exchange.send_all(commands.into_iter().map(|command| (Role::Read, command, None)).collect()).await
}

fn row_of(reply: &Reply) -> Option<Doc<'_>> {
    reply.body().doc("cursor")?.array("firstBatch").docs().next()
}
