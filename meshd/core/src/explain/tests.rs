use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Scene, explain};
use crate::model::explanation::{Explanation, Query};
use crate::model::{Catalog, Check, Protocol, Slot, Verdict, Workloads};
use crate::objects::{Collection, Kind, Object};
use crate::policy::PodInputs;
use crate::services::Viewpoint;
use crate::testing::{Cluster, attachment, parse};

fn object(name: &str, labels: &[(&str, &str)], data: Value) -> Object {
    Object {
        namespace: "x".into(),
        name: name.into(),
        uid: "1".into(),
        labels: labels
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect(),
        data,
        ..Object::default()
    }
}

/// `web` is on this node, `db` on `n2` and `open` on `n3`. Only `web` may reach `db`, at `sql`.
fn ask(from: &str, to: &str, port: &str) -> Result<Explanation, String> {
    let mut cluster = Cluster::new();
    for number in [2, 3] {
        cluster.decide(
            Check::Kubelet(parse(&format!("192.168.{number}.10:10250"))),
            Verdict::Fails,
        );
    }
    cluster.decide(
        Check::Kubelet(parse("192.168.0.10:10250")),
        Verdict::Foreign,
    );
    let select = |app| json!({ "matchLabels": { "app": app } });
    let rule = json!({ "from": [{ "podSelector": select("web") }], "ports": [{ "port": "sql" }] });
    let spec =
        json!({ "podSelector": select("db"), "policyTypes": ["Ingress"], "ingress": [rule] });
    let policy = object("db", &[], json!({ "spec": spec }));
    cluster.snapshot.apply(Kind::NetworkPolicy, &policy, true);

    let mut workloads = Workloads {
        complete: true,
        ..Workloads::default()
    };
    for (name, number) in [("web", 1), ("db", 2), ("open", 3)] {
        let port = json!({ "name": "sql", "containerPort": 5432, "hostPort": 15432 });
        let spec = json!({ "nodeName": format!("n{number}"), "containers": [{ "ports": [port] }] });
        let status = json!({ "podIPs": [{ "ip": format!("10.244.{number}.2") }] });
        let pod = object(
            name,
            &[("app", name)],
            json!({ "spec": spec, "status": status }),
        );
        workloads.apply(Kind::Pod, &pod, true);
    }
    let mut catalog = Catalog {
        complete: true,
        ..Catalog::default()
    };
    let ports = json!([{ "name": "main", "port": 80, "nodePort": 30080 }]);
    let spec = json!({ "clusterIPs": ["10.96.0.9"], "ports": ports });
    catalog.apply(
        Kind::Service,
        &object("both", &[], json!({ "spec": spec })),
        true,
    );
    let endpoints = json!([{ "addresses": ["10.244.2.2"] }, { "addresses": ["10.244.3.2"] }]);
    let slice = json!({ "endpoints": endpoints, "ports": [{ "name": "main", "port": 5432 }] });
    let slice = object("both", &[("kubernetes.io/service-name", "both")], slice);
    catalog.apply(Kind::EndpointSlice, &slice, true);

    let plan = cluster.plan();
    let node = &cluster.config.node;
    let scene = Scene {
        inputs: PodInputs {
            node,
            plan: &plan,
            snapshot: &cluster.snapshot,
            workloads: &workloads,
            attachments: &BTreeMap::from([(Slot(2), attachment(2, 2, "x", "web"))]),
        },
        catalog: &catalog,
        viewpoint: Viewpoint {
            node: node.clone(),
            zone: None,
            addresses: plan.network.own_addresses.clone(),
            unreachable: Vec::new(),
        },
        now: 0,
    };
    let number = port.parse().ok();
    let query = Query {
        from: from.into(),
        to: to.into(),
        port: number.map(|number| (Protocol::Tcp, number)),
        port_name: (number.is_none() && !port.is_empty()).then(|| port.into()),
    };
    explain(&scene, &query)
}

#[test]
fn every_way_to_a_pod_is_judged_by_the_source_that_the_pod_sees() {
    for (from, to, port, endpoints, works) in [
        ("x/web", "x/db", "SQL", &[][..], true),
        ("x/open", "x/db", "5432", &[], false),
        ("n2", "x/db", "1", &[], true),
        ("203.0.113.9", "x/open", "5432", &[], false),
        ("x/web", "svc/x/both", "main", &[true, true], true),
        (
            "x/open",
            "both.x.svc.cluster.local",
            "",
            &[false, true],
            false,
        ),
        ("x/web", "10.96.0.9", "81", &[], false),
        ("203.0.113.9", "10.96.0.9", "80", &[], false),
        ("x/web", "10.96.0.77", "80", &[], false),
        ("x/web", "n1", "30080", &[true, true], true),
        ("x/web", "n2", "30080", &[true, true], true),
        ("x/web", "n3", "30080", &[false, true], false),
        ("x/web", "n2", "15432", &[true], true),
        ("n1", "n2", "15432", &[false], false),
        ("n2", "n2", "15432", &[true], true),
        ("203.0.113.9", "n2", "15432", &[false], false),
        ("203.0.113.9", "n3", "15432", &[true], true),
        ("x/web", "n0", "22", &[], false),
        ("x/web", "203.0.113.9", "443", &[], true),
    ] {
        let explanation = ask(from, to, port).unwrap();
        let found: Vec<_> = explanation
            .endpoints
            .iter()
            .map(Explanation::works)
            .collect();
        assert_eq!(
            (&found[..], explanation.works()),
            (endpoints, works),
            "{explanation:#?}"
        );
    }
}

#[test]
fn a_denial_says_what_nearly_matched() {
    let misses = |from, port| {
        ask(from, "x/db", port)
            .unwrap()
            .policy
            .pop()
            .unwrap()
            .near_misses
    };
    assert_eq!(
        misses("x/open", "5432"),
        [
            "rule 1 of x/db allows this port, but only from pods with app=web in the namespace x",
            "x/open has the labels app=open",
        ]
    );
    assert_eq!(
        misses("x/web", "80")[0],
        "rule 1 of x/db allows this client, but only on sql/tcp"
    );
    assert!(misses("x/open", "80").is_empty());
}

#[test]
fn a_name_that_is_not_there_is_an_error_that_says_what_is() {
    assert!(
        ask("x/web", "x/db", "http")
            .unwrap_err()
            .ends_with("it has sql")
    );
    assert!(
        ask("x/web", "svc/x/gone", "80")
            .unwrap_err()
            .contains("headless")
    );
    assert!(ask("svc/x/both", "x/db", "80").is_err());
    assert!(
        ask("x/web", "127.0.0.1", "80")
            .unwrap_err()
            .contains("loopback")
    );
}
