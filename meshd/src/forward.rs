//! Passes TCP connections on to an apiserver.

use std::io;

use tokio::io::{AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::sockets::next_client;

/// The kubelet and the node's pods keep a few connections each. Beyond this, new ones are closed.
const CONNECTION_LIMIT: usize = 400;

/// This never ends. Dropping it closes its connections.
pub(crate) async fn serve<F>(listener: TcpListener, connect: impl Fn() -> F)
where
    F: Future<Output = io::Result<TcpStream>> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = next_client(|| listener.accept()).await;
        while connections.try_join_next().is_some() {}
        if connections.len() < CONNECTION_LIMIT {
            let server = connect();
            connections.spawn(async move { pass_on(client, server.await?).await });
        }
    }
}

/// This ends when the server does, so that a client which never closes holds no place.
async fn pass_on(mut client: TcpStream, mut server: TcpStream) -> io::Result<u64> {
    client.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let requests = async {
        copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    tokio::select! {
        Err(error) = requests => Err(error),
        answers = copy(&mut from_server, &mut to_client) => answers,
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn clients_that_never_close_lock_nobody_out() -> io::Result<()> {
        let server = TcpListener::bind("127.0.0.1:0").await?;
        let proxy = TcpListener::bind("127.0.0.1:0").await?;
        let (target, address) = (server.local_addr()?, proxy.local_addr()?);
        tokio::spawn(serve(proxy, move || TcpStream::connect(target)));
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = server.accept().await {
                stream.write_all(b"answer").await.unwrap();
            }
        });
        let mut clients = Vec::new();
        for _ in 0..=CONNECTION_LIMIT {
            let mut client = TcpStream::connect(address).await?;
            let mut answer = String::new();
            client.read_to_string(&mut answer).await?;
            assert_eq!(answer, "answer");
            clients.push(client);
        }
        Ok(())
    }
}
