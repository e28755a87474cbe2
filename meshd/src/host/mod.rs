//! What every data plane needs of the host: links, addresses, routes, sysctls, CNI files, and a way
//! through other programs' firewalls.
//!
//! Each reconciler here makes one of those match the desired state, independently of the others. It
//! remembers what it has done, and so costs nothing while nothing changes. When `watch` hears that
//! another program has touched that part, the reconciler is told to `distrust` its memory, and
//! reads the kernel again.

pub(crate) mod cni_config;
mod dump;
mod facts;
pub(crate) mod firewalld;
pub(crate) mod foreign_firewall;
pub(crate) mod foreign_sandboxes;
pub(crate) mod install;
mod link;
pub(crate) mod multus;
mod neighbours;
mod own_links;
mod pod_links;
pub(crate) mod pod_records;
mod policy_routing;
pub(crate) mod redirect;
mod redirect_proxy;
pub(crate) mod redirect_service;
mod requirements;
mod route;
pub(crate) mod route_lookup;
mod routes;
pub(crate) mod routing_rule;
mod sysctl;
mod sysctl_files;
pub(crate) mod underlay;
mod wanted_routes;
mod watch;

pub(crate) use facts::facts;
pub(crate) use link::connect;
pub(crate) use own_links::{OwnLinks, delete_links};
pub(crate) use pod_links::PodLinks;
pub(crate) use policy_routing::{PolicyRouting, has_policy_routing};
pub(crate) use requirements::Requirements;
pub(crate) use routes::Routes;
pub(crate) use sysctl::Sysctls;
pub(crate) use watch::{Changes, Watcher};
