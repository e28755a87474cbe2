//! New pods, the host's rounds, and what stays due.

use super::harness::{Harness, blocks};
use crate::desired::Part;
use crate::model::{Attachment, Check, PluginRequest, PortMapping, Protocol, Slot, Verdict};
use crate::node::{Event, PodScan, Restored, State};
use crate::objects::{Kind, WatchEvent};
use crate::testing::{attachment, parse};

fn prepare() -> PluginRequest {
    PluginRequest::Prepare { blocks: blocks() }
}

fn gone(pod: &Attachment) -> Event {
    Event::Pods(PodScan {
        gone: vec![pod.slot],
        ..PodScan::default()
    })
}

fn with_host_port(pod: Attachment, protocol: Protocol, host_port: u16) -> Attachment {
    let host_ports = vec![PortMapping {
        protocol,
        host_ip: None,
        host_port,
        pod_port: 53,
    }];
    Attachment { host_ports, ..pod }
}

#[test]
fn a_pod_is_answered_only_after_a_round_that_has_its_rules() {
    let mut harness = Harness::synced();
    harness.close_namespace();
    harness.is_host_slow = true;
    harness.send(Event::HostChanged);
    let pod = attachment(2, 20, "x", "a");
    assert_eq!(harness.attach(pod.clone()), None);
    assert!(!harness.last_round().desired.is_isolated(&pod));

    harness
        .node
        .handle(harness.now, Event::Applied(Default::default()));
    assert!(
        harness.node.poll_effect().is_none(),
        "that round began before the pod came"
    );
    harness.node.advance(harness.now);
    assert!(matches!(
        harness.node.poll_effect(),
        Some(crate::node::Effect::Apply(apply)) if apply.desired.is_isolated(&pod)
    ));
    harness.send(Event::Applied(Default::default()));
    assert_eq!(harness.reply(), Some(Ok(Vec::new())));
}

#[test]
fn only_a_failure_that_makes_pods_unsafe_keeps_them_out_and_every_one_is_reported() {
    for (part, is_refused) in [
        (Part::Dataplane, true),
        (Part::Links, true),
        (Part::NewPods, true),
        (Part::RoutingRules, true),
        (Part::Cleanup, true),
        (Part::Routes, false),
        (Part::Sysctls, false),
        (Part::Files, false),
    ] {
        let mut harness = Harness::synced();
        harness.failing.insert(part);
        let reply = harness.attach(attachment(2, 20, "x", "a")).unwrap();
        assert_eq!(reply.is_err(), is_refused, "{part:?}");
        assert!(harness.has_problem("HostSetupFailed"), "{part:?}");
        harness.failing.clear();
        harness.wait(2);
        assert!(
            harness.node.is_ready() && !harness.has_problem("HostSetupFailed"),
            "{part:?}"
        );
    }
}

#[test]
fn a_cleanup_stays_due_until_it_has_succeeded() {
    for part in [Part::Cleanup, Part::Dataplane] {
        let mut harness = Harness::synced();
        let pod = attachment(2, 20, "x", "a");
        harness.attach(pod.clone());
        harness.send(gone(&pod));
        assert!(
            harness.last_round().cleanup.is_empty(),
            "it waits for the next verification"
        );
        harness.failing.insert(part);
        harness.wait(10);
        harness.failing.clear();
        harness.wait(2);
        assert_eq!(harness.last_round().cleanup.local_pods, [pod], "{part:?}");
        harness.wait(2);
        assert!(harness.last_round().cleanup.is_empty());
    }
}

#[test]
fn a_reused_address_and_a_new_udp_port_are_cleaned_before_the_pod_is_answered() {
    let mut harness = Harness::synced();
    let old = attachment(2, 20, "x", "a");
    harness.attach(old.clone());
    let new = with_host_port(attachment(2, 21, "x", "b"), Protocol::Udp, 5353);
    assert!(harness.attach(new).unwrap().is_ok());
    assert_eq!(harness.last_round().cleanup.local_pods, [old]);
    assert_eq!(harness.last_round().cleanup.udp_ports, [5353].into());
}

#[test]
fn a_restart_keeps_the_connections_of_host_ports() {
    let pod = with_host_port(attachment(2, 20, "x", "a"), Protocol::Udp, 5353);
    let harness = Harness::restarted(Restored {
        pods: vec![pod],
        ..Restored::default()
    });
    assert_eq!(harness.last_round().desired.host_ports.len(), 1);
    assert!(
        harness
            .rounds
            .iter()
            .all(|round| round.cleanup.udp_ports.is_empty())
    );
}

#[test]
fn a_host_port_that_the_node_needs_is_refused() {
    for (protocol, port, is_refused) in [
        (Protocol::Udp, 51830, true),
        (Protocol::Tcp, 51831, true),
        (Protocol::Tcp, 10250, true),
        (Protocol::Udp, 51831, false),
    ] {
        let pod = with_host_port(attachment(2, 20, "x", "a"), protocol, port);
        assert_eq!(
            Harness::synced().attach(pod).unwrap().is_err(),
            is_refused,
            "{protocol} {port}"
        );
    }
}

#[test]
fn a_lost_pod_keeps_its_slot_and_is_reported_until_its_del() {
    let mut harness = Harness::synced();
    let pod = attachment(7, 20, "x", "a");
    harness.attach(pod.clone());
    let scan = PodScan {
        gone: vec![pod.slot],
        lost: vec![pod],
        retired: Vec::new(),
    };
    harness.send(Event::Pods(scan));
    assert_eq!(harness.ask(prepare()), Some(Ok(vec![Slot(7)])));
    assert!(!harness.has_problem("PodLinkGone"));
    harness.wait(90);
    assert!(harness.has_problem("PodLinkGone"));
    harness.send(Event::Pods(PodScan::default()));
    assert_eq!(harness.ask(prepare()), Some(Ok(Vec::new())));
    assert!(!harness.has_problem("PodLinkGone"));
}

#[test]
fn a_new_pod_waits_for_the_lists_but_not_for_an_apiserver_that_is_down() {
    let mut harness = Harness::restarted(Restored::default());
    assert_eq!(harness.ask(prepare()), None);
    harness.wait(5);
    assert_eq!(harness.reply(), Some(Ok(Vec::new())));
    harness.send(Event::ApiserverFailed("refused".into()));
    assert_eq!(harness.ask(prepare()), Some(Ok(Vec::new())));

    let state = State {
        new_install: true,
        ..State::default()
    };
    let mut harness = Harness::restarted(Restored {
        state,
        ..Restored::default()
    });
    // A silent apiserver keeps no pod from starting, but one that is still listing does.
    assert_eq!(harness.ask(prepare()), None);
    harness.wait(5);
    assert_eq!(harness.reply(), Some(Ok(Vec::new())));
    harness.send(Event::ApiserverAnswered(harness.now));
    assert_eq!(harness.ask(prepare()), None);
    harness.wait(5);
    assert!(
        harness
            .reply()
            .unwrap()
            .unwrap_err()
            .contains("earlier pods")
    );
}

#[test]
fn policy_outlives_a_restart_without_the_apiserver_and_a_damaged_file_closes_every_pod() {
    let mut before = Harness::synced();
    before.close_namespace();
    let pods = vec![attachment(2, 20, "x", "a"), attachment(3, 21, "y", "b")];
    pods.iter().for_each(|pod| drop(before.attach(pod.clone())));
    let saved = serde_json::to_vec(&before.last_round().checkpoint().unwrap()).unwrap();
    for (policy, expected) in [(saved, [true, false]), (b"{".into(), [true, true])] {
        let state = before.node.state();
        let restored = Restored {
            state,
            pods: pods.clone(),
            policy: Some(policy),
            ..Restored::default()
        };
        let after = Harness::restarted(restored);
        let desired = &after.rounds[0].desired;
        assert_eq!(
            [desired.is_isolated(&pods[0]), desired.is_isolated(&pods[1])],
            expected
        );
    }
}

#[test]
fn a_verdict_that_steers_the_host_restarts_the_connections_that_were_waiting() {
    let mut harness = Harness::restarted(Restored::default());
    for (address, verdict, is_cleaned) in [
        ("192.168.2.10", Verdict::Fails, true),
        ("192.168.3.10", Verdict::Passes, false),
    ] {
        let check = Check::Kubelet((parse::<std::net::IpAddr>(address), 10250).into());
        assert!(harness.checks.contains(&check));
        harness.send(Event::Verdict(check, verdict));
        assert_eq!(
            harness
                .last_round()
                .cleanup
                .unanswered
                .contains(&parse(address)),
            is_cleaned
        );
    }
}

#[test]
fn the_apiservers_silence_removes_nothing() {
    let mut harness = Harness::restarted(Restored::default());
    let desired = harness.last_round().desired.clone();
    assert_eq!(desired.network.remote_blocks.len(), 6);
    harness.send(Event::ApiserverFailed("refused".into()));
    harness.wait(3600);
    assert!(harness.rounds.iter().all(|round| round.desired == desired));
    assert!(harness.has_problem("ApiserverUnreachable") && harness.writes.is_empty());
}

#[test]
fn a_kind_that_can_no_longer_be_listed_is_reported_while_others_answer() {
    let mut harness = Harness::synced();
    for _ in 0..2 {
        harness.send(Event::Watch(Kind::NetworkPolicy, WatchEvent::ListStarted));
        harness.send(Event::ApiserverFailed("forbidden".into()));
    }
    harness.send(Event::ApiserverAnswered(harness.now));
    assert!(harness.has_problem("ApiserverUnreachable"));
    harness.end_lists(&[Kind::NetworkPolicy]);
    assert!(!harness.has_problem("ApiserverUnreachable"));
}

#[test]
fn a_second_verdict_shares_the_walk_of_the_next_verification() {
    let mut harness = Harness::restarted(Restored::default());
    let addresses = ["192.168.2.10", "192.168.3.10"].map(parse::<std::net::IpAddr>);
    for ip in addresses {
        harness.send(Event::Verdict(
            Check::Kubelet((ip, 10250).into()),
            Verdict::Fails,
        ));
    }
    let cleaned = |harness: &Harness| {
        let rounds = harness.rounds.iter();
        rounds
            .filter(|round| round.cleanup.unanswered.contains(&addresses[1]))
            .count()
    };
    assert_eq!(cleaned(&harness), 0);
    harness.wait(3);
    assert_eq!(cleaned(&harness), 1);
}

#[test]
fn a_failure_is_reported_until_a_verification_has_not_found_it() {
    let mut harness = Harness::synced();
    harness.failing.insert(Part::PodLinks);
    harness.wait(2);
    harness.failing.clear();
    harness.send(Event::HostChanged);
    assert!(!harness.last_round().verify && harness.has_problem("HostSetupFailed"));
    harness.wait(2);
    assert!(!harness.has_problem("HostSetupFailed"));
}

#[test]
fn a_pod_is_not_cleaned_up_after_while_the_desired_state_has_it() {
    let mut harness = Harness::synced();
    let pod = attachment(2, 20, "x", "a");
    harness.attach(pod.clone());
    harness
        .node
        .throttle(harness.now, std::time::Duration::from_secs(10));
    harness.send(gone(&pod));
    harness.send(Event::HostChanged);
    let round = harness.last_round();
    assert!(round.desired.pods.contains_key(&pod.slot) && round.cleanup.is_empty());
    harness.wait(4);
    let mut rounds = harness.rounds.iter();
    assert!(rounds.any(|round| round.cleanup.local_pods.contains(&pod)));
}
