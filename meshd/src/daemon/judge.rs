//! Keeps the part of the plan that depends on this node's pods, across restarts too.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Daemon, update};
use crate::files;
use crate::host::{PodRules, Pods};
use crate::plan::Plan;
use crate::plan::migration::{self, Leftovers};
use crate::plan::policy::{self, PolicyPlan, Scene};

/// It exists while the cluster has policies, so that a daemon that starts without the apiserver
/// goes on enforcing them.
const POLICY_FILE: &str = "policy.json";

pub(super) struct Judge {
    path: PathBuf,
    is_saved: bool,
    policy: PolicyPlan,
    pub(super) rules: Arc<PodRules>,
    pub(super) leftovers: Leftovers,
    /// Addresses of other nodes' pods that are gone, whose connections are still to be forgotten.
    pub(super) departed: BTreeSet<IpAddr>,
    pub(super) informed: bool,
    pub(super) blind: bool,
}

impl Judge {
    pub(super) fn open(run_dir: &Path, pods: &Pods) -> Self {
        let path = run_dir.join(POLICY_FILE);
        let saved = fs::read(&path).ok();
        // Without a file every pod was open. With one that cannot be read, none counts as judged.
        let policy = match &saved {
            Some(bytes) => serde_json::from_slice(bytes).unwrap_or_default(),
            None => PolicyPlan {
                judged: pods.live().values().map(|pod| pod.ifindex).collect(),
                ..PolicyPlan::default()
            },
        };
        let (rules, leftovers, departed) = Default::default();
        Self {
            path,
            is_saved: saved.is_some(),
            policy,
            rules,
            leftovers,
            departed,
            informed: false,
            blind: false,
        }
    }

    pub(super) fn update(&mut self, daemon: &Daemon, plan: &Plan, pods: &Pods) {
        let (snapshot, workloads, facts) =
            (daemon.snapshot.borrow(), daemon.workloads.borrow(), daemon.facts.borrow());
        let node = &daemon.settings.node_name;
        let scene = Scene {
            node,
            plan,
            snapshot: &snapshot,
            workloads: &workloads,
            attachments: pods.live(),
        };

        let mut migrating =
            !daemon.migrated.load(Relaxed) && migration::has_traces(&snapshot, &facts);
        self.leftovers = migration::leftovers(&scene, &facts, migrating);
        if self.leftovers.finished && snapshot.synced {
            daemon.migrated.store(true, Relaxed);
            migrating = false;
        }
        let is_needed = migrating || !snapshot.policies.is_empty();
        update(&daemon.needs_workloads, is_needed);
        self.blind = migrating && !workloads.complete;
        self.informed = scene.is_complete() && !self.blind;

        let policy = policy::plan(&scene, &self.policy);
        let must_save = !snapshot.policies.is_empty() || !policy.rules.isolated.is_empty();
        let saved = match must_save {
            true if !self.is_saved || policy != self.policy => self.save(&policy),
            false if self.path.exists() => files::remove(&self.path),
            _ => Ok(()),
        };
        let failure = saved.err().map(|error| format!("{error:#}. A daemon that restarts would close every pod until it hears from the apiserver."));
        self.is_saved =
            !daemon.report("PolicyNotSaved", failure, "Free some space in /run.") && must_save;
        if scene.is_complete() {
            self.departed.extend(policy::departed(&scene, &self.policy.rules, &policy.rules));
        }
        let host_ports = pods.host_ports();
        if self.rules.policy != policy.rules || self.rules.host_ports != host_ports {
            self.rules = Arc::new(PodRules { policy: policy.rules.clone(), host_ports });
        }
        self.policy = policy;
    }

    fn save(&self, policy: &PolicyPlan) -> anyhow::Result<()> {
        // An outdated file would open pods, and so would none. An empty one closes them.
        files::replace(&self.path, &serde_json::to_vec(policy)?, 0o600)
            .inspect_err(|_| drop(fs::File::create(&self.path)))
    }
}
