//! Lists and watches objects, for as long as it takes.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::Error::Api;
use kube::api::{DynamicObject, ListParams};
use kube::runtime::watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
use kube::runtime::watcher::{self, watcher};
use meshd_core::model::{ExternalObjects, NodeName};
use meshd_core::node::{Event, NodeRequest};
use meshd_core::objects::{Collection, Kind, Object, WatchEvent};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::handle::Cluster;
use super::requests::{api_of, root_cause};

/// A watch ends after this long. Pings show sooner whether it is alive.
const WATCH_SECONDS: u32 = 12 * 3600;
/// A page of a list has this many objects, which bounds the memory that a list takes.
const PAGE_SIZE: u32 = 100;
const PAGE_TIME: Duration = Duration::from_secs(55);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(8);

/// Passes the events of these kinds to `report`, and the failures too. It never ends.
pub(crate) async fn watch(cluster: &Cluster, kinds: &[Kind], report: impl Fn(Event)) {
    futures::future::join_all(kinds.iter().map(|kind| watch_kind(cluster, *kind, &report))).await;
}

/// Watches Nodes, or reads single ones, as `requests` say. It starts by watching.
pub(crate) async fn follow_nodes(
    cluster: &Cluster,
    mut requests: mpsc::UnboundedReceiver<NodeRequest>,
    report: impl Fn(Event),
) {
    loop {
        let paused = async {
            while requests
                .recv()
                .await
                .is_some_and(|request| request != NodeRequest::Pause)
            {}
        };
        tokio::select! { () = watch_kind(cluster, Kind::Node, &report) => {}, () = paused => {} }
        let mut reads = FuturesUnordered::new();
        loop {
            tokio::select! {
                request = requests.recv() => match request {
                    Some(NodeRequest::Read(name)) => reads.push(read_node(cluster, name)),
                    Some(NodeRequest::Pause) => {}
                    Some(NodeRequest::Watch) => break,
                    None => return,
                },
                Some(event) = reads.next() => report(event),
            }
        }
    }
}

/// This is a list, which needs no other permission than a watch does.
async fn read_node(cluster: &Cluster, name: NodeName) -> Event {
    let params = ListParams::default().fields(&format!("metadata.name={name}"));
    let list = match api_of(&cluster.client, Kind::Node).list(&params).await {
        Ok(list) => list,
        Err(error) => {
            return Event::ApiserverFailed(format!("cannot read a Node: {}", root_cause(&error)));
        }
    };
    let gone = || {
        WatchEvent::Deleted(Box::new(Object {
            name: name.to_string(),
            ..Object::default()
        }))
    };
    let found = list.into_iter().next();
    Event::Watch(
        Kind::Node,
        found.map_or_else(gone, |node| WatchEvent::Applied(plain(node))),
    )
}

async fn watch_kind(cluster: &Cluster, kind: Kind, report: &impl Fn(Event)) {
    let mut config = watcher::Config::default()
        .timeout(WATCH_SECONDS)
        .disable_bookmarks()
        .page_size(PAGE_SIZE);
    config.field_selector = kind.field_selector().map(String::from);
    config.label_selector = kind.label_selector().map(String::from);
    let start = || watcher(api_of(&cluster.client, kind), config.clone()).boxed();
    let mut events = start();
    let mut time_limit = PAGE_TIME;
    let mut pause = FIRST_RETRY;
    let mut last_failure = Instant::now();
    loop {
        // The wait must not use up a page's time, nor hold back the events of an open watch.
        if time_limit != Duration::MAX {
            cluster.connection.await_turn().await;
        }
        let mut is_refused = false;
        let cause = match timeout(time_limit, events.next()).await {
            Ok(Some(Ok(event))) => {
                match event {
                    watcher::Event::Init => time_limit = PAGE_TIME,
                    watcher::Event::InitDone => time_limit = Duration::MAX,
                    _ => {}
                }
                report(Event::Watch(kind, translate(event)));
                continue;
            }
            Ok(Some(Err(error))) => {
                // A watch resumes silently, so only a new list shows that the refusal is over.
                if is_unknown_or_forbidden(&error) {
                    is_refused = ExternalObjects::KINDS.contains(&kind);
                    events = start();
                }
                root_cause(&error)
            }
            Ok(None) | Err(_) => {
                events = start();
                "the apiserver did not finish its answer".into()
            }
        };
        if last_failure.elapsed() > LONGEST_RETRY * 4 {
            pause = FIRST_RETRY;
        }
        last_failure = Instant::now();
        let failure = format!("cannot watch {} objects: {cause}", kind.name());
        tracing::debug!("{failure}");
        report(if is_refused {
            Event::KindRefused(kind, failure)
        } else {
            Event::ApiserverFailed(failure)
        });
        // Jitter keeps a thousand nodes from returning to a restarted apiserver at once.
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

fn is_unknown_or_forbidden(error: &watcher::Error) -> bool {
    let (WatchError(status)
    | InitialListFailed(Api(status))
    | WatchStartFailed(Api(status))
    | WatchFailed(Api(status))) = error
    else {
        return false;
    };
    matches!(status.code, 403 | 404)
}

fn translate(event: watcher::Event<DynamicObject>) -> WatchEvent {
    match event {
        watcher::Event::Init => WatchEvent::ListStarted,
        watcher::Event::InitDone => WatchEvent::ListEnded,
        watcher::Event::InitApply(object) | watcher::Event::Apply(object) => {
            WatchEvent::Applied(plain(object))
        }
        watcher::Event::Delete(object) => WatchEvent::Deleted(plain(object)),
    }
}

fn plain(DynamicObject { metadata, data, .. }: DynamicObject) -> Box<Object> {
    Box::new(Object::new(metadata, data))
}
