//! What is written to the apiserver and to the disk.

use serde_json::json;

use super::harness::{Harness, claim, object};
use crate::desired::Part;
use crate::model::{Block, METRICS_ANNOTATION};
use crate::node::{Event, Write, WriteKind};
use crate::objects::Kind;
use crate::testing::parse;

fn count(harness: &Harness, kind: WriteKind) -> usize {
    harness
        .writes
        .iter()
        .filter(|write| write.kind() == kind)
        .count()
}

#[test]
fn in_steady_state_nothing_is_written() {
    let mut harness = Harness::synced();
    harness.wait(10);
    assert_eq!(count(&harness, WriteKind::Member), 1);
    let before = (harness.writes.len(), harness.saves);
    harness.wait(3600);
    assert_eq!((harness.writes.len(), harness.saves), before);
}

#[test]
fn a_node_without_a_cidr_claims_one_block_after_the_grace_and_tries_others_if_it_loses() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.answer = |write| Ok(*write != Write::Claim(parse("10.244.0.0/24")));
    harness.wait(2);
    assert_eq!(count(&harness, WriteKind::Claim), 0);
    harness.wait(200);
    assert_eq!(count(&harness, WriteKind::Claim), 2);
    assert!(harness.node.is_ready());
}

#[test]
fn a_node_that_loses_every_claim_keeps_trying_at_a_bounded_rate() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.answer = |write| Ok(write.kind() != WriteKind::Claim);
    harness.wait(5);
    assert!((200..2000).contains(&count(&harness, WriteKind::Claim)));
    harness.answer = |_| Ok(true);
    harness.wait(1);
    assert!(harness.node.is_ready());
}

/// Returns the blocks that the node has tried to claim, in order.
fn claims(harness: &Harness) -> Vec<Block> {
    let block = |write: &Write| match write {
        Write::Claim(block) => Some(*block),
        _ => None,
    };
    harness.writes.iter().filter_map(block).collect()
}

/// Returns a node that has lost one block, and has heard no answer to its claim of a second.
fn with_unanswered_claim() -> (Harness, Block) {
    let mut harness = Harness::with_cidrs(&[]);
    harness.answer = |write| match write {
        Write::Claim(block) if *block == parse("10.244.0.0/24") => Ok(false),
        Write::Claim(_) => Err("the apiserver does not answer".into()),
        _ => Ok(true),
    };
    harness.wait(4);
    let [_, unanswered] = claims(&harness)[..] else {
        panic!("{:?}", harness.writes);
    };
    (harness, unanswered)
}

#[test]
fn a_claim_that_was_stored_without_an_answer_stays_the_only_one() {
    let (mut harness, block) = with_unanswered_claim();
    harness.wait(60);
    harness.answer = |write| Ok(write.kind() != WriteKind::Claim);
    harness.wait(60);
    harness.apply(Kind::MeshBlock, claim(block, "n1"));
    assert!(harness.node.is_ready());
    let tried = claims(&harness);
    assert!(tried.len() > 3 && tried[1..].iter().all(|one| *one == block));
}

#[test]
fn an_unanswered_claim_is_given_up_as_soon_as_another_node_has_the_block() {
    let (mut harness, block) = with_unanswered_claim();
    harness.answer = |write| Ok(write.kind() != WriteKind::Claim);
    harness.wait(10);
    harness.answer = |_| Ok(true);
    harness.apply(Kind::MeshBlock, claim(block, "n2"));
    assert!(harness.node.is_ready());
}

#[test]
fn an_unanswered_claim_is_given_up_if_the_object_in_its_way_is_never_understood() {
    let (mut harness, _) = with_unanswered_claim();
    harness.answer = |write| Ok(write.kind() != WriteKind::Claim);
    harness.wait(100);
    harness.answer = |_| Ok(true);
    harness.wait(1);
    assert!(harness.node.is_ready());
}

#[test]
fn a_won_claim_stays_the_only_one_while_the_watch_is_silent() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.is_watch_silent = true;
    harness.answer = |write| Ok(*write != Write::Claim(parse("10.244.0.0/24")));
    harness.wait(4);
    harness.answer = |write| Ok(write.kind() != WriteKind::Claim);
    harness.wait(150);
    let tried = claims(&harness);
    assert!(tried[1..] == [tried[1]; 2], "{} claims", tried.len());
}

#[test]
fn a_forbidden_write_is_reported_and_holds_up_no_other() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.answer = |write| match write {
        Write::Member(_) => Err("forbidden".into()),
        _ => Ok(true),
    };
    harness.failing.insert(Part::Files);
    harness.wait(63);
    assert!(harness.node.is_ready() && harness.has_problem("ApiWriteFailed"));
    assert!((4..=12).contains(&count(&harness, WriteKind::Member)));
    assert_eq!(
        count(&harness, WriteKind::Warning),
        1,
        "one problem makes one Event"
    );
    harness.answer = |_| Ok(true);
    harness.wait(35);
    assert!(!harness.has_problem("ApiWriteFailed"));
}

#[test]
fn the_metrics_annotation_is_written_once_for_each_time_that_it_is_wrong() {
    let mut harness = Harness::synced();
    harness.wait(60);
    let own = "10.244.1.1:51831";
    assert!(harness.writes.contains(&Write::Metrics(parse(own))));
    for (seen, writes) in [
        (own, 1),
        ("", 2),
        ("192.0.2.1:80", 3),
        (own, 3),
        ("nonsense", 4),
    ] {
        let mut node = object(
            "",
            "n1",
            json!({ "spec": { "podCIDRs": ["10.244.1.0/24"] } }),
        );
        node.annotations
            .insert(METRICS_ANNOTATION.into(), seen.into());
        harness.apply(Kind::Node, node);
        harness.wait(60);
        assert_eq!(count(&harness, WriteKind::Metrics), writes, "{seen}");
    }
}

#[test]
fn a_clone_is_reported_and_not_fought_at_full_speed() {
    let mut harness = Harness::synced();
    let rival = json!({ "spec": { "publicKey": crate::model::PublicKey([9; 32]) } });
    for _ in 0..60 {
        harness.apply(Kind::MeshNode, object("", "n1", rival.clone()));
        harness.wait(1);
    }
    assert!(harness.has_problem("NodeCloned"));
    assert!(count(&harness, WriteKind::Member) <= 6);
    harness.wait(120);
    assert!(!harness.has_problem("NodeCloned"));
}

#[test]
fn a_silent_watch_is_not_taken_for_a_clone() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.is_watch_silent = true;
    harness.apply(Kind::MeshBlock, claim(parse("10.244.7.0/24"), "n1"));
    harness.wait(60);
    assert!((4..=6).contains(&count(&harness, WriteKind::Member)));
    assert!(!harness.has_problem("NodeCloned"));
}

#[test]
fn paths_restart_when_a_key_appears_whose_write_got_no_answer() {
    let mut harness = Harness::with_cidrs(&[]);
    harness.answer = |_| Err("the apiserver does not answer".into());
    harness.apply(Kind::MeshBlock, claim(parse("10.244.7.0/24"), "n1"));
    let member = harness.writes.iter().find_map(|write| match write {
        Write::Member(member) => Some(json!({ "spec": member })),
        _ => None,
    });
    harness.apply(Kind::MeshNode, object("", "n1", member.unwrap()));
    harness.wait(1);
    assert_eq!(harness.path_restarts, 1);
}

#[test]
fn the_state_is_saved_at_most_every_five_seconds_but_at_once_if_it_is_lost() {
    let mut harness = Harness::synced();
    let before = harness.saves;
    for index in 0..60 {
        harness.apply(Kind::Node, object("", &format!("other{index}"), json!({})));
        harness.wait(1);
    }
    assert_eq!(harness.saves - before, 12);
    harness.send(Event::StateLost);
    assert_eq!(harness.saves - before, 13);
}

#[test]
fn a_new_block_and_the_first_policy_are_saved_at_once() {
    let mut harness = Harness::with_cidrs(&[]);
    let before = harness.saves;
    let spec = json!({ "spec": { "podCIDRs": ["10.244.7.0/24"] } });
    harness.apply(Kind::Node, object("", "n1", spec));
    assert!(harness.node.is_ready());
    assert_eq!(harness.saves - before, 1);
    harness.close_namespace();
    assert_eq!(harness.saves - before, 2);
}
