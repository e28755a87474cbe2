//! Keeps one mapping, and a record by which the next daemon renews it and uninstalling removes it.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::Path;
use std::time::{Duration, Instant};

use meshd_core::model::is_private;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::lease::{Lease, Request};
use crate::files;
use crate::host::underlay::default_gateway;
use crate::sockets::routed_source;

const RECORD_FILE: &str = "port-mapping.json";
/// A router that has rebooted has its mapping back within this time.
const RENEWAL: Duration = Duration::from_secs(120);
/// The pause after a refusal doubles from the first of these to the second.
const RETRIES: [Duration; 2] = [Duration::from_secs(15), Duration::from_mins(30)];
/// However often the network changes, the router is asked no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// Passes the public address to `report` after each try. It never ends.
pub(crate) async fn keep(
    run_dir: &Path,
    port: u16,
    changed: &Notify,
    report: impl Fn(Option<SocketAddr>),
) {
    let record = run_dir.join(RECORD_FILE);
    let mut earlier: Option<Lease> = files::read_json(&record);
    let [first_retry, longest_retry] = RETRIES;
    let mut retry = first_retry;
    let mut held: Option<(Option<Request>, SocketAddr, Instant)> = None;
    loop {
        let request = request(port);
        let lease = match request {
            Some(request) => request.send(earlier.as_ref()).await,
            None => None,
        };
        let granted = lease
            .as_ref()
            .map(|lease| (request, lease.public, Instant::now() + lease.lifetime));
        // A router that misses one renewal still has the mapping.
        held =
            granted.or(held.filter(|(asked, _, end)| *asked == request && Instant::now() < *end));
        report(held.map(|(_, public, _)| public));
        let pause = if let Some(lease) = lease {
            // Without the record, the lease still ends by itself.
            let _ = files::replace(
                &record,
                &serde_json::to_vec(&lease).unwrap_or_default(),
                0o600,
            );
            retry = first_retry;
            RENEWAL.min(earlier.insert(lease).lifetime / 2)
        } else {
            let longer = (retry * 2).min(longest_retry);
            std::mem::replace(&mut retry, longer)
        };
        sleep(SHORTEST_PAUSE).await;
        if timeout(pause.saturating_sub(SHORTEST_PAUSE), changed.notified())
            .await
            .is_ok()
        {
            retry = first_retry;
        }
    }
}

/// Returns `None` unless the node has a private address behind a router.
fn request(port: u16) -> Option<Request> {
    let gateway = default_gateway().ok()??;
    let client = routed_source((gateway, port).into()).ok()?;
    is_private(client).then_some(Request {
        gateway,
        client,
        port: NonZeroU16::new(port)?,
    })
}

/// A router that does not answer drops the mapping when its lease ends.
pub(crate) async fn remove(run_dir: &Path) {
    let record = run_dir.join(RECORD_FILE);
    if let Some(lease) = files::read_json::<Lease>(&record) {
        lease.end().await;
        let _ = files::remove(&record);
    }
}
