//! The one connection that all requests and watches share.
//!
//! With HTTP/2, one small ping shows that all watches are alive, so none needs renewing. A server
//! that speaks only HTTP/1 gets a connection for each request.

use std::net::{IpAddr, Shutdown};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;
use socket2::{SockRef, Socket};
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until};
use tokio_util::io::InspectReader;

use super::dialer::{Dialer, Dialled, HTTP2, Purpose, SERVICE_NAME, Secured};

/// With these, a connection whose other end has frozen or vanished fails within 35 s.
const PING_INTERVAL: Duration = Duration::from_secs(25);
const PING_TIME: Duration = Duration::from_secs(10);
/// While the connection goes by the VIP, a way outside the mesh is looked for at pauses that double
/// from the first of these to the second.
const RETURN_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(20)];
/// A longer `Retry-After` is cut to this.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// A watch that is refused asks again within this time. A refusal that is not repeated is over.
const REFUSAL_TIME: Duration = Duration::from_secs(20);

pub(super) struct Connection {
    dialer: Arc<Dialer>,
    /// Whoever holds this is dialling.
    dialling: tokio::sync::Mutex<Option<Failure>>,
    link: Mutex<Option<Link>>,
    /// The apiserver has asked for no request before this time.
    not_before: Mutex<Instant>,
    answers: Arc<Answers>,
}

struct Failure {
    at: Instant,
    cause: String,
}

struct Link {
    sender: http2::SendRequest<Body>,
    socket: Arc<Socket>,
}

struct Answers {
    last: watch::Sender<Option<Instant>>,
    /// Answers to pings count from this time, and so only while lists and watches succeed.
    count_from: Mutex<Option<Instant>>,
    last_byte: Mutex<Instant>,
}

impl Connection {
    /// The time of each sign of a working apiserver is stored in `last_answer`.
    pub(super) fn new(dialer: Arc<Dialer>, last_answer: watch::Sender<Option<Instant>>) -> Self {
        Self {
            dialer,
            dialling: None.into(),
            link: None.into(),
            not_before: Instant::now().into(),
            answers: Arc::new(Answers {
                last: last_answer,
                count_from: None.into(),
                last_byte: Instant::now().into(),
            }),
        }
    }

    /// Waits for as long as the apiserver has asked.
    pub(super) async fn await_turn(&self) {
        let not_before = || *self.not_before.lock();
        while not_before() > Instant::now() {
            sleep_until(not_before().into()).await;
        }
    }

    /// Ends the connection, which is known or feared to be dead. Watches go on over a new one.
    pub(super) fn close(&self) {
        if let Some(link) = self.link.lock().take() {
            let _ = link.socket.shutdown(Shutdown::Both);
        }
    }

    pub(super) fn close_if_silent_since(&self, time: Instant) {
        if *self.answers.last_byte.lock() < time {
            self.close();
        }
    }

    pub(super) fn local_address(&self) -> Option<IpAddr> {
        Some(
            self.link
                .lock()
                .as_ref()?
                .socket
                .local_addr()
                .ok()?
                .as_socket()?
                .ip(),
        )
    }

    pub(super) async fn send(&self, request: Request<Body>) -> anyhow::Result<Response<Incoming>> {
        self.await_turn().await;
        if request.headers().contains_key(header::UPGRADE) {
            // The VIP may go through the very tunnel that this stream is to carry. The answer may
            // come from a relay, so its `Retry-After` does not count.
            return send_alone(self.dialer.race(Purpose::Underlay).await?.stream, request).await;
        }
        let is_read = request.method() == Method::GET;
        let response = self.send_shared(request).await?;
        if let Some(wait) = retry_after(&response) {
            // Nodes that were refused together must not return together.
            let until = Instant::now() + wait.min(LONGEST_WAIT).mul_f32(1.0 + fastrand::f32());
            let not_before = &mut *self.not_before.lock();
            *not_before = until.max(*not_before);
        }
        if is_read {
            let not_before = *self.not_before.lock();
            self.answers.note(&response, not_before);
        }
        Ok(response)
    }

    async fn send_shared(&self, request: Request<Body>) -> anyhow::Result<Response<Incoming>> {
        let arrived = Instant::now();
        let mut last_failure = self.dialling.lock().await;
        if let Some(failure) = last_failure.as_ref().filter(|failure| failure.at > arrived) {
            anyhow::bail!("{}", failure.cause);
        }
        let open = self.link.lock().as_ref().map(|link| link.sender.clone());
        let mut sender = match open.filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let dialled = self
                    .dialer
                    .race(Purpose::Requests)
                    .await
                    .inspect_err(|error| {
                        *last_failure = Some(Failure {
                            at: Instant::now(),
                            cause: error.to_string(),
                        });
                    })?;
                if dialled.stream.get_ref().1.alpn_protocol() != Some(HTTP2) {
                    drop(last_failure);
                    return send_alone(dialled.stream, request).await;
                }
                self.open(dialled).await?
            }
        };
        drop(last_failure);
        Ok(sender.send_request(request).await?)
    }

    async fn open(
        &self,
        Dialled { stream, is_vip }: Dialled,
    ) -> anyhow::Result<http2::SendRequest<Body>> {
        let socket = Arc::new(SockRef::from(stream.get_ref().0).try_clone()?);
        socket.set_keepalive(false)?;
        let answers = self.answers.clone();
        let stream = InspectReader::new(stream, move |bytes| {
            if !bytes.is_empty() {
                answers.note_sign_of_life();
            }
        });
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(self.dialer.allow(PING_TIME, 2))
            .handshake(TokioIo::new(stream))
            .await?;
        // An earlier link that takes no new requests may still have watches, and so stays open.
        *self.link.lock() = Some(Link {
            sender: sender.clone(),
            socket: socket.clone(),
        });
        let dialer = self.dialer.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = connection => {}
                () = find_way_outside(&dialer), if is_vip => drop(socket.shutdown(Shutdown::Both)),
            }
        });
        Ok(sender)
    }
}

impl Answers {
    fn note(&self, response: &Response<Incoming>, not_before: Instant) {
        let status = response.status();
        // A kind of object that the cluster does not have is no sign of trouble.
        if status.is_success() {
            *self.count_from.lock() = Some(Instant::now());
        } else if status != StatusCode::NOT_FOUND {
            *self.count_from.lock() = Some(not_before.max(Instant::now()) + REFUSAL_TIME);
        }
        self.note_sign_of_life();
    }

    fn note_sign_of_life(&self) {
        let now = Instant::now();
        *self.last_byte.lock() = now;
        if self.count_from.lock().is_some_and(|from| from <= now) {
            self.last.send_replace(Some(now));
        }
    }
}

/// Over the mesh, the daemon could not hear of a change that takes the mesh away.
async fn find_way_outside(dialer: &Dialer) {
    let [mut pause, longest] = RETURN_PAUSES;
    loop {
        sleep(pause).await;
        if dialer.race(Purpose::Underlay).await.is_ok() {
            return;
        }
        pause = (pause * 2).min(longest);
    }
}

async fn send_alone(
    stream: Secured,
    mut request: Request<Body>,
) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = path.map_or_default(Uri::from);
    request
        .headers_mut()
        .insert(header::HOST, HeaderValue::from_static(SERVICE_NAME));
    Ok(sender.send_request(request).await?)
}

/// The header has either seconds or a date. A 429 without it counts as one second.
fn retry_after(response: &Response<Incoming>) -> Option<Duration> {
    let header = response.headers().get(header::RETRY_AFTER);
    let text = header
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let until = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    let is_throttled = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let given = text.parse().ok().map(Duration::from_secs).or_else(until);
    given.or(is_throttled.then_some(Duration::from_secs(1)))
}
