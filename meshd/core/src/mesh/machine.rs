//! The state machine of the mesh: changes of peers and events of the tunnel go in, and
//! [`MeshEffect`]s come out.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hints::{HintTracker, Hints};
use super::peers::{Peer, Peers, dns_names};
use crate::model::{
    Advertisement, Block, HostFacts, MembershipChange, NodeName, PathKind, PathStatus, PeerHealth,
    PeerId, Resolved, Route, TunnelEvent, Via, is_routable,
};
use crate::paths::{Action, PathReport, Paths, Site};
use crate::plan::{PeerPlan, Role};

/// Further addresses of an endpoint's DNS name are ignored.
const ADDRESSES_PER_NAME: usize = 4;

/// What has changed in the plan, as far as the mesh depends on it.
#[derive(Debug)]
pub struct PeerUpdate {
    pub overlay: Vec<IpAddr>,
    pub role: Role,
    /// The peers that have changed. `None` means that a node is no peer any more.
    pub peers: Vec<(NodeName, Option<Arc<PeerPlan>>)>,
}

#[derive(Debug, PartialEq)]
pub enum MeshEffect {
    UpdateMembers(MembershipChange),
    Initiate(PeerId, Vec<Via>),
    /// Send a control message, padded to a packet of `size` bytes.
    Send {
        peer: PeerId,
        via: Via,
        message: Vec<u8>,
        size: u16,
        hop_limit: Option<u8>,
    },
    SendEmpty {
        via: Via,
        hop_limit: Option<u8>,
    },
    SetRoute(PeerId, Option<Route>),
    CloseStream(Via),
    /// Whether other nodes may open streams to this one.
    AcceptStreams(bool),
    Health(NodeName, PeerHealth),
    Advertise(Advertisement),
    /// Keep these DNS names resolved. While a peer is down its name may be about to change, so the
    /// lookups are then urgent.
    Resolve {
        names: BTreeSet<String>,
        is_urgent: bool,
    },
    SaveHints,
}

pub struct Mesh {
    node: NodeName,
    paths: Paths,
    site: Site,
    peers: Peers,
    overlay: Vec<IpAddr>,
    relay: bool,
    names: BTreeSet<String>,
    resolved: Resolved,
    has_peer_down: bool,
    advertisement: Advertisement,
    hints: HintTracker,
    /// The peers of the last daemon, until they have been called on.
    inherited: Hints,
    effects: VecDeque<MeshEffect>,
}

impl Mesh {
    pub fn new(now: Instant, node: NodeName, site: Site, inherited: Hints, first_id: u32) -> Self {
        Self {
            node,
            paths: Paths::new(now, first_id.into()),
            site,
            peers: Peers::new(first_id),
            overlay: Vec::new(),
            relay: false,
            names: BTreeSet::new(),
            resolved: Resolved::new(),
            has_peer_down: false,
            advertisement: Advertisement::default(),
            hints: HintTracker::default(),
            inherited,
            effects: VecDeque::new(),
        }
    }

    /// This costs the same in a cluster of any size, unless a relay or a DNS name is concerned.
    pub fn update(
        &mut self,
        now: Instant,
        PeerUpdate {
            overlay,
            role,
            peers,
        }: PeerUpdate,
    ) {
        let known = peers
            .iter()
            .filter_map(|(name, _)| Some(&self.peers.get(name)?.plan));
        let mut concerned = known.chain(peers.iter().filter_map(|(_, plan)| plan.as_ref()));
        let concerns_relay = concerned.clone().any(|plan| plan.relay);
        let concerns_name = concerned.any(|plan| dns_names(plan).next().is_some());

        let mut change = MembershipChange {
            overlay,
            relay: role.relay,
            ..Default::default()
        };
        for (name, plan) in &peers {
            self.set_peer(now, name, plan.clone(), &mut change);
        }
        if self.has_peer_down {
            self.look_for_down_peers();
        }
        self.tell_tunnel(change);
        self.effects
            .push_back(MeshEffect::AcceptStreams(role.relay || role.apiserver));
        if concerns_name {
            self.set_names();
        }
        if concerns_relay {
            self.describe_all(now);
        } else {
            peers.iter().for_each(|(name, _)| self.describe(now, name));
        }
        let port = self.site.port;
        self.site.external = role
            .external_ips
            .iter()
            .map(|ip| (*ip, port).into())
            .collect();
        self.paths.set_site(now, self.site.clone());
        for (name, hint) in mem::take(&mut self.inherited) {
            match self.peers.get(&name) {
                // With a route, WireGuard's own timers repeat an initiation that is lost.
                Some(&Peer { id, ref plan }) if plan.is_external => {
                    if let Some(via) = hint {
                        self.handle_event(now, id, TunnelEvent::Heard(via));
                        self.effects.push_back(MeshEffect::Initiate(id, vec![via]));
                    }
                }
                Some(peer) => self.paths.wake(now, peer.id, hint),
                None => {}
            }
        }
        if let Some(silent) = role.apiserver_silent {
            self.paths.set_apiserver_silent(now, silent);
        }
    }

    fn set_peer(
        &mut self,
        now: Instant,
        name: &NodeName,
        plan: Option<Arc<PeerPlan>>,
        change: &mut MembershipChange,
    ) {
        // A node with a new key is a new peer.
        let old = self.peers.get(name).map(Peer::config);
        if old.as_ref().map(|old| old.key) != plan.as_ref().map(|plan| plan.key)
            && let Some(Peer { id, .. }) = self.peers.remove(name)
        {
            self.hints.set(now, name, None);
            self.paths.remove_peer(now, id);
            change.removed.push(id);
            self.effects
                .push_back(MeshEffect::Health(name.clone(), PeerHealth::default()));
        }
        if let Some(plan) = plan {
            self.peers.insert(name, plan);
            let new = self.peers.get(name).map(Peer::config);
            change
                .updated
                .extend(new.filter(|new| Some(new) != old.as_ref()));
        }
    }

    fn tell_tunnel(&mut self, mut change: MembershipChange) {
        let has_new_overlay =
            mem::replace(&mut self.overlay, change.overlay.clone()) != self.overlay;
        let has_new_role = mem::replace(&mut self.relay, change.relay) != self.relay;
        if has_new_overlay {
            change.updated = self.peers.iter().map(|(_, peer)| peer.config()).collect();
        }
        let has_new_peers = !change.updated.is_empty() || !change.removed.is_empty();
        if has_new_overlay || has_new_role || has_new_peers {
            self.effects.push_back(MeshEffect::UpdateMembers(change));
        }
    }

    fn set_names(&mut self) {
        if mem::replace(&mut self.names, self.peers.dns_names()) != self.names {
            self.resolved.retain(|name, _| self.names.contains(name));
            self.ask_for_lookups();
        }
    }

    fn look_for_down_peers(&mut self) {
        let has_peer_down = self.paths.awake().any(|peer| self.paths.is_down(peer));
        if mem::replace(&mut self.has_peer_down, has_peer_down) != has_peer_down {
            self.ask_for_lookups();
        }
    }

    fn ask_for_lookups(&mut self) {
        let names = self.names.clone();
        let is_urgent = self.has_peer_down;
        self.effects
            .push_back(MeshEffect::Resolve { names, is_urgent });
    }

    fn describe(&mut self, now: Instant, name: &NodeName) {
        if let Some((id, spec)) = self.peers.spec(&self.node, name, &self.resolved) {
            self.paths.set_peer(now, id, spec);
        }
    }

    fn describe_all(&mut self, now: Instant) {
        let names: Vec<_> = self.peers.iter().map(|(name, _)| name.clone()).collect();
        names.iter().for_each(|name| self.describe(now, name));
    }

    /// A lookup that fails is not passed on, so it takes nothing away.
    pub fn set_resolved(&mut self, now: Instant, name: &str, mut addresses: Vec<IpAddr>) {
        addresses.retain(|ip| is_routable(*ip));
        addresses.truncate(ADDRESSES_PER_NAME);
        if self.names.contains(name) && self.resolved.get(name) != Some(&addresses) {
            self.resolved.insert(name.into(), addresses);
            self.describe_all(now);
        }
    }

    pub fn set_facts(&mut self, now: Instant, facts: &HostFacts) {
        let port = self.site.port;
        let interfaces = facts
            .underlay()
            .map(|address| (address.network.ip(), port).into());
        self.site.interfaces = interfaces.collect();
        let lans = facts.underlay().filter(|address| address.broadcast);
        self.site.lans = lans.map(|address| address.network).collect();
        self.paths.set_site(now, self.site.clone());
    }

    /// The router now forwards this address to the tunnel's port.
    pub fn set_mapping(&mut self, now: Instant, mapped: Option<SocketAddr>) {
        self.site.mapped = mapped;
        self.paths.set_site(now, self.site.clone());
    }

    /// Forgets all that was learned about paths.
    pub fn restart(&mut self, now: Instant) {
        self.paths.moved(now);
    }

    /// Finds out whether a peer can be reached, as traffic to it would.
    pub fn wake(&mut self, now: Instant, name: &NodeName) {
        if let Some(peer) = self.peers.get(name) {
            self.paths.wake(now, peer.id, None);
        }
    }

    /// Starts to try every path to a peer, and returns for how long, if there is such a peer.
    pub fn probe_all(&mut self, now: Instant, name: &NodeName) -> Option<Duration> {
        self.paths.probe_all(now, self.peers.get(name)?.id)
    }

    pub fn handle_event(&mut self, now: Instant, peer: PeerId, event: TunnelEvent) {
        let name = self.peers.name(peer);
        let is_external =
            |name: &&NodeName| self.peers.get(name).is_some_and(|one| one.plan.is_external);
        match (name.filter(is_external), event) {
            (None, event) => self.paths.handle_event(now, peer, event),
            // As in stock WireGuard, a MeshPeer is wherever its last authentic packet came from.
            (Some(name), TunnelEvent::Session(via) | TunnelEvent::Heard(via))
                if self.hints().get(name) != Some(&Some(via)) =>
            {
                self.hints.set(now, name, Some(via));
                let route = Route {
                    via,
                    mtu: self.site.pod_mtu,
                };
                self.effects
                    .push_back(MeshEffect::SetRoute(peer, Some(route)));
            }
            (Some(_), _) => {}
        }
    }

    pub fn handle_stream_closed(&mut self, now: Instant, via: Via) {
        self.paths.handle_stream_closed(now, via);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.paths.handle_timeout(now);
        if self.hints.take_due(now) {
            self.effects.push_back(MeshEffect::SaveHints);
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        self.hints
            .poll_timeout()
            .into_iter()
            .fold(self.paths.poll_timeout(), Instant::min)
    }

    pub fn poll_effect(&mut self, now: Instant) -> Option<MeshEffect> {
        while self.effects.is_empty()
            && let Some(action) = self.paths.poll_action()
        {
            self.translate(now, action);
        }
        self.effects.pop_front().or_else(|| self.advertise(now))
    }

    fn translate(&mut self, now: Instant, action: Action) {
        let effect = match action {
            Action::Initiate(peer, vias) => MeshEffect::Initiate(peer, vias),
            Action::Send {
                peer,
                via,
                message,
                size,
                hop_limit,
            } => MeshEffect::Send {
                peer,
                via,
                message,
                size,
                hop_limit,
            },
            Action::SendEmpty { via, hop_limit } => MeshEffect::SendEmpty { via, hop_limit },
            Action::Route(peer, route) => {
                if let Some(name) = self.peers.name(peer) {
                    self.hints.set(now, name, route.map(|route| route.via));
                }
                MeshEffect::SetRoute(peer, route)
            }
            Action::Close(via) => MeshEffect::CloseStream(via),
            Action::Health(peer) => {
                self.look_for_down_peers();
                let Some(name) = self.peers.name(peer) else {
                    return;
                };
                MeshEffect::Health(name.clone(), self.paths.health(peer))
            }
        };
        self.effects.push_back(effect);
    }

    fn advertise(&mut self, now: Instant) -> Option<MeshEffect> {
        let relays = self
            .paths
            .home_relays()
            .iter()
            .filter_map(|id| self.peers.name(*id));
        let advertisement = Advertisement {
            public_endpoint: self.paths.public_endpoint(),
            mapped_endpoint: self.paths.mapped_endpoint(),
            home_relays: relays.cloned().collect(),
            is_reachable: self.paths.is_reachable(now),
        };
        let is_new = mem::replace(&mut self.advertisement, advertisement) != self.advertisement;
        is_new.then(|| MeshEffect::Advertise(self.advertisement.clone()))
    }
}

/// Questions, which change nothing.
impl Mesh {
    pub fn hints(&self) -> &Hints {
        self.hints.hints()
    }

    /// See [`Paths::uplink_round_trip`].
    pub fn uplink_round_trip(&self) -> Duration {
        self.paths.uplink_round_trip()
    }

    pub fn is_down(&self, name: &NodeName) -> bool {
        self.id_of(name).is_none_or(|id| self.paths.is_down(id))
    }

    pub fn id_of(&self, name: &NodeName) -> Option<PeerId> {
        self.peers.get(name).map(|peer| peer.id)
    }

    pub fn name_of(&self, id: PeerId) -> Option<&NodeName> {
        self.peers.name(id)
    }

    /// Returns each peer with its blocks and its selected path.
    pub fn peers(&self) -> impl Iterator<Item = (&NodeName, PeerId, &[Block], PathStatus)> {
        self.peers.iter().filter_map(|(name, peer)| {
            let path = self.path_status(&self.paths.report(peer.id)?);
            Some((name, peer.id, &peer.plan.blocks[..], path))
        })
    }

    /// Returns each of this node's MeshPeers, with where it was last heard from.
    pub fn external_peers(&self) -> impl Iterator<Item = (&NodeName, PeerId, Option<SocketAddr>)> {
        let external = self.peers.iter().filter(|(_, peer)| peer.plan.is_external);
        external.map(|(name, peer)| {
            let via = self.hints().get(name).copied().flatten();
            (name, peer.id, via.and_then(Via::udp_address))
        })
    }

    /// Returns a peer's selected path, and then the others that answer.
    pub fn paths_to(&self, name: &NodeName) -> Option<Vec<PathStatus>> {
        let id = self.peers.get(name)?.id;
        let reports = self
            .paths
            .report(id)
            .into_iter()
            .chain(self.paths.alternatives(id));
        Some(reports.map(|report| self.path_status(&report)).collect())
    }

    fn path_status(&self, report: &PathReport) -> PathStatus {
        let route = report.route.filter(|_| report.kind < PathKind::Idle);
        let relay = route.and_then(|route| match route.via {
            Via::Relay(relay) => Some(relay),
            _ => None,
        });
        let first_hop = match relay {
            Some(relay) => self.paths.report(relay).and_then(|report| report.route),
            None => route,
        };
        PathStatus {
            path: report.kind,
            endpoint: first_hop.and_then(|route| match route.via {
                Via::Tcp(address) => Some(address),
                via => via.udp_address(),
            }),
            relay: relay.and_then(|relay| self.peers.name(relay)).cloned(),
            mtu: route.map(|route| route.mtu),
            round_trip_ms: report.round_trip.map(|time| time.as_secs_f64() * 1e3),
            loss: report.loss,
        }
    }
}
