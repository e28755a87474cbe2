//! Where to look for a peer. Nothing else in a plan depends on it.

use std::net::{IpAddr, SocketAddr};

use super::Choices;
use crate::model::{
    DEFAULT_PORT, ENDPOINT_ANNOTATION, HostFacts, HostPort, Node, NodeName, Problem, Reachability,
    Snapshot, is_routable,
};

/// Endpoints in one annotation.
const PINNED_LIMIT: usize = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Whereabouts {
    pub(crate) open: Vec<HostPort>,
    pub(crate) public: Vec<HostPort>,
    pub(crate) homes: Vec<NodeName>,
}

impl Whereabouts {
    pub(crate) fn of(
        name: &NodeName,
        choices: &Choices,
        snapshot: &Snapshot,
        facts: &HostFacts,
        reach: &Reachability,
    ) -> Self {
        let Some((node, member)) = snapshot.nodes.get(name).zip(snapshot.member(name)) else {
            return Self::default();
        };
        let port = member.port;
        let at_port = |ip: &IpAddr| SocketAddr::new(*ip, port);
        let interfaces = member.addresses.iter().map(at_port).map(HostPort::from);
        let seen = node.external_ips.iter().map(at_port).chain(member.public_endpoint);
        // A node behind 1:1 NAT does not know its public address, but kubelets do.
        let servers = choices.servers.iter().cloned().chain(reach.apiserver.map(HostPort::from));
        let servers =
            servers.take_while(|_| node.control_plane).map(|server| HostPort { port, ..server });
        Self {
            open: candidates(
                pinned(node).flat_map(|part| HostPort::parse(part, port)).chain(interfaces),
                facts,
            ),
            public: candidates(servers.chain(seen.map(HostPort::from)), facts),
            homes: member.home_relays.clone(),
        }
    }
}

fn candidates(all: impl Iterator<Item = HostPort>, facts: &HostFacts) -> Vec<HostPort> {
    let mut usable = Vec::new();
    for candidate in all {
        let ip = candidate.literal().map(|address| address.ip());
        if ip.is_none_or(|ip| is_routable(ip) && !facts.holds(ip)) && !usable.contains(&candidate) {
            usable.push(candidate);
        }
    }
    usable
}

/// The entries of the node's annotation.
fn pinned(node: &Node) -> impl Iterator<Item = &str> {
    let text = node.endpoint_annotation.as_deref().unwrap_or_default();
    text.split(|c: char| c == ',' || c.is_whitespace())
        .filter(|part| !part.is_empty())
        .take(PINNED_LIMIT)
}

pub(super) fn problems(name: &NodeName, node: &Node) -> impl Iterator<Item = Problem> {
    pinned(node).filter_map(|part| HostPort::parse(part, DEFAULT_PORT).err()).map(move |error| {
        Problem::new(
            "BadEndpointAnnotation",
            format!("The annotation {ENDPOINT_ANNOTATION} of {name} is ignored in part: {error}."),
            "Correct it with `kubectl annotate --overwrite node`.",
        )
    })
}
