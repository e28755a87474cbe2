//! Carries out the node's effects, and records them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::desired::{Apply, Outcome, Part};
use crate::model::{
    Attachment, Block, Check, PluginReply, PluginRequest, PublicKey, RouteProbe, Snapshot,
    Workloads,
};
use crate::node::{Effect, Event, Medium, Node, Restored, Setup, State, TunnelStatus, Write};
use crate::objects::{Collection, Kind, Object, Owner, WatchEvent, claim_name};
use crate::testing::{Cluster, parse, start_time};

pub(super) struct Harness {
    pub(super) node: Node,
    pub(super) now: Instant,
    /// The parts of the host that fail.
    pub(super) failing: BTreeSet<Part>,
    /// While this is set, a round does not end.
    pub(super) is_host_slow: bool,
    /// What the apiserver answers to a write. After `Ok(true)` the watch brings the object.
    pub(super) answer: fn(&Write) -> Result<bool, String>,
    /// While this is set, the watch brings nothing that the node has written.
    pub(super) is_watch_silent: bool,
    pub(super) rounds: Vec<Apply>,
    pub(super) writes: Vec<Write>,
    pub(super) checks: BTreeSet<Check>,
    /// The probes of each check of the routes. A check ends only when the test says so.
    pub(super) route_checks: Vec<Vec<RouteProbe>>,
    pub(super) saves: usize,
    pub(super) watches_workloads: bool,
    pub(super) watches_services: bool,
    pub(super) saved_services: Vec<Medium>,
    pub(super) wakes: usize,
    pub(super) path_restarts: usize,
    replies: Vec<PluginReply>,
    is_round_open: bool,
}

pub(super) fn blocks() -> Vec<Block> {
    vec![parse("10.244.1.0/24"), parse("fd00:1::/64")]
}

pub(super) fn object(namespace: &str, name: &str, data: Value) -> Object {
    Object {
        namespace: namespace.into(),
        name: name.into(),
        uid: "1".into(),
        data,
        ..Object::default()
    }
}

pub(super) fn claim(block: Block, node: &str) -> Object {
    let spec = json!({ "spec": { "cidr": block } });
    Object {
        owner: Some(Owner {
            name: node.into(),
            uid: "1".into(),
        }),
        ..object("", &claim_name(block), spec)
    }
}

impl Harness {
    /// Starts `n1` of the test cluster from stored state. The apiserver has not answered yet.
    pub(super) fn restarted(restored: Restored) -> Self {
        let Cluster {
            config,
            mut snapshot,
            facts,
            ..
        } = Cluster::new();
        snapshot.synced = false;
        snapshot.policies = restored.state.snapshot.policies.clone();
        let state = State {
            snapshot,
            ..restored.state
        };
        let now = start_time();
        let setup = Setup::new(config, PublicKey([1; 32]));
        let mut harness = Self {
            node: Node::new(
                now,
                setup,
                Restored {
                    state,
                    facts,
                    ..restored
                },
            ),
            now,
            failing: BTreeSet::new(),
            is_host_slow: false,
            answer: |_| Ok(true),
            is_watch_silent: false,
            rounds: Vec::new(),
            writes: Vec::new(),
            checks: BTreeSet::new(),
            route_checks: Vec::new(),
            saves: 0,
            watches_workloads: false,
            watches_services: false,
            saved_services: Vec::new(),
            wakes: 0,
            path_restarts: 0,
            replies: Vec::new(),
            is_round_open: false,
        };
        harness.send(Event::ForeignSandboxes(Vec::new()));
        harness
    }

    /// Starts a node that the apiserver knows with these pod CIDRs, and with nothing else.
    pub(super) fn with_cidrs(cidrs: &[&str]) -> Self {
        let mut harness = Self::restarted(Restored::default());
        let node = object("", "n1", json!({ "spec": { "podCIDRs": cidrs } }));
        harness.apply(Kind::Node, node);
        harness.end_lists(Snapshot::KINDS);
        harness
    }

    pub(super) fn synced() -> Self {
        Self::with_cidrs(&["10.244.1.0/24", "fd00:1::/64"])
    }

    pub(super) fn end_lists(&mut self, kinds: &[Kind]) {
        kinds
            .iter()
            .for_each(|kind| self.send(Event::Watch(*kind, WatchEvent::ListEnded)));
    }

    pub(super) fn apply(&mut self, kind: Kind, object: Object) {
        self.send(Event::Watch(kind, WatchEvent::Applied(object.into())));
    }

    /// Adds a policy that closes every pod of the namespace `x`, and lists the pods.
    pub(super) fn close_namespace(&mut self) {
        let policy = object(
            "x",
            "closed",
            json!({ "spec": { "policyTypes": ["Ingress"] } }),
        );
        self.apply(Kind::NetworkPolicy, policy);
        assert!(self.watches_workloads);
        self.end_lists(Workloads::KINDS);
    }

    pub(super) fn send(&mut self, event: Event) {
        self.node.handle(self.now, event);
        self.settle();
    }

    /// Returns `None` if the plugin is kept waiting.
    pub(super) fn ask(&mut self, request: PluginRequest) -> Option<PluginReply> {
        self.send(Event::Plugin(0, request));
        self.reply()
    }

    pub(super) fn attach(&mut self, attachment: Attachment) -> Option<PluginReply> {
        self.ask(PluginRequest::Attach {
            blocks: blocks(),
            attachment,
            spent: Duration::ZERO,
        })
    }

    pub(super) fn reply(&mut self) -> Option<PluginReply> {
        self.replies.pop()
    }

    pub(super) fn last_round(&self) -> &Apply {
        self.rounds.last().unwrap()
    }

    pub(super) fn has_problem(&self, reason: &str) -> bool {
        let status = self.node.status(self.now, TunnelStatus::default());
        status
            .problems
            .iter()
            .any(|problem| problem.reason == reason)
    }

    /// Lets time pass, and wakes the node only when it has asked for that.
    pub(super) fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.settle();
        while let Some(timeout) = self.node.poll_timeout().filter(|timeout| *timeout <= end) {
            assert!(timeout > self.now, "the node would spin");
            self.now = timeout;
            self.settle();
        }
        self.now = end;
    }

    pub(super) fn settle(&mut self) {
        for _ in 0..1000 {
            // In this small cluster, that is longer than a node's changes take to settle.
            self.now += Duration::from_millis(1);
            self.node.advance(self.now);
            let effects: Vec<_> = std::iter::from_fn(|| self.node.poll_effect()).collect();
            let ends_round = self.is_round_open && !self.is_host_slow;
            if effects.is_empty() && !ends_round {
                return;
            }
            if ends_round {
                self.is_round_open = false;
                let failures = self
                    .failing
                    .iter()
                    .map(|part| (*part, "broken".into()))
                    .collect();
                self.node.handle(
                    self.now,
                    Event::Applied(Outcome {
                        failures,
                        problems: Vec::new(),
                    }),
                );
            }
            effects
                .into_iter()
                .for_each(|effect| self.carry_out(effect));
        }
        panic!("the node does not come to rest");
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Apply(apply) => {
                assert!(
                    !std::mem::replace(&mut self.is_round_open, true),
                    "two rounds at once"
                );
                self.rounds.push(apply);
            }
            Effect::Reply(_, reply) => self.replies.push(reply),
            Effect::StartCheck(check, ..) => drop(self.checks.insert(check)),
            Effect::StopCheck(check) => drop(self.checks.remove(&check)),
            Effect::CheckRoutes(probes) => self.route_checks.push(probes),
            Effect::WatchWorkloads(watches) => self.watches_workloads = watches,
            Effect::WatchServices(watches) => self.watches_services = watches,
            Effect::RestartPaths => self.path_restarts += 1,
            Effect::WakePeer(_) => self.wakes += 1,
            Effect::SaveServices(medium, _) => {
                self.saved_services.push(medium);
                self.node
                    .handle(self.now, Event::ServicesSaved(medium, Ok(())));
            }
            Effect::Save(_) => {
                self.saves += 1;
                self.node.handle(self.now, Event::Saved(Ok(())));
            }
            Effect::Write(owner, write) => self.write(owner, write),
            _ => {}
        }
    }

    fn write(&mut self, owner: Owner, write: Write) {
        let result = (self.answer)(&write);
        let echo = match &write {
            Write::Member(member) => {
                Some((Kind::MeshNode, object("", "n1", json!({ "spec": member }))))
            }
            Write::Claim(block) => Some((Kind::MeshBlock, claim(*block, owner.name.as_str()))),
            _ => None,
        };
        if let Some((kind, object)) = echo.filter(|_| result == Ok(true) && !self.is_watch_silent) {
            self.node.handle(
                self.now,
                Event::Watch(kind, WatchEvent::Applied(object.into())),
            );
        }
        self.node
            .handle(self.now, Event::Written(write.kind(), result));
        self.writes.push(write);
    }
}
