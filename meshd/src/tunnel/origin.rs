//! Where a datagram came from.

use std::net::IpAddr;

use meshd_core::model::Via;

use crate::packet::ecn::Ecn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Origin {
    pub(super) via: Via,
    /// The sender's overlay address, if a relay has checked it.
    pub(super) sender: Option<IpAddr>,
    /// The ECN field of the header around it.
    pub(super) ecn: Ecn,
}

impl From<Via> for Origin {
    fn from(via: Via) -> Self {
        Self {
            via,
            sender: None,
            ecn: Ecn::NotCapable,
        }
    }
}
