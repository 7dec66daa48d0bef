//! How far the changes have been stored.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    archive::{
        archiver::Archiver,
        task::{Task, TaskLock},
    },
    value::{DocBuf, Millis},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    pub url: String,
    /// The time at which the generation began, which is also its name.
    pub generation: Millis,
    /// The `$changeStream` option that goes on from here.
    pub start: DocBuf,
    /// Every change before this time is stored.
    pub reached: Millis,
}

pub async fn stored_position(archiver: &Archiver, url: &str) -> Result<Option<Position>> {
    Ok(TaskLock::<Position>::peek(archiver, Task::Changes).await?.filter(|position| position.url == url))
}
