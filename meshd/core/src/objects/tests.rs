use serde_json::json;

use super::{Change, Collection, Kind, Object, Owner, Reflector, WatchEvent};
use crate::model::Snapshot;

fn node(name: &str, created: i64, ip: &str, heartbeat: u32) -> WatchEvent {
    let data = json!({ "status": {
        "addresses": [{ "type": "InternalIP", "address": ip }],
        "conditions": [{ "lastHeartbeatTime": heartbeat }],
    } });
    let object = Object {
        name: name.into(),
        uid: name.into(),
        created,
        data,
        ..Object::default()
    };
    WatchEvent::Applied(object.into())
}

fn listed() -> Reflector<Snapshot> {
    let mut reflector = Reflector::new(Snapshot::default());
    reflector.handle(Kind::Node, node("old", 1, "10.0.0.1", 0));
    reflector.handle(Kind::Node, node("young", 2, "10.0.0.2", 0));
    for kind in Snapshot::KINDS {
        assert!(
            reflector.current().nodes.is_empty(),
            "nothing counts before every list is whole"
        );
        reflector.handle(*kind, WatchEvent::ListEnded);
    }
    reflector
}

#[test]
fn an_unfinished_list_removes_nothing() {
    let mut reflector = listed();
    for _ in 0..2 {
        reflector.handle(Kind::Node, WatchEvent::ListStarted);
        reflector.handle(Kind::Node, node("old", 1, "10.0.0.1", 0));
        assert_eq!(reflector.current().nodes.len(), 2);
    }
    reflector.handle(Kind::Node, WatchEvent::ListEnded);
    assert_eq!(reflector.current().nodes.len(), 1);
}

#[test]
fn a_node_that_floods_the_cluster_with_claims_costs_bounded_memory() {
    let mut reflector = listed();
    for index in 0..=255 {
        let owner = if index == 0 { "young" } else { "old" };
        let claim = Object {
            name: format!("10-1-{index}-0-24"),
            owner: Some(Owner {
                name: owner.into(),
                uid: owner.into(),
            }),
            data: json!({ "spec": { "cidr": format!("10.1.{index}.0/24") } }),
            ..Object::default()
        };
        reflector.handle(Kind::MeshBlock, WatchEvent::Applied(claim.into()));
    }
    let claims = &reflector.current().claims;
    assert!(claims.len() == 33 && claims.contains_key("10-1-0-0-24"));
}

#[test]
fn a_heartbeat_changes_nothing_and_a_new_address_loses_its_seniority() {
    let mut reflector = listed();
    assert_eq!(
        reflector.handle(Kind::Node, node("old", 1, "10.0.0.1", 1)),
        None
    );
    let change = reflector.handle(Kind::Node, node("old", 1, "10.0.0.2", 1));
    assert_eq!(change, Some(Change::Node("old".into())));
    let nodes = &reflector.current().nodes;
    assert!(nodes["old"].addressed > nodes["young"].addressed);
}

#[test]
fn a_range_is_read_as_kubernetes_reads_it() {
    for (text, expected) in [
        (" 192.168.010.0/024 ", Some("192.168.10.0/24")),
        ("fd00::/064", Some("fd00::/64")),
        ("192.168.256.0/24", None),
        ("192.168.1/24", None),
    ] {
        let range = super::fields::range(&json!(text)).map(|range| range.to_string());
        assert_eq!(range.as_deref(), expected, "{text}");
    }
}
