//! Asks a metadata service for a token. Only the status and the headers of the answer are looked at.

use std::{error::Error, io, net::SocketAddr, time::Duration};

use hyper::{HeaderMap, Request, client::conn::http1, http::response::Parts};
use hyper_util::rt::TokioIo;
use probe_model::host::Reply;

/// Headers by which other clouds' services are known: each name, and how its value begins.
const FOREIGN_HEADERS: [(&str, &str); 4] = [
    ("metadata-flavor", "google"),
    ("server", "metadata server for vm"),
    ("server", "imds/"),
    ("server", "microsoft-"),
];

pub fn ask_for_token(
    stream: std::net::TcpStream,
    address: SocketAddr,
    patience: Duration,
    reply: &mut Reply,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let head = runtime.block_on(async { tokio::time::timeout(patience, put(stream, address)).await })??;
    reply.foreign = is_foreign(&head.headers);
    match head.status.as_u16() {
        // 404, 405, 411 and 501 come from services that have no tokens.
        200..400 | 404 | 405 | 411 | 501 => Ok(()),
        _ if reply.foreign => Ok(()),
        status => Err(io::Error::other(format!("answered {}", reply.refusal.insert(status)))),
    }
}

async fn put(stream: std::net::TcpStream, address: SocketAddr) -> io::Result<Parts> {
    let request = Request::put("/latest/api/token")
        .header("host", address.to_string().trim_end_matches(":80"))
        .header("x-aws-ec2-metadata-token-ttl-seconds", 1)
        .header("content-length", 0)
        .header("connection", "close")
        .body(String::new())
        .map_err(io::Error::other)?;
    stream.set_nonblocking(true)?;
    let stream = TokioIo::new(tokio::net::TcpStream::from_std(stream)?);
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(stream).await.map_err(as_io_error)?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await.map_err(as_io_error)?.into_parts().0)
}

fn as_io_error(error: hyper::Error) -> io::Error {
    let errno = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    match errno {
        Some(errno) => io::Error::from_raw_os_error(errno),
        None if error.is_parse() => io::Error::other("the answer is not HTTP"),
        None => io::Error::other("closed without an answer"),
    }
}

fn is_foreign(headers: &HeaderMap) -> bool {
    FOREIGN_HEADERS.into_iter().any(|(name, start)| {
        let value = headers.get(name).and_then(|value| value.to_str().ok());
        value.is_some_and(|value| value.to_lowercase().starts_with(start))
    })
}
