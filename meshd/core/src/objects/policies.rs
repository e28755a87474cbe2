//! Reads a NetworkPolicy. A peer or a port that cannot be understood allows nothing.

use serde_json::Value;

use super::fields::{items, port, range, text};
use super::object::Object;
use crate::model::{Policy, PolicyPeer, PolicyRule, Port, Requirement, Selector};

pub(crate) fn read_policy(object: &Object) -> Policy {
    let spec = &object.data["spec"];
    let read_rules = |policy_type: &str, rules_key: &str, peers_key: &str| {
        let read_rule = |rule: &Value| PolicyRule {
            peers: unless_empty(&rule[peers_key], |entry| {
                read_peer(entry, &object.namespace)
            }),
            ports: unless_empty(&rule["ports"], read_port),
        };
        // The apiserver has filled in `policyTypes`.
        let isolates = items(&spec["policyTypes"]).any(|listed| listed == policy_type);
        isolates.then(|| items(&spec[rules_key]).map(read_rule).collect())
    };
    Policy {
        pod_selector: read_selector(&spec["podSelector"]).unwrap_or_default(),
        rules: [
            read_rules("Ingress", "ingress", "from"),
            read_rules("Egress", "egress", "to"),
        ],
    }
}

fn unless_empty<T>(list: &Value, read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    items(list)
        .next()
        .map(|_| items(list).filter_map(read).collect())
}

pub(super) fn read_selector(value: &Value) -> Option<Selector> {
    let labels = value["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| {
            let values = Some(vec![text(value).into()]);
            Some(Requirement {
                key: key.clone(),
                values,
                negated: false,
            })
        });
    let expressions = items(&value["matchExpressions"]).map(|expression| {
        let values = || {
            Some(
                items(&expression["values"])
                    .map(|value| text(value).into())
                    .collect(),
            )
        };
        let (values, negated) = match text(&expression["operator"]) {
            "In" => (values(), false),
            "NotIn" => (values(), true),
            "Exists" => (None, false),
            "DoesNotExist" => (None, true),
            _ => return None,
        };
        Some(Requirement {
            key: text(&expression["key"]).into(),
            values,
            negated,
        })
    });
    labels
        .chain(expressions)
        .collect::<Option<_>>()
        .map(Selector)
}

fn read_peer(entry: &Value, namespace: &str) -> Option<PolicyPeer> {
    let pods = read_selector(&entry["podSelector"])?;
    if let Some(block) = entry.get("ipBlock") {
        let except = items(&block["except"]).map(range).collect::<Option<_>>()?;
        Some(PolicyPeer::IpBlock {
            cidr: range(&block["cidr"])?,
            except,
        })
    } else if let Some(namespaces) = entry.get("namespaceSelector") {
        Some(PolicyPeer::Pods {
            namespaces: read_selector(namespaces)?,
            pods,
        })
    } else {
        let namespace = namespace.into();
        entry
            .get("podSelector")
            .map(|_| PolicyPeer::SameNamespace { namespace, pods })
    }
}

fn read_port(entry: &Value) -> Option<Port> {
    let protocol = text(&entry["protocol"]).parse().ok()?;
    Some(match &entry["port"] {
        Value::Null => Port::Numbers(protocol, 0, u16::MAX),
        Value::String(name) => Port::Named(protocol, name.clone()),
        number => {
            let first = port(number)?;
            Port::Numbers(
                protocol,
                first,
                port(&entry["endPort"]).unwrap_or(first).max(first),
            )
        }
    })
}
