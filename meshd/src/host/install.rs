//! Puts the CNI plugin where the container runtime looks for it, and beside it the command line, for
//! the day when `kubectl exec` does not work.

use std::path::Path;
use std::{env, fs};

use anyhow::Context;

use crate::files;

pub(crate) const PLUGIN: &str = "meshd-cni";
const COMMAND: &str = "meshd";
/// Containerd calls it for every pod, and k3s without Flannel does not provide it.
const LOOPBACK: &str = "loopback";

/// Under these names, this program is the plugin.
pub(crate) fn is_plugin(program: &Path) -> bool {
    program.ends_with(PLUGIN) || program.ends_with(LOOPBACK)
}

/// A release has a small build of the plugin beside this program. `cargo install meshd` has not.
pub(crate) fn programs(cni_bin_dir: &Path) -> anyhow::Result<()> {
    let own = env::current_exe()?;
    let small = own.with_file_name(PLUGIN);
    files::copy(if small.exists() { &small } else { &own }, &cni_bin_dir.join(PLUGIN))?;
    let loopback = cni_bin_dir.join(LOOPBACK);
    if !loopback.exists() {
        std::os::unix::fs::symlink(PLUGIN, &loopback)
            .with_context(|| format!("cannot create {}", loopback.display()))?;
    }
    Ok(())
}

/// A daemon that runs straight on the host needs no second copy of itself.
pub(crate) fn command(cni_bin_dir: &Path) -> anyhow::Result<()> {
    files::copy(&env::current_exe()?, &cni_bin_dir.join(COMMAND))
}

pub(super) fn remove(cni_bin_dir: &Path) -> anyhow::Result<()> {
    let loopback = cni_bin_dir.join(LOOPBACK);
    if fs::read_link(&loopback).is_ok_and(|target| target == Path::new(PLUGIN)) {
        files::remove(&loopback)?;
    }
    [PLUGIN, COMMAND].iter().try_for_each(|name| files::remove(&cni_bin_dir.join(name)))
}
