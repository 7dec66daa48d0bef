//! From a command's outcome to the client's answer.

use std::io;

use crate::{
    doc,
    exec::{Answer, Call, Result, transaction},
    upstream::{Fault, Kind, shortened_concern},
    wire::{Code, Refusal, was_not_run},
};

/// Makes the client's answer of a command's outcome.
pub async fn conclude(call: &mut Call<'_>, outcome: Result<Answer>) -> io::Result<Answer> {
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
