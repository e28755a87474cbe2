//! Keeps `mesh0`, its addresses and the sink.
//!
//! The sink is a link that drops all that it is given. The host's connection to an isolated pod
//! needs a route before the firewall can mark its packets. The sink gives it one, which leads
//! nowhere unless the mark then changes it.

use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Context;
use ipnetwork::IpNetwork;
use meshd_core::model::{INTERFACE, SINK, Slot, is_routable};
use nix::net::if_::{if_nameindex, if_nametoindex};
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::{AddressMessageBuilder, Handle, LinkUnspec};

use super::route::LOCAL_TABLE;
use super::{dump, link};

/// The kernel adds the local route of an IPv6 address a moment after the address, but within this.
const LOCAL_ROUTE_TIME: Duration = Duration::from_secs(1);

pub(crate) struct OwnLinks {
    netlink: Handle,
    mtu: u16,
    /// A link keeps its index even if it is renamed.
    mesh: u32,
    sink: Option<u32>,
    are_links_known: bool,
    known_addresses: Option<Vec<IpAddr>>,
    last_address_added: Option<Instant>,
    has_changed: bool,
}

impl OwnLinks {
    /// The tunnel must have made `mesh0`.
    pub(crate) fn new(netlink: Handle, mtu: u16) -> anyhow::Result<Self> {
        Ok(Self {
            netlink,
            mtu,
            mesh: if_nametoindex(INTERFACE).with_context(|| format!("{INTERFACE} is gone"))?,
            sink: None,
            are_links_known: false,
            known_addresses: None,
            last_address_added: None,
            has_changed: false,
        })
    }

    pub(crate) fn mesh(&self) -> u32 {
        self.mesh
    }

    pub(crate) fn sink(&self) -> Option<u32> {
        self.sink
    }

    pub(crate) fn distrust(&mut self) {
        self.are_links_known = false;
        self.known_addresses = None;
    }

    /// Says, once, that a link or an address has been set. The kernel drops routes along with
    /// those, and does not always announce that.
    pub(crate) fn take_changed(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }

    /// A sink that is no longer needed stays, because deleting a link takes the kernel a long time.
    pub(crate) async fn reconcile_links(&mut self, needs_sink: bool) -> anyhow::Result<()> {
        if mem::take(&mut self.are_links_known) && (self.sink.is_some() || !needs_sink) {
            self.are_links_known = true;
            return Ok(());
        }
        let has_mesh = self.restore(self.mesh, INTERFACE).await?;
        anyhow::ensure!(has_mesh, "{INTERFACE} is gone");
        if let Some(sink) = self.sink
            && !self.restore(sink, SINK).await?
        {
            self.sink = None;
        }
        if needs_sink && self.sink.is_none() {
            let sink = create_sink().with_context(|| format!("cannot create {SINK}"))?;
            self.restore(sink, SINK).await?;
            self.sink = Some(sink);
            self.has_changed = true;
        }
        self.are_links_known = true;
        Ok(())
    }

    /// Says whether the link exists.
    async fn restore(&mut self, index: u32, name: &str) -> anyhow::Result<bool> {
        let failure = || format!("cannot bring {name} up");
        let Some(found) = dump::link(index).with_context(failure)? else {
            return Ok(false);
        };
        let attributes = vec![LinkAttribute::Mtu(self.mtu.into())];
        if link::restore(&self.netlink, &found, name, attributes)
            .await
            .with_context(failure)?
        {
            self.has_changed = true;
            self.known_addresses = None;
        }
        Ok(true)
    }

    /// Makes these the only addresses of `mesh0`.
    pub(crate) async fn reconcile_addresses(&mut self, wanted: Vec<IpAddr>) -> anyhow::Result<()> {
        if self
            .known_addresses
            .take()
            .is_none_or(|known| known != wanted)
        {
            let failure = "cannot set the overlay address";
            let mut is_whole = self.set_addresses(&wanted).await.context(failure)?;
            let is_settled = self
                .last_address_added
                .is_none_or(|at| at.elapsed() > LOCAL_ROUTE_TIME);
            if !is_whole && is_settled {
                self.restart_mesh().await.context(failure)?;
                is_whole = self.set_addresses(&wanted).await.context(failure)?;
            }
            if !is_whole {
                return Ok(());
            }
        }
        self.known_addresses = Some(wanted);
        Ok(())
    }

    /// Says whether the addresses also have their local routes, without which they receive nothing.
    async fn set_addresses(&mut self, wanted: &[IpAddr]) -> anyhow::Result<bool> {
        let mut missing: Vec<_> = wanted.iter().copied().map(IpNetwork::from).collect();
        for held in dump::addresses()?
            .into_iter()
            .filter(|held| held.header.index == self.mesh)
        {
            let Some(network) = link::network_of(&held) else {
                continue;
            };
            if let Some(position) = missing.iter().position(|wanted| *wanted == network) {
                missing.remove(position);
            } else if is_routable(network.ip()) {
                self.has_changed = true;
                self.netlink.address().del(held).execute().await?;
            }
        }
        for network in missing {
            let address = AddressMessageBuilder::<IpAddr>::new().ifindex(self.mesh);
            let mut address = address.address(network.ip(), network.prefix()).build();
            address.header.flags = AddressHeaderFlags::NoDad;
            self.has_changed = true;
            self.last_address_added = Some(Instant::now());
            self.netlink.address().replace(address).execute().await?;
        }
        let local = dump::routes(|route| route.is_local() && route.link() == Some(self.mesh))?;
        Ok(wanted
            .iter()
            .all(|ip| local.iter().any(|route| route.destination == (*ip).into())))
    }

    /// The kernel makes a link's own routes, those in the table `local` among them, as it comes up.
    async fn restart_mesh(&mut self) -> Result<(), rtnetlink::Error> {
        tracing::warn!("another program removed routes of {INTERFACE} from table {LOCAL_TABLE}");
        self.has_changed = true;
        self.last_address_added = Some(Instant::now());
        let request = || LinkUnspec::new_with_ifindex(self.mesh);
        self.netlink
            .link()
            .set(request().down().build())
            .execute()
            .await?;
        self.netlink
            .link()
            .set(request().up().build())
            .execute()
            .await
    }
}

fn create_sink() -> anyhow::Result<u32> {
    if if_nametoindex(SINK).is_err() {
        tun_rs::DeviceBuilder::new()
            .name(SINK)
            .inherit_enable_state()
            .build_sync()?
            .persist()?;
    }
    Ok(if_nametoindex(SINK)?)
}

/// Deletes `mesh0`, the sink and every pod's link.
pub(crate) async fn delete_links(netlink: &Handle) -> anyhow::Result<()> {
    let is_ours = |name: &str| [INTERFACE, SINK].contains(&name) || Slot::of_link(name).is_some();
    let indexes: Vec<_> = {
        let links = if_nameindex()?;
        let ours = links
            .iter()
            .filter(|link| link.name().to_str().is_ok_and(is_ours));
        ours.map(|link| link.index()).collect()
    };
    let mut outcome = Ok(());
    for index in indexes {
        let deleted = netlink.link().del_ifindex(index).execute().await;
        // A pod may have ended meanwhile.
        if deleted.is_err() && !matches!(dump::link(index), Ok(None)) {
            outcome = deleted.context("cannot delete a link");
        }
    }
    outcome
}
