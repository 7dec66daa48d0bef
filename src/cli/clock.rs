//! `mongoroll accept-clock`.

use anyhow::{Result, bail};

use super::operate::Consent;
use crate::{catalog::Catalog, upstream::ClockDoubt, value::instant};

pub async fn accept(catalog: &Catalog, consent: Consent) -> Result<()> {
    let jump = match catalog.upstream.clock_doubt() {
        Some(ClockDoubt::Jumped(jump)) => jump,
        Some(doubt) => bail!("no jump is on record, but {doubt}"),
        None => bail!("no proxy has recorded a jump of the database's clock, so there is nothing to accept"),
    };
    let shown = instant(catalog.upstream.moment().shown);
    consent.ask(&format!("The database's clock shows {shown}. What has expired by then will be destroyed")).await?;
    catalog.accept_jump(jump).await?;
    println!("The proxies now go by the database's clock, which shows {shown}.");
    Ok(())
}
