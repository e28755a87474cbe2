//! Routing rules that do the firewall's judging and steering. They see no connections, only packets.

use std::collections::BTreeSet;

use ipnetwork::IpNetwork;

use crate::host::Pods;
use crate::host::route::MAIN;
use crate::host::routing_rules::{Action, PRIORITIES, Rule, STEER_TABLE};
use crate::model::BYPASS_MARK;
use crate::plan::{Plan, Reach, policy};

/// The priorities, in the order that a packet meets them.
const CLOSED_TO: u32 = *PRIORITIES.start();
const OPEN_FROM: u32 = CLOSED_TO + 1;
const CLOSED_FROM: u32 = CLOSED_TO + 2;
const SPARED: u32 = CLOSED_TO + 3;
const STEERED: u32 = CLOSED_TO + 4;

pub(super) fn wanted(plan: &Plan, policy: &policy::Rules, pods: &Pods) -> BTreeSet<Rule> {
    let mut rules = steering(plan);
    for pod in pods.live().values() {
        let link = || Some(pod.slot.link_name());
        for ip in pod.addresses.iter().map(|ip| IpNetwork::from(*ip)) {
            let rule = |priority, action| Rule::new(priority, ip.is_ipv4(), action);
            rules.insert(Rule { link_in: link(), ..rule(CLOSED_FROM, Action::Drop) });
            if policy.isolated.contains_key(&pod.ifindex) {
                rules.insert(Rule::towards(CLOSED_TO, ip, Action::Drop));
                // The node's answers to a link-local address.
                rules.insert(Rule { link_out: link(), ..rule(CLOSED_TO, Action::Drop) });
            } else {
                rules.insert(Rule {
                    link_in: link(),
                    from: Some(ip),
                    ..rule(OPEN_FROM, Action::Goto(SPARED))
                });
                // A jump needs somewhere to land.
                rules.insert(rule(SPARED, Action::Nothing));
            }
        }
    }
    rules
}

fn steering(plan: &Plan) -> BTreeSet<Rule> {
    let steer =
        |to| Rule { mask: BYPASS_MARK, ..Rule::towards(STEERED, to, Action::Table(STEER_TABLE)) };
    let ports = plan.steering.vital_ports.iter();
    let mut rules: BTreeSet<_> =
        ports.map(|to| Rule { tcp_port: Some(to.port()), ..steer(to.ip().into()) }).collect();
    let shadowed = plan.remote_blocks.iter().filter(|(_, reach)| **reach == Reach::Shadowed);
    for range in shadowed.map(|(block, _)| block.cidr()) {
        let own = plan
            .blocks
            .iter()
            .map(|block| block.cidr())
            .filter(|own| own.is_ipv4() == range.is_ipv4());
        rules.extend(own.map(|own| Rule { from: Some(own), ..steer(range) }));
        let lifelines = plan.steering.lifelines.iter().filter(|ip| range.contains(**ip));
        rules.extend(lifelines.map(|ip| Rule::towards(SPARED, (*ip).into(), Action::Table(MAIN))));
    }
    rules
}
