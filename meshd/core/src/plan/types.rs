//! What a plan consists of.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use crate::model::{
    AddressRange, Block, Check, HostPort, NodeName, PublicKey, Redirect, RoutedRange,
};
use crate::problem::Problem;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub network: Arc<Network>,
    pub role: Role,
    pub relays: Relays,
    pub missing_blocks: Vec<MissingBlock>,
    pub peers: BTreeMap<NodeName, Arc<PeerPlan>>,
    pub checks: BTreeMap<Check, CheckPlan>,
    pub external: ExternalPlan,
    /// What is wrong with this node. Each of these also becomes an Event.
    pub problems: BTreeSet<Problem>,
    /// What is wrong with other nodes.
    pub notes: BTreeSet<Problem>,
}

impl Plan {
    /// Returns this node's pod CIDRs. While there are none, nothing else is put into force.
    pub fn blocks(&self) -> &[Block] {
        &self.network.blocks
    }

    /// Returns what the tunnel is told about a node, or about one of this node's MeshPeers.
    pub fn tunnel(&self, name: &NodeName) -> Option<&Arc<PeerPlan>> {
        self.external.tunnels.get(name).or(self.peers.get(name))
    }
}

/// The part of the plan that the host and the data plane put into force.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// This node's pod CIDRs, in the order of a pod's addresses.
    pub blocks: Vec<Block>,
    /// The other nodes' pod CIDRs, and the ranges that MeshPeers' addresses lie in.
    pub remote_blocks: BTreeMap<Block, BlockRoute>,
    /// Which new connections to other nodes' addresses go into the mesh.
    /// The values are shared, which makes a large map much quicker to copy and to compare.
    pub steering: BTreeMap<IpAddr, Arc<Steering>>,
    /// The apiservers that answer on the underlay. Connections to these are never steered.
    pub exempt_ports: BTreeSet<SocketAddr>,
    /// The addresses that the node needs to stay in the cluster. The host's connections to these
    /// are never steered.
    pub protected_addresses: BTreeSet<IpAddr>,
    pub vips: Vec<Vip>,
    /// The host's addresses, with the overlay addresses and without those of Services.
    pub own_addresses: BTreeSet<IpAddr>,
    /// The subnets of the host's links.
    pub own_subnets: Vec<IpNetwork>,
    /// The local addresses that belong to Services, and so have no host ports.
    pub service_addresses: Vec<IpAddr>,
    pub no_masquerade: Vec<IpNetwork>,
    /// The peers' overlay addresses, each with the InternalIP that a NodePort shows in its place.
    pub node_addresses: BTreeMap<IpAddr, IpAddr>,
    /// Each of these is in force while the host would reach its private address by the mesh.
    pub balancer_redirects: Vec<Redirect>,
    /// `meshd join` has a table of its own for this.
    pub join_redirect: Option<Redirect>,
    /// The subnets of links that nobody is on. The route to a block takes precedence over theirs.
    pub vacant_subnets: Vec<IpNetwork>,
    /// The default routes that the host lacks.
    pub missing_default_routes: Vec<IpNetwork>,
    pub external: ExternalNetwork,
}

/// What the data plane does for MeshPeers and MeshRoutes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExternalNetwork {
    /// The addresses of the MeshPeers that connect through this node.
    pub own_peers: BTreeSet<IpAddr>,
    /// Those reach these addresses only through a Service. They are the nodes' and other devices'.
    pub closed_to_peers: Vec<AddressRange>,
    /// The ranges that other nodes lead to, as they are dialled.
    pub remote_cidrs: Vec<IpNetwork>,
    /// The same, merged and in order.
    pub remote_ranges: Vec<AddressRange>,
    /// The part of those that is not this node's own network, nor another node's address.
    pub ranges_for_pods: Vec<AddressRange>,
    /// The ranges that this node leads to.
    pub served_ranges: BTreeSet<RoutedRange>,
}

impl ExternalNetwork {
    pub fn has_aliases(&self) -> bool {
        self.served_ranges.iter().any(|range| range.has_alias())
    }

    /// Returns the device that this node leads to at this address.
    pub fn served_device(&self, ip: IpAddr) -> Option<IpAddr> {
        self.served_ranges.iter().find_map(|one| one.device_at(ip))
    }
}

/// The MeshPeers and MeshRoutes that are in force, and what is wrong with the others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExternalPlan {
    pub peers: BTreeMap<String, AcceptedPeer>,
    pub routes: BTreeMap<String, RoutePlan>,
    /// This node's MeshPeers, and the nodes that have something behind them.
    pub(super) tunnels: BTreeMap<NodeName, Arc<PeerPlan>>,
    /// The ranges of the MeshPeers' addresses.
    pub(crate) ranges: BTreeSet<Block>,
    pub problems: BTreeSet<Problem>,
    pub notes: BTreeSet<Problem>,
    /// Whether this is the one node that records the Events about these objects.
    pub records_events: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AcceptedPeer {
    pub key: PublicKey,
    pub address: IpAddr,
    pub node: NodeName,
    /// In seconds since 1970.
    pub expires: Option<i64>,
}

impl AcceptedPeer {
    pub fn is_expired(&self, now: i64) -> bool {
        self.expires.is_some_and(|at| at <= now)
    }

    /// Returns the name that a MeshPeer has among the tunnel's peers. No node can have it.
    pub fn tunnel_name(name: &str) -> NodeName {
        format!("meshpeer/{name}").as_str().into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RoutePlan {
    pub ranges: Vec<RoutedRange>,
    /// The selected nodes that have taken it up, with the oldest first.
    pub nodes: Vec<NodeName>,
    /// The one of them that this node's connections use.
    pub via: Option<NodeName>,
}

impl RoutePlan {
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.dialled.contains(ip))
    }
}

impl Network {
    /// Says whether the host's new TCP connections to this address of a node go into the mesh.
    pub fn steers_host_to(&self, address: SocketAddr) -> bool {
        let host = Opener {
            is_pod: false,
            is_tcp: true,
            by_service: false,
        };
        self.steers(address, host) == Some(true)
    }

    /// Says whether a new connection to another node's address goes into the mesh. It is `None`
    /// while that is not known, and a pod's connection must then wait.
    pub(crate) fn steers(&self, to: SocketAddr, opener: Opener) -> Option<bool> {
        let Some(steering) = self.steering.get(&to.ip()) else {
            return Some(false);
        };
        let Opener {
            is_pod,
            is_tcp,
            by_service,
        } = opener;
        match steering.scope {
            _ if is_tcp && self.exempt_ports.contains(&to) => Some(false),
            Scope::Undecided if is_pod && by_service => Some(true),
            Scope::Undecided | Scope::UndecidedProtected if is_pod => None,
            Scope::Services | Scope::PodsAndServices if by_service => Some(true),
            Scope::Pods | Scope::PodsAndServices if is_pod => Some(true),
            scope => Some(scope == Scope::All || (is_tcp && steering.ports.contains(&to.port()))),
        }
    }

    /// Returns the DNAT that keeps an agent's load balancer out of the mesh.
    pub fn balancer_translations(&self) -> impl Iterator<Item = (SocketAddr, SocketAddr)> {
        let redirects = self.balancer_redirects.iter();
        redirects
            .filter(|redirect| self.steers_host_to(redirect.private))
            .flat_map(|redirect| redirect.translations())
    }

    /// Returns the addresses that meshd carries, and for which the host may have no route. A
    /// connection needs one before the firewall can send it anywhere else, and an answer needs
    /// one back to its source.
    pub fn unrouted_addresses(&self) -> impl Iterator<Item = IpNetwork> {
        self.missing_default_routes.iter().flat_map(|family| {
            let vips = self.vips.iter().map(|vip| vip.address.ip());
            let nodes = self.steering.iter();
            let nodes = nodes.filter(|(_, steering)| steering.scope != Scope::UndecidedProtected);
            vips.chain(nodes.map(|(ip, _)| *ip))
                .map(IpNetwork::from)
                .chain(self.external.remote_cidrs.iter().copied())
                .filter(|range| family.contains(range.ip()))
        })
    }

    /// Returns the other nodes' blocks that are routed in this way.
    pub fn remote_blocks(&self, wanted: BlockRoute) -> impl Iterator<Item = Block> {
        let blocks = self.remote_blocks.iter();
        blocks
            .filter(move |(_, route)| **route == wanted)
            .map(|(block, _)| *block)
    }
}

/// What steering depends on, besides a connection's destination.
#[derive(Clone, Copy)]
pub(crate) struct Opener {
    pub(crate) is_pod: bool,
    pub(crate) is_tcp: bool,
    pub(crate) by_service: bool,
}

/// The services that this node provides to other nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub relay: bool,
    pub apiserver: bool,
    /// Whether its apiserver fails to answer on its overlay address, once that is known.
    pub apiserver_silent: Option<bool>,
    pub external_ips: Vec<IpAddr>,
    /// The TCP ports of its kubelet and its apiserver, which pods and peers must reach.
    pub control_ports: BTreeSet<u16>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Relays {
    pub chosen: BTreeMap<NodeName, RelayReason>,
    /// While no node is a relay by its labels, these are dialled to see whether they could be.
    pub candidates: Vec<NodeName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RelayReason {
    ControlPlane,
    Label,
    Reachable,
}

/// An IP family in which this node needs a block.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingBlock {
    pub candidates: Vec<Block>,
    /// How long the controller manager gets to hand out a CIDR before this node claims one.
    pub grace: Duration,
}

/// How packets for another node's block get into the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockRoute {
    Routed,
    /// The block's node does not run meshd yet. Another CNI's route takes precedence, and without
    /// one packets are dropped.
    Reserved,
    /// The block overlaps addresses that the host needs, so only connections from pods and through
    /// Services are routed to it.
    Shadowed,
}

/// Which new connections to one address of another node go into the mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Steering {
    pub scope: Scope,
    /// Every TCP connection to these ports is steered too.
    pub ports: Vec<u16>,
    /// Whether nothing works at the address without the mesh, so that a plain route may take it.
    pub is_silent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// It is not known yet which machine answers at this address. Pods' connections wait, except
    /// those that were DNATed there from a Service.
    Undecided,
    /// The host needs this address, and it is not known yet whether it is the node's. Pods'
    /// connections wait, and none is steered.
    UndecidedProtected,
    /// Only the connections that were DNATed there from a Service.
    Services,
    /// All connections from pods.
    Pods,
    /// Those of both kinds. The host's other connections stay with the proxy that takes them.
    PodsAndServices,
    /// All connections, from the host too.
    All,
}

impl Scope {
    /// Says whether the address counts as the node's, as far as pods are concerned.
    pub fn takes_pods(self) -> bool {
        matches!(self, Self::Pods | Self::PodsAndServices | Self::All)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeerPlan {
    pub key: PublicKey,
    pub port: u16,
    pub blocks: Vec<Block>,
    /// Its node addresses that may be reached through the mesh.
    pub addresses: Vec<IpAddr>,
    /// The MeshPeers and the ranges of MeshRoutes that are reached through it.
    pub behind: Vec<IpNetwork>,
    /// Whether it is itself a MeshPeer.
    pub is_external: bool,
    pub endpoints: Endpoints,
    pub relay: bool,
    pub apiserver: bool,
}

impl PeerPlan {
    /// Returns the destinations that are sent to this peer, and the only sources that it may use.
    pub fn allowed_ips(&self) -> Vec<IpNetwork> {
        let addresses = self.addresses.iter().map(|ip| IpNetwork::from(*ip));
        self.blocks
            .iter()
            .map(|block| block.cidr())
            .chain(addresses)
            .chain(self.behind.iter().copied())
            .collect()
    }
}

/// Where to look for a peer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoints {
    /// The addresses of its interfaces and the endpoints in its annotation, which are always safe
    /// to try.
    pub open: Vec<HostPort>,
    /// The addresses of a router in front of it.
    pub public: Vec<HostPort>,
    /// The public addresses that it calls its own, if it could become a relay without a label.
    pub as_relay: Vec<HostPort>,
    pub home_relays: Vec<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckPlan {
    /// The peer whose address is checked.
    pub owner: Option<NodeName>,
    /// That peer's overlay address, where it confirms a probe.
    pub owner_overlay: Option<IpAddr>,
    /// This node's overlay address, which is the source of connections through the mesh.
    pub own_overlay: Option<IpAddr>,
    /// How often to repeat the check while nothing changes.
    pub period: Duration,
    /// Whether the check crosses an uplink that may be metered, and can be made less often while
    /// nothing depends on it.
    pub may_wait: bool,
    pub proof: Proof,
}

/// What it takes to show that an address is the owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The kubelet's port accepts a connection.
    Kubelet,
    /// The owner confirms that it has seen the probe.
    Confirmation,
    /// The owner completes a WireGuard handshake at the address, or an apiserver completes a TLS
    /// handshake. A stolen node cannot fake either.
    Handshake,
}

/// An address of the `kubernetes` Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vip {
    pub address: SocketAddr,
    /// Where it is DNATed to. Without any target, the address is left to kube-proxy.
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: SocketAddr,
    pub reason: TargetReason,
}

/// Why the VIP is DNATed to an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetReason {
    OnThisNode,
    Underlay,
    OverlayBySetting(NodeName),
    Overlay {
        node: NodeName,
        silent_endpoint: SocketAddr,
    },
    /// No endpoint answers, and this is where the daemon itself reaches the apiserver.
    DaemonsAddress,
    /// Only an HTTP proxy leads to the apiserver, and the daemon passes connections on to that.
    Proxy,
    /// Nothing answers now, and this address worked last.
    LastWorking,
}

impl fmt::Display for TargetReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnThisNode => f.write_str("the apiserver runs on this node"),
            Self::Underlay => f.write_str("the endpoint works from here without the mesh"),
            Self::OverlayBySetting(node) => {
                write!(f, "the overlay address of {node}, as MESHD_VIP asks")
            }
            Self::Overlay {
                node,
                silent_endpoint,
            } => write!(
                f,
                "the overlay address of {node}; its endpoint {silent_endpoint} does not answer \
                 from here"
            ),
            Self::DaemonsAddress => f.write_str(
                "no endpoint answers, here or in the mesh; this is the address that meshd uses",
            ),
            Self::Proxy => f.write_str("meshd passes connections on through the HTTP proxy"),
            Self::LastWorking => f.write_str("it worked last; none answers now"),
        }
    }
}
