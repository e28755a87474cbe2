//! Reads a NetworkPolicy. A peer or port that cannot be understood allows nothing.

use ipnetwork::IpNetwork;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::fields::{items, parsed, port, text};
use crate::model::{Party, Policy, PolicyRule, Port, Requirement, Selector};

pub(crate) fn policy(object: &DynamicObject) -> Policy {
    let (spec, namespace) = (&object.data["spec"], object.namespace().unwrap_or_default());
    // The apiserver has filled in `policyTypes`.
    let rules = [("Ingress", "ingress", "from"), ("Egress", "egress", "to")].map(
        |(kind, rules, parties)| {
            let rule = |rule: &Value| PolicyRule {
                parties: unless_empty(&rule[parties], |entry| party(entry, &namespace)),
                ports: unless_empty(&rule["ports"], ports),
            };
            items(&spec["policyTypes"])
                .any(|listed| listed == kind)
                .then(|| items(&spec[rules]).map(rule).collect())
        },
    );
    Policy { subjects: selector(&spec["podSelector"]).unwrap_or_default(), rules }
}

fn unless_empty<T>(list: &Value, read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    items(list).next().map(|_| items(list).filter_map(read).collect())
}

fn selector(value: &Value) -> Option<Selector> {
    let labels = value["matchLabels"].as_object().into_iter().flatten().map(|(key, value)| {
        Some(Requirement {
            key: key.clone(),
            values: Some(vec![text(value).into()]),
            negated: false,
        })
    });
    let expressions = items(&value["matchExpressions"]).map(|expression| {
        let values =
            || Some(items(&expression["values"]).map(|value| text(value).into()).collect());
        let (values, negated) = match text(&expression["operator"]) {
            "In" => (values(), false),
            "NotIn" => (values(), true),
            "Exists" => (None, false),
            "DoesNotExist" => (None, true),
            _ => return None,
        };
        Some(Requirement { key: text(&expression["key"]).into(), values, negated })
    });
    labels.chain(expressions).collect::<Option<_>>().map(Selector)
}

fn party(entry: &Value, namespace: &str) -> Option<Party> {
    let pods = selector(&entry["podSelector"])?;
    if let Some(block) = entry.get("ipBlock") {
        let except = items(&block["except"]).map(parsed::<IpNetwork>).collect::<Option<_>>()?;
        Some(Party::Range { cidr: parsed(&block["cidr"])?, except })
    } else if let Some(namespaces) = entry.get("namespaceSelector") {
        Some(Party::Pods { namespaces: selector(namespaces)?, pods })
    } else {
        entry.get("podSelector").map(|_| Party::Neighbours { namespace: namespace.into(), pods })
    }
}

fn ports(entry: &Value) -> Option<Port> {
    let protocol = text(&entry["protocol"]).parse().ok()?;
    Some(match &entry["port"] {
        Value::Null => Port::Numbers(protocol, 0, u16::MAX),
        Value::String(name) => Port::Named(protocol, name.clone()),
        number => {
            let first = port(number)?;
            Port::Numbers(protocol, first, port(&entry["endPort"]).unwrap_or(first).max(first))
        }
    })
}
