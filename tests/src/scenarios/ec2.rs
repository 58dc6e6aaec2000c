//! `--aws`, with the real `aws`. The lab's VPC drops the packet, and EC2's API holds the reason.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{Db, Imds},
    ec2::{ENDPOINT, Moto, call},
    far_node::RECORDINGS,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(real_aws_names_the_group_for_trace_and_check, ROUTED).alone(),
    scenario!(real_aws_opens_groups_and_acls_for_ipv6, ROUTED).alone().ipv6_only(),
    scenario!(real_aws_names_the_group_that_keeps_a_tunnels_reply_out, ROUTED).alone(),
    scenario!(real_aws_names_the_launch_template, ROUTED).alone(),
    scenario!(real_aws_reads_every_page, ROUTED).alone(),
    scenario!(guide_vpc, ROUTED).once(),
];

fn replayed(lab: &Lab, recordings: &[&str], cause: &str) -> Result<Finding> {
    let transcript = lab.replay_with_aws(recordings)?;
    transcript.expect(1, &[cause])?;
    Ok(Finding(transcript.of_type("finding").remove(0)))
}

/// The steps clear the way, a second run adds nothing, and their undo leaves every rule as it was.
fn opens_the_vpc(lab: &Lab, moto: &Moto, finding: &Finding, recordings: &[&str], cause: &str) -> Result<()> {
    let (script, before) = (finding.script("/commands")?, moto.rules()?);
    let (worked, printed) = lab.on_workstation(&script)?;
    ensure!(worked, "{script}: {printed}");
    let opened = moto.rules()?;
    lab.on_workstation(&script)?;
    ensure!(moto.rules()? == opened, "a second run changed the rules");
    replayed(lab, recordings, cause)?
        .mentions("The VPC lets the request through")?
        .never_says("Check the")?
        .never_says("unread")?;
    let steps = finding.0["steps"].as_array().into_iter().flatten().rev();
    let undo = Vec::from_iter(steps.filter_map(|step| step["undo"].as_str())).join("\n");
    let (worked, printed) = lab.on_workstation(&undo)?;
    ensure!(worked && moto.rules()? == before, "{undo} does not undo it: {printed}");
    Ok(())
}

fn silence_the_database(lab: &mut Lab) -> Result<()> {
    lab.servers.database("vpc", lab.address(Db))?;
    lab.probe_flags.push(format!("--target=db={}", lab.address(Db)));
    lab.works(Db)?;
    lab.vpc("$IPTABLES -A INPUT -p tcp --dport 5432 -j DROP").map(drop)
}

fn record_silence(lab: &Lab) -> Result<()> {
    let trace = lab.start_probe(&["trace", "--record", RECORDINGS[0]])?;
    lab.fails(Db)?;
    trace.stop(Signal::SIGINT)?.expect(1, &["no-reply"])
}

fn real_aws_names_the_group_for_trace_and_check(lab: &mut Lab) -> Result<()> {
    let moto = lab.moto()?;
    let (subnet, nodes, db) = (moto.subnet("192.0.2.0/25", "")?, moto.group("nodes")?, moto.group("db")?);
    lab.launch(&moto.interface(&subnet, &nodes, lab.at.node)?, "")?;
    moto.interface(&subnet, &db, lab.database.ip())?;
    silence_the_database(lab)?;

    let mut trace = lab.start_probe(&["trace", "--aws", "--record", RECORDINGS[0]])?;
    lab.fails(Db)?;
    let finding = Finding(trace.next_finding()?);
    finding.has("/cause", "security-group")?.detail("groups", vec![db])?.detail("direction", "ingress")?;
    finding.mentions(&format!("FromPort=5432,ToPort=5432,UserIdGroupPairs=[{{GroupId={nodes}}}]"))?;
    lab.fails(Db)?;
    let trace = trace.stop(Signal::SIGINT)?;
    trace.expect(1, &["security-group"])?;
    ensure!(trace.summary()?["counts"][0]["count"] == 2, "the repeat was not counted: {}", trace.text);

    let check = lab.check(&["--aws", "--expect=security-group:db"])?;
    check.expect(0, &["security-group"; 2])?;
    let rows = check.of_type("result");
    ensure!(
        rows.iter().filter(|row| row["cause"] == "security-group" && row["outcome"] == "expected").count()
            == 2,
        "{}",
        check.text
    );
    opens_the_vpc(lab, &moto, &finding, &RECORDINGS[..1], "no-reply")
}

/// moto's groups and default ACL have rules only for IPv4.
fn real_aws_opens_groups_and_acls_for_ipv6(lab: &mut Lab) -> Result<()> {
    let moto = lab.moto()?;
    let (near, far) =
        (moto.subnet("192.0.2.0/25", "2001:db8::/64")?, moto.subnet("192.0.2.128/26", "2001:db8:1::/64")?);
    lab.database.set_ip(lab.at.vpc(150));
    lab.vpc(&format!("ip address add {} dev lo", lab.database.ip()))?;
    lab.launch(&moto.interface(&near, &moto.group("nodes")?, lab.at.node)?, "")?;
    moto.interface(&far, &moto.group("db")?, lab.database.ip())?;
    silence_the_database(lab)?;
    record_silence(lab)?;
    let finding = replayed(lab, &RECORDINGS[..1], "security-group")?;
    finding.mentions("--port-range From=1024,To=65535 --ipv6-cidr-block 2001:db8::a/128")?;
    opens_the_vpc(lab, &moto, &finding, &RECORDINGS[..1], "no-reply")
}

fn real_aws_names_the_group_that_keeps_a_tunnels_reply_out(lab: &mut Lab) -> Result<()> {
    let moto = lab.moto()?;
    let (near, far) = (moto.group("near")?, moto.group("far")?);
    lab.launch(&moto.interface(&moto.subnet("192.0.2.0/25", "")?, &near, lab.at.node)?, "")?;
    moto.interface(&moto.subnet("192.0.2.128/26", "")?, &far, lab.at.vpc(140))?;
    let open = "IpPermissions.1.IpProtocol=udp&IpPermissions.1.FromPort=8472&IpPermissions.1.ToPort=8472";
    call(
        "AuthorizeSecurityGroupIngress",
        &format!("GroupId={far}&{open}&IpPermissions.1.Groups.1.GroupId={near}"),
        "",
    )?;
    lab.serve_from_far_node()?;
    lab.tunnel_to_far_node()?;
    lab.vpc("$IPTABLES -A FORWARD -i up1 -p udp --dport 8472 -j DROP")?;
    lab.record_both(true, || lab.fails(Db).map(drop))?;
    let finding = replayed(lab, &RECORDINGS, "security-group")?;
    finding
        .detail("groups", vec![near])?
        .mentions("IpProtocol=udp,FromPort=8472")?
        .mentions("the tunnel that carries the reply")?;
    opens_the_vpc(lab, &moto, &finding, &RECORDINGS, "lost-between-nodes")
}

fn real_aws_names_the_launch_template(lab: &mut Lab) -> Result<()> {
    let moto = lab.moto()?;
    let options = "MetadataOptions.HttpTokens=required&MetadataOptions.HttpPutResponseHopLimit=1";
    let data = options.replace("Metadata", "LaunchTemplateData.Metadata");
    let template =
        call("CreateLaunchTemplate", &format!("LaunchTemplateName=workers&{data}"), "launchTemplateId")?;
    let interface = moto.interface(&moto.subnet("192.0.2.0/25", "")?, &moto.group("nodes")?, lab.at.node)?;
    lab.launch(
        &interface,
        &format!("LaunchTemplate.LaunchTemplateId={template}&LaunchTemplate.Version=1&{options}"),
    )?;
    lab.servers.behaviour().hop_limit = 1;
    let trace = lab.start_probe(&["trace", "--aws"])?;
    lab.fails(Imds)?;
    let finding = Finding(trace.stop(Signal::SIGINT)?.of_type("finding").pop().context("no finding")?);
    finding.has("/origin/id", "launch-template")?.mentions(&format!("version 1 of {template}"))?;
    let (worked, printed) = lab.on_workstation(&finding.script("/origin/commands")?)?;
    let latest = |field| {
        call(
            "DescribeLaunchTemplateVersions",
            &format!("LaunchTemplateId={template}&LaunchTemplateVersion.1=2"),
            field,
        )
    };
    ensure!(
        worked && latest("httpPutResponseHopLimit")? == "2" && latest("httpTokens")? == "required",
        "{printed}"
    );
    Ok(())
}

/// Answers as EC2's API reference has it. The server's interface is on the second page.
fn answer_in_pages(stream: TcpStream) -> Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let body = std::io::read_to_string(reader.by_ref().take(length.context("no length")?))?;
    let interface = |name, address| {
        format!(
            "<networkInterfaceSet><item><networkInterfaceId>eni-{name}</networkInterfaceId><subnetId>subnet-1</subnetId>\
             <privateIpAddress>{address}</privateIpAddress><groupSet><item><groupId>sg-{name}</groupId></item></groupSet>\
             <attachment><instanceId>i-0000000{name}</instanceId></attachment></item></networkInterfaceSet>"
        )
    };
    let list = match body.split(['=', '&']).nth(1).unwrap_or_default() {
        "DescribeInstances" => "<reservationSet><item><instancesSet><item><instanceId>i-0000000a</instanceId>\
            <vpcId>vpc-1</vpcId></item></instancesSet></item></reservationSet>".to_owned(),
        "DescribeSubnets" => "<subnetSet><item><subnetId>subnet-1</subnetId><cidrBlock>192.0.2.0/25</cidrBlock></item></subnetSet>".to_owned(),
        "DescribeNetworkInterfaces" if body.contains("NextToken=second") => interface('b', "192.0.2.21"),
        "DescribeNetworkInterfaces" => interface('a', "192.0.2.10") + "<nextToken>second</nextToken>",
        _ => "<securityGroupInfo><item><groupId>sg-b</groupId></item></securityGroupInfo><networkAclSet/><routeTableSet/>".to_owned(),
    };
    Ok(write!(reader.get_mut(), "HTTP/1.0 200 OK\r\n\r\n<Response>{list}</Response>")?)
}

fn real_aws_reads_every_page(lab: &mut Lab) -> Result<()> {
    let listener = within("node", || Ok(TcpListener::bind(ENDPOINT)?))?;
    std::thread::spawn(move || listener.incoming().flatten().try_for_each(answer_in_pages));
    lab.use_aws()?;
    lab.is_instance("i-0000000a")?;
    silence_the_database(lab)?;
    record_silence(lab)?;
    let finding = replayed(lab, &RECORDINGS[..1], "security-group")?;
    finding.detail("groups", vec!["sg-b"])?.detail("unread", vec!["the rules of sg-a"]).map(drop)
}

/// Its recording is the guide's, and the one that the tests with written answers replay.
fn guide_vpc(lab: &mut Lab) -> Result<()> {
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    lab.is_instance("i-0123456789abcdef0")?;
    lab.node("ip link set ens5 address 02:00:00:00:00:0a; ip -n vpc neigh flush all")?;
    silence_the_database(lab)?;
    lab.trace()?;
    lab.fails(Db)?;
    lab.finds(Db, "no-reply")?;
    lab.stop_trace().map(drop)
}
