//! What meshd keeps of Services and EndpointSlices.

use std::net::IpAddr;

use serde_json::Value;

use super::fields::{items, parsed, port, range, set, take, text};
use super::object::{Kind, Object};
use super::reflector::{Change, Collection};
use crate::model::{
    Catalog, EndpointSlice, NamedPort, Service, ServiceEndpoint, ServicePort, is_routable,
    truncated,
};

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// Kubernetes' default for session affinity, and the most that it allows.
const DEFAULT_AFFINITY_SECONDS: u64 = 3 * 3600;
const LONGEST_AFFINITY_SECONDS: u64 = 24 * 3600;

impl Collection for Catalog {
    const KINDS: &[Kind] = &[Kind::Service, Kind::EndpointSlice];

    fn apply(&mut self, kind: Kind, object: &Object, exists: bool) -> Option<Change> {
        let key = format!("{}/{}", object.namespace, object.name).into();
        let object = exists.then_some(object);
        let has_changed = if kind == Kind::Service {
            set(&mut self.services, key, object.and_then(read_service))
        } else {
            set(&mut self.slices, key, object.and_then(read_slice))
        };
        has_changed.then_some(Change::Everything)
    }

    fn replace(&mut self, kind: Kind, list: &mut Self) -> Option<Change> {
        let has_changed = if kind == Kind::Service {
            take(&mut list.services, &mut self.services)
        } else {
            take(&mut list.slices, &mut self.slices)
        };
        has_changed.then_some(Change::Everything)
    }

    fn set_listed(&mut self) {
        self.complete = true;
    }
}

fn addresses<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<IpAddr> {
    let all = values.filter_map(parsed);
    all.filter(|ip| is_routable(*ip)).collect()
}

/// Returns `None` for a Service that has no address, being headless or an external name.
fn read_service(object: &Object) -> Option<Service> {
    let spec = &object.data["spec"];
    let ingress = items(&object.data["status"]["loadBalancer"]["ingress"]);
    let ingress = ingress.filter(|entry| entry["ipMode"] != "Proxy");
    let ranges = items(&spec["loadBalancerSourceRanges"]).filter_map(range);
    let ports = items(&spec["ports"]).filter_map(|entry| {
        Some(ServicePort {
            name: text(&entry["name"]).into(),
            protocol: text(&entry["protocol"]).parse().ok()?,
            port: port(&entry["port"])?,
            node_port: port(&entry["nodePort"]),
        })
    });
    let affinity = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].as_u64();
    let affinity = affinity.unwrap_or(DEFAULT_AFFINITY_SECONDS);
    let service = Service {
        cluster_ips: addresses(items(&spec["clusterIPs"])),
        external_ips: addresses(items(&spec["externalIPs"])),
        load_balancer_ips: addresses(ingress.map(|entry| &entry["ip"])),
        source_ranges: ranges.map(truncated).collect(),
        ports: ports.collect(),
        is_internal_local: spec["internalTrafficPolicy"] == "Local",
        is_external_local: spec["externalTrafficPolicy"] == "Local",
        health_check_port: port(&spec["healthCheckNodePort"]),
        affinity_seconds: (spec["sessionAffinity"] == "ClientIP")
            .then_some(affinity.clamp(1, LONGEST_AFFINITY_SECONDS) as u32),
    };
    (!service.cluster_ips.is_empty()).then_some(service)
}

fn read_slice(object: &Object) -> Option<EndpointSlice> {
    let service = object.labels.get(SERVICE_NAME_LABEL)?;
    let ports = items(&object.data["ports"]).filter_map(|entry| {
        Some(NamedPort {
            name: text(&entry["name"]).into(),
            protocol: text(&entry["protocol"]).parse().ok()?,
            number: port(&entry["port"])?,
        })
    });
    let endpoints = items(&object.data["endpoints"]).filter_map(read_endpoint);
    Some(EndpointSlice {
        service: format!("{}/{service}", object.namespace).into(),
        ports: ports.collect(),
        endpoints: endpoints.collect(),
    })
}

/// A condition that is not stated has the value that lets the endpoint serve.
fn read_endpoint(entry: &Value) -> Option<ServiceEndpoint> {
    let conditions = &entry["conditions"];
    let is_ready = conditions["ready"] != false;
    let is_draining = conditions["serving"] != false && conditions["terminating"] == true;
    let hints = |kind: &str| {
        let hints = items(&entry["hints"][kind]);
        hints.map(|hint| text(&hint["name"]).into()).collect()
    };
    Some(ServiceEndpoint {
        // Kubernetes gives no meaning to any address but the first.
        address: parsed(&entry["addresses"][0])
            .filter(|ip| is_routable(*ip) && (is_ready || is_draining))?,
        is_ready,
        node: entry["nodeName"].as_str().map(Into::into),
        for_zones: hints("forZones"),
        for_nodes: hints("forNodes"),
    })
}
