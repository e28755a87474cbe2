//! The rules for MeshPeers and MeshRoutes. A node that has no part in any has none of them.
//!
//! To other nodes a MeshPeer is like a pod of its node, because its range is among their blocks.

use ipnetwork::IpNetwork;
use meshd_core::desired::Desired;
use meshd_core::model::flow_log::DropCause;
use meshd_core::model::{INTERFACE, RoutedRange, bounds, merge_ranges};
use meshd_core::plan::{ExternalNetwork, Network};

use super::filter::{FROM_AFAR, LEAK_GUARD, LEAVE_MESH, POD_INPUT};
use super::matches::{ALIASES, Matches, NO_MASQUERADE, POD_LINKS, ROUTED, SHADOWED, Stack};
use super::policy::check_egress;
use super::steering::{CHOOSE_FOR_POD, CHOOSE_IN, RESUME, RESUME_REQUEST, TAKE};
use crate::netfilter::nftables::Field::{
    InputLink, OriginalDestination, OutputLink, ReplyDestination,
};
use crate::netfilter::nftables::{Element, Family, Field, Rule, SetType, Table};

/// These sets have the fields of [`ExternalNetwork`].
const OWN_PEERS: &str = "mesh_peers";
const CLOSED_TO_PEERS: &str = "closed_to_peers";
const REMOTE_RANGES: &str = "remote_ranges";
const RANGES_FOR_PODS: &str = "ranges_for_pods";
/// This has every node's overlay address.
const OVERLAYS: &str = "overlays";
/// This has the real addresses of the devices that this node leads to.
const DEVICES: &str = "devices";
/// This has those among them that have no alias, and so are dialled at their own address.
const OPEN_DEVICES: &str = "open_devices";

const CHOOSE_FOR_PEER: &str = "choose_for_peer";
const ONLY_PINGS: &str = "only_pings";
const DNAT_ALIASES: &str = "dnat_aliases";

/// The other chains must have been made, because this adds to them.
pub(super) fn render(table: &mut Table, desired: &Desired, stacks: &[Stack]) {
    let external = &desired.network.external;
    for &stack in stacks {
        if !external.remote_ranges.is_empty() {
            use_routes(table, external, stack);
        }
        if !external.own_peers.is_empty() {
            admit_peers(table, &desired.network, stack);
        }
        if !external.served_ranges.is_empty() {
            serve_routes(table, external, stack);
        }
        if external.has_aliases() {
            translate_aliases(table, desired, stack);
        }
    }
}

fn add_served(
    table: &mut Table,
    external: &ExternalNetwork,
    stack: Stack,
    name: &str,
    pick: impl Fn(RoutedRange) -> Option<IpNetwork>,
) {
    let picked = external.served_ranges.iter().copied().filter_map(pick);
    table.add_ranges(
        stack.family.set(name),
        stack.family,
        &merge_ranges(picked.map(bounds).collect()),
    );
}

fn echo_request(family: Family) -> u8 {
    if family == Family::V4 { 8 } else { 128 }
}

fn from_mesh() -> Rule {
    Rule::new().is(InputLink, INTERFACE)
}

/// Steers pods' connections to the ranges that other nodes lead to. Those ranges only answer.
fn use_routes(table: &mut Table, external: &ExternalNetwork, stack: Stack) {
    table.add_ranges(
        stack.family.set(REMOTE_RANGES),
        stack.family,
        &external.remote_ranges,
    );
    table.add_ranges(
        stack.family.set(RANGES_FOR_PODS),
        stack.family,
        &external.ranges_for_pods,
    );
    let to = |set| Rule::new().destination_in(stack, set);
    table
        .chain(CHOOSE_FOR_POD)
        .add_first(to(RANGES_FOR_PODS).goto(TAKE));
    table.chain(CHOOSE_IN).add_first(
        from_mesh()
            .source_in(stack, REMOTE_RANGES)
            .drop_for(DropCause::ForgedSource),
    );
    table
        .chain(RESUME)
        .add(to(REMOTE_RANGES).original_direction().goto(RESUME_REQUEST));
}

/// This node's MeshPeers keep their addresses, and reach pods, Services and routes.
fn admit_peers(table: &mut Table, network: &Network, stack: Stack) {
    let external = &network.external;
    let family = stack.family;
    let peers = external.own_peers.iter().copied().map(Element::Address);
    table.add_set(family.set(OWN_PEERS), SetType::Addresses, family, peers);
    table.add_ranges(
        stack.family.set(CLOSED_TO_PEERS),
        stack.family,
        &external.closed_to_peers,
    );
    let from_peer = || Rule::new().source_in(stack, OWN_PEERS);
    table
        .chain(CHOOSE_IN)
        .add(from_peer().goto(CHOOSE_FOR_PEER));

    // What a Service has translated does not get this far.
    let to = |set| Rule::new().destination_in(stack, set);
    let ping = || Rule::new().is(Field::IcmpType(family), echo_request(family));
    let chain = table.chain(CHOOSE_FOR_PEER);
    chain
        .add(to(CLOSED_TO_PEERS).jump(ONLY_PINGS))
        .add(to(SHADOWED).goto(CHOOSE_FOR_POD));
    if !external.remote_ranges.is_empty() {
        chain.add(to(REMOTE_RANGES).goto(TAKE));
    }
    let overlays = network.blocks.iter().chain(network.remote_blocks.keys());
    let overlays = overlays.map(|block| Element::Address(block.overlay()));
    table.add_set(family.set(OVERLAYS), SetType::Addresses, family, overlays);
    let chain = table.chain(ONLY_PINGS);
    chain.add(ping().destination_in(stack, OVERLAYS).ret());
    chain.add(Rule::new().family(family).drop_for(DropCause::NotForwarded));
    // Like a pod, a peer has no say in what the node's neighbours tell each other.
    table
        .chain(POD_INPUT)
        .add_first(from_peer().goto(FROM_AFAR));

    let sent_as_peer = Rule::new().in_set(&[ReplyDestination(family)], family.set(OWN_PEERS));
    table.chain(RESUME_REQUEST).add(sent_as_peer.goto(TAKE));
    for link in [INTERFACE, POD_LINKS] {
        let kept = from_peer().is(OutputLink, link).snat_in_place(family);
        table.chain("snat_out").add_first(kept);
    }
    // A connection whose route has been deleted is no longer steered, and was never masqueraded.
    let leaking = from_peer().destination_not_in(stack, NO_MASQUERADE);
    table
        .chain(LEAK_GUARD)
        .add(leaking.drop_for(DropCause::Leak));
    let to_peer = to(OWN_PEERS).source_in(stack, ROUTED);
    table
        .chain("snat_out")
        .add_first(to_peer.snat_in_place(family));
}

/// Lets the mesh reach the devices, which need no route back.
fn serve_routes(table: &mut Table, external: &ExternalNetwork, stack: Stack) {
    add_served(table, external, stack, DEVICES, |range| Some(range.real));
    add_served(table, external, stack, OPEN_DEVICES, |range| {
        (!range.has_alias()).then_some(range.real)
    });
    let to = |set| Rule::new().destination_in(stack, set);
    table.chain(LEAVE_MESH).add_first(to(OPEN_DEVICES).accept());
    for blocks in [ROUTED, SHADOWED] {
        let from_block = to(DEVICES).source_in(stack, blocks);
        table.chain("snat_out").add(from_block.masquerade());
    }
}

fn translate_aliases(table: &mut Table, desired: &Desired, stack: Stack) {
    let external = &desired.network.external;
    add_served(table, external, stack, ALIASES, |range| {
        range.has_alias().then_some(range.dialled)
    });
    let to_alias = || Rule::new().destination_in(stack, ALIASES);
    table
        .chain("dnat_in")
        .add(to_alias().is(InputLink, INTERFACE).jump(DNAT_ALIASES))
        .add(to_alias().is(InputLink, POD_LINKS).jump(DNAT_ALIASES));
    // Policy goes by the address at which the cluster knows a device, as on every other node.
    let chain = table.chain(DNAT_ALIASES);
    if !desired.policy.rules.isolated.is_empty() {
        chain.add_first(check_egress(Rule::new(), stack));
    }
    let ranges = external.served_ranges.iter();
    for range in ranges.filter(|range| range.has_alias() && stack.family.has(range.real.ip())) {
        let to_range = Rule::new().within(stack.destination, range.dialled);
        chain.add(to_range.dnat_to_prefix(range.real));
    }
    // A far node may have the same address as the device.
    let dialled = [OriginalDestination(stack.family)];
    let by_alias = Rule::new()
        .family(stack.family)
        .in_set(&dialled, stack.family.set(ALIASES));
    table.chain(CHOOSE_IN).add_first(by_alias.accept());
}
