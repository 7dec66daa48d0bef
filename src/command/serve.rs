//! From a request to its answer, by way of a dry run if the request is unusual.

use std::io;

use super::dispatch::dispatch;
use crate::{
    doc,
    exec::{Answer, Call, Proxy, Result, transaction, unsupported},
    upstream::{Exchange, Fault, Kind, Link, Request, shortened_concern},
    wire::{Code, Message, Refusal, was_not_run},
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

/// Makes the client's answer of a command's outcome.
async fn conclude(call: &mut Call<'_>, outcome: Result<Answer>) -> io::Result<Answer> {
    let request = call.request();
    let body = match outcome {
        Ok(Answer::Body(body)) if call.exchange.replies.has_effect && was_not_run(body.as_doc()) => {
            Box::pin(call.fail(Refusal(body))).await?
        }
        // The server tells such a write nothing, even if it waits for the reply.
        Ok(Answer::Body(_))
            if matches!(request.kind, Kind::Insert | Kind::Update | Kind::Delete)
                && request.is_unacknowledged(call.exchange.can()) =>
        {
            doc! { "n": 0, "nModified": (request.kind == Kind::Update).then_some(0) }
        }
        Ok(Answer::Body(body)) => body,
        Ok(Answer::Relay(_pin)) if request.start_transaction.is_some() => {
            Box::pin(call.exchange.forward()).await?.body().to_buf()
        }
        Ok(relay) => return Ok(relay),
        Err(Fault::Refused(refusal)) => Box::pin(call.fail(refusal)).await?,
        Err(Fault::Io(error)) => return Err(error),
        Err(Fault::Unusual) => return Err(io::Error::other("a request was to be judged twice")),
    };
    let mut body = call.exchange.replies.finish(body);
    call.note_lookups(body.as_doc());
    if call.exchange.replies.has_concern_error() && shortened_concern(request, call.exchange.can()).is_some() {
        body = Box::pin(call.finish_concern(body)).await?;
    }
    if call.exchange.abort_was_refused {
        transaction::doom(call);
    } else if request.in_transaction()
        && !body.as_doc().flag("ok")
        && (request.start_transaction.is_some() || Code::Unauthorized.is_in(body.as_doc()))
    {
        transaction::refused(call);
    }
    Ok(Answer::Body(body))
}
