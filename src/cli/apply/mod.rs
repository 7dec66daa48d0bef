//! `mongoroll check` and `mongoroll apply`.

mod preflight;
mod review;
mod times;

use std::time::Duration;

use anyhow::{Result, ensure};

use self::review::Finding;
use super::{
    connect::{once_leased, prove_if_possible},
    operate::{Consent, fate},
    output::{counted, tame},
    serve::listener_faults,
};
use crate::{
    config::Config,
    model::Format,
    plan::rules::{Action, Proposal},
    roller::{Roller, rules},
};

/// What the config would change, and what looks wrong with it.
struct Report {
    proposals: Vec<Proposal>,
    findings: Vec<Finding>,
}

fn is_refused(proposal: &Proposal) -> bool {
    matches!(proposal.action, Action::Refuse(_))
}

/// What follows from a proposal that its own line does not say.
fn consequences(proposal: &Proposal) -> Vec<String> {
    let Proposal { rule, from, action, .. } = proposal;
    let mut lines = Vec::new();
    if *action == Action::Adopt {
        lines.push("Nothing is copied: the documents that it has now become its first period.".into());
    }
    if !rule.keeps_forever() {
        let local = if rule.time_format.slack().1 > 0 { ", plus 36h for a time without an offset" } else { "" };
        lines.push(format!("Expired documents are hidden at once, and leave the disk within {}{local}.", rule.period));
        lines.push("Those that share a period with much newer ones stay until most of that period has expired.".into());
    }
    match (from.as_ref().and_then(|from| from.archive.as_ref()), &rule.archive) {
        (Some(_), None) => lines.push("Expired documents will no longer be archived.".into()),
        (Some(old), Some(new)) if !new.keeps_all_of(old) => {
            lines.push(format!("Archives older than {} will be deleted from {}.", new.retention, new.url));
        }
        _ => {}
    }
    lines
}

impl Report {
    /// Fails if the proxy's user lacks a right.
    async fn of(roller: &Roller) -> Result<Self> {
        preflight::check_rights(roller).await?;
        let proposals = rules::proposals(roller, true).await?;
        Ok(Report { findings: review::findings(roller, &proposals).await?, proposals })
    }

    fn warnings(&self) -> usize {
        self.findings.iter().filter(|finding| matches!(finding, Finding::Warning(_))).count()
    }

    /// `last_line` may add a line to each proposal.
    fn print(&self, last_line: impl Fn(&Proposal) -> Option<&'static str>) {
        for proposal in &self.proposals {
            println!("{}", tame(&proposal.to_string()));
            if !is_refused(proposal) {
                let lines = consequences(proposal).into_iter().chain(last_line(proposal).map(String::from));
                lines.for_each(|line| println!("  {}", tame(&line)));
            }
        }
        self.findings.iter().for_each(|finding| println!("{finding}"));
        match self.warnings() {
            _ if !self.proposals.is_empty() => {}
            0 => println!("The catalog matches the config, so there is nothing to change."),
            _ => println!("As it stands, the config changes nothing."),
        }
    }

    fn ensure_usable(&self) -> Result<()> {
        let refused = self.proposals.iter().filter(|proposal| is_refused(proposal));
        let names: Vec<_> = refused.map(|proposal| proposal.namespace.as_str()).collect();
        ensure!(names.is_empty(), "the rule cannot be used for {}; the cause is above", names.join(", "));
        Ok(())
    }
}

pub async fn check(roller: &Roller, config: &Config, is_strict: bool) -> Result<()> {
    prove_if_possible(&roller.catalog).await?;
    let mut report = Report::of(roller).await?;
    let faults = listener_faults(config, &roller.catalog.upstream).await;
    let warning = |fault| Finding::Warning(format!("`mongoroll serve` would not start here: {fault:#}"));
    report.findings.extend(faults.iter().map(warning));
    report.print(|proposal| match proposal.needs_apply() {
        true => Some("This needs `mongoroll apply`."),
        false => Some("A proxy does this by itself when it loads the config."),
    });
    preflight::show_clients(&roller.catalog.upstream).await;
    report.ensure_usable()?;
    let warnings = report.warnings();
    ensure!(!is_strict || warnings == 0, "the config has {}, and --strict allows none", counted(warnings, "warning"));
    Ok(())
}

pub async fn apply(roller: &Roller, yes: bool) -> Result<()> {
    roller.catalog.upstream.ensure_trusted_clock()?;
    let report = Report::of(roller).await?;
    report.print(|_| None);
    preflight::show_clients(&roller.catalog.upstream).await;
    let risky: Vec<_> = report.proposals.iter().filter(|proposal| proposal.risks_data()).collect();
    if !risky.is_empty() {
        let fate = fate(risky.iter().map(|proposal| &proposal.rule));
        Consent { yes }.ask(&format!("Documents that expire under the new rules will be {fate}")).await?;
    }
    let work = async {
        for proposal in report.proposals.iter().filter(|proposal| !is_refused(proposal)) {
            rules::apply(roller, proposal).await?;
            let outcome = match proposal.action {
                Action::Start => "will roll from its first write through a proxy that has this config",
                Action::Adopt => "is adopted, and rolls from now on",
                Action::Recover => "is in the catalog again; run `mongoroll repair` to let its expiry go on",
                _ => "has its new rule",
            };
            println!("{} {outcome}.", tame(proposal.namespace.as_str()));
        }
        Ok(())
    };
    once_leased(&roller.catalog, work).await?;
    report.ensure_usable()
}

pub async fn upgrade(Roller { catalog, .. }: &Roller) -> Result<()> {
    catalog.begin_upgrade().await?;
    if !catalog.complete_upgrade().await? {
        println!("Waiting for the lease of an older proxy to end.");
        while !catalog.complete_upgrade().await? {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
    println!("The catalog has {}. Older proxies can no longer use it.", Format::NEWEST);
    Ok(())
}
