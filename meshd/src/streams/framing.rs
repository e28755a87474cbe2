//! A frame is a big-endian 16-bit length and a datagram.

use std::io;

use meshd_core::model::{MAX_DATAGRAM, WIREGUARD_OVERHEAD};

// No length starts like "GET", so the first byte tells a frame from an HTTP request.
const _: () = assert!(MAX_DATAGRAM < u16::from_be_bytes([b'G', 0]) as usize);

pub(super) fn append(frames: &mut Vec<u8>, datagram: &[u8]) {
    frames.extend_from_slice(&(datagram.len() as u16).to_be_bytes());
    frames.extend_from_slice(datagram);
}

/// Hands the whole frames at the start of `bytes` to `deliver`, and returns how many bytes they
/// took.
pub(super) fn split(
    bytes: &[u8],
    deliver: impl FnOnce(&mut dyn Iterator<Item = &[u8]>),
) -> io::Result<usize> {
    let mut rest = bytes;
    deliver(&mut std::iter::from_fn(|| {
        let (length, body) = rest.split_first_chunk()?;
        let length = Some(u16::from_be_bytes(*length).into()).filter(|length| is_valid(*length))?;
        let (datagram, after) = body.split_at_checked(length)?;
        rest = after;
        Some(datagram)
    }));
    match rest.first_chunk() {
        Some(length) if !is_valid(u16::from_be_bytes(*length).into()) => Err(io::Error::other(
            "the other end does not speak meshd's framing",
        )),
        _ => Ok(bytes.len() - rest.len()),
    }
}

fn is_valid(length: usize) -> bool {
    (usize::from(WIREGUARD_OVERHEAD)..=MAX_DATAGRAM).contains(&length)
}

/// Whatever frames are taken from a stream, writing them again gives the same bytes.
#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(bytes: &[u8]) {
    let mut again = Vec::new();
    let used = split(bytes, |datagrams| {
        datagrams.for_each(|datagram| append(&mut again, datagram))
    });
    assert!(bytes.starts_with(&again) && used.unwrap_or(again.len()) == again.len());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagrams_survive_any_division_of_the_stream() {
        let mut rng = fastrand::Rng::with_seed(1);
        let sent: Vec<_> = (0..200)
            .map(|_| vec![rng.u8(..); rng.usize(32..=MAX_DATAGRAM)])
            .collect();
        let mut stream = Vec::new();
        sent.iter()
            .for_each(|datagram| append(&mut stream, datagram));
        let mut buffer = Vec::new();
        let mut received = Vec::new();
        let mut rest = &stream[..];
        while !rest.is_empty() {
            buffer.extend_from_slice(
                rest.split_off(..rng.usize(1..=rest.len().min(5000)))
                    .unwrap(),
            );
            let used = split(&buffer, |datagrams| {
                received.extend(datagrams.map(<[u8]>::to_vec))
            })
            .unwrap();
            buffer.drain(..used);
        }
        assert_eq!((received, buffer), (sent, vec![]));
    }

    #[test]
    fn other_protocols_are_refused_at_once() {
        for bytes in [&b"GET / HTTP/1.1"[..], b"SSH-2.0", &[0, 0]] {
            assert!(split(bytes, |datagrams| assert_eq!(datagrams.count(), 0)).is_err());
        }
    }
}
