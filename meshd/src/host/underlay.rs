//! Finds the host's own ways out, which meshd's routes must not hide from its sockets.

use std::cmp::Reverse;
use std::ffi::CString;
use std::io;
use std::net::IpAddr;

use meshd_core::model::{BYPASS_MARK, INTERFACE, ROUTE_PROTOCOL};
use nix::net::if_::{if_indextoname, if_nametoindex};

use super::dump;
use super::route::{MAIN_TABLE, Route};
use super::route_lookup::look_up;
use super::wanted_routes::NODE_METRIC;

/// Returns the link that meshd's own sockets must be bound to, if a plain route of meshd's would
/// otherwise take their packets for this address. Without policy routing, no mark can pass that by.
pub(crate) fn underlay_link(to: IpAddr) -> io::Result<Option<CString>> {
    let mesh = if_nametoindex(INTERFACE).ok();
    let found = look_up(None, to, BYPASS_MARK)?;
    if !found.is_some_and(|route| route.is_local() || (mesh.is_some() && route.link() == mesh)) {
        return Ok(None);
    }
    let mut routes = dump::routes(|route| route.destination.contains(to))?;
    if !routes
        .iter()
        .any(|route| route.protocol == ROUTE_PROTOCOL && route.metric == NODE_METRIC)
    {
        return Ok(None);
    }
    routes.retain(|route| route.protocol != ROUTE_PROTOCOL && route.table == MAIN_TABLE);
    let best = routes
        .iter()
        .max_by_key(|route| (route.destination.prefix(), Reverse(route.metric)));
    let link = best
        .and_then(Route::link)
        .ok_or(io::ErrorKind::NetworkUnreachable)?;
    Ok(Some(if_indextoname(link)?))
}

/// Returns the IPv4 router that the main table sends the internet's traffic to.
pub(crate) fn default_gateway() -> io::Result<Option<IpAddr>> {
    let routes = dump::routes(|route| {
        route.table == MAIN_TABLE && route.destination.prefix() == 0 && route.destination.is_ipv4()
    })?;
    Ok(routes
        .iter()
        .min_by_key(|route| route.metric)
        .and_then(|route| route.gateway))
}
