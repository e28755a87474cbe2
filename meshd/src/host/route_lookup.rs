//! Asks the kernel where it routes a packet, and which of other programs' rules have a say in that.

use std::io;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use meshd_cni::netlink::Netlink;
use meshd_core::model::{INTERFACE, Obstacle};
use nix::net::if_::{if_indextoname, if_nametoindex};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};

use super::dump;
use super::route::{LOCAL_TABLE, MAIN_TABLE, Route};
use super::routing_rule::{Action, RoutingRule, is_ours};

/// Returns what keeps a packet with this mark from `mesh0`, if routing does. `pod` is the source of
/// one that is forwarded.
pub(crate) fn obstacle(pod: Option<IpAddr>, to: IpAddr, mark: u32) -> io::Result<Option<Obstacle>> {
    let mut route = look_up(pod, to, mark)?;
    // The check of the source refuses a forwarded probe that would leave by another link.
    if route.is_none() {
        let mesh = if_nametoindex(INTERFACE)?;
        route = look_up(None, to, mark)?.filter(|route| route.link() != Some(mesh));
    }
    let link = route
        .and_then(|route| if_indextoname(route.link()?).ok())
        .map(|name| name.to_string_lossy().into_owned());
    if link.as_deref() == Some(INTERFACE) {
        return Ok(None);
    }
    let ahead = dump::rules()?
        .into_iter()
        .filter(|message| (message.header.family == AddressFamily::Inet) == to.is_ipv4());
    let ahead = ahead.take_while(|message| !is_ours(message));
    let rules = ahead.map(|message| RoutingRule::of(&message));
    let rules = rules.filter(|rule| match (rule.action, route) {
        (Action::Table(LOCAL_TABLE | MAIN_TABLE), _) => false,
        (Action::Table(table), Some(route)) => table == route.table,
        (Action::Goto(_), _) | (_, None) => true,
        _ => false,
    });
    let rules: Vec<_> = rules.map(|rule| describe(&rule)).collect();
    Ok(Some(if rules.is_empty() {
        Obstacle::Route(link)
    } else {
        Obstacle::RoutingRules { rules, link }
    }))
}

/// Returns `None` if routing refuses the packet.
pub(super) fn look_up(pod: Option<IpAddr>, to: IpAddr, mark: u32) -> io::Result<Option<Route>> {
    let mut request = RouteMessage::default();
    let length = IpNetwork::from(to).prefix();
    request.header.address_family = if to.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    request.header.destination_prefix_length = length;
    request.header.flags = RouteFlags::LookupTable;
    request.attributes = vec![
        RouteAttribute::Destination(to.into()),
        RouteAttribute::Mark(mark),
    ];
    if let Some(pod) = pod {
        request.header.source_prefix_length = length;
        request.attributes.extend([
            RouteAttribute::Source(pod.into()),
            RouteAttribute::Iif(if_nametoindex(INTERFACE)?),
        ]);
    }
    let answer = Netlink::open(libc::NETLINK_ROUTE)?.request(Message::GetRoute(request), 0);
    let Ok(Some(Message::NewRoute(mut found))) = answer else {
        return Ok(None);
    };
    found.header.flags.remove(RouteFlags::Cloned);
    Ok(Route::of(&found))
}

fn describe(rule: &RoutingRule) -> String {
    match rule.action {
        Action::Table(table) => format!("priority {}, table {table}", rule.priority),
        _ => format!("priority {}", rule.priority),
    }
}
