//! Serves the daemon's pages. Each connection gets one request and a deadline, and the oldest makes room
//! for a new one, so slow or idle clients cannot starve the others.

use std::{collections::VecDeque, convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Bytes, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::JoinHandle,
    time::{sleep, timeout},
};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const DEADLINE: Duration = Duration::from_secs(10);

pub struct Page {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub body: String,
}

impl Page {
    pub fn text(status: StatusCode, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }
}

/// `pages` gets the path and the client's address.
pub async fn serve(listener: TcpListener, pages: impl Fn(&str, IpAddr) -> Page + Send + Sync + 'static) {
    let (pages, mut open) = (Arc::new(pages), VecDeque::<JoinHandle<_>>::new());
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely, which spinning would not help.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if let Some(oldest) = (open.len() >= MAX_CONNECTIONS).then(|| open.pop_front()).flatten() {
            oldest.abort();
        }
        let pages = pages.clone();
        let service = service_fn(move |request: Request<_>| {
            let page = match *request.method() {
                Method::GET | Method::HEAD => pages(request.uri().path(), peer.ip().to_canonical()),
                _ => Page::text(StatusCode::METHOD_NOT_ALLOWED, "only GET"),
            };
            let mut response = Response::new(Full::new(Bytes::from(page.body)));
            *response.status_mut() = page.status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(page.content_type));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(DEADLINE, connection)));
        // Lets it be answered before a flood of others can push it out.
        tokio::task::yield_now().await;
    }
}
