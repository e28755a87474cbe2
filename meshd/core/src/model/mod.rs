//! Plain types that several modules share.

mod address;
mod attachment;
mod block;
mod capabilities;
mod catalog;
pub mod explanation;
mod external;
mod facts;
mod finding;
pub mod flow_log;
mod host_port;
mod identity;
mod labels;
mod links;
mod marks;
mod membership;
mod path;
mod plugin;
mod policy;
mod ports;
mod ranges;
mod reachability;
mod redirect;
mod route_probe;
mod runtime;
mod sandbox_owner;
mod sizes;
mod snapshot;
pub mod tunnel_limits;
mod workloads;

pub use address::{
    HostPort, HostPortError, contains, is_private, is_public, is_routable, overlaps, subnet_of,
    truncated,
};
pub use attachment::{Attachment, AttachmentId, PodName};
pub(crate) use block::host_part;
pub use block::{
    Block, BlockError, DEAF_HOST_MAC, HOST_MAC, LINK_PREFIX, ROUTE_PROTOCOL, Slot, host_bits,
    offset,
};
pub use capabilities::{Capabilities, DataplaneKind, KernelFeature, ServiceMode};
pub use catalog::{Catalog, EndpointSlice, Service, ServiceEndpoint, ServicePort};
pub use external::{ExternalObjects, MeshPeer, MeshRoute, RoutedRange, Seniority, Subject};
pub use facts::{HostFacts, InterfaceAddress, Purpose};
pub use finding::Finding;
pub use host_port::{PortMapping, Protocol, ProtocolError};
pub use identity::{NodeName, PublicKey};
pub use labels::{Labels, Requirement, Selector};
pub use links::{INTERFACE, SINK, is_former_cni_link, is_underlay_link, pod_links};
pub use marks::{BYPASS_MARK, KUBE_PROXY_BITS, MASQUERADE_BIT, MarkField};
pub use membership::{Advertisement, MembershipChange, PeerConfig};
pub use path::{PathKind, PathStatus, PeerId, Route, Traffic, TunnelEvent, Via};
pub use plugin::{PluginReply, PluginRequest, USERSPACE_FILE};
pub use policy::{Direction, Policy, PolicyPeer, PolicyRule, Port};
pub use ports::{APISERVER_PORT, DEFAULT_KUBELET_PORT, DEFAULT_PORT, MASQUERADE_PORTS, Ports};
pub(crate) use ranges::RangeIndex;
pub use ranges::{
    AddressRange, bounds, merge_ranges, next_address, ranges_contain, ranges_without,
};
pub use reachability::{
    Check, PeerHealth, REACHABLE_FOR, REFUSE_AFTER, Reachability, Resolved, VIP_USE_TIME, Verdict,
};
pub use redirect::{Balancer, Redirect};
pub use route_probe::{Obstacle, PROBE_PORT, ProbeKind, ProbeOutcome, ProbeTarget, RouteProbe};
pub use runtime::RuntimeMismatch;
pub use sandbox_owner::SandboxOwner;
pub use sizes::{
    DEFAULT_MTU, MAX_BATCH_BYTES, MAX_DATAGRAM, MAX_PACKET, WIREGUARD_OVERHEAD, gso_max_size,
};
pub use snapshot::{
    ApiService, Claim, ENDPOINT_ANNOTATION, METRICS_ANNOTATION, Member, Node, RELAY_LABEL, Snapshot,
};
pub use workloads::{NamedPort, Pod, Workloads};
