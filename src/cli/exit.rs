//! Exit codes, from `sysexits.h`, by which a supervisor can tell whether trying again may help.

use std::process::ExitCode;

use mongodb::error::ErrorKind;
use strum::{Display, EnumIter, IntoEnumIterator};

use super::failure::describe;
use crate::{
    catalog::NewerFormat,
    upstream::{Unsupported, refusal_of},
    wire::Code,
};

/// Marks an error that only a change to the config can cure.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadConfig(pub anyhow::Error);

/// Says which right a user lacks, and how to give it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LackingRights(pub String);

#[derive(Clone, Copy, Display, EnumIter)]
enum Exit {
    #[strum(to_string = "Any other failure")]
    Failed = 1,
    /// `clap` exits with this itself.
    #[strum(to_string = "The command line is wrong")]
    Usage = 2,
    #[strum(to_string = "The database cannot be reached")]
    Unreachable = 69,
    #[strum(to_string = "The database or its catalog is not one that this version supports")]
    Unsupported = 76,
    #[strum(to_string = "The database refuses the login, or the user lacks a right")]
    Denied = 77,
    #[strum(to_string = "The config cannot be used")]
    BadConfig = 78,
}

pub fn help() -> String {
    format!("Exit codes:{}", String::from_iter(Exit::iter().map(|exit| format!("\n  {:<3} {exit}", exit as u8))))
}

pub fn code_of(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(kind_of(error) as u8)
}

/// Whether the database has refused the login, or a command for lack of a right.
pub fn is_denied(error: &anyhow::Error) -> bool {
    matches!(kind_of(error), Exit::Denied)
}

/// What went wrong, and for a failure of the connection, what to try.
pub fn message_of(error: &anyhow::Error) -> String {
    let cause = describe(error);
    let advice = match kind_of(error) {
        Exit::Unreachable => "Check that the database is running, and that the connection string is right.",
        Exit::Denied if error.is::<LackingRights>() => return cause,
        Exit::Denied if cause.contains("requires authentication") => {
            "Put a user and password in the connection string, as in mongodb://USER:PASSWORD@HOST."
        }
        Exit::Denied if cause.contains("not authorized") => {
            "Give the user in the connection string the roles that docs/security.md lists."
        }
        Exit::Denied => "Check the user, the password and `authSource` in the connection string.",
        _ => return cause,
    };
    format!("{}. {advice}", cause.trim_end_matches('.'))
}

fn kind_of(error: &anyhow::Error) -> Exit {
    let inner = error.downcast_ref::<BadConfig>().map_or(error, |bad| &bad.0);
    let driver = inner.downcast_ref().or(inner.downcast_ref::<mongodb::error::Error>().map(|error| &*error.kind));
    match driver {
        // A name that does not resolve now may do so later.
        Some(ErrorKind::DnsResolve { .. }) => Exit::Unreachable,
        _ if error.is::<BadConfig>() => Exit::BadConfig,
        Some(ErrorKind::ServerSelection { .. } | ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. }) => {
            Exit::Unreachable
        }
        _ if error.is::<LackingRights>() => Exit::Denied,
        Some(ErrorKind::Authentication { .. }) => Exit::Denied,
        Some(ErrorKind::Command(refusal)) if refusal.code == Code::Unauthorized as i32 => Exit::Denied,
        _ if refusal_of(error).is_some_and(|refusal| Code::Unauthorized.is_in(refusal)) => Exit::Denied,
        _ if error.is::<Unsupported>() || error.is::<NewerFormat>() => Exit::Unsupported,
        _ => Exit::Failed,
    }
}
