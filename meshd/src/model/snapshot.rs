//! The cluster as the apiserver last described it, reduced to what meshd acts on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Block, DEFAULT_PORT, NodeName, Policy, PublicKey};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Snapshot {
    /// Has everything been listed since this process started?
    #[serde(skip)]
    pub(crate) synced: bool,
    /// Counts every change but those in `moved`.
    #[serde(skip)]
    pub(crate) revision: u64,
    /// Workers that have only published new endpoints or homes. That is the commonest change, and
    /// needs no new plan. Whoever acts on them clears this.
    #[serde(skip)]
    pub(crate) moved: BTreeSet<NodeName>,
    pub(crate) nodes: BTreeMap<NodeName, Arc<Node>>,
    /// Each MeshNode, or why it cannot be read.
    pub(crate) members: BTreeMap<NodeName, Arc<Result<Member, String>>>,
    pub(crate) claims: BTreeMap<String, Arc<Claim>>,
    pub(crate) service: ApiService,
    pub(crate) endpoints: Vec<SocketAddr>,
    /// By `namespace/name`.
    pub(crate) policies: BTreeMap<String, Arc<Policy>>,
}

impl Snapshot {
    /// Unless the node has no MeshNode that can be read.
    pub(crate) fn member(&self, name: &NodeName) -> Option<&Member> {
        self.members.get(name)?.as_ref().as_ref().ok()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    pub(crate) uid: String,
    /// Seconds since 1970. Of two nodes that want one thing, the older gets it.
    pub(crate) created: i64,
    /// The same for its addresses, which lose their seniority when they change.
    pub(crate) addressed: i64,
    pub(crate) pod_cidrs: Vec<String>,
    pub(crate) internal_ips: Vec<IpAddr>,
    pub(crate) external_ips: Vec<IpAddr>,
    pub(crate) kubelet_port: u16,
    pub(crate) control_plane: bool,
    pub(crate) relay_label: Option<String>,
    pub(crate) endpoint_annotation: Option<String>,
    /// Does it bear Calico's or Flannel's annotations?
    pub(crate) had_another_cni: bool,
    /// Is its `NetworkUnavailable` condition true?
    pub(crate) network_unavailable: bool,
}

/// The spec of a MeshNode: what a node says about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Member {
    pub(crate) public_key: PublicKey,
    #[serde(default = "default_port")]
    pub(crate) port: u16,
    #[serde(default)]
    pub(crate) addresses: Vec<IpAddr>,
    /// Where other nodes see this one, if that is not one of `addresses`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) public_endpoint: Option<SocketAddr>,
    #[serde(default)]
    pub(crate) home_relays: Vec<NodeName>,
    /// For people. Peers take a node's blocks from its Node and its claims.
    #[serde(default, rename = "podCIDRs")]
    pub(crate) pod_cidrs: Vec<String>,
    #[serde(default)]
    pub(crate) version: String,
}

impl Member {
    /// Of a node's addresses of one type, more than this many are ignored.
    pub(crate) const ADDRESS_LIMIT: usize = 16;
}

fn default_port() -> u16 {
    DEFAULT_PORT
}

/// A MeshBlock: a pod CIDR that a node took for itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) block: Block,
    pub(crate) node: NodeName,
    pub(crate) node_uid: String,
    pub(crate) created: i64,
}

/// The Service `default/kubernetes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ApiService {
    pub(crate) vips: Vec<SocketAddr>,
}
