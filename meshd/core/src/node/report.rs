//! Puts together what `meshd status` says.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::setup::Setup;
use super::view::View;
use crate::desired::Desired;
use crate::migration::Leftovers;
use crate::model::{Advertisement, Block, Check, NodeName, PathKind};
use crate::overview::NodeOverview;
use crate::plan::{AcceptedPeer, Plan, RoutePlan, Vip};
use crate::problem::Problem;
use crate::status::{
    ApiserverStatus, Contact, Latencies, MeshPeerStatus, MeshRouteStatus, NodeStatus, Offloads,
    PeerStatus, ServedBy, ServicesStatus, Status, TargetStatus, VipStatus,
};

/// The part of the status that the mesh and the tunnel know.
#[derive(Default)]
pub struct TunnelStatus {
    pub peers: Vec<PeerStatus>,
    /// This node's MeshPeers, by their names in the tunnel.
    pub contacts: BTreeMap<NodeName, Contact>,
    pub offloads: Offloads,
    pub drops: BTreeMap<String, u64>,
}

/// The part that the node knows.
pub(super) struct Report<'a> {
    pub(super) setup: &'a Setup,
    pub(super) view: &'a View,
    pub(super) desired: &'a Desired,
    pub(super) leftovers: &'a Leftovers,
    pub(super) reserved_slots: usize,
    pub(super) advertisement: &'a Advertisement,
    pub(super) latencies: &'a Latencies,
    pub(super) is_ready: bool,
    pub(super) apiserver_silence: Option<Duration>,
    pub(super) problems: Vec<Problem>,
    pub(super) advice: Vec<Problem>,
    pub(super) is_checking_routes: bool,
    pub(super) services: ServicesStatus,
    pub(super) is_listing_services: bool,
}

impl Report<'_> {
    pub(super) fn status(
        mut self,
        TunnelStatus {
            peers,
            contacts,
            offloads,
            drops,
        }: TunnelStatus,
    ) -> Status {
        let plan = self.view.plan();
        let port = self.setup.ports.public;
        if self.problems.is_empty() && !self.is_ready {
            self.problems.push(Problem::NotReady);
        }
        let down = peers
            .iter()
            .filter(|peer| peer.selected.path == PathKind::Down);
        self.problems.extend(down.map(|peer| Problem::PeerDown {
            node: peer.name.clone(),
            port,
        }));

        let planned: BTreeSet<_> = plan
            .notes
            .iter()
            .chain(&plan.external.notes)
            .map(Problem::finding)
            .collect();
        let mut notes = Vec::from_iter(port_advice(plan, &peers, port));
        notes.extend(
            offloads
                .refused
                .iter()
                .cloned()
                .map(Problem::OffloadRefused),
        );
        notes.append(&mut self.advice);
        let missing = &self.setup.config.capabilities.missing;
        notes.extend((!missing.is_empty()).then(|| Problem::NoNftables(missing.clone())));
        notes.extend(self.setup.config.join_redirect.map(Problem::JoinRedirect));
        notes.extend((!self.setup.confined).then_some(Problem::NotConfined));
        Status {
            version: self.setup.version.clone(),
            node: self.node(),
            apiserver: ApiserverStatus {
                address: self.view.reachability().apiserver,
                age_seconds: self.apiserver_silence.map(|silence| silence.as_secs_f64()),
            },
            vips: plan.network.vips.iter().map(describe_vip).collect(),
            services: self.services,
            peers,
            mesh_peers: self.mesh_peers(&contacts),
            mesh_routes: plan.external.routes.iter().map(describe_route).collect(),
            offloads,
            cni_adds: self.latencies.clone(),
            drops,
            pending: self.pending(),
            problems: self.problems.iter().map(Problem::finding).collect(),
            notes: planned
                .into_iter()
                .chain(notes.iter().map(Problem::finding))
                .collect(),
        }
    }

    fn mesh_peers(&self, contacts: &BTreeMap<NodeName, Contact>) -> Vec<MeshPeerStatus> {
        let peers = self.view.plan().external.peers.iter();
        let each = peers.map(|(name, peer)| MeshPeerStatus {
            name: name.clone(),
            address: peer.address,
            node: peer.node.clone(),
            expired: peer.is_expired(self.view.circumstances().now),
            contact: contacts
                .get(&AcceptedPeer::tunnel_name(name))
                .copied()
                .unwrap_or_default(),
        });
        each.collect()
    }

    fn pending(&self) -> Vec<String> {
        let plan = self.view.plan();
        let is_seeking_relay = !plan.role.relay
            && self.advertisement.home_relays.is_empty()
            && plan.peers.values().any(|peer| peer.relay);
        let verdicts = &self.view.reachability().verdicts;
        let checks = plan.checks.keys();
        let mut undecided = checks.filter(|check| !verdicts.contains_key(check));
        let is_kubelet = |check: &Check| matches!(check, Check::Kubelet(_));
        let mut routes = plan.external.routes.iter();
        let is_waiting = |(name, route): (&String, &RoutePlan)| {
            let mut refused = plan.external.problems.iter().filter_map(Problem::subject);
            route.via.is_none() && refused.all(|subject| subject.name != *name)
        };
        let pending = [
            (
                "the apiserver's addresses",
                undecided.clone().any(|check| !is_kubelet(check)),
            ),
            ("other nodes' addresses", undecided.any(is_kubelet)),
            ("the routes of real packets", self.is_checking_routes),
            ("the path to a relay", is_seeking_relay),
            (
                "whether each MeshRoute's nodes serve it",
                routes.any(is_waiting),
            ),
            ("the cluster's Services", self.is_listing_services),
            (
                "whether kube-proxy serves Services",
                self.services.served_by == ServedBy::Undecided && !self.is_listing_services,
            ),
        ];
        let pending = pending.into_iter().filter(|(_, is_pending)| *is_pending);
        pending.map(|(name, _)| name.into()).collect()
    }

    fn node(&self) -> NodeStatus {
        let Self {
            setup,
            view,
            desired,
            leftovers,
            advertisement,
            ..
        } = self;
        let blocks = view.plan().blocks();
        let port = setup.ports.public;
        let slots = if blocks.is_empty() {
            0
        } else {
            Block::slots(blocks).len()
        };
        let addresses = view.facts().underlay().map(|address| address.network.ip());
        NodeStatus {
            name: setup.config.node.clone(),
            ready: self.is_ready,
            dataplane: setup.config.capabilities.dataplane,
            public_key: setup.key,
            pod_cidrs: blocks.to_vec(),
            overlay: blocks.iter().map(|block| block.overlay()).collect(),
            pods: desired.pods.len(),
            free_addresses: slots.saturating_sub(desired.pods.len() + self.reserved_slots),
            isolated_pods: desired.policy.rules.isolated.len(),
            pods_to_restart: leftovers
                .to_restart
                .iter()
                .map(ToString::to_string)
                .collect(),
            mtu: setup.mtu,
            port,
            tcp_only: setup.tcp_only,
            endpoints: addresses.map(|ip| (ip, port).into()).collect(),
            public_endpoint: advertisement.public_endpoint,
            mapped_endpoint: advertisement.mapped_endpoint,
            relay: view.plan().role.relay,
            relays: view.plan().relays.chosen.clone(),
            home_relays: advertisement.home_relays.clone(),
        }
    }
}

fn describe_route((name, route): (&String, &RoutePlan)) -> MeshRouteStatus {
    MeshRouteStatus {
        name: name.clone(),
        ranges: route.ranges.clone(),
        nodes: route.nodes.clone(),
        via: route.via.clone(),
    }
}

fn describe_vip(vip: &Vip) -> VipStatus {
    let targets = vip.targets.iter().map(|target| TargetStatus {
        address: target.address,
        why: target.reason.to_string(),
    });
    VipStatus {
        address: vip.address,
        targets: targets.collect(),
    }
}

/// Names the port to open wherever traffic is passing through the apiserver.
fn port_advice(plan: &Plan, peers: &[PeerStatus], own_port: u16) -> Option<Problem> {
    let mut slow = peers
        .iter()
        .filter(|peer| peer.selected.path == PathKind::RelayApiserver);
    let node = slow.clone().next()?.name.clone();
    let relay = slow.find_map(|peer| {
        let first_hop = peer.selected.relay.as_ref().unwrap_or(&peer.name);
        plan.peers
            .get_key_value(first_hop)
            .filter(|(_, relay)| relay.apiserver)
    });
    Some(Problem::RelayThroughApiserver {
        node,
        relay: relay.map(|(name, _)| name.clone()),
        port: relay.map_or(own_port, |(_, relay)| relay.port),
    })
}

/// Returns what the cluster knows of a node, for the case that it does not answer.
pub(super) fn silent_overview(view: &View, here: &NodeName, name: &NodeName) -> NodeOverview {
    let peer = view.plan().peers.get(name);
    let member = view.snapshot().member(name);
    let public_address = member.and_then(|member| {
        member
            .public_endpoint
            .map(|seen| seen.ip())
            .or(member.addresses.first().copied())
    });
    let external = &view.plan().external;
    let own_peers = external
        .peers
        .iter()
        .filter(|(_, peer)| peer.node == *name && !peer.is_expired(view.circumstances().now));
    let own_routes = external
        .routes
        .iter()
        .filter(|(_, route)| route.nodes.contains(name));
    NodeOverview {
        name: name.clone(),
        answered: false,
        version: member.map_or_default(|member| member.version.clone()),
        pod_cidrs: peer.map_or_default(|peer| peer.blocks.clone()),
        pods: 0,
        relay: peer.is_some_and(|peer| peer.relay),
        public_address,
        links: Vec::new(),
        mesh_peers: own_peers.map(|(name, _)| name.clone()).collect(),
        mesh_routes: own_routes.map(|(name, _)| name.clone()).collect(),
        pending: Vec::new(),
        notes: Vec::new(),
        problems: vec![
            Problem::NoAnswer {
                here: here.clone(),
                node: name.clone(),
            }
            .finding(),
        ],
    }
}
