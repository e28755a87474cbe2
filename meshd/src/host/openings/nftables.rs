//! Openings in nftables' own tables, such as firewalld's. They are written as JSON, so that no other
//! program's table or chain name is ever read as syntax.

use std::collections::BTreeSet;

use anyhow::Context;
use serde_json::{Value, json};

use super::{Chain, Edit, Effect, Hook, Opening, Rule, edits, iptables};
use crate::host::iptables::{Iptables, TAG};
use crate::host::program::run;
use crate::host::ruleset::TABLE;

/// kube-proxy's tables are large, and refuse only what Services ask for.
const PASSED_OVER: [&str; 2] = [TABLE, "kube-proxy"];

async fn nft(command: Value) -> anyhow::Result<Vec<Value>> {
    let text =
        run("nft", &["--json", "--terse", "-f", "-"], &json!({ "nftables": command }).to_string())
            .await?;
    let mut answer = serde_json::from_str::<Value>(&text).unwrap_or_default();
    Ok(serde_json::from_value(answer["nftables"].take()).unwrap_or_default())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn hook(chain: &Value) -> Option<Hook> {
    Hook::named(text(&chain["hook"])).filter(|_| chain["type"] == "filter")
}

pub(super) async fn keep(wanted: &[Opening]) -> anyhow::Result<()> {
    let listing = nft(json!([{ "list": { "chains": {} } }])).await?;
    let hooked = listing.iter().map(|entry| &entry["chain"]).filter(|chain| hook(chain).is_some());
    let tables: BTreeSet<_> = hooked
        .map(|chain| {
            (
                text(&chain["family"]),
                text(&chain["table"]),
                matches!(text(&chain["name"]), "INPUT" | "FORWARD" | "OUTPUT"),
            )
        })
        .collect();
    let mut outcome = Ok(());
    for (family, table, is_iptables) in tables {
        let result = match (family, table, is_iptables) {
            ("ip" | "ip6", "filter", true) => {
                iptables::keep(Iptables { is_v4: family == "ip", is_legacy: false }, wanted).await
            }
            ("ip" | "ip6", _, true) => Ok(()),
            ("ip" | "ip6" | "inet", ..) if !PASSED_OVER.contains(&table) => {
                keep_table(family, table, wanted).await
            }
            _ => Ok(()),
        };
        outcome = outcome
            .and(result.with_context(|| format!("cannot add rules to the table {family} {table}")));
    }
    outcome
}

async fn keep_table(family: &str, table: &str, wanted: &[Opening]) -> anyhow::Result<()> {
    let chains =
        read(&nft(json!([{ "list": { "table": { "family": family, "name": table } } }])).await?);
    let place = json!({ "family": family, "table": table });
    let commands: Vec<_> =
        edits(&chains, wanted).flat_map(|edit| commands(&edit, &place)).collect();
    if commands.is_empty() { Ok(()) } else { nft(commands.into()).await.map(drop) }
}

fn read(listing: &[Value]) -> Vec<Chain> {
    let chains = listing.iter().filter_map(|entry| entry.get("chain")).map(|chain| {
        let rules = listing
            .iter()
            .map(|entry| &entry["rule"])
            .filter(|rule| rule["chain"] == chain["name"]);
        Chain {
            name: text(&chain["name"]).into(),
            hook: hook(chain),
            drops_by_default: chain["policy"] == "drop",
            rules: rules
                .map(|rule| Rule { handle: rule["handle"].to_string(), effect: effect(rule) })
                .collect(),
        }
    });
    chains.collect()
}

fn effect(rule: &Value) -> Effect {
    if text(&rule["comment"]).starts_with(TAG) {
        return Effect::Ours(text(&rule["comment"]).into());
    }
    let mut statements =
        rule["expr"].as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
    match statements
        .find(|(name, _)| !matches!(name.as_str(), "counter" | "log"))
        .map(|(name, value)| (name.as_str(), value))
    {
        Some(("drop" | "reject", _)) => Effect::Refuse,
        Some(("accept" | "return", _)) => Effect::Leave,
        Some(("jump" | "goto", jump)) => Effect::Jump(text(&jump["target"]).into()),
        _ if statements.any(|(name, _)| name == "return") => Effect::MayReturn,
        _ => Effect::Other,
    }
}

fn commands(edit: &Edit<'_>, place: &Value) -> Vec<Value> {
    let at = |rule: Option<&Rule>| {
        let mut place = place.clone();
        place["chain"] = json!(edit.chain.name);
        if let Some(rule) = rule {
            place["handle"] = json!(rule.handle.parse::<u64>().ok());
        }
        place
    };
    let removals = edit.remove.iter().map(|rule| json!({ "delete": { "rule": at(Some(rule)) } }));
    let additions = edit.add.iter().map(|opening| {
        let is = |left: Value, right: Value| json!({ "match": { "op": "==", "left": left, "right": right } });
        let link = opening.link.iter().map(|(name, inward)| is(json!({ "meta": { "key": if *inward { "iifname" } else { "oifname" } } }), json!(name)));
        let field = if opening.hook == Hook::Output { "sport" } else { "dport" };
        let ports = opening.ports.iter().map(|(protocol, ports)| is(json!({ "payload": { "protocol": protocol, "field": field } }), json!({ "set": ports })));
        let mut rule = at(edit.before.map(|(_, rule)| rule));
        rule["expr"] = link.chain(ports).chain([json!({ "accept": null })]).collect();
        rule["comment"] = json!(opening.comment());
        json!({ if edit.before.is_some() { "insert" } else { "add" }: { "rule": rule } })
    });
    removals.chain(additions).collect()
}
