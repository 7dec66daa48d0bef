//! The errors of a store.

/// The store is out of reach, refuses, or gives back something else than it was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

/// Of an S3 error's body only the code is kept: the rest can repeat the request, session token included.
pub fn store_error(error: impl std::error::Error) -> anyhow::Error {
    let text = error.to_string();
    let Some(body) = text.find("<?xml").or(text.find("<Error")) else {
        let root =
            std::iter::successors(error.source(), |driver_error| driver_error.source()).last().map(ToString::to_string);
        let root = root.filter(|root| !text.contains(root)).map(|root| format!(": {root}"));
        return StoreError(text + &root.unwrap_or_default()).into();
    };
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).unwrap_or_default().0;
    StoreError([&text[..body], code].concat()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_keeps_the_code_and_not_the_echoed_request() {
        let reply = "403: <?xml?><Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:hunter2</Error>";
        assert_eq!(store_error(std::io::Error::other(reply)).to_string(), "403: SignatureDoesNotMatch");
    }
}
