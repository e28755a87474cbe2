//! A NetworkPolicy.

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::{Protocol, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub(crate) const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

impl std::fmt::Display for Direction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub(crate) subjects: Selector,
    /// By [`Direction`]. Absent where the policy does not isolate its pods.
    pub(crate) rules: [Option<Vec<PolicyRule>>; 2],
}

/// An absent list allows all; an empty one, whose entries could not be read, allows nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PolicyRule {
    pub(crate) parties: Option<Vec<Party>>,
    pub(crate) ports: Option<Vec<Port>>,
}

/// The other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Party {
    /// In one namespace: the policy's own.
    Neighbours {
        namespace: String,
        pods: Selector,
    },
    Pods {
        namespaces: Selector,
        pods: Selector,
    },
    Range {
        cidr: IpNetwork,
        except: Vec<IpNetwork>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Port {
    /// The first and the last.
    Numbers(Protocol, u16, u16),
    Named(Protocol, String),
}
