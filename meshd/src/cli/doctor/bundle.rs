//! The report for a bug. It is made of what is listed here, so no file with a secret is ever read into it.

use std::path::Path;

use serde_json::to_string_pretty;

use super::{Patient, Report};
use crate::files;
use crate::host::CONFLIST;

pub(super) fn write(path: &Path, node: &Patient<'_>, report: &Report) -> anyhow::Result<()> {
    let kernel = nix::sys::utsname::uname()?;
    let configs = std::fs::read_dir(&node.places.cni_conf_dir).into_iter().flatten().flatten();
    let mut sections = vec![
        (
            "versions",
            format!(
                "meshd {}, Linux {} on {}",
                env!("CARGO_PKG_VERSION"),
                kernel.release().display(),
                kernel.machine().display()
            ),
        ),
        ("meshd doctor", to_string_pretty(report)?),
        ("meshd status", to_string_pretty(&node.status)?),
        ("addresses and routes", format!("{:#?}", node.facts)),
        (
            "CNI configuration files",
            format!("{:?}", configs.map(|entry| entry.file_name()).collect::<Vec<_>>()),
        ),
        (
            CONFLIST,
            std::fs::read_to_string(node.places.cni_conf_dir.join(CONFLIST)).unwrap_or_default(),
        ),
    ];
    sections.extend(node.rulesets.iter().map(|(command, rules)| (command.as_str(), rules.clone())));
    let text: String =
        sections.iter().map(|(title, body)| format!("## {title}\n{body}\n\n")).collect();
    files::replace(&std::path::absolute(path)?, text.as_bytes(), 0o644)
}
