//! A deadline that the server enforces on an update, so that one which was held up on its way does not run.
//!
//! Once a proxy's lease has ended, the others may close the open period without it. An update that arrived after that
//! could give a document there a unique key that the new open period holds too. The deadline is a `let` variable that
//! fails to evaluate, since an upsert's filter takes no `$expr`.

use crate::{
    array, doc,
    value::{Date, Doc, DocBuf, Millis},
};

/// The server quotes this in its error, as the text that it could not convert.
const SIGN: &str = "this write arrived after the lease of its mongoroll proxy";
const CONVERSION_FAILURE: i64 = 241;

/// `command`, made to fail before it writes anything if it starts at or after `deadline`.
pub fn with_deadline(command: Doc, deadline: Millis) -> DocBuf {
    let is_in_time = doc! { "$lt": array!["$$NOW", Date(deadline)] };
    let check = doc! { "$toInt": doc! { "$cond": array![is_in_time, 0, SIGN] } };
    command.set("let", command.doc("let").unwrap_or(Doc::EMPTY).set("mongorollDeadline", check))
}

pub fn missed_deadline(error: Doc) -> bool {
    error.int("code") == Some(CONVERSION_FAILURE) && error.str("errmsg").is_some_and(|message| message.contains(SIGN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadline_joins_the_clients_variables_and_is_told_from_the_clients_errors() {
        let command = with_deadline(doc! { "update": "p0", "let": doc! { "own": 1 } }.as_doc(), 5);
        let variables = command.as_doc().doc("let").unwrap();
        assert!(variables.int("own") == Some(1) && variables.has("mongorollDeadline"));
        let failed = |text| doc! { "code": 241, "errmsg": format!("Failed to parse number '{text}' in $convert") };
        assert!(missed_deadline(failed(SIGN).as_doc()) && !missed_deadline(failed("abc").as_doc()));
    }
}
