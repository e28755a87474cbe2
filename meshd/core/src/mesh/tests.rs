use std::time::{Duration, Instant};

use super::{Hints, Mesh, MeshEffect, PeerUpdate};
use crate::model::{MembershipChange, PublicKey, Route, TunnelEvent, Via};
use crate::paths::Site;
use crate::testing::{Cluster, parse, start_time};

fn mesh(now: Instant, inherited: Hints) -> Mesh {
    Mesh::new(
        now,
        "n1".into(),
        Site {
            pod_mtu: 1420,
            ..Site::default()
        },
        inherited,
        u32::MAX,
    )
}

fn update(mesh: &mut Mesh, now: Instant, cluster: &Cluster, names: &[&str]) -> Vec<MeshEffect> {
    let plan = cluster.plan();
    let overlay = plan.blocks().iter().map(|block| block.overlay()).collect();
    let peers = names
        .iter()
        .map(|name| ((*name).into(), plan.tunnel(&(*name).into()).cloned()))
        .collect();
    mesh.update(
        now,
        PeerUpdate {
            overlay,
            role: plan.role,
            peers,
        },
    );
    std::iter::from_fn(|| mesh.poll_effect(now)).collect()
}

fn membership(effects: Vec<MeshEffect>) -> Option<MembershipChange> {
    effects.into_iter().find_map(|effect| match effect {
        MeshEffect::UpdateMembers(change) => Some(change),
        _ => None,
    })
}

#[test]
fn the_tunnel_hears_only_of_what_concerns_it_and_a_new_key_makes_a_new_peer() {
    let now = start_time();
    let mut cluster = Cluster::new();
    let mut mesh = mesh(now, Hints::new());
    let first = membership(update(&mut mesh, now, &cluster, &["n0", "n2", "n3"])).unwrap();
    assert!(first.updated.len() == 3 && first.updated.iter().all(|peer| peer.id.0 < 1 << 24));
    let old_id = first.updated[1].id;

    cluster.member("n2").public_endpoint = Some(parse("203.0.113.9:4000"));
    assert_eq!(membership(update(&mut mesh, now, &cluster, &["n2"])), None);

    cluster.member("n2").public_key = PublicKey([99; 32]);
    let change = membership(update(&mut mesh, now, &cluster, &["n2"])).unwrap();
    assert_eq!(change.removed, [old_id]);
    assert!(change.updated.len() == 1 && change.updated[0].id != old_id);

    cluster.snapshot.nodes.remove("n3");
    let change = membership(update(&mut mesh, now, &cluster, &["n3"])).unwrap();
    assert_eq!(
        (change.removed, change.updated),
        (vec![first.updated[2].id], Vec::new())
    );
}

#[test]
fn a_name_is_looked_up_and_its_address_is_dialled() {
    let now = start_time();
    let mut cluster = Cluster::new();
    cluster.node("n2").endpoint_annotation = Some("home.example:4000".into());
    let mut mesh = mesh(now, Hints::new());
    let asked = MeshEffect::Resolve {
        names: ["home.example".into()].into(),
        is_urgent: false,
    };
    assert!(update(&mut mesh, now, &cluster, &["n2"]).contains(&asked));
    mesh.set_resolved(
        now,
        "home.example",
        vec![parse("127.0.0.1"), parse("203.0.113.9")],
    );
    mesh.wake(now, &"n2".into());
    let dialled = dialled(std::iter::from_fn(|| mesh.poll_effect(now)));
    assert!(
        dialled.contains(&Via::Udp(parse("203.0.113.9:4000"))),
        "{dialled:?}"
    );
    assert!(!dialled.contains(&Via::Udp(parse("127.0.0.1:4000"))));
}

#[test]
fn lookups_slow_down_again_when_the_peer_that_is_down_is_deleted() {
    let mut now = start_time();
    let mut cluster = Cluster::new();
    let mut mesh = mesh(now, Hints::new());
    update(&mut mesh, now, &cluster, &["n2"]);
    let lookups = |is_urgent| MeshEffect::Resolve {
        names: Default::default(),
        is_urgent,
    };
    mesh.wake(now, &"n2".into());
    let becomes_urgent = (0..100).any(|_| {
        now += Duration::from_millis(100);
        mesh.handle_timeout(now);
        Vec::from_iter(std::iter::from_fn(|| mesh.poll_effect(now))).contains(&lookups(true))
    });
    assert!(becomes_urgent);
    cluster.snapshot.nodes.remove("n2");
    assert!(update(&mut mesh, now, &cluster, &["n2"]).contains(&lookups(false)));
}

#[test]
fn a_restarted_daemon_calls_on_the_peers_that_were_in_use() {
    let now = start_time();
    let last_seen = Via::Udp(parse("203.0.113.9:4000"));
    for hints in [Hints::new(), [("n2".into(), Some(last_seen))].into()] {
        let effects = update(&mut mesh(now, hints.clone()), now, &Cluster::new(), &["n2"]);
        assert_eq!(
            dialled(effects.into_iter()).contains(&last_seen),
            !hints.is_empty()
        );
    }
}

fn dialled(effects: impl Iterator<Item = MeshEffect>) -> Vec<Via> {
    let vias = effects.flat_map(|effect| match effect {
        MeshEffect::Initiate(_, vias) => vias,
        _ => Vec::new(),
    });
    vias.collect()
}

#[test]
fn a_mesh_peer_is_greeted_where_it_last_was_and_followed_but_never_probed() {
    let now = start_time();
    let mut cluster = Cluster::new();
    cluster.add_peer("laptop", "", "n1");
    let [old, new] = ["203.0.113.9:1", "203.0.113.9:2"].map(|at| Via::Udp(parse(at)));
    let mut mesh = mesh(now, [("meshpeer/laptop".into(), Some(old))].into());
    let effects = update(&mut mesh, now, &cluster, &["meshpeer/laptop"]);
    let (_, id, _) = mesh.external_peers().next().unwrap();
    let route = |via| MeshEffect::SetRoute(id, Some(Route { via, mtu: 1420 }));
    assert!(effects.ends_with(&[route(old), MeshEffect::Initiate(id, vec![old])]));
    for via in [old, new, new] {
        mesh.handle_event(now, id, TunnelEvent::Heard(via));
    }
    let later = now + Duration::from_secs(600);
    mesh.handle_timeout(later);
    let effects: Vec<_> = std::iter::from_fn(|| mesh.poll_effect(later)).collect();
    assert_eq!(effects, [route(new), MeshEffect::SaveHints]);
}
