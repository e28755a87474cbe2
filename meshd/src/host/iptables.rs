//! Reading and changing a table of iptables, in either backend.

use std::fmt;

use super::program::run;

/// Starts the comment of each of meshd's rules in another program's table.
pub(super) const TAG: &str = "meshd: ";

/// From a link's name that may end in `*`.
pub(super) fn link_pattern(name: &str) -> String {
    name.replace('*', "+")
}

/// The programs of one IP family and one backend.
#[derive(Clone, Copy)]
pub(crate) struct Iptables {
    pub(super) is_v4: bool,
    pub(super) is_legacy: bool,
}

impl Iptables {
    /// Those for which the kernel has loaded such a table. Asking iptables itself would create it.
    pub(crate) fn legacy(is_wanted: impl Fn(&str) -> bool) -> Vec<Self> {
        let families = [(true, "/proc/net/ip_tables_names"), (false, "/proc/net/ip6_tables_names")];
        let loaded = families.into_iter().filter(|(_, names)| {
            std::fs::read_to_string(names).is_ok_and(|names| names.lines().any(&is_wanted))
        });
        loaded.map(|(is_v4, _)| Self { is_v4, is_legacy: true }).collect()
    }

    pub(crate) async fn save(self, arguments: &[&str]) -> anyhow::Result<String> {
        run(&format!("{self}-save"), arguments, "").await
    }

    /// One atomic change. No commands run no program.
    pub(super) async fn change(self, table: &str, commands: &str) -> anyhow::Result<()> {
        if !commands.is_empty() {
            let script = format!("*{table}\n{commands}COMMIT\n");
            run(&format!("{self}-restore"), &["--noflush", "--wait", "2"], &script).await?;
        }
        Ok(())
    }
}

impl fmt::Display for Iptables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.is_v4 { "ip" } else { "ip6" };
        write!(f, "{family}tables-{}", if self.is_legacy { "legacy" } else { "nft" })
    }
}
