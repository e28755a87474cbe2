//! Makes the whole table from the desired state, and fills the sets that its chains share.

use std::net::SocketAddr;

use meshd_core::desired::Desired;
use meshd_core::model::{Block, Slot, bounds, merge_ranges};
use meshd_core::plan::{BlockRoute, Network, Scope};

use super::addresses::Addresses;
use super::features::OptionalFeatures;
use super::matches::{
    EXEMPT_PORTS, HAIRPIN, NO_MASQUERADE, NODES, PROTECTED, ROUTED, SHADOWED, STEER_ALL,
    STEER_PODS, STEER_PORTS, STEER_SERVICES, Stack, UNDECIDED,
};
use super::{
    external, filter, host_ports, nat, node_ports, policy, services, steering, udp_answers,
};
use crate::dataplane::interface::Options;
use crate::netfilter::nftables::{Element, Family, SetType, Table};

/// Says whether two states differ only in what the table does not depend on.
pub(super) fn has_same_table(a: &Desired, b: &Desired) -> bool {
    a.network == b.network
        && a.policy.rules == b.policy.rules
        && a.host_ports == b.host_ports
        && a.serves_services == b.serves_services
        && a.services == b.services
}

pub(super) fn table(
    desired: &Desired,
    &Options { ports, marks, .. }: &Options,
    features: OptionalFeatures,
) -> Table {
    let addresses = Addresses {
        has_fib: features.has_fib,
    };
    let network = &desired.network;
    let stacks: Vec<_> = network.blocks.iter().copied().map(Stack::of).collect();
    let mut table = Table::default();
    for stack in &stacks {
        add_steering_sets(&mut table, network, stack.family);
        add_block_sets(&mut table, network, *stack);
    }
    if desired.serves_services || !features.has_fib {
        addresses.add_sets(&mut table, network);
    }
    filter::antispoof(&mut table, addresses, &stacks);
    filter::pod_input(&mut table, addresses);
    nat::vip(&mut table, network, &stacks);
    nat::keep_own_ports(&mut table, ports, addresses, &stacks);
    nat::keep_from_proxies(&mut table, network, &stacks);
    nat::balancer(&mut table, network);
    steering::render(&mut table, marks, &desired.policy.rules, &stacks);
    filter::forward(&mut table, marks);
    nat::source(&mut table, network, &stacks);
    filter::leak_guard(&mut table, marks, &stacks, ports.public);
    host_ports::render(&mut table, desired, addresses, &stacks);
    node_ports::render(&mut table, network, addresses, &stacks);
    udp_answers::render(&mut table, &stacks);
    policy::render(&mut table, desired, addresses, &stacks);
    external::render(&mut table, desired, &stacks);
    if desired.serves_services {
        services::render(&mut table, &desired.services, &stacks, features.can_reject);
    }
    features.adapt(table)
}

/// Returns the table of a node that has lost its blocks.
pub(super) fn suspended_table(guarded: &[Block], features: OptionalFeatures) -> Table {
    let mut table = Table::default();
    for family in Family::BOTH {
        table.add_set(
            family.set(ROUTED),
            SetType::Ranges,
            family,
            guarded.iter().map(range_of),
        );
    }
    filter::cut_off(&mut table);
    features.adapt(table)
}

fn range_of(block: &Block) -> Element {
    let (first, last) = bounds(block.cidr());
    Element::Range(first, last)
}

fn add_steering_sets(table: &mut Table, network: &Network, family: Family) {
    let mut add_addresses = |name, scopes: &[Scope]| {
        let steered = network
            .steering
            .iter()
            .filter(|(_, one)| scopes.contains(&one.scope));
        let addresses = steered.map(|(ip, _)| Element::Address(*ip));
        table.add_set(family.set(name), SetType::Addresses, family, addresses);
    };
    add_addresses(
        NODES,
        &[
            Scope::Undecided,
            Scope::Services,
            Scope::Pods,
            Scope::PodsAndServices,
            Scope::All,
        ],
    );
    add_addresses(UNDECIDED, &[Scope::Undecided, Scope::UndecidedProtected]);
    add_addresses(STEER_SERVICES, &[Scope::Services, Scope::PodsAndServices]);
    add_addresses(STEER_PODS, &[Scope::Pods, Scope::PodsAndServices]);
    add_addresses(STEER_ALL, &[Scope::All]);
    let protected = network
        .protected_addresses
        .iter()
        .copied()
        .map(Element::Address);
    table.add_set(family.set(PROTECTED), SetType::Addresses, family, protected);

    let steered = network.steering.iter().flat_map(|(ip, steering)| {
        steering
            .ports
            .iter()
            .map(|port| Element::AddressWithPort(*ip, *port))
    });
    table.add_set(
        family.set(STEER_PORTS),
        SetType::AddressesWithPorts,
        family,
        steered,
    );
    let with_port = |address: &SocketAddr| Element::AddressWithPort(address.ip(), address.port());
    let exempt = network.exempt_ports.iter().map(with_port);
    table.add_set(
        family.set(EXEMPT_PORTS),
        SetType::AddressesWithPorts,
        family,
        exempt,
    );
}

fn add_block_sets(table: &mut Table, network: &Network, Stack { block, family, .. }: Stack) {
    // nftables cannot compare two fields. Every slot is listed, so a new pod changes nothing here.
    let pods = Block::slots(&network.blocks).map(|slot| block.address(Slot(slot)));
    let pairs = pods.map(|ip| Element::AddressPair(ip, ip));
    table.add_set(family.set(HAIRPIN), SetType::AddressPairs, family, pairs);
    for (name, route) in [
        (ROUTED, BlockRoute::Routed),
        (SHADOWED, BlockRoute::Shadowed),
    ] {
        let ranges = network.remote_blocks(route).map(|block| range_of(&block));
        table.add_set(family.set(name), SetType::Ranges, family, ranges);
    }
    let exempt = merge_ranges(network.no_masquerade.iter().copied().map(bounds).collect());
    table.add_ranges(family.set(NO_MASQUERADE), family, &exempt);
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(desired: &Desired) {
    let options = Options::default();
    let _ = (
        table(desired, &options, OptionalFeatures::ALL),
        super::fail_closed::requirements(desired, options.marks),
    );
}
