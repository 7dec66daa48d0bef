//! Writing each collection's obstacles to the log, once they have lasted.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    running::Running,
    status::{Collection, Notice},
};
use crate::model::Namespace;

const PAUSE: Duration = Duration::from_secs(5);
/// An obstacle is logged when this many looks in a row have found it, and so it has stood for ten seconds.
const LOGGED_AT_LOOK: u32 = 3;

/// How many looks in a row have found each obstacle.
#[derive(Default)]
struct Standing(HashMap<(Namespace, &'static str), u32>);

impl Standing {
    /// Of the obstacles that stand now, those to log.
    fn note(&mut self, mut found: Vec<(Namespace, Notice)>) -> Vec<(Namespace, Notice)> {
        let earlier = std::mem::take(&mut self.0);
        found.retain(|(namespace, notice)| {
            let key = (namespace.clone(), notice.cause);
            let looks = earlier.get(&key).map_or(1, |looks| looks.saturating_add(1));
            self.0.insert(key, looks);
            looks == LOGGED_AT_LOOK
        });
        found
    }
}

fn obstacles(running: &Running) -> Vec<(Namespace, Notice)> {
    let (catalog, overview, mut found) = (&running.roller.catalog, running.last_overview(), Vec::new());
    let clock = catalog.clock();
    for layout in catalog.snapshot().layouts() {
        let obstacles = Collection::new(layout, &clock, running.surveyed_sizes(), &overview).obstacles;
        found.extend(obstacles.into_iter().map(|notice| (layout.namespace.clone(), notice)));
    }
    found
}

pub async fn run(running: &Arc<Running>) {
    let mut standing = Standing::default();
    loop {
        // A thousand collections would hold up the clients, so this gets a thread of its own.
        let running = running.clone();
        let found = tokio::task::spawn_blocking(move || obstacles(&running)).await.unwrap_or_default();
        for (namespace, Notice { cause, text, .. }) in standing.note(found) {
            tracing::warn!(%namespace, cause, "{text}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn obstacle_is_logged_once_when_it_has_lasted_and_again_if_it_comes_back() {
        let mut standing = Standing::default();
        let logged = [1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 1].map(|count| {
            standing.note(vec![(Namespace::new("a", "b"), Notice::new("paused", String::new())); count]).len()
        });
        assert_eq!(logged, [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]);
    }
}
