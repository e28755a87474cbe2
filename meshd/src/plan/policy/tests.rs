#[path = "../../../../tests/src/reference.rs"]
mod reference;

use std::sync::Arc;

use meshd_cni::attachment::AttachmentId;
use serde_json::{Value, json};

use super::*;
use crate::model::{Labels, NamedPort, Pod};
use crate::plan::tests::{World, parse};
use reference::{Citizen, PORTS, PROTOCOLS, citizens};

/// The citizens, every other one on this node and the rest on `n2`.
struct Town {
    world: World,
    workloads: Workloads,
    attachments: BTreeMap<Slot, Attachment>,
}

fn labels(value: &Value) -> Labels {
    Labels::new(
        value.as_object().unwrap().iter().map(|(key, value)| (key, value.as_str().unwrap())),
    )
}

fn name(citizen: Citizen) -> PodName {
    PodName { namespace: citizen.namespace.into(), name: citizen.name.into() }
}

impl Town {
    fn new() -> Self {
        let mut town = Self {
            world: World::new(),
            workloads: Workloads::default(),
            attachments: BTreeMap::new(),
        };
        for (citizen, slot) in citizens().zip(2..) {
            let node = 1 + slot % 2;
            let addresses = vec![
                parse(&format!("10.244.{node}.{slot}")),
                parse(&format!("fd00:{node}::{slot:x}")),
            ];
            let port = |port: &Value| NamedPort {
                name: port["name"].as_str().unwrap().into(),
                protocol: parse(port["protocol"].as_str().unwrap()),
                number: port["containerPort"].as_u64().unwrap() as u16,
            };
            let pod = Pod {
                uid: "1".into(),
                node: format!("n{node}").as_str().into(),
                labels: labels(&citizen.labels()),
                addresses: addresses.clone().into(),
                ports: citizen.ports().as_array().unwrap().iter().map(port).collect(),
                deleting: false,
            };
            town.workloads.pods.insert(name(citizen), Arc::new(pod));
            town.workloads.namespaces.insert(
                citizen.namespace.into(),
                Arc::new(labels(&reference::namespace_labels(citizen.namespace))),
            );
            let id = AttachmentId { container: String::new(), ifname: String::new() };
            let link = Attachment {
                id,
                slot: Slot(slot),
                ifindex: slot.into(),
                addresses,
                pod: Some(name(citizen)),
                uid: Some("1".into()),
                host_ports: Vec::new(),
            };
            town.attachments.extend((node == 1).then_some((Slot(slot), link)));
        }
        town.workloads.complete = true;
        town
    }

    fn set_policies(&mut self, policies: &[(&str, Value)]) {
        let read = |(index, (namespace, spec)): (usize, &(&str, Value))| {
            let object = serde_json::from_value(
                json!({ "metadata": { "namespace": namespace }, "spec": spec }),
            )
            .unwrap();
            (format!("{namespace}/{index}"), Arc::new(crate::cluster::policy(&object)))
        };
        self.world.snapshot.policies = policies.iter().enumerate().map(read).collect();
    }

    fn with_scene<T>(&self, work: impl FnOnce(&Scene<'_>) -> T) -> T {
        let Self { world, workloads, attachments } = self;
        work(&Scene {
            node: &world.choices.node,
            plan: &world.plan(),
            snapshot: &world.snapshot,
            workloads,
            attachments,
        })
    }

    fn plan(&self, previous: &PolicyPlan) -> PolicyPlan {
        self.with_scene(|scene| plan(scene, previous))
    }
}

/// What the firewall would do at one end of a connection.
fn passes(
    rules: &Rules,
    direction: Direction,
    subject: IpAddr,
    other: IpAddr,
    port: (Protocol, u16),
) -> bool {
    let pod = rules.isolated.values().find(|pod| pod.addresses.contains(&subject));
    pod.and_then(|pod| pod.profiles[direction as usize]).is_none_or(|id| {
        rules.profiles[&id].1.iter().any(|grant| grant.allows(&rules.sets, other, Some(port)))
    })
}

#[test]
fn random_policies_allow_what_the_reference_allows() {
    let mut town = Town::new();
    let ends: Vec<_> = citizens()
        .flat_map(|citizen| {
            town.workloads.pods[&name(citizen)].addresses.iter().map(move |ip| (citizen, *ip))
        })
        .collect();
    let (ips, mut counts): (Vec<_>, _) = (ends.iter().map(|(_, ip)| *ip).collect(), [0; 2]);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policies: Vec<_> =
            (0..rng.usize(1..6)).map(|_| reference::random_policy(&mut rng, &ips)).collect();
        town.set_policies(&policies);
        let rules = town.plan(&PolicyPlan::default()).rules;
        town.with_scene(|scene| {
            for _ in 0..200 {
                let [from, to] = [(); 2].map(|()| ends[rng.usize(..ends.len())]);
                let (protocol, number) = (PROTOCOLS[rng.usize(..3)], PORTS[rng.usize(..2)]);
                let port = (parse(protocol), number);
                // The end on the other node is judged as `meshd explain` judges it.
                let side = |direction, (subject, ip): (Citizen, IpAddr), other| {
                    let verdicts = verdicts(scene, &name(subject), direction, other, Some(port));
                    let is_local =
                        scene.attachments.values().any(|link| link.addresses.contains(&ip));
                    if is_local {
                        passes(&rules, direction, ip, other, port)
                    } else {
                        verdicts.is_empty() || verdicts.iter().any(|(_, allows)| *allows)
                    }
                };
                if from.0 != to.0 && from.1.is_ipv4() == to.1.is_ipv4() {
                    let allowed =
                        side(Direction::Egress, from, to.1) && side(Direction::Ingress, to, from.1);
                    assert_eq!(
                        allowed,
                        reference::allows(&policies, from, to, protocol, number),
                        "seed {seed}: {from:?} {to:?} {port:?}"
                    );
                    counts[usize::from(allowed)] += 1;
                }
            }
        });
    }
    assert!(counts.iter().all(|count| *count > 3000), "{counts:?}");
}

#[test]
fn what_is_not_known_is_closed_and_what_was_judged_stays() {
    let mut town = Town::new();
    let (subject, friend, web) = (parse("10.244.1.2"), parse("10.244.2.3"), (Protocol::Tcp, 80));
    let is_open = |plan: &PolicyPlan| passes(&plan.rules, Direction::Ingress, subject, friend, web);
    let open = town.plan(&PolicyPlan::default());
    town.set_policies(&[("x", json!({ "policyTypes": ["Ingress"], "ingress": [{ "from": [{ "podSelector": { "matchLabels": { "pod": "b" } } }] }] }))]);
    let judged = town.plan(&open);
    assert!(is_open(&judged) && !judged.rules.isolated.is_empty());

    town.workloads.complete = false;
    assert_eq!((town.plan(&judged), town.plan(&open)), (judged.clone(), open));
    town.attachments.get_mut(&Slot(2)).unwrap().ifindex = 99;
    assert!(!is_open(&town.plan(&judged)), "a new link at the same address");
    assert!(!passes(&town.plan(&judged).rules, Direction::Egress, subject, friend, web));

    town.workloads.complete = true;
    let mut twin =
        Pod::clone(&town.workloads.pods[&PodName { namespace: "x".into(), name: "b".into() }]);
    for deleting in [false, true] {
        twin.deleting = deleting;
        town.workloads
            .pods
            .insert(PodName { namespace: "y".into(), name: "twin".into() }, Arc::new(twin.clone()));
        assert_eq!(is_open(&town.plan(&judged)), deleting, "two pods with the friend's address");
    }
    town.attachments.get_mut(&Slot(2)).unwrap().uid = Some("2".into());
    assert!(!is_open(&town.plan(&judged)), "a later pod of the same name");
}

#[test]
fn an_ip_block_around_a_node_covers_its_overlay_address() {
    let mut town = Town::new();
    let sources = ["192.168.2.10", "10.244.2.1", "10.244.3.1", "10.244.2.3"];
    for (block, expected) in [
        (json!({ "cidr": "192.168.2.0/24" }), [true, true, false, false]),
        (json!({ "cidr": "0.0.0.0/0", "except": ["192.168.2.0/24"] }), [false, false, true, true]),
    ] {
        let ingress = json!([{ "from": [{ "ipBlock": block }] }]);
        town.set_policies(&[("x", json!({ "policyTypes": ["Ingress"], "ingress": ingress }))]);
        let (rules, pod) = (town.plan(&PolicyPlan::default()).rules, parse("10.244.1.2"));
        let passes =
            |source| passes(&rules, Direction::Ingress, pod, parse(source), (Protocol::Tcp, 80));
        assert_eq!(sources.map(passes), expected, "{block}");
    }
}
