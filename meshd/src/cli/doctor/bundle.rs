//! Writes the file to attach to a bug report. It holds only the sections that are listed here, none
//! of which reads a file with a secret.

use std::fs;
use std::path::Path;

use anyhow::Context;
use serde_json::to_string_pretty;

use super::machine::Machine;
use super::report::Report;
use crate::host::cni_config::CONFLIST;
use crate::program;

pub(super) async fn write(path: &Path, node: &Machine<'_>, report: &Report) -> anyhow::Result<()> {
    let kernel = nix::sys::utsname::uname()?;
    let versions = format!(
        "meshd {}, Linux {} on {}",
        env!("CARGO_PKG_VERSION"),
        kernel.release().display(),
        kernel.machine().display()
    );
    let directory = &node.paths.cni_conf_dir;
    let configs = fs::read_dir(directory).into_iter().flatten().flatten();
    let configs: Vec<_> = configs.map(|entry| entry.file_name()).collect();
    let chains = node
        .nftables_chains
        .iter()
        .map(|chain| format!("{} {}\n", chain.table, chain.name));
    // Only the host's own nft can print rules, and meshd's image has none.
    let rules = program::run("nft", &["--terse", "list", "ruleset"], "").await;
    let mut sections = vec![
        ("versions", versions),
        ("meshd doctor", to_string_pretty(report)?),
        ("meshd status", to_string_pretty(&node.status)?),
        ("addresses and routes", format!("{:#?}", node.facts)),
        ("CNI configuration files", format!("{configs:?}")),
        (
            CONFLIST,
            fs::read_to_string(directory.join(CONFLIST)).unwrap_or_default(),
        ),
        ("nftables chains", chains.collect()),
        (
            "nft list ruleset",
            rules.unwrap_or_else(|error| format!("{error:#}")),
        ),
    ];
    let legacy = node.legacy_rules.iter();
    sections.extend(legacy.map(|(command, rules)| (command.as_str(), rules.clone())));
    let text = sections
        .iter()
        .map(|(title, body)| format!("## {title}\n{body}\n\n"));
    fs::write(path, text.collect::<String>())
        .with_context(|| format!("cannot write {}", path.display()))
}
