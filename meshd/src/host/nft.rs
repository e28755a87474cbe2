//! Loads meshd's table through `nft`, one atomic transaction at a time, and notices tampering.

use std::io;

use anyhow::Context;
use meshd_cni::netlink::Netlink;
use netlink_packet_netfilter::nftables::{
    GenAttribute, GenMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::program::nft;
use super::ruleset::{Ruleset, TABLE};

#[derive(Default)]
pub(super) struct Nft {
    /// A ruleset that is not in force yet.
    wanted: Option<Ruleset>,
    loaded: Option<Ruleset>,
    /// The kernel's count of transactions when the table was last seen whole.
    generation: Option<u32>,
}

impl Nft {
    pub(super) fn want(&mut self, ruleset: Ruleset) {
        self.wanted = Some(ruleset);
    }

    /// With `inspect`, it also looks at whether the table is still whole.
    pub(super) async fn enforce(&mut self, inspect: bool) -> anyhow::Result<()> {
        if inspect && !self.is_intact() {
            tracing::warn!("another program changed meshd's nftables table; restoring it");
            let loaded = self.loaded.take();
            self.wanted = self.wanted.take().or(loaded);
        }
        let Some(wanted) = &self.wanted else { return Ok(()) };
        let is_updated = match self.loaded.take() {
            Some(loaded) => {
                loaded == *wanted
                    || nft(&wanted.script_after(&loaded))
                        .await
                        .inspect_err(|error| tracing::debug!("{error:#}"))
                        .is_ok()
            }
            None => false,
        };
        if !is_updated {
            nft(&wanted.script()).await.context("cannot load firewall rules")?;
        }
        self.loaded = self.wanted.take();
        Ok(())
    }

    fn is_intact(&mut self) -> bool {
        let Some(loaded) = &self.loaded else { return true };
        let Ok(generation) = generation() else { return true };
        self.generation.replace(generation) == Some(generation)
            || rule_count().is_ok_and(|count| count == loaded.rule_count())
    }
}

fn message(inner: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), inner)
}

pub(super) fn generation() -> io::Result<u32> {
    let request = message(NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }));
    let answer = Netlink::<NetfilterMessage>::open(NETLINK_NETFILTER)?.request(request, 0)?;
    let Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(answer))) =
        answer.map(|answer| answer.inner)
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let mut ids = answer.attributes.iter().filter_map(|attribute| match attribute {
        GenAttribute::Id(id) => Some(*id),
        _ => None,
    });
    ids.next().ok_or(io::ErrorKind::InvalidData.into())
}

/// Of meshd's table.
pub(super) fn rule_count() -> io::Result<usize> {
    let request = message(NfTablesMessage::GetRule(RuleMessage {
        attributes: vec![RuleAttribute::Table(TABLE.into())],
    }));
    let mut count = 0;
    Netlink::<NetfilterMessage>::open(NETLINK_NETFILTER)?.dump(request, |_| count += 1)?;
    Ok(count)
}
