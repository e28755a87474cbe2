//! Rules in the `nat` table that kube-proxy uses: it must leave the VIP to the daemon, and pods need
//! a way out of the cluster.

use std::path::Path;

use ipnetwork::IpNetwork;

use crate::files;
use crate::host::iptables::{Iptables, TAG};
use crate::host::nft;
use crate::model::pod_links;
use crate::plan::Plan;

/// It exists while there may be such rules, so that other nodes never list these tables.
const RECORD: &str = "nat-rules";
/// meshd's rules must be the first in these. In POSTROUTING, kube-proxy's come first.
const LED: [&str; 2] = ["PREROUTING", "OUTPUT"];

/// Makes the plan's rules meshd's only ones. An empty plan has none.
pub(crate) async fn keep(plan: &Plan, run_dir: &Path) -> anyhow::Result<()> {
    let record = run_dir.join(RECORD);
    if !plan.blocks.is_empty() {
        files::replace(&record, &[], 0o644)?;
    } else if !record.exists() {
        return Ok(());
    }
    let mut outcome = Ok(());
    let modern = [true, false].map(|is_v4| Iptables { is_v4, is_legacy: false });
    let modern = modern.into_iter().filter(|_| nft::generation().is_ok());
    for iptables in Iptables::legacy(|table| table == "nat").into_iter().chain(modern) {
        let result = async {
            let saved = iptables.save(&["-t", "nat"]).await?;
            iptables.change("nat", &commands(&saved, &wanted(plan, iptables.is_v4))).await
        };
        outcome = outcome.and(result.await);
    }
    outcome.and_then(|()| if plan.blocks.is_empty() { files::remove(&record) } else { Ok(()) })
}

/// Each as `iptables-save` prints it after `-A`, and in its order.
fn wanted(plan: &Plan, is_v4: bool) -> Vec<String> {
    let rule = |matches: String, why: &str, target: &str| {
        format!("{matches} -m comment --comment \"{TAG}{why}\" -j {target}")
    };
    let vips = plan.vips.iter().map(|vip| IpNetwork::from(vip.address.ip()));
    let mut rules = Vec::new();
    for vip in vips.filter(|vip| vip.is_ipv4() == is_v4) {
        rules.extend(LED.map(|chain| rule(format!("{chain} -d {vip}"), "the VIP", "ACCEPT")));
    }
    for block in plan.blocks.iter().filter(|block| block.cidr().is_ipv4() == is_v4) {
        let links = pod_links().map(|link| format!(" -o {}", link.replace('*', "+")));
        let ranges = plan.no_masquerade.iter().filter(|range| range.is_ipv4() == is_v4);
        // iptables prints no match for a range that holds everything.
        let ranges = ranges
            .map(|range| if range.prefix() == 0 { String::new() } else { format!(" -d {range}") });
        let pods = format!("POSTROUTING -s {block}");
        rules.extend(links.chain(ranges).map(|to| rule(format!("{pods}{to}"), "pods", "RETURN")));
        rules.push(rule(pods, "pods", "MASQUERADE"));
    }
    rules
}

fn commands(saved: &str, wanted: &[String]) -> String {
    // Only kube-proxy's own table is known to have the modules that these rules need.
    let wanted = if saved.contains("-j KUBE-POSTROUTING") { wanted } else { &[] };
    let rules = || saved.lines().filter_map(|line| line.strip_prefix("-A "));
    let is_ours = |rule: &&str| rule.contains(&format!("--comment \"{TAG}"));
    let is_led = |rule: &str| LED.iter().any(|chain| rule.starts_with(chain));
    let leads = |rule: &String| {
        let chain = rule.split(' ').next();
        rules().find(|first| first.split(' ').next() == chain) == Some(rule)
    };
    if rules().filter(is_ours).eq(wanted) && wanted.iter().filter(|rule| is_led(rule)).all(leads) {
        return String::new();
    }
    let additions =
        wanted.iter().map(|rule| format!("-{} {rule}\n", if is_led(rule) { 'I' } else { 'A' }));
    rules().filter(is_ours).map(|rule| format!("-D {rule}\n")).chain(additions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vips_rule_stays_ahead_of_kube_proxy_and_goes_with_it() {
        let ours = r#"OUTPUT -d 10.96.0.1/32 -m comment --comment "meshd: the VIP" -j ACCEPT"#;
        let proxy = "-A OUTPUT -j KUBE-SERVICES\n-A POSTROUTING -j KUBE-POSTROUTING";
        for (saved, expected) in [
            (String::new(), String::new()),
            (proxy.into(), format!("-I {ours}\n")),
            (format!("-A {ours}\n{proxy}"), String::new()),
            (format!("{proxy}\n-A {ours}"), format!("-D {ours}\n-I {ours}\n")),
            (format!("-A {ours}"), format!("-D {ours}\n")),
        ] {
            assert_eq!(commands(&saved, &[ours.into()]), expected, "{saved}");
        }
    }
}
