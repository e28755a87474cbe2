//! Reading single fields of JSON, and storing what was read.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde_json::Value;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn parsed<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

/// Kubernetes allows spaces around some ranges, and leading zeros in their decimal numbers.
pub(super) fn range(value: &Value) -> Option<IpNetwork> {
    let (address, prefix) = text(value).trim().split_once('/')?;
    let with_zeros = || {
        let octets = address.split('.').map(|octet| octet.parse().ok());
        let octets: [u8; 4] = octets.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(octets.into())
    };
    let address = address.parse().ok().or_else(with_zeros)?;
    IpNetwork::new(address, prefix.parse().ok()?).ok()
}

pub(super) fn port(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok().filter(|port| *port != 0)
}

/// Inserts or removes an entry, and says whether that changed anything.
pub(super) fn set<K: Ord, V: PartialEq>(
    map: &mut BTreeMap<K, Arc<V>>,
    key: K,
    value: Option<V>,
) -> bool {
    match value {
        Some(value) if map.get(&key).is_some_and(|old| **old == value) => false,
        Some(value) => {
            map.insert(key, Arc::new(value));
            true
        }
        None => map.remove(&key).is_some(),
    }
}

/// Moves a value, and says whether it differs from the one that it replaces.
pub(super) fn take<T: Default + PartialEq>(from: &mut T, into: &mut T) -> bool {
    mem::replace(into, mem::take(from)) != *into
}
