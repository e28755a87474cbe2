//! Applies each desired state to the data plane and to the host, and tells the node when another
//! program has changed either.
//!
//! A part that fails holds up no other. The order matters only where a comment says so.

use std::collections::BTreeSet;
use std::mem;

use meshd_core::desired::{Apply, Outcome, Part};
use meshd_core::node::Event;
use tokio::sync::mpsc;

use super::health_checks::HealthChecks;
use super::listeners::Listeners;
use super::node::NodeHandle;
use super::own_files::OwnFiles;
use crate::dataplane::Dataplane;
use crate::host::cni_config::CniConfig;
use crate::host::pod_records::PodRecords;
use crate::host::{self, Changes, OwnLinks, PodLinks, PolicyRouting, Routes, Sysctls, Watcher};

/// Each field keeps one part, and knows nothing of the others.
pub(super) struct Reconcilers {
    pub(super) dataplane: Box<dyn Dataplane>,
    pub(super) links: OwnLinks,
    pub(super) sysctls: Sysctls,
    pub(super) rules: PolicyRouting,
    pub(super) routes: Routes,
    pub(super) pod_links: PodLinks,
    pub(super) records: PodRecords,
    pub(super) cni_config: CniConfig,
    pub(super) files: OwnFiles,
    pub(super) listeners: Listeners,
    pub(super) health_checks: HealthChecks,
}

struct Enforcer {
    node: NodeHandle,
    reconcilers: Reconcilers,
    /// The indexes of the pods' links in the last round.
    pods: BTreeSet<u32>,
    has_dataplane: bool,
    is_suspended: bool,
    /// Whether the host's facts could not be read when they last changed.
    are_facts_due: bool,
    /// Whether another program has changed links, routes or rules since the last round.
    has_routing_changed: bool,
}

/// Collects a round's failures.
#[derive(Default)]
struct Round(Outcome);

impl Round {
    /// Says whether the step has succeeded.
    fn note(&mut self, part: Part, step: anyhow::Result<()>) -> bool {
        let Err(error) = step else { return true };
        let message = format!("{error:#}");
        let earlier = self
            .0
            .failures
            .entry(part)
            .and_modify(|earlier| *earlier += &format!("; {message}"));
        earlier.or_insert(message);
        false
    }
}

pub(super) async fn run(
    node: NodeHandle,
    reconcilers: Reconcilers,
    mut watcher: Watcher,
    mut rounds: mpsc::UnboundedReceiver<Apply>,
) {
    let mut enforcer = Enforcer {
        node: node.clone(),
        reconcilers,
        pods: BTreeSet::new(),
        has_dataplane: false,
        is_suspended: false,
        are_facts_due: false,
        has_routing_changed: false,
    };
    loop {
        tokio::select! {
            Some(apply) = rounds.recv() => {
                let outcome = enforcer.apply(&apply).await;
                node.send(Event::Applied(outcome));
                if apply.verify {
                    enforcer.look_again(Changes { pods: true, ..Changes::default() });
                }
            }
            changes = watcher.next(|index| enforcer.pods.contains(&index)) => {
                enforcer.look_again(changes);
            }
            () = enforcer.reconcilers.dataplane.changed() => node.send(Event::HostChanged),
        }
    }
}

impl Enforcer {
    fn look_again(&mut self, changes: Changes) {
        if changes.facts || self.are_facts_due {
            let facts = host::facts().inspect_err(|error| tracing::warn!("{error:#}"));
            self.are_facts_due = facts
                .map(|facts| self.node.send(Event::Facts(facts)))
                .is_err();
        }
        if changes.pods {
            let scan = self
                .node
                .ask(|node| self.reconcilers.records.scan(node.pods()));
            self.node.send(Event::Pods(scan));
        }
        if changes.pod_links {
            self.reconcilers.pod_links.distrust();
        }
        if changes.routing {
            self.has_routing_changed = true;
            self.reconcilers.links.distrust();
            self.reconcilers.sysctls.distrust();
            self.reconcilers.rules.distrust();
            self.reconcilers.routes.distrust();
            self.node.send(Event::HostChanged);
        }
    }

    async fn apply(&mut self, apply: &Apply) -> Outcome {
        let Apply {
            desired, verify, ..
        } = apply;
        let mut round = Round::default();
        self.pods = desired.pods.values().map(|pod| pod.ifindex).collect();
        if desired.blocks().is_empty() {
            self.suspend(apply, &mut round).await;
        } else {
            self.is_suspended = false;
            // The policy is saved first, so that the next daemon never goes back to an older one.
            let unsaved = self.reconcilers.files.save_policy(apply).await;
            round.0.problems.extend(unsaved);
            self.apply_network(apply, &mut round).await;
            let is_ready = !round.0.blocks_pods();
            round.note(
                Part::Files,
                self.reconcilers
                    .cni_config
                    .reconcile(desired.blocks(), is_ready, *verify),
            );
        }
        round.note(
            Part::Listeners,
            self.reconcilers
                .listeners
                .reconcile(desired.blocks(), *verify),
        );
        round.note(
            Part::Listeners,
            self.reconcilers.health_checks.reconcile(desired),
        );
        if *verify {
            self.reconcilers.files.verify(&self.node);
            round.note(Part::Files, self.reconcilers.records.restore(desired));
        }
        round.note(Part::Files, self.reconcilers.files.failure());
        round.0.problems.extend(self.reconcilers.files.problem());
        round
            .0
            .problems
            .extend(self.reconcilers.dataplane.problems());
        round.0
    }

    async fn apply_network(
        &mut self,
        Apply {
            desired,
            cleanup,
            verify,
        }: &Apply,
        round: &mut Round,
    ) {
        let Reconcilers {
            dataplane,
            links,
            sysctls,
            rules,
            routes,
            pod_links,
            records,
            ..
        } = &mut self.reconcilers;
        // The data plane goes first, because forwarding must not be turned on without it.
        let is_filtering = round.note(Part::Dataplane, dataplane.apply(desired, *verify).await);
        self.has_dataplane |= is_filtering;
        let required = dataplane.requirements(desired);

        // A link must exist to have sysctls, and needs those before it can have an IPv6 address.
        round.note(
            Part::Links,
            links.reconcile_links(required.needs_sink).await,
        );
        round.note(Part::NewPods, sysctls.guard_new_pods(desired, &required));
        round.note(
            Part::Sysctls,
            sysctls.reconcile(desired, &required, self.has_dataplane, *verify),
        );
        let overlay = desired.blocks().iter().map(|block| block.overlay());
        round.note(
            Part::Links,
            links.reconcile_addresses(overlay.collect()).await,
        );
        let were_links_changed = links.take_changed();
        if were_links_changed {
            routes.distrust();
            pod_links.distrust();
        }

        // Every ADD touches the pods' links, so that alone waits for the next verification.
        let are_pod_links_due =
            mem::take(&mut self.has_routing_changed) || *verify || were_links_changed;
        if !required.is_userspace {
            round.note(
                Part::RoutingRules,
                rules.reconcile(&desired.network, required.rules).await,
            );
        }
        let singles = required.is_userspace.then_some(required.routes);
        let sink = links.sink().filter(|_| required.needs_sink);
        round.note(
            Part::Routes,
            routes
                .reconcile(&desired.network, links.mesh(), sink, singles)
                .await,
        );
        round.note(
            Part::Routes,
            routes.remove_foreign(&desired.stale_routes).await,
        );
        let are_pod_links_right =
            are_pod_links_due && round.note(Part::PodLinks, pod_links.reconcile(desired).await);
        // An earlier daemon's rules keep isolated pods closed for as long as those have routes.
        if required.is_userspace && are_pod_links_right {
            round.note(Part::RoutingRules, rules.clear().await);
        }
        // A connection that is deleted under outdated rules could come back.
        if is_filtering && !cleanup.is_empty() {
            let cleaned = dataplane.clean_up(cleanup, desired).await;
            round.note(
                Part::Cleanup,
                cleaned.and_then(|()| records.forget(cleanup, desired)),
            );
        }
    }

    /// Without blocks there is nothing to apply, but what is still in force may keep the node from
    /// getting any. Its own block may cover its LAN, and any block the apiserver's address.
    async fn suspend(
        &mut self,
        Apply {
            desired, verify, ..
        }: &Apply,
        round: &mut Round,
    ) {
        let Reconcilers {
            dataplane,
            links,
            rules,
            routes,
            ..
        } = &mut self.reconcilers;
        let protected = &desired.network.protected_addresses;
        let is_due = desired.needs_block && (*verify || !self.is_suspended);
        if !is_due && !routes.cover_any(protected).unwrap_or(true) {
            return;
        }
        let guarded = routes.suspend(protected).await;
        let suspended = dataplane
            .suspend(guarded.as_deref().unwrap_or_default())
            .await;
        round.note(Part::Routes, guarded.map(drop));
        round.note(Part::Dataplane, suspended);
        round.note(Part::RoutingRules, rules.clear().await);
        round.note(Part::Links, links.reconcile_addresses(Vec::new()).await);
        self.is_suspended = round.0.failures.is_empty();
    }
}
