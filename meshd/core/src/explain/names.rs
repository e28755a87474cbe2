//! Finds the two ends and the port of a connection from the words that a user has typed.

use std::net::IpAddr;

use super::scene::Scene;
use crate::model::explanation::{Endpoint, Query};
use crate::model::{PodName, Protocol, Service};

/// This is `None` for a ping.
pub(super) type Port = Option<(Protocol, u16)>;

/// An error is a message for the user.
pub(super) fn resolve(
    scene: &Scene<'_>,
    query: &Query,
) -> Result<(Endpoint, Endpoint, Port), String> {
    let [from, to] = [&query.from, &query.to].map(|text| text.trim().to_ascii_lowercase());
    if service_key(&from).is_some() {
        return Err("a Service opens no connections; name one of its pods".into());
    }
    let sources = ends_named(scene, &from)?;
    let destinations = ends_named(scene, &to)?;
    let pair = sources.into_iter().find_map(|from| {
        let is_alike = |to: &&Endpoint| to.address.is_ipv4() == from.address.is_ipv4();
        Some((destinations.iter().find(is_alike)?.clone(), from))
    });
    let (to, from) = pair.ok_or("those two have no IP family in common")?;
    if from.pod.is_some() && to.address.is_loopback() {
        return Err(
            "a pod's loopback address is its own, and meshd has no say there; \
                    to ask about its node, name the node"
                .into(),
        );
    }
    let port = port_of(scene, query, &to)?;
    Ok((from, to, port))
}

/// Reads `svc/NAMESPACE/NAME`, `svc/NAME` and `NAME.NAMESPACE.svc`, with any domain after that.
fn service_key(text: &str) -> Option<String> {
    let path = text.split_once('/');
    if let Some(("svc" | "service" | "services", rest)) = path {
        let (namespace, name) = rest.split_once('/').unwrap_or(("default", rest));
        return Some(format!("{namespace}/{name}"));
    }
    match text.split('.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] => Some(format!("{namespace}/{name}")),
        _ => None,
    }
}

/// Returns one end for each address of what `text` names. A name without a namespace is looked up
/// as a node first, then as a pod in the namespace `default`, and then as a MeshPeer.
fn ends_named(scene: &Scene<'_>, text: &str) -> Result<Vec<Endpoint>, String> {
    let inputs = scene.inputs;
    let at =
        |addresses: &[IpAddr]| Vec::from_iter(addresses.iter().map(|ip| scene.endpoint_at(*ip)));
    if let Ok(address) = text.parse() {
        return Ok(at(&[address]));
    }
    if let Some(key) = service_key(text) {
        let service = scene.catalog.services.get(key.as_str());
        return service
            .map(|service| at(&service.cluster_ips))
            .ok_or_else(|| {
                format!(
                    "no Service {key} with a ClusterIP is known; for a headless one, name \
                 one of its pods"
                )
            });
    }
    if let Some((name, node)) = inputs
        .snapshot
        .nodes
        .get_key_value(text.trim_prefix("node/"))
    {
        let mut ends = at(&node.internal_ips);
        ends.iter_mut()
            .for_each(|end| (end.pod, end.node) = (None, Some(name.clone())));
        return Ok(ends);
    }
    // Only a cluster with a namespace called `pod` can mean that by the prefix.
    let has_namespace = inputs
        .workloads
        .pods
        .keys()
        .any(|pod| &*pod.namespace == "pod");
    let path = text
        .strip_prefix("pod/")
        .filter(|rest| rest.contains('/') || !has_namespace)
        .unwrap_or(text);
    let (namespace, name) = path.split_once('/').unwrap_or(("default", path));
    let pod = PodName {
        namespace: namespace.into(),
        name: name.into(),
    };
    // The addresses of a pod on this node come from its link, because its status may lag.
    let mut links = inputs.attachments.values();
    let link = links.find(|link| link.pod.as_ref() == Some(&pod));
    let listed = || Some(&*inputs.workloads.pods.get(&pod)?.addresses);
    let addresses = link.map(|link| &link.addresses[..]).or_else(listed);
    if let Some(addresses) = addresses.filter(|addresses| !addresses.is_empty()) {
        let mut ends = at(addresses);
        ends.iter_mut().for_each(|end| end.pod = Some(pod.clone()));
        return Ok(ends);
    }
    let peer = inputs
        .plan
        .external
        .peers
        .get(text.trim_prefix("meshpeer/").trim_prefix("peer/"));
    peer.map(|peer| at(&[peer.address])).ok_or_else(|| {
        format!(
            "{text:?} is no address, node or MeshPeer, and no pod with an address of its own; \
             write a pod as NAMESPACE/NAME and a Service as svc/NAMESPACE/NAME, and for a \
             hostNetwork pod name its node"
        )
    })
}

/// A Service cannot be pinged, so without a port it is asked at its first.
fn port_of(scene: &Scene<'_>, query: &Query, to: &Endpoint) -> Result<Port, String> {
    let mut services = scene.catalog.services.values();
    let service = services.find(|service| service.cluster_ips.contains(&to.address));
    let pod = to
        .pod
        .as_ref()
        .and_then(|name| scene.inputs.workloads.pods.get(name));
    let of_pod = pod.into_iter().flat_map(|pod| &pod.ports);
    let of_pod = of_pod.map(|port| (&*port.name, (port.protocol, port.number)));
    let of_service = service.into_iter().flat_map(|service| ports_of(service));
    let Some(wanted) = &query.port_name else {
        let mut vips = scene.inputs.plan.network.vips.iter();
        let vip = vips.find(|vip| vip.address.ip() == to.address);
        let first = of_service
            .map(|(_, port)| port)
            .chain(vip.map(|vip| (Protocol::Tcp, vip.address.port())))
            .next();
        return Ok(query.port.or(first));
    };
    let named: Vec<_> = of_service
        .chain(of_pod)
        .filter(|(name, _)| !name.is_empty())
        .collect();
    let found = named
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    found.map(|(_, port)| Some(*port)).ok_or_else(|| {
        let names: Vec<_> = named.iter().map(|(name, _)| *name).collect();
        let names = if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        };
        format!("{wanted:?} is no number, and no name of a port there; it has {names}")
    })
}

fn ports_of(service: &Service) -> impl Iterator<Item = (&str, (Protocol, u16))> {
    service
        .ports
        .iter()
        .map(|port| (&*port.name, (port.protocol, port.port)))
}
