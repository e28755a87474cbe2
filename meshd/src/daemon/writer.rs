//! Makes the cluster say what this node knows about itself. In steady state it writes nothing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::Daemon;
use super::mesh::Presence;
use crate::cluster::Owner;
use crate::model::{Block, Member, Problem, Snapshot};
use crate::plan::{Plan, Shortage};

const WRITE_FAILED: &str = "ApiWriteFailed";

/// Between rounds that wrote something, which bounds a node's writes whatever goes wrong.
const WRITE_SPACING: Duration = Duration::from_millis(250);
/// For peers to act on what this node's own watch has just brought.
const SPREAD_TIME: Duration = Duration::from_millis(30);
/// Outlasts a watch that has died silently, as one does when the node's address changes.
const CLAIM_ECHO_TIME: Duration = Duration::from_secs(90);
const RETRY: Duration = Duration::from_secs(2);
/// How long a write may take to come back through the watch.
const ECHO_TIME: Duration = Duration::from_secs(5);

/// A daemon that has restarted leaves its home relays published for this long, while it finds them again.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// Times that the same content must be put back, each soon after the last, to show a second writer.
const CLONE_EVIDENCE: u32 = 3;
const CLONE_PAUSE: Duration = Duration::from_secs(30);

struct Writer {
    started: Instant,
    short_since: Option<Instant>,
    /// By reason and fix, as a problem's description may change while it lasts.
    warned: BTreeSet<(String, String)>,
    /// The last content written, when, and how often in a row it had to be put back.
    written: Option<(Member, Instant, u32)>,
}

pub(super) async fn run(daemon: &Daemon) {
    let (mut snapshot, mut plan) = (daemon.snapshot.subscribe(), daemon.plan.subscribe());
    let (mut facts, mut presence) = (daemon.facts.subscribe(), daemon.mesh.presence.subscribe());
    let (mut applied, mut reported) = (daemon.applied.subscribe(), daemon.reported.subscribe());
    let mut writer = Writer {
        started: Instant::now(),
        short_since: None,
        warned: BTreeSet::new(),
        written: None,
    };
    loop {
        let failure = writer.round(daemon).await.err().map(|error| format!("{error:#}."));
        let has_failed = daemon.report(
            WRITE_FAILED,
            failure,
            "If it is forbidden, apply manifests/meshd.yaml again.",
        );
        if has_failed {
            sleep(RETRY).await;
        }
        let is_waiting = writer.short_since.is_some()
            || writer.started.elapsed() < SETTLING_TIME
            || writer.has_rival();
        tokio::select! {
            _ = snapshot.changed() => {}
            _ = plan.changed() => {}
            _ = facts.changed() => {}
            _ = presence.changed() => {}
            _ = applied.changed() => {}
            _ = reported.changed() => {}
            () = sleep(WRITE_SPACING), if has_failed || is_waiting => {}
        }
    }
}

impl Writer {
    fn has_rival(&self) -> bool {
        self.written.as_ref().is_some_and(|(_, at, repeats)| {
            *repeats >= CLONE_EVIDENCE && at.elapsed() < CLONE_PAUSE * 2
        })
    }

    fn member(&self, daemon: &Daemon, plan: &Plan) -> Member {
        let Presence { mut public_endpoint, mut home_relays } =
            daemon.mesh.presence.borrow().clone();
        if self.started.elapsed() < SETTLING_TIME
            && let Some(old) = daemon.snapshot.borrow().member(&daemon.settings.node_name)
            && old.home_relays.len() >= home_relays.len()
        {
            (public_endpoint, home_relays) =
                (public_endpoint.or(old.public_endpoint), old.home_relays.clone());
        }
        Member {
            public_key: daemon.key,
            port: daemon.settings.port,
            addresses: daemon
                .facts
                .borrow()
                .underlay()
                .map(|address| address.network.ip())
                .take(Member::ADDRESS_LIMIT)
                .collect(),
            public_endpoint,
            home_relays,
            pod_cidrs: plan.blocks.iter().map(Block::to_string).collect(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    async fn publish(
        &mut self,
        daemon: &Daemon,
        owner: Owner<'_>,
        member: Member,
    ) -> anyhow::Result<()> {
        let name = owner.name;
        let is_published = |snapshot: &Snapshot| snapshot.member(name) == Some(&member);
        let is_paused = self.has_rival()
            && self.written.as_ref().is_some_and(|(_, at, _)| at.elapsed() < CLONE_PAUSE);
        if !is_paused && !is_published(&daemon.snapshot.borrow()) {
            let is_new_key = daemon
                .snapshot
                .borrow()
                .member(name)
                .is_none_or(|old| old.public_key != member.public_key);
            daemon.cluster.publish(owner, &member).await?;
            let repeated = self
                .written
                .take()
                .filter(|(last, at, _)| *last == member && at.elapsed() < CLONE_PAUSE * 2);
            self.written = Some((
                member.clone(),
                Instant::now(),
                repeated.map_or(0, |(_, _, repeats)| repeats + 1),
            ));
            let _ = timeout(ECHO_TIME, daemon.snapshot.subscribe().wait_for(is_published))
                .await
                .map(drop);
            if is_new_key {
                sleep(SPREAD_TIME).await;
                daemon.mesh.start_over();
            }
            sleep(WRITE_SPACING).await;
        }
        daemon.report(
            "NodeCloned",
            self.has_rival().then(|| format!("Another machine also runs meshd as {name}, and keeps overwriting its MeshNode.")),
            "If one is a copy of the other's card, give it another host name, run `kubeadm reset` there, and join it again.",
        );
        Ok(())
    }

    async fn round(&mut self, daemon: &Daemon) -> anyhow::Result<()> {
        let name = &daemon.settings.node_name;
        let node = Some(daemon.snapshot.borrow())
            .filter(|snapshot| snapshot.synced)
            .and_then(|snapshot| snapshot.nodes.get(name).cloned());
        let Some(node) = node else { return Ok(()) };
        let (owner, plan) = (Owner { name, uid: &node.uid }, daemon.plan.borrow().clone());
        if !plan.blocks.is_empty() {
            self.publish(daemon, owner, self.member(daemon, &plan)).await?;
        }
        let is_ready = !daemon.applied.borrow().blocks.is_empty();
        if is_ready && node.network_unavailable {
            daemon.cluster.clear_network_unavailable(name).await?;
            sleep(WRITE_SPACING).await;
        }

        // Taken before a claim cures them.
        let mut problems = daemon.lasting_problems();
        match plan.shortages.first() {
            None => self.short_since = None,
            Some(shortage)
                if self.short_since.get_or_insert_with(Instant::now).elapsed()
                    >= shortage.grace =>
            {
                claim(daemon, owner, shortage).await?;
            }
            Some(_) => {}
        }
        problems.retain(|problem| problem.reason != WRITE_FAILED);
        let identity = |problem: &Problem| (problem.reason.clone(), problem.fix.clone());
        self.warned.retain(|warned| problems.iter().any(|problem| identity(problem) == *warned));
        for problem in problems {
            if !self.warned.contains(&identity(&problem)) {
                daemon.cluster.warn(owner, &problem).await?;
                self.warned.insert(identity(&problem));
            }
        }

        Ok(())
    }
}

async fn claim(daemon: &Daemon, owner: Owner<'_>, shortage: &Shortage) -> anyhow::Result<()> {
    let mut candidates = shortage.candidates.clone();
    // After losing the first, nodes that started together spread out.
    fastrand::shuffle(candidates.get_mut(1..).unwrap_or_default());
    for block in candidates {
        if daemon.cluster.claim(owner, block).await? {
            tracing::info!("claimed the pod CIDR {block}");
            // Until the plan has seen this claim, it would ask for another.
            let mut plan = daemon.plan.subscribe();
            let is_seen = plan.wait_for(|plan| {
                plan.shortages.iter().all(|shortage| !shortage.candidates.contains(&block))
            });
            let _ = timeout(CLAIM_ECHO_TIME, is_seen).await.map(drop);
            break;
        }
    }
    Ok(())
}
