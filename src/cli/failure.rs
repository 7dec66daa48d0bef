//! Errors in an operator's words. The driver's own text is a dump of its internal state.

use mongodb::error::{Error, ErrorKind, WriteFailure};

/// `error` and its causes, on one line.
pub fn describe(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref().or(cause.downcast_ref::<Error>().map(|error| &*error.kind)) {
            Some(kind) => {
                causes.push(of_driver(kind));
                break;
            }
            None => causes.push(without_command(&cause.to_string()).to_owned()),
        }
    }
    causes.join(": ")
}

/// A refusal for lack of rights ends by quoting the command.
fn without_command(message: &str) -> &str {
    message.split(" to execute command").next().unwrap_or(message)
}

fn of_driver(kind: &ErrorKind) -> String {
    match kind {
        ErrorKind::Command(refusal) => without_command(&refusal.message).to_owned(),
        ErrorKind::Write(WriteFailure::WriteError(error)) => error.message.clone(),
        ErrorKind::Write(WriteFailure::WriteConcernError(error)) => error.message.clone(),
        ErrorKind::InvalidArgument { message, .. } => message.clone(),
        ErrorKind::ServerSelection { message, .. } => no_server(message),
        _ => without_dump(&kind.to_string()),
    }
}

/// The driver's text for an error that it has wrapped in another, without the fields that follow it.
fn without_dump(text: &str) -> String {
    text.split(", labels:").next().unwrap_or(text).replace("Kind: ", "").replace("I/O error: ", "")
}

/// What is wrong with each server in the driver's description of the deployment.
fn no_server(description: &str) -> String {
    let state = |server: &str| {
        let address = server.split(',').next().unwrap_or_default();
        match server.split_once(", Error: ") {
            Some((_, error)) => format!("{address}: {}", without_dump(error)),
            None if server.contains("Type: Unknown") => format!("{address} does not answer"),
            None => format!("{address} is not a primary"),
        }
    };
    let mut servers: Vec<_> = description.split("{ Address: ").skip(1).map(state).collect();
    servers.sort();
    if servers.is_empty() {
        "no server in the connection string belongs to the replica set that it names".into()
    } else {
        servers.join("; ")
    }
}
