//! What `meshd join` leaves running where rules alone are not enough. It follows the DNS name of
//! the apiserver's public address, and is the proxy on a kernel that cannot DNAT.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use meshd_core::model::is_routable;
use tokio::time::{Instant, sleep, timeout};

use super::redirect::{self, Method, Record};
use super::redirect_proxy;
use crate::dns::Resolver;
use crate::netfilter::conntrack;
use crate::sockets::connect;

const RUN_DIR: &str = "/run/meshd-join";
const RECORD_INTERVAL: Duration = Duration::from_secs(1);
/// The time between lookups, and after one that has not led to an address that answers.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(25);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const CONNECT_TIME: Duration = Duration::from_secs(8);
const LOCK_TIME: Duration = Duration::from_secs(30);
const LOCK_INTERVAL: Duration = Duration::from_millis(50);

/// Serves whichever redirect is recorded, until none needs it.
pub(crate) async fn serve() -> anyhow::Result<()> {
    let run_dir = Path::new(RUN_DIR);
    let lock = fs::create_dir_all(run_dir).and_then(|()| File::create(run_dir.join("lock")));
    let lock = lock.with_context(|| format!("cannot write to {RUN_DIR}"))?;
    // An earlier service is either just ending, or has taken up the new record.
    let deadline = Instant::now() + LOCK_TIME;
    while let Err(error) = lock.try_lock() {
        if Instant::now() >= deadline {
            return Err(error).context("another service follows the redirect");
        }
        sleep(LOCK_INTERVAL).await;
    }
    let method = Method::installed();
    let proxy = async {
        match method {
            Method::Proxy => redirect_proxy::serve(run_dir).await,
            Method::Nat => Ok(()),
        }
    };
    tokio::try_join!(proxy, follow_name(method)).map(drop)
}

async fn follow_name(method: Method) -> anyhow::Result<()> {
    let resolver = Resolver::new(1);
    let recorded = || redirect::load(Path::new("/")).filter(|record| record.needs_service(method));
    let mut due = Instant::now();
    while let Some(record) = recorded() {
        if let Some(name) = record.name.as_ref().filter(|_| Instant::now() >= due) {
            let old = record.redirect.public;
            let found = find(&resolver, name, old).await;
            due = Instant::now() + found.map_or(RETRY_INTERVAL, |_| LOOKUP_INTERVAL);
            if let Some(new) = found.filter(|new| *new != old)
                && recorded().as_ref() == Some(&record)
            {
                eprintln!("meshd: {name} has moved to {new}");
                move_to(record, new, method).await?;
            }
        }
        sleep(RECORD_INTERVAL).await;
    }
    Ok(())
}

/// A new address counts only once it answers, because a captive portal's DNS says anything.
async fn find(resolver: &Resolver, name: &str, old: SocketAddr) -> Option<SocketAddr> {
    let ips = resolver.look_up(name).await.ok()?;
    if ips.contains(&old.ip()) {
        return Some(old);
    }
    for ip in ips
        .into_iter()
        .filter(|ip| is_routable(*ip) && ip.is_ipv4() == old.is_ipv4())
    {
        let new = SocketAddr::new(ip, old.port());
        if matches!(timeout(CONNECT_TIME, connect(new)).await, Ok(Ok(_))) {
            return Some(new);
        }
    }
    None
}

async fn move_to(mut record: Record, new: SocketAddr, method: Method) -> anyhow::Result<()> {
    let old = record.redirect.translations();
    record.redirect.public = new;
    redirect::update(&record, method).await?;
    if method == Method::Nat {
        // The new address resets the open connections, and their clients then dial again.
        let is_stale = move |flow: &conntrack::Flow| {
            old.contains(&(flow.original.destination, flow.reply.source))
        };
        conntrack::delete(is_stale)
            .await
            .context("cannot delete the old connections")?;
    }
    Ok(())
}
