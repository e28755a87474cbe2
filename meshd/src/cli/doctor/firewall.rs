//! Looks for rules in other programs' firewalls that explicitly drop meshd's port or links. The
//! daemon adds accept rules to chains that drop by default, but never overrides such a rule.

use std::collections::BTreeSet;

use meshd_core::model::{INTERFACE, LINK_PREFIX};

use super::machine::Machine;
use super::report::Report;
use crate::dataplane;
use crate::netfilter::nftables::{TableId, Verdict, summary};

pub(super) fn check(node: &Machine<'_>, report: &mut Report) {
    let port = node.port();
    let tables: BTreeSet<_> = node
        .nftables_chains
        .iter()
        .map(|chain| &chain.table)
        .collect();
    for table in tables
        .into_iter()
        .filter(|table| **table != dataplane::table_id())
    {
        check_table(table, port, report);
    }
    for (command, rules) in &node.legacy_rules {
        for line in rules.lines().filter(|line| drops_our_traffic(line, port)) {
            report_rule(report, line, command);
        }
    }
}

fn check_table(table: &TableId, port: u16, report: &mut Report) {
    let rules = summary::rules(table).unwrap_or_else(|error| {
        report.skip(format!("the rules of the table {table}: {error}"));
        Vec::new()
    });
    for rule in rules
        .iter()
        .filter(|rule| rule.verdict == Some(Verdict::Drop))
    {
        let link = rule.links.iter().find(|link| is_our_link(link));
        let named = link.map(|link| format!("the link {link}"));
        let named = named.or_else(|| rule.names_port(table, port).then(|| format!("port {port}")));
        if let Some(named) = named {
            let place = format!("{table} {}", rule.chain);
            let what = format!(
                "the one for {named}, with handle {} in {place}",
                rule.handle
            );
            report_rule(report, &what, &format!("nft -a list chain {place}"));
        }
    }
}

fn is_our_link(name: &str) -> bool {
    name == INTERFACE || name.starts_with(LINK_PREFIX)
}

/// Says whether a line of `iptables-save` output drops traffic for meshd's port or links.
fn drops_our_traffic(line: &str, port: u16) -> bool {
    let words: Vec<_> = line.split(' ').collect();
    let is_ours = |value: &str| value.parse() == Ok(port) || is_our_link(value);
    let mut matches = words
        .array_windows()
        .filter(|[before, _, _]| *before != "!");
    words.iter().any(|word| matches!(*word, "DROP" | "REJECT"))
        && matches.any(|[_, _, values]| values.split([',', '"']).any(is_ours))
}

fn report_rule(report: &mut Report, rule: &str, command: &str) {
    report.problem(
        "FirewallRuleInTheWay",
        format!("A firewall rule on this node drops meshd's traffic: {rule}"),
        format!("Find it with `{command}`, and remove it from the program that made it."),
    );
}

#[cfg(test)]
mod tests {
    use super::drops_our_traffic;

    #[test]
    fn a_rule_that_spares_meshd_is_not_in_its_way() {
        for (matches, is_in_the_way) in [
            ("-i mesh0", true),
            ("! -i eth0 -p udp -m multiport --dports 53,51830", true),
            ("! -i mesh0 -p tcp --dport 10250", false),
            ("-p udp ! --dport 51830", false),
        ] {
            let line = format!("-A INPUT {matches} -j DROP");
            assert_eq!(drops_our_traffic(&line, 51830), is_in_the_way, "{line}");
        }
    }
}
