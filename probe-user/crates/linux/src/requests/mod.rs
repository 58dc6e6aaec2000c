//! The request of each dialect. None carries a credential, and nothing that they receive is kept.

pub mod dns;
mod metadata;
pub mod sniffer;

use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use probe_model::{host::Reply, target::Dialect};
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use socket2::{Domain, Socket, Type};

/// Gives the first retransmission of a SYN time to be answered.
const GRACE: Duration = Duration::from_millis(200);
const BUSY_TLS_SERVER: Duration = Duration::from_secs(10);

/// `name` is what a resolver is asked for, or what a TLS server is called. It may be empty.
pub fn send(dialect: Dialect, address: SocketAddr, name: &str, timeout: Duration) -> Reply {
    let (mut reply, patience) = (Reply::default(), timeout + GRACE);
    let result = if dialect == Dialect::Dns {
        dns::ask(address, name, patience, &mut reply)
    } else {
        TcpStream::connect_timeout(&address, patience).and_then(|stream| {
            reply.connected = true;
            stream.set_write_timeout(Some(patience))?;
            stream.set_read_timeout(Some(if dialect == Dialect::Tls {
                patience.max(BUSY_TLS_SERVER + GRACE)
            } else {
                patience
            }))?;
            match dialect {
                Dialect::Tls => shake_hands(stream, address, name),
                Dialect::Metadata => metadata::ask_for_token(stream, address, patience, &mut reply),
                Dialect::Tcp | Dialect::Dns => Ok(()),
            }
        })
    };
    ended(result, reply)
}

/// Connects, and stays until the other end speaks or closes, so that a proxy has time to connect onward.
pub fn hold(address: SocketAddr, timeout: Duration) -> Reply {
    let result = TcpStream::connect_timeout(&address, timeout + GRACE).and_then(|stream| {
        stream.set_read_timeout(Some(timeout + GRACE))?;
        // The proxy's own connection tells how it went.
        _ = stream.peek(&mut [0]);
        Ok(())
    });
    let reply = Reply { connected: result.is_ok(), ..Reply::default() };
    ended(result, reply)
}

/// Answers the SYN-ACK with a reset, so that the server's program never learns of the connection.
pub fn knock(address: SocketAddr, timeout: Duration) -> Reply {
    let connect = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // The kernel then holds the handshake's last ACK back for 200 ms.
        socket.set_tcp_quickack(false)?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.connect_timeout(&address.into(), timeout + GRACE)
    };
    let result = connect();
    let reply = Reply { connected: result.is_ok(), ..Reply::default() };
    ended(result, reply)
}

fn ended(result: io::Result<()>, reply: Reply) -> Reply {
    let is_timeout =
        |error: &io::Error| matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
    Reply {
        errno: result.as_ref().err().and_then(io::Error::raw_os_error),
        error: result
            .err()
            .map(|error| if is_timeout(&error) { "timed out".to_owned() } else { error.to_string() }),
        ..reply
    }
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which a handshake with no secret does not need"
)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn shake_hands(mut stream: TcpStream, address: SocketAddr, name: &str) -> io::Result<()> {
    let name = ServerName::try_from(name.to_owned()).unwrap_or(address.ip().into());
    let versions =
        ClientConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions();
    let config = versions
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    let mut connection = ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?;
    while connection.is_handshaking() {
        if let Err(error) = connection.complete_io(&mut stream) {
            // A server that refuses us in TLS's own words was reached, which is all that is asked here.
            let is_alert = matches!(
                error.get_ref().and_then(|inner| inner.downcast_ref()),
                Some(rustls::Error::AlertReceived(_))
            );
            return if is_alert { Ok(()) } else { Err(error) };
        }
    }
    connection.send_close_notify();
    // The handshake is done, whatever becomes of the goodbye.
    _ = connection.write_tls(&mut stream);
    Ok(())
}

/// The handshake only tests the path, and nothing is sent over it, so the server need prove nothing.
#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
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

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
