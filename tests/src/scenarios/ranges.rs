//! Plain TCP targets and `any`: what counts as working, and what `check` does to their servers.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::{libc, sys::signal::Signal};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{ROUTED, Scenario, daemon::shows, routing::put_the_api_behind_a_narrow_link, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Db},
    probe::Probe,
    processes::{contains_all, eventually},
    scaled,
    tardy::dial_from_shared_port,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(any_counts_all_beside_a_busy_api_client, ROUTED).alone(),
    scenario!(any_calls_no_black_hole_working, ROUTED),
    scenario!(any_under_one_pod_says_what_it_does_not_count, ROUTED).once(),
    scenario!(a_slow_handshake_is_followed_while_its_port_is_shared, ROUTED).once(),
    scenario!(fast_open_may_write_late, ROUTED),
    scenario!(check_leaves_a_database_few_silent_connections, ROUTED).once(),
];

fn watch(lab: &mut Lab, target: &str) -> Result<()> {
    lab.probe_flags.push(format!("--target=db={target}"));
    lab.servers.database("vpc", lab.database)
}

fn any_counts_all_beside_a_busy_api_client(lab: &mut Lab) -> Result<()> {
    watch(lab, "any")?;
    let _daemon = lab.start_probe(&["daemon"])?;
    lab.connections("pod", lab.address(Api), 2500)?;
    lab.connections("pod", lab.database, 500)?;
    eventually(|| shows("/metrics", &[r#"probe_connections_total{outcome="ok",target="db"} 500"#]))
}

fn any_calls_no_black_hole_working(lab: &mut Lab) -> Result<()> {
    put_the_api_behind_a_narrow_link(lab)?;
    lab.probe_flags.retain(|flag| !flag.starts_with("--api"));
    lab.probe_flags.extend(["--api=none", "--target=any"].map(str::to_owned));
    lab.habit(&["--name=billing", "--patience=1000"]);
    lab.trace()?;
    lab.fails(Api)?;
    Finding(lab.trace()?.next_finding()?)
        .has("/cause", "mtu-blackhole")?
        .has("/client/process", "billing")?;
    let summary = lab.stop_trace()?.summary()?;
    ensure!(summary["targets"]["any"] == json!({ "failed": 1 }), "{summary}");
    Ok(())
}

fn any_under_one_pod_says_what_it_does_not_count(lab: &mut Lab) -> Result<()> {
    watch(lab, "any")?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let mut trace =
        Probe::start(&mut lab.probe_command(&["trace", "--pod=shop/web-0", "--expect=no-reply:db"])?)?;
    trace.next_line()?;
    lab.works(Db)?;
    let text = trace.stop(Signal::SIGINT)?.text;
    ensure!(!text.contains("Nothing tried a target"), "{text}");
    contains_all(&text, &["under --pod, the others are not counted", "--expect no-reply:db matched nothing"])
}

fn a_slow_handshake_is_followed_while_its_port_is_shared(lab: &mut Lab) -> Result<()> {
    let (database, other) = (lab.database, SocketAddr::new(lab.at.vpc(1), 9));
    watch(lab, &format!("{}/25:{}", lab.at.vpc(0), database.port()))?;
    lab.security_group(database.ip(), true)?;
    lab.trace()?;
    let waiting = dial_from_shared_port("pod", database)?;
    // It is followed from its second SYN.
    sleep(Duration::from_millis(1300));
    let _unrelated = dial_from_shared_port("pod", other)?;
    lab.security_group(database.ip(), false)?;
    eventually(|| Ok(waiting.peer_addr()?))?;
    let transcript = lab.stop_trace()?;
    ensure!(transcript.summary()?["targets"]["db"] == json!({ "slow": 1 }), "{}", transcript.text);
    Ok(())
}

fn turn_on(socket: &Socket, option: libc::c_int) -> Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and the pointer and the length are those of `on`.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw const on).cast(), 4) };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(())
}

fn fast_open_may_write_late(lab: &mut Lab) -> Result<()> {
    let address = lab.database;
    ["vpc", "pod"]
        .iter()
        .try_for_each(|namespace| lab.sh(namespace, "sysctl -qw net.ipv4.tcp_fastopen=3").map(drop))?;
    let listener = Socket::from(within("vpc", || Ok(TcpListener::bind(address)?))?);
    turn_on(&listener, libc::TCP_FASTOPEN)?;
    thread::spawn(move || {
        for mut stream in TcpListener::from(listener).incoming().flatten() {
            _ = stream.read(&mut [0; 16]).and_then(|_| stream.write_all(b"ok"));
        }
    });
    let ask = |pause| {
        within("pod", || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            turn_on(&socket, libc::TCP_FASTOPEN_CONNECT)?;
            socket.connect(&address.into())?;
            socket.set_write_timeout(Some(scaled(Duration::from_millis(500))))?;
            socket.set_read_timeout(Some(scaled(Duration::from_millis(500))))?;
            sleep(pause);
            let mut stream = TcpStream::from(socket);
            stream.write_all(b"hello")?;
            Ok(stream.read_exact(&mut [0; 2])?)
        })
    };
    // That fetches the cookie.
    ask(Duration::ZERO)?;
    lab.probe_flags.push(format!("--target=db={address}"));
    lab.trace()?;
    ask(scaled(Duration::from_secs(1)) + Duration::from_secs(2))?;
    let summary = lab.stays_silent(0)?.summary()?;
    ensure!(summary["targets"]["db"] == json!({ "ok": 1 }), "{summary}");
    lab.security_group(address.ip(), true)?;
    lab.trace()?;
    ensure!(ask(Duration::ZERO).is_err(), "it should fail");
    lab.finds(Db, "no-reply").map(drop)
}

fn check_leaves_a_database_few_silent_connections(lab: &mut Lab) -> Result<()> {
    let address = SocketAddr::new(lab.database.ip(), 3306);
    let listener = within("vpc", || Ok(TcpListener::bind(address)?))?;
    lab.probe_flags = ["--imds=none", "--api=none", "--dns=none", &format!("--target=db={address}")]
        .map(str::to_owned)
        .into();
    let last = lab.crowd(29)?.pop().map(|pod| pod.ip).unwrap_or(lab.client.ip);
    let check = lab.check(&["--min-pods=30"])?;
    check.expect(0, &[])?;
    listener.set_nonblocking(true)?;
    let accepted = listener.incoming().map_while(Result::ok).count();
    ensure!(
        check.summary()?["targets"]["db"] == json!({ "ok": 31 }) && accepted <= 10,
        "{accepted}: {}",
        check.text
    );
    contains_all(
        &lab.check(&["--min-pods=31"]).and_then(|check| check.expect(2, &[]).map(|()| check.log))?,
        &["30 pods"],
    )?;
    lab.node(&format!("$IPTABLES -A FORWARD -s {last} -j DROP"))?;
    lab.check(&[])?.expect(1, &["firewall-drop"])
}
