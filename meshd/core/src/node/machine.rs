//! Passes each event to the part that it concerns, and values from one part to the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::admission::{Admission, Readiness};
use super::apiserver_health::ApiserverHealth;
use super::down_peers::DownPeers;
use super::enforcement::Enforcement;
use super::events::{Effect, Event, RequestId, Task};
use super::foreign_rules::ForeignRules;
use super::node_feed::NodeFeed;
use super::pod_policy::PolicyState;
use super::pods::{PodTable, port_conflict};
use super::publisher::Publisher;
use super::route_check::{self, RouteCheck};
use super::services::{Medium, Services};
use super::setup::{Restored, Setup};
use super::storage::{Essentials, STATE_INTERVAL, State, Storage};
use super::throttle::Throttle;
use super::view::View;
use crate::desired::{Desired, Outcome};
use crate::foreign_firewall::{self, AcceptRule};
use crate::mesh::PeerUpdate;
use crate::model::{
    Advertisement, Block, Catalog, Check, NodeName, PluginRequest, RouteProbe, Slot, Snapshot,
    bounds, merge_ranges,
};
use crate::objects::{Collection, Kind, WatchEvent};
use crate::plan::{Changes, Plan, Role};
use crate::policy::PodInputs;
use crate::problem::Problem;
use crate::services::{KubeProxyAnswer, Viewpoint};

pub struct Node {
    pub(super) setup: Setup,
    pub(super) view: View,
    pub(super) pods: PodTable,
    pub(super) policy: PolicyState,
    pub(super) enforcement: Enforcement,
    pub(super) admission: Admission,
    pub(super) publisher: Publisher,
    pub(super) node_feed: NodeFeed,
    pub(super) apiserver_health: ApiserverHealth,
    pub(super) storage: Storage,
    pub(super) route_check: RouteCheck,
    pub(super) down_peers: DownPeers,
    pub(super) services: Services,
    pub(super) foreign_rules: ForeignRules,
    pub(super) advertisement: Advertisement,
    pub(super) reported: BTreeMap<Task, Problem>,
    pub(super) port_problems: Vec<Problem>,
    /// The problems that have been logged.
    pub(super) announced: BTreeSet<Problem>,
    last_sent: LastSent,
    /// The checks that have changed since the last round started, and before that. A check starts
    /// only after its round, because it may need the routes that the round makes.
    new_checks: BTreeSet<Check>,
    checks_in_round: BTreeSet<Check>,
    /// The changes in the plan that peers have not been told of, as happens while it has no blocks.
    changes: Changes,
    throttle: Throttle,
    pub(super) started: Instant,
    pub(super) last_advance: Instant,
    pub(super) effects: VecDeque<Effect>,
}

/// What the last effect of each kind has said, so that the next is made only if that changes.
#[derive(Default)]
struct LastSent {
    mesh: (Vec<IpAddr>, Role),
    accept_rules: Vec<AcceptRule>,
    essentials: Essentials,
    apiserver: (Vec<SocketAddr>, Vec<SocketAddr>),
}

impl Node {
    pub fn new(now: Instant, mut setup: Setup, restored: Restored) -> Self {
        let Restored {
            state,
            services,
            facts,
            wall_clock,
            pods,
            policy,
        } = restored;
        if !pods.is_empty() {
            setup.runtime_mismatch = None;
        }
        Self {
            effects: [Effect::NetworkChanged(facts.clone())].into(),
            policy: PolicyState::new(policy.as_deref(), &pods, state.new_install, state.migrated),
            view: View::new(state, facts, wall_clock),
            pods: PodTable::new(pods),
            enforcement: Enforcement::new(now),
            admission: Admission::default(),
            publisher: Publisher::new(now, setup.seed),
            node_feed: NodeFeed::new(),
            apiserver_health: ApiserverHealth::default(),
            storage: Storage::new(now, STATE_INTERVAL),
            services: Services::new(
                now,
                setup.services,
                setup.config.capabilities.is_userspace(),
                services,
            ),
            route_check: RouteCheck::new(now),
            down_peers: DownPeers::default(),
            foreign_rules: ForeignRules::default(),
            advertisement: Advertisement::default(),
            reported: BTreeMap::new(),
            port_problems: Vec::new(),
            announced: BTreeSet::new(),
            last_sent: LastSent::default(),
            new_checks: BTreeSet::new(),
            checks_in_round: BTreeSet::new(),
            changes: Changes::default(),
            throttle: Throttle::new(now),
            started: now,
            last_advance: now,
            setup,
        }
    }

    /// This is quick. The work that an event causes is done by [`Self::advance`], once for many.
    pub fn handle(&mut self, now: Instant, event: Event) {
        let mut is_state_new = false;
        match event {
            Event::Watch(kind, event) => {
                self.apiserver_health.handle_watch(now, kind, &event);
                if let WatchEvent::Applied(object) = &event
                    && kind == Kind::MeshNode
                    && object.name == self.setup.config.node.as_str()
                {
                    self.publisher.note_member_seen();
                }
                if matches!(event, WatchEvent::ListEnded) {
                    self.reported.remove(&Task::Watch(kind));
                }
                self.node_feed.handle_watch(now, kind, &event);
                if Catalog::KINDS.contains(&kind) {
                    self.services.handle_watch(kind, event);
                } else {
                    is_state_new = self.view.handle_watch(kind, event);
                }
            }
            Event::ApiserverAnswered(at) => self.apiserver_health.answered(at),
            Event::ApiserverFailed(failure) => self.apiserver_health.failed(now, failure),
            Event::KindRefused(kind, failure) => {
                self.apiserver_health.forget_list(kind);
                let problem = Problem::ExternalKindsMissing(failure);
                self.reported.insert(Task::Watch(kind), problem);
            }
            Event::ApiserverFound(address) => is_state_new = self.view.set_apiserver(address),
            Event::ApiserverResolved(servers) => is_state_new = self.view.set_servers(servers),
            Event::Written(kind, result) => self.publisher.finish(now, kind, &result),
            Event::Facts(facts) => {
                if self.view.has_network_changed(&facts) {
                    self.effects
                        .push_back(Effect::NetworkChanged(facts.clone()));
                }
                self.view.set_facts(facts);
            }
            Event::WallClock(time) => self.view.set_wall_clock(time),
            Event::Pods(scan) => {
                if !scan.gone.is_empty() {
                    self.view.mark_pods();
                }
                self.enforcement.forget_local(self.pods.update(now, scan));
            }
            Event::HostChanged => {
                self.enforcement.request();
                self.route_check.host_changed(now);
            }
            Event::FirewallChanged => self.route_check.request(),
            Event::RoutesChecked(failed) => {
                let current = || route_probes(&self.view, &self.pods, &self.policy);
                let was_clear = self.route_check.problems().next().is_none();
                if was_clear && !failed.is_empty() {
                    self.effects.push_back(Effect::RepeatChecks);
                }
                self.route_check.finish(now, failed, current);
            }
            Event::ForeignSandboxes(sandboxes) => {
                let mut gone = self.foreign_rules.set(sandboxes);
                let pods = self.pods.live().values();
                gone.retain(|ip| !pods.clone().any(|pod| pod.addresses.contains(ip)));
                self.enforcement.forget_remote(gone);
            }
            Event::PeerHealth(peer, health) => {
                if self.down_peers.set(now, peer, &health) {
                    self.services.mark_stale();
                    self.view
                        .set_unreachable(self.down_peers.unreachable().cloned().collect());
                }
            }
            Event::KubeProxy(answer) => self.observe_kube_proxy(now, answer),
            Event::ServicesSaved(medium, result) => self.services.copy(medium).finish(now, result),
            Event::Applied(outcome) => self.finish_round(now, outcome),
            Event::Verdict(check, verdict) => is_state_new = self.view.set_verdict(check, verdict),
            Event::Advertised(new) => {
                let old = mem::replace(&mut self.advertisement, new).public_endpoint;
                let both = old.zip(self.advertisement.public_endpoint);
                if both.is_some_and(|(old, new)| old.ip() != new.ip()) {
                    self.effects.push_back(Effect::Reconnect);
                }
            }
            Event::Plugin(id, request) => self.handle_plugin(now, id, request),
            Event::Saved(result) => self.storage.finish(now, result),
            Event::StateLost => self.storage.hurry(now),
            Event::Reported(task, Some(problem)) => drop(self.reported.insert(task, problem)),
            Event::Reported(task, None) => drop(self.reported.remove(&task)),
        }
        if is_state_new {
            self.storage.changed();
        }
        if !self.view.is_plan_current() {
            self.throttle.node_changed(now, self.plan().peers.len());
        }
    }

    /// Does the work that is due.
    pub fn advance(&mut self, now: Instant) {
        self.last_advance = now;
        // A new pod never waits, and its round must have its rules.
        let is_due = self.next_replan().is_some_and(|at| at <= now);
        if is_due || (self.view.is_stale() && self.admission.has_new_pods()) {
            self.throttle.replanned();
            self.replan();
            self.save_essentials(now);
        }
        self.advance_services(now);
        self.try_down_peers(now);
        self.follow_nodes(now);
        if let Some(apply) = self.enforcement.start(now) {
            self.admission.round_started();
            if !apply.desired.blocks().is_empty() {
                self.checks_in_round = mem::take(&mut self.new_checks);
            }
            self.effects.push_back(Effect::Apply(apply));
        }
        if self.can_check_routes() {
            let probes = || route_probes(&self.view, &self.pods, &self.policy);
            let probes = self.route_check.start(now, probes);
            self.effects.extend(probes.map(Effect::CheckRoutes));
        }
        if self.admission.poll_timeout().is_some() {
            let (admission, readiness) = self.admission_and_readiness();
            let replies = admission.poll_prepared(now, &readiness);
            self.effects.extend(
                replies
                    .into_iter()
                    .map(|(id, reply)| Effect::Reply(id, reply)),
            );
        }
        self.announce(now);
        if self.storage.start(now) {
            self.effects.push_back(Effect::Save(self.state().into()));
        }
    }

    fn save_essentials(&mut self, now: Instant) {
        let snapshot = self.view.snapshot();
        let essentials = Essentials::new(self.view.plan(), snapshot);
        if replace(&mut self.last_sent.essentials, essentials) && snapshot.synced {
            self.storage.hurry(now);
        }
    }

    fn follow_nodes(&mut self, now: Instant) {
        let snapshot = self.view.snapshot();
        if !snapshot.synced {
            return;
        }
        self.node_feed.update(&snapshot.nodes);
        let Role {
            relay, apiserver, ..
        } = self.plan().role;
        let server = self.view.reachability().apiserver;
        let is_on_lan = server.is_some_and(|server| self.view.facts().on_link(server.ip()));
        let keeps_watch = relay || apiserver || is_on_lan;
        let relays = if keeps_watch {
            &[]
        } else {
            &self.advertisement.home_relays[..]
        };
        let requests = self.node_feed.poll(now, relays);
        self.effects.extend(requests.into_iter().map(Effect::Nodes));
    }

    fn advance_services(&mut self, now: Instant) {
        let watch = self.services.poll_watch();
        self.effects.extend(watch.map(Effect::WatchServices));
        for medium in Medium::BOTH {
            if self.services.copy(medium).start(now) {
                let stored = self.services.stored();
                self.effects.push_back(Effect::SaveServices(medium, stored));
            }
        }
    }

    /// A node that is passed over because it is down gets no traffic that would show it is back.
    fn try_down_peers(&mut self, now: Instant) {
        let plan = self.view.plan();
        let is_wanted = |name: &NodeName| {
            let peer = plan.peers.get(name);
            peer.is_some_and(|peer| self.services.has_endpoints_in(&peer.allowed_ips()))
                || plan
                    .external
                    .routes
                    .values()
                    .any(|route| route.nodes.contains(name))
        };
        let tries = self.down_peers.poll_tries(now, is_wanted);
        self.effects.extend(tries.into_iter().map(Effect::WakePeer));
        self.view
            .set_unreachable(self.down_peers.unreachable().cloned().collect());
    }

    /// A node without blocks cannot serve, and its kube-proxy may be waiting for the mesh.
    fn observe_kube_proxy(&mut self, now: Instant, answer: KubeProxyAnswer) {
        let blocks = self.view.plan().blocks();
        if !blocks.is_empty() {
            self.services.observe_kube_proxy(now, answer, blocks);
        }
    }

    pub(super) fn viewpoint(&self) -> Viewpoint {
        let node = self.setup.config.node.clone();
        let plan = self.plan();
        let peers = self.down_peers.unreachable();
        let peers = peers.filter_map(|name| plan.peers.get(name));
        let ranges = peers.flat_map(|peer| peer.allowed_ips());
        let own = self.view.snapshot().nodes.get(&node);
        Viewpoint {
            zone: own.and_then(|own| own.zone.clone()),
            node,
            addresses: plan.network.own_addresses.clone(),
            unreachable: merge_ranges(ranges.map(bounds).collect()),
        }
    }

    /// Tells the node that `advance` has just taken this long.
    pub fn throttle(&mut self, now: Instant, spent: Duration) {
        if self.next_replan().is_none() {
            self.throttle.spend(now, spent);
        }
    }

    fn can_check_routes(&self) -> bool {
        self.tracks_connections() && self.enforcement.is_settled() && self.view.is_plan_current()
    }

    fn next_replan(&self) -> Option<Instant> {
        let is_urgent = self.view.are_pods_stale() || self.services.is_stale();
        let at = self.throttle.next_replan(is_urgent);
        (is_urgent || self.view.is_stale()).then_some(at)
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    /// Returns `None` if nothing is due before the next event.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let timeouts = [
            self.next_replan(),
            self.enforcement.poll_timeout(),
            self.admission.poll_timeout(),
            self.publisher.poll_timeout(self.last_advance),
            self.node_feed.poll_timeout(self.last_advance),
            self.storage.poll_timeout(),
            self.services.poll_timeout(),
            self.route_check
                .poll_timeout()
                .filter(|_| self.can_check_routes()),
        ];
        timeouts.into_iter().flatten().min()
    }

    pub fn plan(&self) -> &Plan {
        self.view.plan()
    }

    /// Says whether pods can be added.
    pub fn is_ready(&self) -> bool {
        !self.enforcement.ready_blocks().is_empty()
    }

    /// Says whether the kernel is sure to be tracking connections.
    pub fn tracks_connections(&self) -> bool {
        !self.setup.config.capabilities.is_userspace()
    }

    pub fn has_ipv6_pods(&self) -> bool {
        let mut blocks = self.plan().blocks().iter();
        blocks.any(|block| block.cidr().is_ipv6())
    }

    pub fn state(&self) -> State {
        State {
            new_install: self.policy.new_install,
            migrated: self.policy.migrated,
            had_ipv6_pods: self.has_ipv6_pods(),
            ..self.view.state()
        }
    }

    fn handle_plugin(&mut self, now: Instant, id: RequestId, request: PluginRequest) {
        match request {
            PluginRequest::Ready { blocks } => {
                self.setup.runtime_mismatch = None;
                let reply = self.admission_and_readiness().1.check(&blocks);
                self.effects.push_back(Effect::Reply(id, reply));
            }
            PluginRequest::Prepare { blocks } => self.admission.prepare(now, id, blocks),
            PluginRequest::Attach {
                blocks,
                attachment,
                spent,
            } => {
                // The test pod of `meshd doctor` has no name, and does not come from the runtime.
                if attachment.pod.is_some() {
                    self.setup.runtime_mismatch = None;
                }
                let conflict = |mapping: &_| port_conflict(*mapping, self.setup.ports, self.plan());
                if let Some(conflict) = attachment.host_ports.iter().find_map(conflict) {
                    let refusal = format!("{conflict}; give the pod another");
                    return self.effects.push_back(Effect::Reply(id, Err(refusal)));
                }
                self.enforcement.forget_local(self.pods.attach(attachment));
                self.enforcement.request();
                self.view.mark_pods();
                self.admission.attach(now, id, blocks, spent);
            }
        }
    }

    fn replan(&mut self) {
        let are_pods_stale = self.view.replan(&self.setup.config, &mut self.changes);
        if !self.changes.checks.is_empty() {
            self.new_checks.append(&mut self.changes.checks);
            self.enforcement.request();
        }
        let Snapshot {
            endpoints, service, ..
        } = self.view.snapshot();
        if !service.vips.is_empty()
            && replace(
                &mut self.last_sent.apiserver,
                (endpoints.clone(), service.vips.clone()),
            )
        {
            let (endpoints, vips) = self.last_sent.apiserver.clone();
            self.effects
                .push_back(Effect::ApiserverAddresses { endpoints, vips });
        }
        if !self.plan().blocks().is_empty() {
            self.tell_mesh();
            if self.view.remember_route_nodes() {
                self.storage.changed();
            }
            if are_pods_stale {
                self.evaluate_pods();
            }
        }

        let services = self.services.update(self.viewpoint());
        let plan = self.view.plan();
        if plan.network != self.enforcement.desired().network {
            self.route_check.plan_changed();
        }
        let (host_ports, port_problems) = self.pods.host_ports(self.setup.ports, plan);
        self.port_problems = port_problems;
        let has_policies = !self.view.snapshot().policies.is_empty();
        self.enforcement.want(Desired {
            network: plan.network.clone(),
            needs_block: !plan.missing_blocks.is_empty(),
            pods: self.pods.live().clone(),
            policy: self.policy.policy.clone(),
            keeps_policy: has_policies || !self.policy.policy.rules.isolated.is_empty(),
            host_ports,
            stale_routes: self.policy.leftovers.stale_routes.clone(),
            former_pods: self.policy.leftovers.reserved.clone(),
            services,
            serves_services: self.services.is_serving(),
            health_check_ports: self.services.health_check_ports().clone(),
        });
        if !self.plan().blocks().is_empty() {
            self.tell_firewalls();
        }
    }

    fn tell_mesh(&mut self) {
        let plan = self.view.plan();
        let overlay = plan.blocks().iter().map(|block| block.overlay()).collect();
        if replace(&mut self.last_sent.mesh, (overlay, plan.role.clone()))
            | !self.changes.peers.is_empty()
        {
            let (overlay, role) = self.last_sent.mesh.clone();
            let names = mem::take(&mut self.changes.peers).into_iter();
            let peers = names
                .map(|name| (name.clone(), plan.tunnel(&name).cloned()))
                .collect();
            self.effects.push_back(Effect::UpdatePeers(PeerUpdate {
                overlay,
                role,
                peers,
            }));
        }
    }

    fn tell_firewalls(&mut self) {
        let is_userspace = self.setup.config.capabilities.is_userspace();
        let ports = self.enforcement.desired().input_ports(is_userspace);
        let rules = foreign_firewall::accept_rules(&self.plan().role, self.setup.ports, ports);
        if replace(&mut self.last_sent.accept_rules, rules) {
            self.effects
                .push_back(Effect::OpenFirewalls(self.last_sent.accept_rules.clone()));
        }
    }

    fn evaluate_pods(&mut self) {
        let inputs = pod_inputs(&self.setup, &self.view, &self.pods);
        let stored = (self.policy.new_install, self.policy.migrated);
        self.enforcement
            .forget_remote(self.policy.update(inputs, self.view.facts()));
        if stored != (self.policy.new_install, self.policy.migrated) {
            self.storage.changed();
        }
        if self.view.watch_workloads(self.policy.needs_workloads) {
            self.effects
                .push_back(Effect::WatchWorkloads(self.policy.needs_workloads));
        }
    }

    fn finish_round(&mut self, now: Instant, outcome: Outcome) {
        self.enforcement.finish(outcome);
        let (admission, readiness) = self.admission_and_readiness();
        let replies = admission.round_finished(now, &readiness);
        self.effects.extend(
            replies
                .into_iter()
                .map(|(id, reply)| Effect::Reply(id, reply)),
        );
        for check in mem::take(&mut self.checks_in_round) {
            let verdict = self.view.reachability().verdicts.get(&check).copied();
            self.effects
                .push_back(match self.plan().checks.get(&check) {
                    Some(plan) => Effect::StartCheck(check, plan.clone(), verdict),
                    None => Effect::StopCheck(check),
                });
        }
    }

    /// Returns the slots that a former CNI's pods have, or that other plugins' rules catch.
    pub(super) fn reserved_slots(&self) -> Vec<Slot> {
        let mut reserved = self.policy.leftovers.reserved.clone();
        let caught = self.foreign_rules.slots(self.plan().blocks());
        reserved.extend(caught.filter(|slot| !self.pods.live().contains_key(slot)));
        reserved.sort();
        reserved.dedup();
        reserved
    }

    fn admission_and_readiness(&mut self) -> (&mut Admission, Readiness<'_>) {
        let planned = || self.view.plan().problems.first().cloned();
        let reserved = self.reserved_slots();
        let readiness = Readiness {
            blocks: self.enforcement.ready_blocks(),
            blocking_problem: self.enforcement.blocking_problem().or_else(planned),
            is_applying: self.enforcement.is_in_flight(),
            listing: self.policy.listing,
            is_apiserver_failing: self.apiserver_health.is_failing(),
            has_apiserver_answered: self.apiserver_health.has_answered(),
            knows_foreign_sandboxes: self.foreign_rules.are_known(),
            reserved,
            pods: &self.pods,
        };
        (&mut self.admission, readiness)
    }
}

pub(super) fn pod_inputs<'a>(
    setup: &'a Setup,
    view: &'a View,
    pods: &'a PodTable,
) -> PodInputs<'a> {
    PodInputs {
        node: &setup.config.node,
        plan: view.plan(),
        snapshot: view.snapshot(),
        workloads: view.workloads(),
        attachments: pods.live(),
    }
}

fn route_probes(view: &View, pods: &PodTable, policy: &PolicyState) -> Vec<RouteProbe> {
    let blocks = view.plan().blocks();
    let is_free =
        |slot: &Slot| !pods.live().contains_key(slot) && !policy.leftovers.reserved.contains(slot);
    let free = Block::slots(blocks).map(Slot).rfind(is_free);
    route_check::probes(view.plan(), free)
}

/// Stores a value, and says whether it differs from the last.
fn replace<T: PartialEq>(stored: &mut T, value: T) -> bool {
    mem::replace(stored, value) != *stored
}
