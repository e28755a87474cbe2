//! Other programs' firewalls on the node.

use meshd_cni::block::LINK_PREFIX;

use super::{Patient, Report};
use crate::host::{Iptables, run};
use crate::model::INTERFACE;

/// Every rule of every firewall on the node, each with the command that shows it.
pub(super) async fn rulesets() -> Vec<(String, String)> {
    let nft = run("nft", &["--terse", "list", "ruleset"], "").await.unwrap_or_default();
    let mut found = vec![("nft list ruleset".into(), nft)];
    for iptables in Iptables::legacy(|_| true) {
        found.push((format!("{iptables}-save"), iptables.save(&[]).await.unwrap_or_default()));
    }
    found
}

/// The daemon opens chains that refuse by default. It leaves alone a rule that names its traffic.
pub(super) fn check(node: &Patient<'_>, report: &mut Report) {
    if !node.has_nft {
        report.skip("nftables rules: nft does not run on this host");
    }
    let port = node.port().to_string();
    for (command, rules) in &node.rulesets {
        let mut is_ours = false;
        for line in rules.lines().map(str::trim) {
            is_ours = if line.starts_with("table ") {
                line.starts_with("table inet meshd ")
            } else {
                is_ours
            };
            let words: Vec<_> = line.split([' ', ',', '"']).collect();
            let refuses = words.iter().any(|word| {
                word.eq_ignore_ascii_case("drop") || word.eq_ignore_ascii_case("reject")
            });
            let names_port = words
                .iter()
                .zip(&words[1..])
                .any(|(before, word)| *word == port && !matches!(*before, "packets" | "bytes"));
            if !is_ours
                && refuses
                && (names_port
                    || words.iter().any(|word| *word == INTERFACE || word.starts_with(LINK_PREFIX)))
            {
                report.problem(
                    "FirewallRuleInTheWay",
                    format!("A firewall rule on this node refuses meshd's traffic: {line}"),
                    format!(
                        "Find it with `{command}`, and remove it from the program that made it."
                    ),
                );
            }
        }
    }
}
