//! The clients. By default they are as impatient as the AWS Go SDK, and use a new socket for each try.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::AsRawFd,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::{errno::Errno, libc};
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{Target, scaled};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Habit {
    /// IMDSv1 only.
    V1,
    /// IMDSv1, then IMDSv2 if that is refused.
    V1First,
    /// IMDSv2, then IMDSv1 if no token comes.
    Fallback,
    Bulk,
    /// An IMDS token that is no longer good, after a long header.
    StaleToken,
    /// Closes its socket before the answer, or in the middle of it.
    Cancel,
    /// Sends hundreds of DNS queries from one socket before it reads.
    Pipeline,
    /// Keeps its API connection, with keepalives, and asks again for each line of its input.
    Watch,
    /// Sends DNS queries without `connect`, as musl does.
    Unconnected,
    /// IPv4 options or an IPv6 extension header on every packet.
    Options,
    /// An IPv6 socket, also for an IPv4 target, as Java has.
    DualStack,
}

#[derive(clap::Args)]
pub struct Request {
    target: Target,
    address: SocketAddr,
    #[arg(long)]
    habit: Option<Habit>,
    /// Milliseconds for each step, instead of 250 to dial and 500 for the answer
    #[arg(long)]
    patience: Option<u64>,
    #[arg(long, default_value_t)]
    source_port: u16,
    /// The name of the process
    #[arg(long, default_value = "app")]
    name: String,
    /// The `cgroup.procs` file to join
    #[arg(long)]
    cgroup: Option<String>,
}

pub fn main(request: &Request) -> ExitCode {
    request.run().map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Words an error as Go does, since that is what people find in their logs.
fn go_error(step: &str, address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let is_timeout = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
    anyhow!("{step} {address}: {}", if is_timeout { "i/o timeout".to_owned() } else { error.to_string() })
}

impl Request {
    fn run(&self) -> Result<()> {
        std::fs::write("/proc/self/comm", &self.name)?;
        if let Some(procs) = &self.cgroup {
            std::fs::write(procs, "0")?;
        }
        let get = |token: &str| {
            self.http(&format!("GET /latest/meta-data/iam/security-credentials/node HTTP/1.1\r\nX-aws-ec2-metadata-token: {token}"))
        };
        let token =
            || self.http("PUT /latest/api/token HTTP/1.1\r\nX-aws-ec2-metadata-token-ttl-seconds: 60");
        match (self.target, self.habit) {
            (Target::Imds, Some(Habit::V1)) => get("").map(drop),
            (Target::Imds, Some(Habit::StaleToken)) => {
                let agent = "sdk/1.0 ".repeat(50);
                self.http(&format!(
                    "GET /latest/meta-data/ HTTP/1.1\r\nUser-Agent: {agent}\r\nx-aws-ec2-metadata-token: old"
                ))
                .map(drop)
            }
            (Target::Imds, Some(Habit::V1First)) => get("").or_else(|_| get(&token()?)).map(drop),
            (Target::Imds, Some(Habit::Fallback)) => get(&token().unwrap_or_default()).map(drop),
            (Target::Imds, _) => get(&token()?).map(drop),
            (Target::Api, _) => self.api(),
            (Target::Dns, _) => self.dns(),
            (Target::Db, _) => {
                self.dial()?.read_exact(&mut [0]).map_err(|error| go_error("read tcp", self.address, &error))
            }
        }
    }

    fn wait(&self, usual: u64) -> Duration {
        scaled(Duration::from_millis(self.patience.unwrap_or(usual)))
    }

    fn dial(&self) -> Result<TcpStream> {
        let address = match self.address.ip() {
            IpAddr::V4(ip) if self.habit == Some(Habit::DualStack) => {
                SocketAddr::new(ip.to_ipv6_mapped().into(), self.address.port())
            }
            _ => self.address,
        };
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if self.habit == Some(Habit::Options) {
            add_options(&socket, address.is_ipv4())?;
        }
        if self.habit == Some(Habit::Watch) {
            socket.set_tcp_keepalive(
                &TcpKeepalive::new().with_time(Duration::from_secs(2)).with_interval(Duration::from_secs(1)),
            )?;
        }
        socket
            .connect_timeout(&address.into(), self.wait(250))
            .map_err(|error| go_error("dial tcp", self.address, &error))?;
        socket.set_read_timeout(Some(self.wait(500)))?;
        socket.set_tcp_nodelay(true)?;
        Ok(socket.into())
    }

    fn http(&self, request: &str) -> Result<String> {
        let (mut stream, mut response) = (self.dial()?, [0; 4096]);
        stream.write_all(format!("{request}\r\nHost: lab\r\n\r\n").as_bytes())?;
        let length =
            stream.read(&mut response).map_err(|error| go_error("read tcp", self.address, &error))?;
        let response = String::from_utf8_lossy(&response[..length]);
        let (head, body) = response.split_once("\r\n\r\n").context("EOF")?;
        ensure!(head.contains(" 200 "), "status code: {}", &head[9..12]);
        Ok(body.to_owned())
    }

    fn api(&self) -> Result<()> {
        let config = ClientConfig::builder_with_provider(super::servers::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Trusting))
            .with_no_client_auth();
        let connection = ClientConnection::new(Arc::new(config), ServerName::from(self.address.ip()))?;
        let mut stream = BufReader::new(StreamOwned::new(connection, self.dial()?));
        if self.habit == Some(Habit::Cancel) {
            stream.get_mut().write_all(b"GET /bulk HTTP/1.1\r\n\r\n")?;
            return Ok(stream.read_exact(&mut vec![0; 100_000])?);
        }
        let path = if self.habit == Some(Habit::Bulk) { "/bulk" } else { "/livez" };
        let mut ask = || {
            stream.get_mut().write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
            (0..3).try_for_each(|_| {
                if stream.skip_until(b'\n')? == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
            })
        };
        ask().map_err(|error| go_error("read tcp", self.address, &error))?;
        if self.habit == Some(Habit::Watch) {
            println!("connected");
            io::stdin().lines().try_for_each(|_| ask())?;
        }
        Ok(())
    }

    fn dns(&self) -> Result<()> {
        const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x0bsecret-name\x03svc\0\0\x01\0\x01";
        let any: IpAddr =
            if self.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let (socket, mut answer) = (UdpSocket::bind((any, self.source_port))?, [0; 512]);
        socket.set_read_timeout(Some(self.wait(500)))?;
        if self.habit == Some(Habit::Unconnected) {
            socket.send_to(QUERY, self.address)?;
        } else {
            socket.connect(self.address)?;
            socket.send(QUERY)?;
        }
        if self.habit == Some(Habit::Cancel) {
            return Ok(());
        }
        if self.habit == Some(Habit::Pipeline) {
            const QUERIES: u16 = 200;
            (0..QUERIES)
                .try_for_each(|id| socket.send(&[&id.to_be_bytes(), &QUERY[2..]].concat()).map(drop))?;
            (0..QUERIES).try_for_each(|_| socket.recv(&mut answer).map(drop))?;
        }
        let (_, peer) =
            socket.recv_from(&mut answer).map_err(|error| go_error("read udp", self.address, &error))?;
        ensure!(
            self.habit != Some(Habit::Unconnected) || peer == self.address,
            "reply from unexpected source: {peer}"
        );
        ensure!(matches!(answer[3] & 0xf, 0 | 3), "server misbehaving");
        Ok(())
    }
}

fn add_options(socket: &Socket, ipv4: bool) -> Result<()> {
    // Each is only padding: no-operation options, or a destination options header with PadN.
    let (level, name, bytes) = if ipv4 {
        (libc::SOL_IP, libc::IP_OPTIONS, [1_u8; 8])
    } else {
        (libc::SOL_IPV6, libc::IPV6_DSTOPTS, [0, 0, 1, 4, 0, 0, 0, 0])
    };
    // SAFETY: the pointer and the length describe `bytes`, which outlives the call.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, bytes.as_ptr().cast(), 8) })?;
    Ok(())
}

#[derive(Debug)]
struct Trusting;

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384,
            SignatureScheme::RSA_PSS_SHA256,
        ]
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("the lab's servers speak TLS 1.3".into()))
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }
}
