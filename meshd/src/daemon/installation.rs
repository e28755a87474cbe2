//! What the init container does before the daemon starts, and what undoes it all.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, ensure};
use meshd_core::model::{
    APISERVER_PORT, Balancer, DEFAULT_KUBELET_PORT, HostPort, Redirect, RuntimeMismatch,
};
use serde::{Deserialize, Serialize};

use super::handover::{Lock, StartMode};
use super::settings::{FirewallSettings, HostPaths};
use super::store::Store;
use crate::cluster::{ProxySetting, discovery};
use crate::distribution::Options;
use crate::host::foreign_firewall::ForeignFirewalls;
use crate::host::{self, PolicyRouting, Routes, Sysctls, cni_config, firewalld};
use crate::{dataplane, files, port_mapping};

const DISCOVERED_FILE: &str = "host.json";

/// What the init container has found in the host's files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Discovered {
    pub(super) servers: Vec<HostPort>,
    /// These may hold passwords.
    #[serde(default)]
    pub(super) proxies: Vec<ProxySetting>,
    pub(super) redirect: Option<Redirect>,
    pub(super) balancer: Option<Balancer>,
    pub(super) runtime_mismatch: Option<RuntimeMismatch>,
}

impl Discovered {
    pub(super) fn load(run_dir: &Path) -> Option<Self> {
        files::read_json(&run_dir.join(DISCOVERED_FILE))
    }

    fn save(&self, run_dir: &Path) -> anyhow::Result<()> {
        files::replace(
            &run_dir.join(DISCOVERED_FILE),
            &serde_json::to_vec(self)?,
            0o600,
        )
    }

    /// A file that can be read stays, because the next daemon's init container may have written it.
    pub(super) fn reconcile(&self, run_dir: &Path) -> anyhow::Result<()> {
        if Self::load(run_dir).is_some() {
            Ok(())
        } else {
            self.save(run_dir)
        }
    }
}

/// Does the part of starting that needs the host's files.
pub(crate) async fn install(
    paths: &HostPaths,
    firewall: &FirewallSettings,
    run_dir: &Path,
) -> anyhow::Result<()> {
    host::install::plugin(&paths.cni_bin_dir)?;
    let root = paths.root();
    let options = Options::read(root);
    let record = host::redirect::load(&paths.host_root);
    let public = record.iter().flat_map(host::redirect::Record::servers);
    let discovered = Discovered {
        servers: public
            .chain(discovery::kubelet_servers(root, &options))
            .collect(),
        proxies: discovery::kubelet_proxies(root, &options),
        redirect: record.as_ref().map(|record| record.redirect),
        balancer: discovery::balancer(root, &options),
        runtime_mismatch: paths.runtime_mismatch(&options),
    };
    discovered.save(run_dir)?;
    if firewall.open_firewall {
        let openings = openings(firewall, &discovered);
        // The daemon is better than none even then, and reports what is closed.
        if let Err(error) = firewalld::open(root, run_dir, &openings).await {
            eprintln!("meshd: cannot open firewalld: {error:#}");
        }
    }
    Ok(())
}

/// Only the cluster knows this node's ports for sure. The daemon reports any that this has missed.
fn openings(firewall: &FirewallSettings, discovered: &Discovered) -> firewalld::Openings {
    let mut control = BTreeSet::from([DEFAULT_KUBELET_PORT, APISERVER_PORT, firewall.metrics_port]);
    if discovered.balancer.is_none() {
        // A port below these is a load balancer's.
        let ports = discovered.servers.iter().map(|server| server.port);
        control.extend(ports.filter(|port| *port >= 1024));
    }
    firewalld::Openings {
        tunnel: firewall.port,
        control,
    }
}

/// Leaves the node as meshd found it. It goes on past a failure, and reports them all. The records
/// then stay, for another try.
pub(crate) async fn uninstall(paths: &HostPaths, run_dir: &Path) -> anyhow::Result<()> {
    Lock::take(run_dir, StartMode::Alone).await?;
    let (netlink, _) = host::connect()?;
    port_mapping::remove(run_dir).await;
    // Pods lose their links before the firewall goes, so none is ever left open.
    let outcomes = [
        cni_config::remove(&paths.cni_conf_dir),
        host::delete_links(&netlink).await,
        PolicyRouting::new(netlink.clone()).clear().await,
        Routes::new(netlink).clear().await,
        Sysctls::open(&paths.sysctl_dir, run_dir).restore(),
        ForeignFirewalls::default().reconcile(&[]).await,
        firewalld::close(paths.root(), run_dir)
            .await
            .context("cannot undo firewalld's settings"),
        dataplane::uninstall(run_dir).await,
        host::install::remove(&paths.cni_bin_dir),
    ];
    let errors = outcomes.into_iter().filter_map(Result::err);
    let failures: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Store::erase(&paths.state_dir)?;
    files::remove(run_dir)
}
