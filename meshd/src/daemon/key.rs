//! The node's private key.

use boringtun::x25519;

use crate::cluster::store::Store;

pub(super) fn generate() -> anyhow::Result<[u8; 32]> {
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(|error| anyhow::anyhow!("cannot make a key: {error}"))?;
    Ok(key)
}

pub(super) fn load_or_make(store: &Store) -> anyhow::Result<x25519::StaticSecret> {
    if let Some(key) = store.load_key() {
        return Ok(key.into());
    }
    let key = generate()?;
    // A key that is not saved still works; the next start just makes another.
    if let Err(error) = store.save_key(&key) {
        tracing::warn!("{error:#}");
    }
    Ok(key.into())
}
