//! The kubeconfigs and proxy settings that kubectl takes, against a real API server.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Lab, command_in,
    kubernetes::{ADMIN_TOKEN, AUTHORITY, CLIENT_AUTHORITY, NODE_NAME, node},
    probe::{Probe, binary},
    within,
};

pub const ALL: &[Scenario] =
    &[scenario!(real_api_server_is_reached_with_whatever_kubectl_takes, ROUTED).alone()];

const PROXY: &str = "127.0.0.1:3128";

/// Speaks SOCKS5 and CONNECT, and takes every client to `server`, whatever name it asks for.
fn relay(mut client: TcpStream, server: SocketAddr) -> io::Result<()> {
    let mut first = [0];
    client.peek(&mut first)?;
    if first == [5] {
        for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
            _ = client.read(&mut [0; 512])?;
            client.write_all(answer)?;
        }
    } else {
        skip_head(&client);
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    let mut server = TcpStream::connect(server)?;
    let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to));
    io::copy(&mut client, &mut server).map(drop)
}

fn skip_head(client: &TcpStream) {
    BufReader::new(client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
}

/// Says 429 to every other request, and that there is nothing to the rest.
fn throttle(listener: &TcpListener) {
    let busy =
        json!({ "kind": "Status", "status": "Failure", "code": 429, "details": { "retryAfterSeconds": 1 } });
    let answers = [(429, busy), (200, json!({ "items": [], "metadata": {} }))];
    for (mut client, (code, body)) in listener.incoming().flatten().zip(answers.iter().cycle()) {
        skip_head(&client);
        _ = write!(client, "HTTP/1.0 {code} X\r\n\r\n{body}");
    }
}

fn examines(case: &str, cluster: &Value, user: &Value, environment: &[(&str, &str)]) -> Result<()> {
    let config = json!({
        "current-context": "lab",
        "clusters": [{ "name": "lab", "cluster": cluster }],
        "users": [{ "name": "lab", "user": user }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
    });
    fs::write("/run/kubeconfig", config.to_string())?;
    let mut command = command_in("vpc", binary()?);
    command.args(["check", "--cluster", "--kubeconfig=/run/kubeconfig"]).envs(environment.iter().copied());
    let transcript = Probe::start(&mut command)?.wait()?;
    ensure!(transcript.text.contains("Examined"), "{case}: {transcript:#?}");
    Ok(())
}

fn real_api_server_is_reached_with_whatever_kubectl_takes(lab: &mut Lab) -> Result<()> {
    lab.vpc(&format!(
        "cd /run; new='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $new -keyout signer.key -subj /CN=clients -out {CLIENT_AUTHORITY}
        openssl req $new -keyout user.key -subj /CN=user/O=system:masters | openssl x509 -req -CA {CLIENT_AUTHORITY} -CAkey signer.key >user.crt"
    ))?;
    let _control_plane = lab.control_plane()?;
    lab.submit("create", &[node(NODE_NAME, lab.at.node)])?;
    let (server, token) = (lab.real_api_server(), &json!({ "token": ADMIN_TOKEN }));
    let busy = within("vpc", || {
        let (proxy, busy) = (TcpListener::bind(PROXY)?, TcpListener::bind("127.0.0.1:0")?);
        let address = busy.local_addr()?;
        thread::spawn(move || {
            proxy.incoming().flatten().for_each(|client| _ = thread::spawn(move || relay(client, server)))
        });
        thread::spawn(move || throttle(&busy));
        Ok(address)
    })?;
    let direct = &json!({ "server": format!("https://{server}"), "certificate-authority": AUTHORITY });
    // Only the proxy knows where this is.
    let mut hidden =
        json!({ "server": "https://kubernetes.default.svc", "certificate-authority": AUTHORITY });
    examines("a proxy with no scheme", &hidden, token, &[("HTTPS_PROXY", PROXY)])?;
    hidden["proxy-url"] = format!("socks5://{PROXY}").into();
    examines("socks5", &hidden, token, &[("NO_PROXY", "*")])?;
    let dead = ("HTTPS_PROXY", "http://127.0.0.1:9");
    examines("a trailing comma", direct, token, &[dead, ("NO_PROXY", &format!("{},", server.ip()))])?;
    examines("loopback, and 429", &json!({ "server": format!("http://{busy}") }), token, &[dead])?;
    examines(
        "X.509 v1",
        direct,
        &json!({ "client-certificate": "/run/user.crt", "client-key": "/run/user.key" }),
        &[],
    )?;

    let version = "client.authentication.k8s.io/v1";
    let credential = json!({ "apiVersion": version, "kind": "ExecCredential", "status": token });
    let script = format!("echo ran >>/run/plugin; echo '{credential}'");
    let plugin =
        json!({ "apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never" });
    examines("a plugin", direct, &json!({ "exec": plugin }), &[])?;
    ensure!(fs::read_to_string("/run/plugin")? == "ran\n", "the plugin should run once");
    Ok(())
}
