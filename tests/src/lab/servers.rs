//! Mocks of IMDS, the API server, a resolver and a proxy. They are threads of the lab's own process.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::Result;
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};
use socket2::{Domain, SockRef, Socket, Type};

use super::within;

pub const TOKEN: &str = "AQAEA-lab-token-that-must-never-be-shown";
pub const CREDENTIAL: &str = "lab-secret-key-that-must-never-be-shown";
/// Marks a proxy's own connections, so that its redirect leaves them alone.
pub const PROXY_MARK: u32 = 1337;

/// How the servers behave. A scenario may change this while they run.
#[derive(Clone)]
pub struct Behaviour {
    pub hop_limit: u32,
    pub tokens_required: bool,
    /// IMDS answers everything with this status line and these headers.
    pub refusal: Option<&'static str>,
    pub delay: Duration,
    pub reset_after_answer: bool,
    /// A proxy says this and hangs up, instead of connecting onward.
    pub proxy_refusal: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub enum Resolver {
    Answers,
    Rcode(u8),
    /// Pads each answer to this many bytes.
    Padded(usize),
}

pub struct Servers {
    behaviour: Arc<Mutex<Behaviour>>,
    tls: Arc<ServerConfig>,
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, which the lab does not need")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Servers {
    pub fn new() -> Result<Self> {
        // So many names make the certificate span several full-size segments, as a real chain does.
        let names: Vec<String> = (0..150).map(|number| format!("name-{number}.cluster.example")).collect();
        let made = rcgen::generate_simple_self_signed(names)?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)?;
        let behaviour = Behaviour {
            hop_limit: 8,
            tokens_required: true,
            refusal: None,
            delay: Duration::ZERO,
            reset_after_answer: false,
            proxy_refusal: None,
        };
        Ok(Self { behaviour: Arc::new(Mutex::new(behaviour)), tls: Arc::new(tls) })
    }

    pub fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.behaviour.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn serve(
        &self,
        namespace: &str,
        address: SocketAddr,
        handle: impl Fn(TcpStream, Behaviour) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let (behaviour, handle) = (self.behaviour.clone(), Arc::new(handle));
        // Threads inherit the namespace, which a proxy needs for its own connections.
        within(namespace, || {
            let listener = TcpListener::bind(address)?;
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let (Ok(behaviour), handle) = (behaviour.lock().map(|own| own.clone()), handle.clone())
                    else {
                        return;
                    };
                    // Clients are expected to give up half way.
                    thread::spawn(move || handle(stream, behaviour));
                }
            });
            Ok(())
        })
    }

    /// As on EC2, the hop limit applies to the token reply and to nothing else.
    pub fn imds(&self, namespace: &str, address: SocketAddr) -> Result<()> {
        self.serve(namespace, address, move |mut stream, behaviour| {
            let request = read_some(&mut stream)?;
            thread::sleep(behaviour.delay);
            let keys = format!(
    r#"{{"AccessKeyId":"lab","SecretAccessKey":"{CREDENTIAL}","Token":"lab","Expiration":"2099-01-01T00:00:00Z"}}"#
);
let (status, body) = match behaviour.refusal {
                Some(refusal) => (refusal, ""),
                None if request.starts_with("PUT") => {
                    let socket = SockRef::from(&stream);
                    if address.is_ipv4() {
                        socket.set_ttl_v4(behaviour.hop_limit)
                    } else {
                        socket.set_unicast_hops_v6(behaviour.hop_limit)
                    }?;
                    ("200 OK", TOKEN)
                }
                None if request.contains(TOKEN) || !behaviour.tokens_required => {
    ("200 OK", if request.contains("credentials/ ") { "node" } else { &keys })
}
                None => ("401 Unauthorized", ""),
            };
            stream.write_all(
                format!(
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                    body.len()
                )
                .as_bytes(),
            )?;
            say_goodbye(stream, &behaviour)
        })
    }

    /// Answers each request of a connection, with 8 MB if it asks for `/bulk`.
    pub fn api(&self, namespace: &str, address: SocketAddr) -> Result<()> {
        let tls = self.tls.clone();
        self.serve(namespace, address, move |stream, behaviour| {
            stream.peek(&mut [0])?;
            thread::sleep(behaviour.delay);
            stream.set_nodelay(true)?;
            let mut secure =
                StreamOwned::new(ServerConnection::new(tls.clone()).map_err(io::Error::other)?, stream);
            loop {
                let length = if read_some(&mut secure)?.contains("/bulk") { 8 << 20 } else { 2 };
                secure.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{}\n", "k".repeat(length)).as_bytes())?;
                if behaviour.reset_after_answer {
                    return say_goodbye(secure.sock, &behaviour);
                }
            }
        })
    }

    /// Greets each client, and then listens without a word.
    pub fn database(&self, namespace: &str, address: SocketAddr) -> Result<()> {
        self.serve(namespace, address, |mut stream, behaviour| {
            thread::sleep(behaviour.delay);
            stream.write_all(b"hello")?;
            io::copy(&mut stream, &mut io::sink()).map(drop)
        })
    }

    pub fn dns(&self, namespace: &str, address: SocketAddr, resolver: Resolver) -> Result<()> {
        let (socket, behaviour) =
            (within(namespace, || Ok(UdpSocket::bind(address)?))?, self.behaviour.clone());
        thread::spawn(move || {
            let mut message = [0; 8192];
            while let Ok((asked, peer)) = socket.recv_from(&mut message) {
                let length = if let Resolver::Padded(length) = resolver { length } else { asked };
                thread::sleep(behaviour.lock().map(|own| own.delay).unwrap_or_default());
                (message[2], message[3]) =
                    (0x81, 0x80 | if let Resolver::Rcode(rcode) = resolver { rcode } else { 0 });
                // There is no route back to a pod that was not masqueraded.
                _ = socket.send_to(&message[..length], peer);
            }
        });
        Ok(())
    }

    /// Passes each connection on to `upstream`, as a mesh sidecar or a metadata agent does.
    pub fn proxy(&self, namespace: &str, address: SocketAddr, upstream: SocketAddr) -> Result<()> {
        self.serve(namespace, address, move |mut near, behaviour| {
            if let Some(refusal) = behaviour.proxy_refusal {
                return read_some(&mut near).and_then(|_| near.write_all(refusal.as_bytes()));
            }
            let socket = Socket::new(Domain::for_address(upstream), Type::STREAM, None)?;
            socket.set_mark(PROXY_MARK)?;
            if socket.connect_timeout(&upstream.into(), super::scaled(Duration::from_millis(300))).is_err() {
                return near.write_all(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n");
            }
            let mut far = TcpStream::from(socket);
            let (mut near_copy, mut far_copy) = (near.try_clone()?, far.try_clone()?);
            thread::spawn(move || {
                io::copy(&mut near_copy, &mut far_copy).and_then(|_| far_copy.shutdown(Shutdown::Write))
            });
            io::copy(&mut far, &mut near)?;
            near.shutdown(Shutdown::Both)
        })
    }
}

fn read_some(stream: &mut impl Read) -> io::Result<String> {
    let mut buffer = [0; 4096];
    match stream.read(&mut buffer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(String::from_utf8_lossy(&buffer[..length]).into_owned()),
    }
}

fn say_goodbye(stream: TcpStream, behaviour: &Behaviour) -> io::Result<()> {
    if behaviour.reset_after_answer {
        thread::sleep(Duration::from_millis(50));
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    }
    Ok(())
}
