//! The chains that enforce NetworkPolicy. Without an isolated pod there are none.
//!
//! A connection is checked on its first packet, after all DNAT and before any SNAT, so both ends
//! are the real ones whatever kube-proxy's mode. IPVS takes packets past the forward hook, so they
//! are checked as they leave for a link or for the host.

use std::io;

use meshd_core::desired::Desired;
use meshd_core::model::Direction;
use meshd_core::model::flow_log::DropCause;
use meshd_core::policy::{AllowRule, Id, PeerSet, Rules};

use super::addresses::Addresses;
use super::matches::{ALIASES, Matches, POD_LINKS, Stack, table_id};
use crate::netfilter::nftables::ChainType::Filter;
use crate::netfilter::nftables::{
    Chain, Element, Family, Field, Hook, Rule, SetType, Table, listing,
};

const BEFORE_SNAT: i32 = 80;
const AFTER_IPVS: i32 = 110;

pub(super) fn render(table: &mut Table, desired: &Desired, addresses: Addresses, stacks: &[Stack]) {
    let policy = &*desired.policy.rules;
    if policy.isolated.is_empty() {
        return;
    }
    add_base_chains(
        table,
        addresses,
        stacks,
        desired.network.external.has_aliases(),
    );
    for &Stack { family, .. } in stacks {
        for direction in Direction::BOTH {
            let jumps = policy.isolated.values().filter_map(|pod| {
                let ip = pod.addresses.iter().find(|ip| family.has(**ip))?;
                Some(Element::Jump(
                    *ip,
                    profile_chain(pod.profiles[direction as usize]?).into(),
                ))
            });
            table.add_set(
                profile_map(family, direction),
                SetType::Jumps,
                family,
                jumps,
            );
        }
        for (id, peers) in &policy.sets {
            add_peer_set(table, peer_set(family, *id), family, peers);
        }
    }
    for (id, (direction, allowed)) in &policy.profiles {
        let chain = table.chain(&profile_chain(*id));
        for rule in allowed {
            add_allow_rule(chain, policy, *direction, rule, stacks);
        }
        chain.add(Rule::new().goto(&denial_chain(*direction)));
    }
    for direction in Direction::BOTH {
        let denial = Rule::new()
            .count()
            .drop_for(DropCause::of_policy(direction));
        table.chain(&denial_chain(direction)).add(denial);
    }
}

/// Its counter outlasts changes of the policies, as long as any pod is isolated.
fn denial_chain(direction: Direction) -> String {
    format!("denied_{direction}")
}

/// Returns the numbers for ingress and for egress.
pub(in crate::dataplane) fn policy_drops() -> io::Result<[u64; 2]> {
    let [ingress, egress] = Direction::BOTH
        .map(|direction| listing::packet_count(&table_id(), &denial_chain(direction)));
    Ok([ingress?, egress?])
}

fn profile_chain(id: Id) -> String {
    format!("allow_{id:016x}")
}

/// Names the map from each isolated pod's address to the chain of its profile.
fn profile_map(family: Family, direction: Direction) -> String {
    family.set(&direction.to_string())
}

fn peer_set(family: Family, id: Id) -> String {
    format!("{}_{id:016x}", family.set("others"))
}

pub(super) fn check_egress(rule: Rule, stack: Stack) -> Rule {
    rule.dispatch(
        &[stack.source],
        profile_map(stack.family, Direction::Egress),
    )
}

fn add_base_chains(table: &mut Table, addresses: Addresses, stacks: &[Stack], has_aliases: bool) {
    // A connection to an alias has been checked before its DNAT.
    let check_egress = |&stack: &Stack| {
        let mut rule = Rule::new().family(stack.family);
        if has_aliases {
            rule = rule.not_in_set(
                &[Field::OriginalDestination(stack.family)],
                stack.family.set(ALIASES),
            );
        }
        check_egress(rule, stack)
    };
    // A node may always reach its own pods, and a pod may reach itself.
    let chain = table.base_chain("policy_out", Filter, Hook::Postrouting, BEFORE_SNAT);
    chain.add(Rule::new().established().accept());
    for stack in stacks {
        let ingress = profile_map(stack.family, Direction::Ingress);
        chain
            .add(addresses.sent_by_host(stack.family).accept())
            .add(Rule::new().hairpin(*stack).accept())
            .add(check_egress(stack))
            .add(Rule::new().dispatch(&[stack.destination], ingress));
    }
    let chain = table.base_chain("policy_in", Filter, Hook::Input, AFTER_IPVS);
    chain.add(Rule::new().established().accept());
    chain.add(Rule::new().not(Field::InputLink, POD_LINKS).accept());
    for stack in stacks {
        chain.add(check_egress(stack));
    }
}

fn add_allow_rule(
    chain: &mut Chain,
    policy: &Rules,
    direction: Direction,
    allowed: &AllowRule,
    stacks: &[Stack],
) {
    let on_ports = allowed.ports.map_or_default(|(protocol, first, last)| {
        Rule::new().between(Field::DestinationPort(protocol), first..=last)
    });
    let Some(id) = allowed.peers else {
        chain.add(on_ports.ret());
        return;
    };
    for stack in stacks {
        let peer = if direction == Direction::Ingress {
            stack.source
        } else {
            stack.destination
        };
        let key = match policy.sets.get(&id) {
            Some(PeerSet::Ports(protocol, _)) => vec![peer, Field::DestinationPort(*protocol)],
            _ => vec![peer],
        };
        chain.add(
            on_ports
                .clone()
                .in_set(&key, peer_set(stack.family, id))
                .ret(),
        );
    }
}

fn add_peer_set(table: &mut Table, name: String, family: Family, peers: &PeerSet) {
    match peers {
        PeerSet::Addresses(addresses) => {
            let elements = addresses.iter().copied().map(Element::Address);
            table.add_set(name, SetType::Addresses, family, elements);
        }
        PeerSet::Ranges(ranges) => table.add_ranges(name, family, ranges),
        PeerSet::Ports(_, ports) => {
            let elements = ports
                .iter()
                .map(|&(ip, port)| Element::AddressWithPort(ip, port));
            table.add_set(name, SetType::AddressesWithPorts, family, elements);
        }
    }
}
