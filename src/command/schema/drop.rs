//! `drop` and `dropDatabase`.

use bson::oid::ObjectId;

use crate::{
    catalog::Level,
    doc,
    exec::{Answer, Call, Result},
    model::{Layout, Namespace},
    wire::Code,
};

/// `dropDatabase` was given another value than 1, as mongod and as mongos say it.
const NOT_ONE: [i64; 2] = [5_255_100, Code::BadValue as i64];

/// Whether a drop must change the layout. A proxy that owns it may be about to make the base.
fn is_affected(layout: &Layout) -> bool {
    layout.exists() || layout.owner.is_some()
}

pub async fn collection(call: &mut Call<'_>) -> Result<Answer> {
    let (namespace, pin) = (call.namespace(), call.take_pin());
    let layout = pin.as_ref().and_then(|pin| pin.snapshot.layout(&namespace).cloned());
    let Some(layout) = layout.filter(|layout| is_affected(layout) && !call.request().in_transaction()) else {
        return Ok(Answer::Relay(pin));
    };
    drop(pin);
    let absent = format!("{}{}", namespace.collection(), ObjectId::new());
    call.authorise(doc! { "drop": absent }, &[Code::NamespaceNotFound as i64]).await?;
    drop_all(call, vec![&namespace], !layout.template.can_roll()).await
}

pub async fn database(call: &mut Call<'_>) -> Result<Answer> {
    let db = call.request().db;
    call.proxy.roller.rules.reconsider(|namespace| namespace.db() == db);
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let affected: Vec<_> = snapshot.in_db(db).filter(|layout| is_affected(layout)).map(|it| &it.namespace).collect();
    let has_views = snapshot.in_db(db).any(|layout| !layout.views.is_empty());
    if (affected.is_empty() && !has_views) || call.request().in_transaction() {
        return Ok(Answer::Relay(None));
    }
    let harmless = match call.exchange.can().has_exact_errors() {
        true => doc! { "dropDatabase": 2 },
        false => doc! { "drop": ObjectId::new().to_hex() },
    };
    call.authorise(harmless, &NOT_ONE).await?;
    drop_all(call, affected, has_views).await
}

async fn drop_all(call: &mut Call<'_>, namespaces: Vec<&Namespace>, drops_views: bool) -> Result<Answer> {
    let answer = super::forward(call, namespaces, None).await?;
    if drops_views {
        super::record_views(call).await?;
    }
    Ok(answer)
}
