//! What the node tells the cluster and its log: its MeshNode, its claims and its problems.

use std::collections::BTreeSet;
use std::time::Instant;

use super::events::Effect;
use super::machine::Node;
use super::publisher::{Wanted, Warning, WrongAnnotation};
use crate::model::{Block, Member, REACHABLE_FOR};
use crate::objects::Owner;
use crate::problem::Problem;

impl Node {
    /// Logs new problems, and tells the cluster what it does not know yet.
    pub(super) fn announce(&mut self, now: Instant) {
        let mut problems = self.lasting_problems(now);
        problems.extend(self.down_peers.lasting(now).map(|peer| Problem::PeerDown {
            node: peer.clone(),
            port: self.setup.ports.public,
        }));
        let new = problems.difference(&self.announced);
        self.effects
            .extend(new.map(|problem| Effect::Warn(problem.finding())));
        self.announced = problems;
        if self.publisher.has_key_spread(now) {
            self.effects.push_back(Effect::RestartPaths);
        }
        let name = &self.setup.config.node;
        let snapshot = self.view.snapshot();
        // A plan that is out of date could ask for a block that the node has just been given.
        let is_current = snapshot.synced && self.view.is_plan_current();
        if !is_current {
            return;
        }
        // A relay whose Node is gone still says so, for as long as its token is accepted.
        let node = snapshot.nodes.get(name);
        let digest = self.node_feed.annotation(name, self.plan().role.relay);
        let records_for_all = self.plan().external.records_events;
        let problems = self.announced.iter().filter(|problem| {
            node.is_some()
                && !matches!(problem, Problem::ApiWriteFailed(_))
                && (records_for_all || problem.subject().is_none())
        });
        let wanted = Wanted {
            member: self.member(),
            published: snapshot.member(name),
            digest: digest.filter(|_| snapshot.member(name).is_some()),
            missing_blocks: &self.view.plan().missing_blocks,
            is_wrongly_unavailable: node.is_some_and(|node| node.network_unavailable)
                && self.is_ready(),
            metrics: self.wrong_metrics_annotation(),
            problems: &problems.map(Warning::from).collect::<Vec<_>>(),
        };
        for write in self.publisher.poll(now, wanted) {
            let owner = Owner {
                name: name.clone(),
                uid: node.map_or_default(|node| node.uid.clone()),
            };
            self.effects.push_back(Effect::Write(owner, write));
        }
    }

    fn wrong_metrics_annotation(&self) -> Option<WrongAnnotation> {
        let node = self.view.snapshot().nodes.get(&self.setup.config.node)?;
        let overlay = self.plan().blocks().first()?.overlay();
        let wanted = (overlay, self.setup.ports.metrics).into();
        (node.metrics != Some(wanted)).then(|| WrongAnnotation {
            node_uid: node.uid.clone(),
            seen: node.metrics,
            wanted,
        })
    }

    fn member(&self) -> Option<Member> {
        let blocks = Some(self.plan().blocks()).filter(|blocks| !blocks.is_empty())?;
        let addresses = self
            .view
            .facts()
            .underlay()
            .map(|address| address.network.ip());
        // A proof from before this daemon's start counts for as long as a new one would.
        let published = self.view.snapshot().member(&self.setup.config.node);
        let was_reachable = published.is_some_and(|member| member.reachable)
            && self.advertisement.mapped_endpoint.is_none()
            && self.last_advance < self.started + REACHABLE_FOR;
        let mut routes = self.plan().external.routes.values();
        Some(Member {
            public_key: self.setup.key,
            port: self.setup.ports.public,
            addresses: addresses.take(Member::ADDRESS_LIMIT).collect(),
            public_endpoint: self.advertisement.public_endpoint,
            mapped_endpoint: self.advertisement.mapped_endpoint,
            home_relays: self.advertisement.home_relays.clone(),
            reachable: self.advertisement.is_reachable || was_reachable,
            serves_routes: routes.any(|route| route.nodes.contains(&self.setup.config.node)),
            pod_cidrs: blocks.iter().map(Block::to_string).collect(),
            version: self.setup.version.clone(),
        })
    }

    /// Returns the problems that are logged and become Events. A silent apiserver or peer is not
    /// among them, because those come and go.
    pub(super) fn lasting_problems(&self, now: Instant) -> BTreeSet<Problem> {
        let plan = self.plan();
        // A daemon that has never heard of the cluster has nothing true to say about it.
        let is_known = self.view.is_plan_synced() || !plan.blocks().is_empty();
        let planned = plan.problems.iter().filter(|_| is_known);
        let kept = planned
            .chain(&plan.external.problems)
            .chain(&self.port_problems)
            .chain(self.reported.values().filter(|one| !one.is_advice()));
        let mismatch = self.setup.runtime_mismatch.clone();
        kept.cloned()
            .chain(self.foreign_rules.problems(self.enforcement.desired()))
            .chain(mismatch.map(Problem::RuntimeLooksElsewhere))
            .chain(self.pods.problems(now))
            .chain(self.route_check.problems())
            .chain(self.enforcement.problems())
            .chain(self.policy.problem())
            .chain(self.storage.problem())
            .chain(self.services.problems())
            .chain(self.publisher.problems(now, &self.setup.config.node))
            .collect()
    }
}
