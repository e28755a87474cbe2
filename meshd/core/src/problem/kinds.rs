//! Every problem that the daemon reports, with the facts that its message needs.

use std::net::{IpAddr, SocketAddr};

use ipnetwork::IpNetwork;

use crate::model::{
    Block, HostPortError, KernelFeature, NodeName, Obstacle, PodName, PortMapping, ProbeKind,
    Protocol, Redirect, RuntimeMismatch, SandboxOwner, Subject,
};

use crate::services::Frontend;

/// A `String` here is either a value from an object or the message of a failed operation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    // The cluster's objects.
    BadEndpointAnnotation {
        node: NodeName,
        error: HostPortError,
    },
    BadMeshNode {
        node: NodeName,
        error: String,
    },
    BadRelayLabel {
        node: NodeName,
        value: String,
    },
    ClaimOutsidePool {
        node: NodeName,
        block: Block,
    },
    DuplicateKey(NodeName),
    DuplicateNodeAddress {
        node: NodeName,
        holder: NodeName,
        address: IpAddr,
    },
    NodeMissing(NodeName),
    NotAMember(NodeName),
    CalicoPolicies(Vec<String>),

    // MeshPeers and MeshRoutes.
    Refused(Subject, Refusal),
    /// The apiserver does not let the daemon list them.
    ExternalKindsMissing(String),
    PeerRangeCoversHost {
        here: NodeName,
        range: IpNetwork,
        needed: IpNetwork,
    },
    RouteCoversHost {
        here: NodeName,
        route: String,
        needed: IpNetwork,
    },

    // Ranges and addresses that two parties want.
    BlockCoversApiserver {
        node: NodeName,
        block: Block,
        address: IpAddr,
    },
    BlockOverlap {
        node: NodeName,
        block: Block,
        holder: NodeName,
        held: Block,
    },
    OwnBlockCoversHost {
        node: NodeName,
        block: Block,
        needed: IpNetwork,
    },
    PeerBlockCoversHost {
        here: NodeName,
        node: NodeName,
        block: Block,
        needed: IpNetwork,
    },
    PeerBlockIsPublic {
        here: NodeName,
        node: NodeName,
        block: Block,
    },
    PoolExhausted {
        node: NodeName,
        pool: IpNetwork,
    },
    ForeignRoute {
        node: NodeName,
        route: IpNetwork,
    },
    NodeAddressClash {
        here: NodeName,
        node: NodeName,
        address: IpAddr,
        is_protected: bool,
    },

    VacantLinkInBlock {
        node: NodeName,
        address: IpNetwork,
    },

    // The apiserver.
    ApiserverUnreachable {
        failure: Option<String>,
        cure: ApiserverCure,
    },
    ApiWriteFailed(String),
    NodeCloned(NodeName),
    VipUnreachable {
        here: NodeName,
        vip: SocketAddr,
    },

    // This node's pods.
    ForeignPodRules {
        pod: String,
        owner: SandboxOwner,
    },
    HostPortReserved {
        pod: String,
        conflict: PortConflict,
    },
    NotReady,
    PodsNeedRestart(Vec<PodName>),
    PodLinkGone(PodName),

    // The host.
    FirewallClosed {
        error: String,
        port: u16,
    },
    /// firewalld has locked its table, and lacks meshd's zone or these ports in it.
    FirewalldClosed(Vec<(Protocol, u16)>),
    FirewalldNotReloaded,
    HostSetupFailed {
        error: String,
        blocks_pods: bool,
    },
    JoinRedirect(Redirect),
    /// The userspace data plane cannot lead this control plane node to another node's kubelet.
    KubeletNotRouted {
        node: NodeName,
        address: IpAddr,
    },
    /// The userspace data plane has withdrawn its route to another node's address.
    NodeAddressNotRouted(IpAddr),
    NoNftables(Vec<KernelFeature>),
    NotConfined,
    PluginMissing,
    PolicyNotSaved(String),
    /// Another program holds a port that the userspace data plane should take connections on.
    PortInUse {
        frontend: Frontend,
        error: String,
    },
    RouteBlocked {
        kind: ProbeKind,
        destination: SocketAddr,
        obstacle: Obstacle,
    },
    RuntimeLooksElsewhere(RuntimeMismatch),
    StateNotSaved(String),

    // Paths to peers.
    NoAnswer {
        here: NodeName,
        node: NodeName,
    },
    OffloadRefused(String),
    PeerDown {
        node: NodeName,
        port: u16,
    },
    /// `port` should be opened in front of `relay`, or in front of this node if that is `None`.
    RelayThroughApiserver {
        node: NodeName,
        relay: Option<NodeName>,
        port: u16,
    },
}

impl Problem {
    /// Says whether a task's report is only advice, while nothing is broken.
    pub(crate) fn is_advice(&self) -> bool {
        *self == Self::FirewalldNotReloaded
    }

    /// Returns `None` for a problem that is recorded for this node.
    pub fn subject(&self) -> Option<&Subject> {
        match self {
            Self::Refused(subject, _) => Some(subject),
            _ => None,
        }
    }
}

/// Why a MeshPeer, a MeshRoute or one range of that is not in force.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    BadKey,
    BadAddress(String),
    BadExpiry(String),
    /// This has the MeshPeer or node that has the key.
    KeyTaken(String),
    AddressTaken(IpAddr, String),
    UnknownNode(NodeName),
    NoDefaultNode,
    BadRange(String),
    BadAliases,
    BadSelector,
    SelectsNoNode,
    TooWide(IpNetwork),
    NotRoutable(IpNetwork),
    WrongFamily(IpNetwork),
    Overlap(IpNetwork, RangeHolder),
    /// There are this many older objects of its kind.
    TooMany(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RangeHolder {
    Cluster(IpNetwork),
    Node(IpAddr),
    Peers(IpNetwork),
    Route(String),
}

/// What is most likely to bring the apiserver back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApiserverCure {
    SetClock,
    RenewToken,
    ApplyManifest,
    SetAddress,
}

/// A host port that would take connections which are meant for meshd or for Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortConflict {
    pub mapping: PortMapping,
    pub needed_for: PortUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortUse {
    Tunnels,
    HealthChecks,
    Kubernetes,
}
