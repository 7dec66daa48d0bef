//! The harness on a server that runs already, such as another engine. The oracle is a plain collection there.
//!
//! `TEST_UPSTREAM=mongodb://user:password@host/ cargo test --test integration external -- --ignored`

use super::agrees_with_the_oracle;
use super::profile::{Profile, Time};
use crate::fixture::Server;

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn without_constraints() {
    agrees_with_the_oracle(Profile::on(Server::External)).await;
}

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn adopted_with_unique_indexes() {
    agrees_with_the_oracle(Profile { adopted: true, constrained: true, ..Profile::on(Server::External) }).await;
}

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn rolling_with_the_clock() {
    agrees_with_the_oracle(Profile { time: Time::Seconds, ..Profile::on(Server::External) }).await;
}

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn with_the_time_in_the_id() {
    agrees_with_the_oracle(Profile { time: Time::ObjectIds, ..Profile::on(Server::External) }).await;
}

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn placed_by_time() {
    agrees_with_the_oracle(Profile { placed_by_time: true, ..Profile::on(Server::External) }).await;
}
