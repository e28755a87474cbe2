use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::Rejection::{ConnectionLimit, NotForwarded, Overheard, Policy, Refused};
use super::shares::CONNECTION_LIMIT;
use super::{Forward, HostStack, Kind, Rejection, Side, Tracker, Tuple, host_routes};
use crate::desired::{Cleanup, Desired};
use crate::model::{Check, Direction, MASQUERADE_PORTS, Protocol, Slot, Verdict};
use crate::policy::{IsolatedPod, Rules};
use crate::services::Frontend;
use crate::services::tests::{compiled, plain_spec, service, slice};
use crate::testing::{Cluster, ENDPOINT, attachment, parse, start_time};

const A: Side = Side::Pod(Slot(2));
const B: Side = Side::Pod(Slot(3));

#[derive(Default)]
struct Host {
    reserved: BTreeSet<Frontend>,
    sockets: BTreeSet<SocketAddr>,
}

impl HostStack for Host {
    fn source_for(&mut self, _: IpAddr) -> Option<IpAddr> {
        Some(parse("192.168.1.10"))
    }

    fn reserve(&mut self, port: Frontend) -> bool {
        self.reserved.insert(port);
        true
    }

    fn is_reserved(&self, port: Frontend) -> bool {
        self.reserved.contains(&port)
    }

    fn has_socket(&self, _: Protocol, address: SocketAddr) -> bool {
        self.sockets.contains(&address)
    }
}

/// `n1` has two pods. The address of `n0` is silent, that of `n2` is someone else's, and that of
/// `n3` has not been checked yet.
struct Scene {
    tracker: Tracker,
    desired: Desired,
    host: Host,
    start: Instant,
}

fn tuple(protocol: Protocol, from: &str, to: &str) -> Tuple {
    let [source, destination] = [from, to]
        .map(parse::<SocketAddr>)
        .map(|end| (end.ip(), end.port()));
    Tuple {
        protocol: protocol.number(),
        source,
        destination,
    }
}

fn tcp(from: &str, to: &str) -> Tuple {
    tuple(Protocol::Tcp, from, to)
}

impl Scene {
    fn new() -> Self {
        let mut cluster = Cluster::new();
        cluster.decide(Check::Kubelet(parse("192.168.0.10:10250")), Verdict::Fails);
        cluster.decide(
            Check::Kubelet(parse("192.168.2.10:10250")),
            Verdict::Foreign,
        );
        cluster.decide(Check::Apiserver(parse(ENDPOINT)), Verdict::Fails);
        cluster.decide(
            Check::OverlayApiserver(parse("10.244.0.1:6443")),
            Verdict::Passes,
        );
        let mut spec = plain_spec("10.96.0.9");
        spec["externalIPs"] = json!(["198.51.100.9"]);
        let services = [
            (service("a", spec), slice("a", &["10.244.1.3"])),
            (
                service("none", plain_spec("10.96.0.10")),
                slice("none", &[]),
            ),
            (
                service("on-lan", plain_spec("192.168.1.77")),
                slice("on-lan", &[]),
            ),
        ];
        let pods = [2, 3].map(|slot| (Slot(slot), attachment(slot, slot.into(), "x", "pod")));
        let desired = Desired {
            network: cluster.plan().network,
            pods: Arc::new(pods.into()),
            services: compiled(&services, &[]).into(),
            serves_services: true,
            ..Desired::default()
        };
        let start = start_time();
        let mut tracker = Tracker::new(start, 51830, 0, &[]);
        tracker.set_desired(&desired);
        let host = Host {
            reserved: desired.listeners(),
            ..Host::default()
        };
        Self {
            tracker,
            desired,
            host,
            start,
        }
    }

    fn send(&mut self, side: Side, tuple: Tuple, kind: Kind) -> Result<Forward, Rejection> {
        self.tracker.handle(side, tuple, kind, &mut self.host)
    }

    /// Opens a connection, and checks that its answer finds the way back.
    fn open(&mut self, side: Side, tuple: Tuple) -> Result<Forward, Rejection> {
        let forward = self.send(side, tuple, Kind::Opening)?;
        let answer = self.send(forward.side, forward.tuple.reversed(), Kind::Data);
        assert_eq!(
            answer,
            Ok(Forward {
                side,
                tuple: tuple.reversed()
            })
        );
        Ok(forward)
    }

    /// Lets nothing into the second pod.
    fn isolate(&mut self) {
        let pod = IsolatedPod {
            addresses: Vec::new(),
            profiles: [Some(0), None],
        };
        self.desired.policy.rules = Arc::new(Rules {
            isolated: [(3, pod)].into(),
            profiles: [(0, (Direction::Ingress, BTreeSet::new()))].into(),
            ..Rules::default()
        });
        self.tracker.set_desired(&self.desired);
    }

    fn wait_until(&mut self, seconds: u64) {
        self.tracker
            .advance(self.start + Duration::from_secs(seconds));
    }
}

#[test]
fn each_first_packet_goes_where_it_belongs_and_nowhere_else() {
    use Side::{Host, Mesh, Reserved};
    for (side, from, to, expected) in [
        (
            A,
            "10.244.1.2",
            "10.244.1.3:1",
            Ok((B, "10.244.1.2", "10.244.1.3:1")),
        ),
        (
            A,
            "10.244.1.2",
            "10.96.0.1:443",
            Ok((Mesh, "10.244.1.2", "10.244.0.1:6443")),
        ),
        (
            A,
            "10.244.1.2",
            "192.168.0.10:22",
            Ok((Mesh, "10.244.1.2", "192.168.0.10:22")),
        ),
        (
            A,
            "10.244.1.2",
            "192.168.2.10:10250",
            Ok((Mesh, "10.244.1.2", "192.168.2.10:10250")),
        ),
        (
            A,
            "10.244.1.2",
            "192.168.2.10:22",
            Ok((Reserved, "192.168.1.10", "192.168.2.10:22")),
        ),
        (
            A,
            "10.244.1.2",
            "192.168.1.10:22",
            Ok((Host, "10.244.1.2", "192.168.1.10:22")),
        ),
        (
            B,
            "10.244.1.3",
            "10.96.0.9:80",
            Ok((B, "10.244.1.1", "10.244.1.3:8080")),
        ),
        (
            Reserved,
            "192.168.1.7",
            "192.168.1.10:30080",
            Ok((B, "192.168.1.7", "10.244.1.3:8080")),
        ),
        (
            Host,
            "192.168.1.10",
            "10.244.2.2:1",
            Ok((Mesh, "10.244.1.1", "10.244.2.2:1")),
        ),
        (A, "10.244.1.2", "192.168.3.10:22", Err(NotForwarded)),
        (A, "10.244.1.2", "10.96.0.10:80", Err(Refused)),
        (A, "10.244.1.2", "10.96.0.9:81", Err(Refused)),
        (A, "10.244.1.3", "10.244.2.2:1", Err(NotForwarded)),
        (A, "10.244.1.2", "127.0.0.1:22", Err(NotForwarded)),
        (A, "10.244.1.2", "224.0.0.1:22", Err(NotForwarded)),
        (A, "10.244.1.2", "10.244.1.9:22", Err(NotForwarded)),
        (Mesh, "10.244.2.2", "192.168.1.1:80", Err(NotForwarded)),
        (Mesh, "10.244.2.2", "10.244.3.2:80", Err(NotForwarded)),
        (Mesh, "10.244.2.2", "127.0.0.1:22", Err(NotForwarded)),
        (Mesh, "192.168.0.10", "10.244.1.2:80", Err(NotForwarded)),
        (Host, "192.168.1.7", "10.244.1.2:80", Err(NotForwarded)),
        (Host, "10.244.1.2", "10.244.2.2:80", Err(NotForwarded)),
        (Host, "10.244.2.2", "10.244.1.2:80", Err(NotForwarded)),
        (Reserved, "192.168.1.7", "192.168.1.10:22", Err(Overheard)),
    ] {
        let found = Scene::new().open(side, tcp(&format!("{from}:5000"), to));
        let found = found.map(|Forward { side, tuple }| {
            (side, tuple.source.0, SocketAddr::from(tuple.destination))
        });
        let expected = expected.map(|(side, from, to)| (side, parse(from), parse(to)));
        assert_eq!(found, expected, "{from} to {to} from {side:?}");
    }
}

#[test]
fn an_answer_counts_only_from_the_side_that_was_asked() {
    let mut scene = Scene::new();
    let sent = scene
        .open(A, tcp("10.244.1.2:5000", "10.244.2.2:80"))
        .unwrap();
    for side in [B, Side::Host, Side::Reserved] {
        assert!(scene.send(side, sent.tuple.reversed(), Kind::Data).is_err());
    }
}

#[test]
fn two_ways_to_one_endpoint_from_one_port_stay_apart() {
    let mut scene = Scene::new();
    let [first, second] = ["10.244.1.3:8080", "10.96.0.9:80"]
        .map(|to| scene.open(A, tcp("10.244.1.2:5000", to)).unwrap());
    assert_ne!(first.tuple, second.tuple);
}

#[test]
fn a_new_policy_ends_only_what_has_had_no_answer() {
    let mut scene = Scene::new();
    let (answered, one_way) = (
        tcp("10.244.1.2:1", "10.96.0.9:80"),
        tcp("10.244.1.2:2", "10.96.0.9:80"),
    );
    scene
        .open(A, answered)
        .and(scene.send(A, one_way, Kind::Opening))
        .unwrap();
    scene.isolate();
    assert!(scene.send(A, answered, Kind::Data).is_ok());
    assert_eq!(scene.send(A, one_way, Kind::Opening), Err(Policy));
}

#[test]
fn a_client_that_kube_proxy_has_masqueraded_does_not_pass_for_the_node() {
    let mut scene = Scene::new();
    scene.isolate();
    scene.host.sockets.insert(parse("10.244.1.1:1"));
    assert!(
        scene
            .open(Side::Host, tcp("10.244.1.1:1", "10.244.1.3:8080"))
            .is_ok()
    );
    assert_eq!(
        scene.open(Side::Host, tcp("10.244.1.1:2", "10.244.1.3:8080")),
        Err(Policy)
    );
}

#[test]
fn one_pod_gets_half_of_the_table_and_the_next_still_has_room() {
    let mut scene = Scene::new();
    let mut flood = |side, from: &str| {
        let mut tuple = tcp(from, "10.244.2.2:1");
        let opened = (0..).take_while(|number: &u32| {
            (tuple.source.1, tuple.destination.1) = ((number >> 8) as u16, *number as u8 as u16);
            scene.send(side, tuple, Kind::Opening) != Err(ConnectionLimit)
        });
        opened.count()
    };
    assert_eq!(flood(A, "10.244.1.2:1"), CONNECTION_LIMIT / 2);
    assert_eq!(flood(B, "10.244.1.3:1"), CONNECTION_LIMIT / 4);
    scene.wait_until(31);
    assert_eq!(scene.tracker.connections(), 0);
}

#[test]
fn masquerade_has_ports_for_each_pod_and_takes_back_those_of_closed_connections() {
    let mut scene = Scene::new();
    let out = |pod: u8, port: u16| tcp(&format!("10.244.1.{pod}:{port}"), "203.0.113.5:443");
    for port in 1..10_000 {
        let opened = scene.open(A, out(2, port));
        opened
            .and(scene.send(A, out(2, port), Kind::Reset))
            .unwrap();
    }
    scene.wait_until(7);
    let held = (1..).take_while(|port| scene.open(A, out(2, *port)).is_ok());
    assert_eq!(held.count(), MASQUERADE_PORTS.len() / 2);
    assert!(scene.open(B, out(3, 1)).is_ok());
}

#[test]
fn connections_last_as_long_as_their_state_says_also_across_a_handover() {
    let mut scene = Scene::new();
    let [open, closed] = [1, 2].map(|port| tcp(&format!("10.244.1.2:{port}"), "203.0.113.5:443"));
    let outer = scene.open(A, open).unwrap();
    assert!(MASQUERADE_PORTS.contains(&outer.tuple.source.1));
    scene
        .open(A, closed)
        .and(scene.send(A, closed, Kind::Reset))
        .unwrap();
    // A reset that neither end believes does not end the connection.
    scene
        .send(Side::Reserved, outer.tuple.reversed(), Kind::Reset)
        .and(scene.send(A, open, Kind::Data))
        .unwrap();
    scene.wait_until(7200);

    let saved = scene.tracker.save();
    scene.tracker = Tracker::new(scene.start, 51830, 1, &saved);
    scene.tracker.set_desired(&scene.desired);
    assert_eq!(scene.tracker.masquerade_ports().len(), 1);
    assert_eq!(scene.send(A, open, Kind::Data), Ok(outer));
    assert_eq!(scene.send(A, closed, Kind::Data), Err(Refused));
    assert_eq!(
        Tracker::new(scene.start, 51830, 1, &saved[..saved.len() / 2]).connections(),
        0
    );
}

#[test]
fn a_pod_inherits_no_connection_with_its_address() {
    let mut scene = Scene::new();
    scene.open(A, tcp("10.244.1.2:1", "10.96.0.9:80")).unwrap();
    scene.open(A, tcp("10.244.1.2:1", "10.244.2.2:80")).unwrap();
    let local_pods = vec![scene.desired.pods[&Slot(3)].clone()];
    scene.tracker.clean_up(&Cleanup {
        local_pods,
        ..Cleanup::default()
    });
    assert_eq!(scene.tracker.connections(), 1);
}

#[test]
fn the_host_routes_only_what_cannot_be_anyone_elses() {
    let mut scene = Scene::new();
    let routes = host_routes(&scene.desired);
    assert_eq!(
        routes.services,
        ["10.96.0.1", "10.96.0.9", "10.96.0.10"].map(parse).into()
    );
    let silent: IpAddr = parse("192.168.0.10");
    assert_eq!(routes.nodes, [silent].into());

    // The host answers a connection that has come from there after all.
    assert!(!scene.tracker.has_reached_host(silent));
    let answer = scene.send(
        Side::Host,
        tcp("192.168.1.10:6443", "192.168.0.10:5000"),
        Kind::Data,
    );
    assert!(answer.is_err() && scene.tracker.has_reached_host(silent));
}

#[test]
fn a_mesh_peer_reaches_pods_services_and_routes_and_a_route_opens_only_its_range() {
    use Side::{Mesh, Reserved};
    const LAPTOP: &str = "10.251.0.2";
    let mut cluster = Cluster::new();
    cluster.add_peer("laptop", LAPTOP, "n1");
    cluster.add_peer("other", "10.251.0.3", "n1");
    cluster.add_route("near", &["192.168.1.64/26", "10.77.0.0/26"], &["n1"]);
    cluster.add_route("far", &["192.168.1.128/25"], &["n2"]);
    for (side, from, to, expected) in [
        (Mesh, LAPTOP, "10.96.0.9", Some((B, LAPTOP, "10.244.1.3"))),
        (
            Mesh,
            LAPTOP,
            "10.244.2.5",
            Some((Mesh, LAPTOP, "10.244.2.5")),
        ),
        (
            Mesh,
            LAPTOP,
            "192.168.1.200",
            Some((Mesh, LAPTOP, "192.168.1.200")),
        ),
        (
            Mesh,
            LAPTOP,
            "10.77.0.5",
            Some((Reserved, "192.168.1.10", "192.168.1.69")),
        ),
        (Mesh, LAPTOP, "192.168.1.69", None),
        (Mesh, LAPTOP, "192.168.1.10", None),
        (Mesh, LAPTOP, "10.244.2.1", None),
        (Mesh, LAPTOP, "10.251.0.3", None),
        (Mesh, LAPTOP, "203.0.113.1", None),
        (
            Mesh,
            "10.244.2.5",
            LAPTOP,
            Some((Mesh, "10.244.2.5", LAPTOP)),
        ),
        (Mesh, "10.244.2.5", "192.168.1.20", None),
        (Mesh, "192.168.1.200", "10.244.1.2", None),
        (
            A,
            "10.244.1.2",
            "192.168.1.200",
            Some((Reserved, "192.168.1.10", "192.168.1.200")),
        ),
    ] {
        let mut scene = Scene::new();
        scene.desired.network = cluster.plan().network;
        scene.tracker.set_desired(&scene.desired);
        let opened = scene.open(side, tcp(&format!("{from}:5000"), &format!("{to}:80")));
        let found = opened
            .ok()
            .map(|to| (to.side, to.tuple.source.0, to.tuple.destination.0));
        let expected = expected.map(|(side, from, to)| (side, parse(from), parse(to)));
        assert_eq!(found, expected, "{from} to {to}");
    }
}
