//! meshd's rules in the tables of nftables, such as firewalld's, and in those of iptables-nft.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::Context;
use meshd_core::foreign_firewall::{
    AcceptRule, COMMENT_PREFIX, Chain, Hook, LinkMatch, RuleEffect, edits,
};
use meshd_core::model::INTERFACE;
use meshd_core::problem::Problem;

use crate::netfilter::nftables::listing::{self, ListedChain};
use crate::netfilter::nftables::summary::{self, RuleSummary};
use crate::netfilter::nftables::{
    self, Batch, ChainType, Connection, Field, Rule, TableId, Verdict,
};

/// meshd's own table needs no such rules. kube-proxy's is large, and drops only what Services ask
/// for.
const PASSED_OVER: [&str; 2] = ["meshd", "kube-proxy"];
const NFT_TABLE_F_OWNER: u32 = 2;
const IPTABLES_CHAINS: [&str; 3] = ["INPUT", "FORWARD", "OUTPUT"];

/// Blocks while the kernel works. Returns what a locked firewalld lacks, if anything.
pub(super) fn reconcile(
    wanted: &[AcceptRule],
    has_stood_in: bool,
) -> anyhow::Result<Option<Problem>> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for chain in listing::chains().context("cannot list nftables' chains")? {
        tables.entry(chain.table.clone()).or_default().push(chain);
    }
    let mut outcome = Ok(());
    let mut problem = None;
    for (table, chains) in tables {
        let mut hooked = chains
            .iter()
            .filter(|chain| hook_of(chain).is_some())
            .peekable();
        if table.ip_family().is_none()
            || PASSED_OVER.contains(&&*table.name)
            || hooked.peek().is_none()
        {
            continue;
        }
        // iptables' other tables, such as `mangle`, have only chains with its names.
        let has_its_name = |chain: &ListedChain| IPTABLES_CHAINS.contains(&&*chain.name);
        let is_iptables = table.ip_family() != Some("inet") && hooked.clone().any(has_its_name);
        if is_iptables && table.name != "filter" && hooked.all(has_its_name) {
            continue;
        }
        let kept = if is_locked_firewalld(&table) {
            firewalld_problem(&table, wanted, has_stood_in).map(|found| problem = found)
        } else {
            reconcile_table(
                &table,
                &chains,
                is_iptables && table.name == "filter",
                wanted,
            )
        };
        outcome =
            outcome.and(kept.with_context(|| format!("cannot add rules to the table {table}")));
    }
    outcome.map(|()| problem)
}

fn is_locked_firewalld(table: &TableId) -> bool {
    let is_owned = |flags: Option<u32>| flags.is_some_and(|flags| flags & NFT_TABLE_F_OWNER != 0);
    table.name == "firewalld" && listing::table_flags(table).is_ok_and(is_owned)
}

/// Installing meshd has asked firewalld for rules of its own, so this looks for those.
fn firewalld_problem(
    table: &TableId,
    wanted: &[AcceptRule],
    has_stood_in: bool,
) -> io::Result<Option<Problem>> {
    let rules = summary::rules(table)?;
    let mut links = rules.iter().flat_map(|rule| &rule.links);
    if !links.any(|link| link == INTERFACE) {
        return Ok(Some(Problem::FirewalldClosed(Vec::new())));
    }
    let has_own_zone = rules.iter().any(|rule| rule.chain.ends_with("_meshd"));
    // Someone else has chosen the zone of `mesh0`, and what is open there.
    if !has_own_zone && !has_stood_in {
        return Ok(None);
    }
    let mut ports: BTreeSet<_> = wanted.iter().filter_map(|rule| rule.port).collect();
    ports.retain(|(protocol, port)| {
        let mut naming = rules.iter().filter(|rule| rule.ports.contains(port));
        !naming.any(|rule| {
            rule.protocol
                .is_none_or(|number| number == protocol.number())
        })
    });
    if !ports.is_empty() {
        return Ok(Some(Problem::FirewalldClosed(Vec::from_iter(ports))));
    }
    Ok((!has_own_zone).then_some(Problem::FirewalldNotReloaded))
}

fn hook_of(chain: &ListedChain) -> Option<Hook> {
    match chain
        .base
        .filter(|base| base.kind == ChainType::Filter)?
        .hook
    {
        nftables::Hook::Input => Some(Hook::Input),
        nftables::Hook::Forward => Some(Hook::Forward),
        nftables::Hook::Output => Some(Hook::Output),
        nftables::Hook::Prerouting | nftables::Hook::Postrouting => None,
    }
}

fn reconcile_table(
    table: &TableId,
    listed: &[ListedChain],
    is_iptables: bool,
    wanted: &[AcceptRule],
) -> io::Result<()> {
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for rule in summary::rules(table)? {
        rules
            .entry(rule.chain.clone())
            .or_default()
            .push((rule.handle, effect(rule)));
    }
    let chains = listed.iter().map(|chain| Chain {
        name: chain.name.clone(),
        hook: hook_of(chain),
        drops_by_default: chain.drops_by_default,
        rules: rules.remove(&chain.name).unwrap_or_default(),
    });
    let mut batch = Batch::new(table);
    for edit in edits(&chains.collect::<Vec<_>>(), wanted) {
        edit.remove
            .iter()
            .for_each(|handle| batch.delete_rule(edit.chain, **handle));
        let before = edit.before.map(|(handle, _)| *handle);
        edit.add
            .iter()
            .for_each(|rule| batch.add_rule(edit.chain, &build(rule, is_iptables), before));
    }
    if batch.is_empty() {
        Ok(())
    } else {
        Connection::open()?.commit(batch)
    }
}

fn effect(rule: RuleSummary) -> RuleEffect {
    if let Some(comment) = rule
        .comment
        .filter(|comment| comment.starts_with(COMMENT_PREFIX))
    {
        return RuleEffect::Ours(comment);
    }
    match (rule.is_conditional, rule.verdict) {
        (false, Some(Verdict::Drop)) => RuleEffect::Drop,
        (false, Some(Verdict::Accept | Verdict::Return)) => RuleEffect::Leave,
        (false, Some(Verdict::Jump(chain) | Verdict::Goto(chain))) => RuleEffect::Jump(chain),
        (true, Some(Verdict::Return)) => RuleEffect::MayReturn,
        _ => RuleEffect::Other,
    }
}

/// iptables refuses a whole table that has a rule which it cannot read, so there each rule has just
/// the expressions that iptables itself would write.
fn build(wanted: &AcceptRule, is_iptables: bool) -> Rule {
    let mut rule = match &wanted.link {
        Some(LinkMatch::From(name)) => Rule::new().is(Field::InputLink, name.as_str()),
        Some(LinkMatch::To(name)) => Rule::new().is(Field::OutputLink, name.as_str()),
        None => Rule::new(),
    };
    let is_source = wanted.hook == Hook::Output;
    rule = match wanted.port {
        Some((protocol, port)) if is_iptables => rule.iptables_port(protocol, is_source, port),
        Some((protocol, port)) if is_source => rule.is(Field::SourcePort(protocol), port),
        Some((protocol, port)) => rule.is(Field::DestinationPort(protocol), port),
        None => rule,
    };
    if is_iptables {
        rule = rule.count();
    }
    rule.accept().comment(wanted.comment())
}
