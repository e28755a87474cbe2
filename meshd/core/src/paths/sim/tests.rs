//! Scenarios, each run for many seeds or for every pair of NATs.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::nat::Kind;
use super::node::{Options, peer_id};
use super::wireguard::{REJECT_AFTER_TIME, REKEY_AFTER_TIME};
use super::world::World;
use crate::model::{PathKind, TunnelEvent, Via};

pub(super) const STEP: Duration = Duration::from_millis(50);
pub(super) const RELAY: usize = 0;

pub(super) fn secs(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

/// A relay behind 1:1 NAT and two idle nodes that have found it.
pub(super) fn pair(seed: u64, kinds: [Kind; 2]) -> (World, usize, usize) {
    let mut world = World::new(seed);
    world.add(Kind::OneToOne, true);
    let [a, b] = kinds.map(|kind| world.add(kind, false));
    let idle = secs(5.0 + world.rng.f64() * 60.0);
    world.run_for(idle);
    (world, a, b)
}

/// Sends both ways for a time, and returns the longest stretch in which either way delivered
/// nothing.
pub(super) fn exchange(world: &mut World, a: usize, b: usize, time: Duration) -> Duration {
    let mut sent = Vec::new();
    for _ in 0..time.div_duration_f64(STEP) as u32 {
        sent.push((world.send(a, b), world.send(b, a)));
        world.run_for(STEP);
    }
    world.run_for(secs(0.4));
    let mut longest = 0;
    let mut gaps = [0, 0];
    for (there, back) in sent {
        for (gap, arrived) in gaps.iter_mut().zip([
            world.nodes[b].received.contains(&there),
            world.nodes[a].received.contains(&back),
        ]) {
            *gap = if arrived { 0 } else { *gap + 1 };
            longest = longest.max(*gap);
        }
    }
    STEP * longest
}

pub(super) fn expected(kinds: [Kind; 2]) -> PathKind {
    match kinds {
        [a, b] if a.can_be_direct(b) => PathKind::Direct,
        _ if kinds.contains(&Kind::UdpBlocked) => PathKind::RelayTcp,
        _ => PathKind::RelayUdp,
    }
}

pub(super) fn all_pairs(rounds: u64) -> impl Iterator<Item = (u64, [Kind; 2])> {
    (0..rounds * 64).map(|seed| {
        (
            seed,
            [seed % 8, seed / 8 % 8].map(|index| Kind::ALL[index as usize]),
        )
    })
}

#[test]
fn every_pair_of_nats_gets_its_first_packet_through_and_then_the_best_path() {
    for (seed, kinds) in all_pairs(40) {
        let (mut world, a, b) = pair(seed, kinds);
        let relayed = world.network.round_trip(a, RELAY) + world.network.round_trip(RELAY, b);
        let first = world.send(a, b);
        world.run_for(relayed * 3);
        assert!(
            world.nodes[b].received.contains(&first),
            "seed {seed}: {kinds:?}"
        );
        let gap = exchange(&mut world, a, b, secs(1.6));
        assert_eq!(gap, Duration::ZERO, "seed {seed}: {kinds:?}");
        assert_eq!(
            [world.kind(a, b), world.kind(b, a)],
            [expected(kinds); 2],
            "seed {seed}: {kinds:?}"
        );
    }
}

#[test]
fn every_pair_connects_despite_loss_and_ends_on_the_best_path() {
    for (seed, kinds) in all_pairs(8) {
        let (mut world, a, b) = pair(seed, kinds);
        world
            .network
            .sites
            .iter_mut()
            .skip(1)
            .for_each(|site| site.udp_loss = 0.01);
        exchange(&mut world, a, b, secs(5.0));
        assert!(
            exchange(&mut world, a, b, secs(5.0)) < secs(0.5),
            "seed {seed}: {kinds:?}"
        );
        // A punch that lost a packet is repeated after the routers have forgotten it.
        for _ in 0..30 {
            if world.kind(a, b) != expected(kinds) {
                exchange(&mut world, a, b, secs(5.0));
            }
        }
        assert_eq!(world.kind(a, b), expected(kinds), "seed {seed}: {kinds:?}");
    }
}

#[test]
fn nodes_behind_one_router_use_the_lan() {
    for (seed, [kind, _]) in
        all_pairs(1).filter(|(_, [kind, _])| !matches!(kind, Kind::Public | Kind::OneToOne))
    {
        let (mut world, a, _) = pair(seed, [kind; 2]);
        let neighbour = world.add_to(world.network.hosts[a].site, false);
        world.run_for(secs(3.0));
        exchange(&mut world, a, neighbour, secs(1.0));
        assert_eq!(
            world.kind(a, neighbour),
            PathKind::Lan,
            "seed {seed}: {kind:?}"
        );
    }
}

#[test]
fn a_relay_with_two_live_paths_does_not_make_the_public_address_flap() {
    for seed in 0..10 {
        let mut world = World::new(seed);
        world.add(Kind::OneToOne, true);
        let node = world.add(Kind::OneToOne, false);
        for site in &mut world.network.sites {
            site.is_in_vpc = true;
        }
        let address = &mut world.network.hosts[node].address;
        address.set_ip(Ipv4Addr::new(192, 168, 1, 11).into());
        world.restart(node, Options::default());
        world.run_for(secs(5.0));
        let before = world.nodes[node].paths.public_endpoint();
        world.act(node, |node, now| {
            node.paths.probe_all(now, peer_id(RELAY));
        });
        for _ in 0..3000 {
            world.run_for(secs(0.001));
            assert_eq!(
                world.nodes[node].paths.public_endpoint(),
                before,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_dead_path_is_left_within_three_seconds_and_taken_again_when_it_is_back() {
    for seed in 0..200 {
        let (mut world, a, b) = pair(seed, [Kind::Restricted, Kind::Unfiltered]);
        let warm_up = secs(2.0 + world.rng.f64());
        exchange(&mut world, a, b, warm_up);
        world.network.sites[1].udp_blocked = true;
        let gap = exchange(&mut world, a, b, secs(6.0));
        assert!(gap < secs(3.0), "seed {seed}: {gap:?}");
        assert_eq!(world.kind(a, b), PathKind::RelayTcp, "seed {seed}");
        world.network.sites[1].udp_blocked = false;
        assert_eq!(
            exchange(&mut world, a, b, secs(80.0)),
            Duration::ZERO,
            "seed {seed}"
        );
        assert_eq!(
            [world.kind(a, b), world.kind(a, RELAY)],
            [PathKind::Direct; 2],
            "seed {seed}"
        );
    }
}

#[test]
fn a_new_public_address_or_a_rebooted_router_is_followed_within_five_seconds() {
    for (seed, kinds) in
        all_pairs(6).filter(|(_, [kind, _])| !matches!(kind, Kind::Public | Kind::OneToOne))
    {
        let (mut world, a, b) = pair(seed, kinds);
        exchange(&mut world, a, b, secs(3.0));
        world.network.sites[1].reboot_router();
        if seed / 64 % 2 == 0 {
            world.network.sites[1].public = Ipv4Addr::new(198, 18, 1, 77).into();
        }
        let gap = exchange(&mut world, a, b, secs(8.0));
        assert!(gap < secs(5.0), "seed {seed}: {kinds:?} {gap:?}");
        exchange(&mut world, a, b, secs(45.0));
        assert_eq!(world.kind(a, b), expected(kinds), "seed {seed}: {kinds:?}");
    }
}

#[test]
fn keepalives_shorten_until_they_outpace_a_nat_with_a_short_timeout() {
    for seed in 0..100 {
        let (mut world, a, b) = pair(seed, [Kind::Symmetric, Kind::Restricted]);
        world.network.sites[2].mapping_time = secs(4.0 + world.rng.f64() * 6.0);
        let idle = secs(100.0 + world.rng.f64() * 100.0);
        world.run_for(idle);
        let first = world.send(a, b);
        world.run_for(secs(1.0));
        assert!(world.nodes[b].received.contains(&first), "seed {seed}");
    }
}

#[test]
fn a_hop_that_starts_to_drop_large_packets_is_measured() {
    for (seed, kinds) in all_pairs(2) {
        let (mut world, a, b) = pair(seed, kinds);
        exchange(&mut world, a, b, secs(3.0));
        world.network.sites[2].mtu = world.rng.u16(600..1400);
        exchange(&mut world, a, b, secs(5.0));
        assert_eq!(
            exchange(&mut world, a, b, secs(2.0)),
            Duration::ZERO,
            "seed {seed}: {kinds:?}"
        );
        world.network.sites[2].mtu = 1500;
        exchange(&mut world, a, b, secs(35.0));
        assert!(
            world.route(a, b).unwrap().mtu >= 1420,
            "seed {seed}: {kinds:?}"
        );
    }
}

#[test]
fn heavy_udp_loss_moves_traffic_to_tcp_and_it_stays_there() {
    for seed in 0..100 {
        let (mut world, a, b) = pair(seed, [Kind::Restricted, Kind::FullCone]);
        exchange(&mut world, a, b, secs(3.0));
        world.network.sites[1].udp_loss = 0.2 + world.rng.f64() * 0.5;
        exchange(&mut world, a, b, secs(60.0));
        assert_eq!(
            [world.kind(a, b), world.kind(b, a)],
            [PathKind::RelayTcp; 2],
            "seed {seed}"
        );
        let changes = world.nodes[a].route_changes;
        assert_eq!(
            exchange(&mut world, a, b, secs(120.0)),
            Duration::ZERO,
            "seed {seed}"
        );
        assert_eq!(world.nodes[a].route_changes, changes, "seed {seed}");
        world.network.sites[1].udp_loss = 0.0;
        exchange(&mut world, a, b, secs(120.0));
        assert_eq!(world.kind(a, b), PathKind::Direct, "seed {seed}");
    }
}

#[test]
fn the_loss_of_a_relay_costs_under_three_seconds_when_there_is_another() {
    for seed in 0..200 {
        let (mut world, a, b) = pair(
            seed,
            [
                Kind::Symmetric,
                [Kind::Symmetric, Kind::UdpBlocked][seed as usize % 2],
            ],
        );
        for _ in 0..=seed % 3 {
            world.add(Kind::Public, true);
        }
        world.run_for(secs(20.0));
        exchange(&mut world, a, b, secs(2.0));
        let Via::Relay(relay) = world.route(a, b).unwrap().via else {
            panic!("seed {seed}: not relayed")
        };
        world.stop(relay.0 as usize);
        let gap = exchange(&mut world, a, b, secs(8.0));
        assert!(gap < secs(3.0), "seed {seed}: {gap:?}");
    }
}

#[test]
fn a_firewall_that_opens_only_the_apiserver_still_lets_nodes_meet_and_punch() {
    for (seed, kinds) in all_pairs(2) {
        let mut world = World::new(seed);
        world.add(Kind::OneToOne, true);
        world.network.sites[0].firewalled = true;
        let [a, b] = kinds.map(|kind| world.add(kind, false));
        world.run_for(secs(10.0));
        assert_eq!(
            exchange(&mut world, a, b, secs(3.0)),
            Duration::ZERO,
            "seed {seed}: {kinds:?}"
        );
        assert_eq!(world.kind(a, RELAY), PathKind::RelayApiserver);
        std::assert_matches!(
            world.kind(a, b),
            PathKind::RelayApiserver | PathKind::Direct
        );
        world.network.sites[0].firewalled = false;
        exchange(&mut world, a, b, secs(120.0));
        assert_eq!(world.kind(a, b), expected(kinds), "seed {seed}: {kinds:?}");
    }
}

#[test]
fn a_node_that_is_told_to_use_tcp_does() {
    let (mut world, a, b) = pair(1, [Kind::Public; 2]);
    world.restart(
        a,
        Options {
            tcp_only: true,
            ..Options::default()
        },
    );
    exchange(&mut world, a, b, secs(5.0));
    assert_eq!(exchange(&mut world, a, b, secs(60.0)), Duration::ZERO);
    assert_eq!(
        [world.kind(a, b), world.kind(b, a), world.kind(RELAY, a)],
        [PathKind::RelayTcp; 3]
    );
}

#[test]
fn a_peer_that_is_gone_is_reported_down_and_found_again() {
    let (mut world, a, b) = pair(1, [Kind::Restricted; 2]);
    exchange(&mut world, a, b, secs(2.0));
    world.stop(b);
    for _ in 0..80 {
        world.send(a, b);
        world.run_for(STEP);
    }
    assert_eq!(world.kind(a, b), PathKind::Down);
    world.restart(b, Options::default());
    assert!(exchange(&mut world, a, b, secs(4.0)) < secs(1.5));
    assert_eq!(world.kind(a, b), PathKind::Direct);
}

#[test]
fn rekeying_loses_no_packet_and_moves_no_traffic() {
    for (seed, kinds) in all_pairs(1) {
        let (mut world, a, b) = pair(seed, kinds);
        exchange(&mut world, a, b, secs(5.0));
        let changes = world.nodes[a].route_changes;
        let gap = exchange(&mut world, a, b, REKEY_AFTER_TIME + REJECT_AFTER_TIME);
        assert_eq!(gap, Duration::ZERO, "seed {seed}: {kinds:?}");
        assert_eq!(
            world.nodes[a].route_changes, changes,
            "seed {seed}: {kinds:?}"
        );
    }
}

/// A first packet can be lost in one rare case. If a probe on the old session overtakes the
/// initiation, traffic starts on that session, and the handshake may take its slot in the ring.
#[test]
fn traffic_resumes_at_once_after_a_pause_whatever_the_age_of_the_session() {
    let mut sent = 0;
    let mut lost = 0;
    for (seed, kinds) in all_pairs(5) {
        let (mut world, a, b) = pair(seed, kinds);
        exchange(&mut world, a, b, secs(3.0));
        for (from, to) in [(a, b), (b, a), (a, b), (a, b)] {
            let pause = REJECT_AFTER_TIME.mul_f64(world.rng.f64() * 3.5);
            world.run_for(pause);
            let [first, second] = [(); 2].map(|()| {
                let number = world.send(from, to);
                world.run_for(secs(1.0));
                world.nodes[to].received.contains(&number)
            });
            assert!(second, "seed {seed}: {kinds:?} after {pause:?}");
            sent += 1;
            lost += u32::from(!first);
        }
    }
    assert!(
        lost * 400 < sent,
        "{lost} of {sent} first packets were lost"
    );
}

#[test]
fn a_session_is_renewed_even_if_both_sides_have_answered_a_handshake_that_never_completed() {
    for seed in 0..20 {
        let (mut world, a, b) = pair(seed, [Kind::Public; 2]);
        exchange(&mut world, a, b, secs(5.0));
        for (from, to) in [(a, b), (b, a)] {
            // Only the last two of these initiations can complete, and they are sent nowhere.
            let via = world.route(from, to).unwrap().via;
            for vias in [&[via][..], &[], &[]] {
                world.nodes[from]
                    .tunnel
                    .initiate(world.now, peer_id(to), vias);
            }
        }
        let gap = exchange(&mut world, a, b, REJECT_AFTER_TIME + secs(10.0));
        assert_eq!(gap, Duration::ZERO, "seed {seed}");
    }
}

#[test]
fn handshakes_that_cross_lose_no_packet() {
    for (seed, kinds) in all_pairs(8) {
        let (mut world, a, b) = pair(seed, kinds);
        let gap = exchange(&mut world, a, b, secs(3.0));
        assert_eq!(gap, Duration::ZERO, "seed {seed}: {kinds:?}");
    }
}

#[test]
fn duplicated_and_replayed_packets_disturb_nothing() {
    for (seed, kinds) in all_pairs(4) {
        let (mut world, a, b) = pair(seed, kinds);
        let lag = secs([0.001, 0.3, 3.0, 8.0][seed as usize / 64]);
        for site in &mut world.network.sites {
            site.duplicates_after = Some(lag);
        }
        let gap = exchange(&mut world, a, b, secs(30.0));
        assert_eq!(gap, Duration::ZERO, "seed {seed}: {kinds:?}");
        assert_eq!(world.kind(a, b), expected(kinds), "seed {seed}: {kinds:?}");
    }
}

#[test]
fn traffic_resumes_after_a_peer_or_its_relay_restarts_even_with_its_clock_set_back() {
    for (seed, kinds) in all_pairs(8) {
        let (mut world, a, b) = pair(seed, kinds);
        exchange(&mut world, a, b, secs(3.0));
        let restarted = [b, RELAY][seed as usize / 64 % 2];
        let clock_lag = secs([0.0, 3600.0][seed as usize / 128 % 2]);
        world.restart(
            restarted,
            Options {
                clock_lag,
                ..Options::default()
            },
        );
        let gap = exchange(&mut world, a, b, secs(10.0));
        assert!(gap < secs(5.0), "seed {seed}: {kinds:?} {gap:?}");
    }
}

#[test]
fn a_handshake_completes_under_traffic_when_the_round_trip_takes_seconds() {
    for seed in 0..40 {
        let mut world = World::new(seed);
        let a = world.add(Kind::Public, true);
        let b = world.add(Kind::Restricted, false);
        let round_trip = secs(0.5 + seed as f64 / 10.0);
        world.network.sites[1].delay = round_trip / 2;
        exchange(&mut world, a, b, secs(40.0));
        let last = world.send(b, a);
        world.run_for(round_trip);
        assert!(
            world.nodes[a].received.contains(&last),
            "seed {seed}: {round_trip:?}"
        );
    }
}

#[test]
fn an_idle_node_stays_under_60_mb_a_month_whatever_the_cluster() {
    for (seed, relays, nodes) in [(1, 1, 1), (2, 3, 8), (3, 5, 40)] {
        let mut world = World::new(seed);
        for _ in 0..relays {
            world.add(Kind::OneToOne, true);
        }
        let nodes: Vec<_> = (0..nodes)
            .map(|index| world.add(Kind::ALL[7 - index % 8], false))
            .collect();
        world.run_for(secs(5.0));
        for node in &nodes[1..] {
            world.send(nodes[0], *node);
        }
        world.run_for(secs(3600.0));
        world
            .network
            .hosts
            .iter_mut()
            .for_each(|host| host.bytes = 0);
        world.run_for(secs(7200.0));
        for node in nodes {
            let monthly = world.network.hosts[node].bytes * 12 * 30 / 1_000_000;
            assert!(
                monthly < 60,
                "{monthly} MB behind {:?} with {relays} relays",
                world.network.site_of(node).kind
            );
            assert!(world.nodes[node].paths.awake().count() <= relays);
        }
    }
}

#[test]
fn no_control_message_panics_or_makes_a_flood() {
    let (mut world, a, b) = pair(1, [Kind::Restricted; 2]);
    exchange(&mut world, a, b, secs(2.0));
    for _ in 0..50_000 {
        let mut bytes: Vec<_> = (0..world.rng.usize(..24))
            .map(|_| {
                if world.rng.bool() {
                    world.rng.u8(..4)
                } else {
                    world.rng.u8(..)
                }
            })
            .collect();
        bytes.splice(..0, [1, world.rng.u8(..11)]);
        let via = Via::Udp((Ipv4Addr::from(world.rng.u32(..64)), 9).into());
        let paths = &mut world.nodes[a].paths;
        paths.handle_event(world.now, peer_id(b), TunnelEvent::Control(via, bytes));
        assert!(std::iter::from_fn(|| paths.poll_action()).count() < 40);
        world.run_for(Duration::from_millis(1));
    }
    exchange(&mut world, a, b, secs(5.0));
    assert_eq!(exchange(&mut world, a, b, secs(1.0)), Duration::ZERO);
}
