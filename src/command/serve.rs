//! From a request to its answer, by way of a dry run if the request is unusual.

use std::io;

use super::{conclude::conclude, dispatch::dispatch};
use crate::{
    exec::{Answer, Call, Proxy, unsupported},
    upstream::{Exchange, Fault, Link, Request},
    wire::Message,
};

/// Serves one request of a client.
pub async fn answer(proxy: &Proxy, link: &mut Link, request: &Request<'_>) -> io::Result<Answer> {
    let mut call = Call::new(proxy, Exchange::new(link, request));
    match dispatch(&mut call).await {
        Err(Fault::Unusual) => Box::pin(answer_unusual(call)).await,
        outcome => conclude(&mut call, outcome).await,
    }
}

/// Has the server judge a request, and then serves it in the form that the proxy reads.
async fn answer_unusual(mut call: Call<'_>) -> io::Result<Answer> {
    call.take_pin();
    let verdict = call.exchange.dry_run().await;
    let normalise = |()| call.request().normalised(call.exchange.can()).map_err(|cause| unsupported(cause.0).into());
    let frame = match verdict.and_then(normalise) {
        Ok(frame) => frame,
        Err(fault) => return conclude(&mut call, Err(fault)).await,
    };
    let message = Message::parse(&frame)?;
    let (request, deadline) = (Request::new(&message), call.exchange.deadline);
    let mut call = Call::new(call.proxy, Exchange::new(call.exchange.link, &request));
    (call.is_judged, call.exchange.deadline) = (true, call.exchange.deadline.and(deadline));
    let outcome = dispatch(&mut call).await;
    conclude(&mut call, outcome).await
}
