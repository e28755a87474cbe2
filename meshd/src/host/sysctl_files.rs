//! Reads and writes sysctls, and records what the host's own were before.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use meshd_core::model::{INTERFACE, LINK_PREFIX};

use crate::files::ManagedFile;

/// It has lines of `name value`. It is in the run directory, because a reboot resets what it
/// records.
const RECORD_FILE: &str = "sysctls";

/// A name is a path below `/proc/sys/net`.
pub(super) struct SysctlFiles {
    root: PathBuf,
    record: ManagedFile,
    earlier: Vec<(String, String)>,
}

impl SysctlFiles {
    /// `root` is `/proc/sys/net`, wherever it is mounted writable.
    pub(super) fn open(root: &Path, run_dir: &Path) -> Self {
        let path = run_dir.join(RECORD_FILE);
        let text = fs::read_to_string(&path).unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.split_once(' '));
        let earlier = lines
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self {
            root: root.into(),
            record: ManagedFile::new(path, 0o644),
            earlier,
        }
    }

    pub(super) fn is(&self, name: &str, value: &str) -> bool {
        fs::read_to_string(self.root.join(name)).is_ok_and(|old| old.trim() == value)
    }

    /// A node that is itself a container cannot change some of the machine's settings.
    pub(super) fn can_raise(&self, name: &str, value: &str) -> bool {
        let path = self.root.join(name);
        let old = fs::read_to_string(&path).unwrap_or_default();
        matches!((old.trim().parse::<u64>(), value.parse()), (Ok(old), Ok(new)) if old < new)
            && fs::metadata(path).is_ok_and(|file| !file.permissions().readonly())
    }

    pub(super) fn was_changed(&self, name: &str) -> bool {
        self.earlier.iter().any(|(changed, _)| changed == name)
    }

    /// Returns the links that have settings in `ipv4` or in `ipv6`.
    pub(super) fn links(&self, family: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(family).join("conf"))
            .into_iter()
            .flatten();
        entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect()
    }

    /// A setting of a link is passed over if it does not exist. The link may be gone already, and a
    /// kernel may have no IPv6.
    pub(super) fn set(&mut self, name: &str, value: &str) -> anyhow::Result<()> {
        let path = self.root.join(name);
        let mut write = || {
            let old = fs::read_to_string(&path)?;
            if old.trim() == value {
                return anyhow::Ok(());
            }
            let is_ours = name.contains(INTERFACE) || name.contains(LINK_PREFIX);
            if !is_ours && !self.was_changed(name) {
                self.earlier.push((name.into(), old.trim().into()));
                self.save_record()?;
            }
            Ok(fs::write(&path, value)?)
        };
        let is_of_link = name.contains("/conf/") && !name.contains("/conf/all/");
        match write() {
            Err(_) if is_of_link && !path.exists() => Ok(()),
            outcome => outcome.with_context(|| format!("cannot set {} to {value}", path.display())),
        }
    }

    fn save_record(&mut self) -> anyhow::Result<()> {
        let lines = self
            .earlier
            .iter()
            .map(|(name, value)| format!("{name} {value}\n"));
        self.record.write(lines.collect::<String>().as_bytes())
    }

    pub(super) fn keep_record(&mut self) -> anyhow::Result<()> {
        if self.record.is_intact() {
            Ok(())
        } else {
            self.save_record()
        }
    }

    /// Sets the host's own sysctls back to what they were.
    pub(super) fn restore(&mut self) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for (name, value) in self.earlier.clone().iter().rev() {
            outcome = outcome.and(self.set(name, value));
        }
        outcome
    }
}
