//! The page's lists of rules and of proxies. Pure.

use maud::{Markup, html};

use crate::{
    admin::status::Proxy,
    model::{LoadedRule, ProxyId},
    value::Millis,
};

pub fn rules(rules: &[LoadedRule]) -> Markup {
    html! {
        section #rules {
            h2 { "Rules " span.quiet { (rules.len()) } }
            @if rules.is_empty() { p.quiet { "The config has no rule, so no further collection starts to roll." } }
            ul {
                @for rule in rules {
                    li {
                        div.line {
                            strong { (rule.namespace) }
                            span.quiet {
                                @match rule.collections {
                                    0 => "nothing rolls under it yet",
                                    1 => "1 collection",
                                    count => { (count) " collections" },
                                }
                            }
                        }
                        p.quiet { "keeps " (rule.keeps) }
                    }
                }
            }
        }
    }
}

pub fn proxies(proxies: &[Proxy], own: ProxyId, now: Millis) -> Markup {
    html! {
        section #proxies {
            h2 { "Proxies " span.quiet { (proxies.len()) } }
            ul {
                @for proxy in proxies {
                    li title=(proxy.id.to_hex()) {
                        div.line {
                            span { strong { (proxy.name()) } @if proxy.id == own { " " span.tag { "this one" } } }
                            @if let Some(version) = &proxy.version { span.quiet { "version " (version) } }
                        }
                        @if let Some(address) = &proxy.connection_string { p { code { (address) } } }
                        p.quiet {
                            "started " (proxy.started.relative_to(now))
                            @if let Some(renewed) = proxy.renewed { ", lease renewed " (renewed.relative_to(now)) }
                        }
                    }
                }
            }
        }
    }
}
