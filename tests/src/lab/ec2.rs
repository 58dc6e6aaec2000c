//! EC2's API as moto plays it on the node's loopback, and the real `aws` with credentials that open nothing.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result, ensure};

use super::{
    Lab, command_in,
    probe::{Probe, Transcript, binary},
    processes::{Background, eventually, tools},
    within,
};

pub const ENDPOINT: &str = "127.0.0.1:5000";
const REGION: &str = "eu-west-1";

pub struct Moto {
    _server: Background,
    pub vpc: String,
}

/// The first `field` of the answer. `parameters` is a query string, since `aws` would take a second for each call.
pub fn call(action: &str, parameters: &str, field: &str) -> Result<String> {
    let body = format!("Action={action}&Version=2016-11-15&{parameters}");
    let mut stream = within("node", || Ok(TcpStream::connect(ENDPOINT)?))?;
    write!(
        stream,
        "POST / HTTP/1.0\r\nHost: {ENDPOINT}\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\
         Authorization: AWS4-HMAC-SHA256 Credential=testing/20250101/{REGION}/ec2/aws4_request\r\n\r\n{body}",
        body.len()
    )?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    ensure!(answer.split(' ').nth(1) == Some("200"), "{action}: {answer}");
    if field.is_empty() {
        return Ok(answer);
    }
    let (_, rest) =
        answer.split_once(&format!("<{field}>")).with_context(|| format!("no {field} in {answer}"))?;
    Ok(rest.split('<').next().unwrap_or_default().to_owned())
}

impl Lab {
    /// From here on probe and the steps run the real `aws`, which knows only [`ENDPOINT`].
    pub fn use_aws(&mut self) -> Result<()> {
        let path = format!("{}/bin:{}", tools()?.display(), std::env::var("PATH")?);
        let settings = [
            ("PATH", path.as_str()),
            ("AWS_ENDPOINT_URL", &format!("http://{ENDPOINT}")),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ACCESS_KEY_ID", "testing"),
            ("AWS_SECRET_ACCESS_KEY", "testing"),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            // Neither is the one that probe needs.
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_DEFAULT_OUTPUT", "text"),
        ];
        self.probe_environment.extend(settings.map(|(name, value)| (name, value.to_owned())));
        Ok(())
    }

    pub fn is_instance(&self, id: &str) -> Result<()> {
        self.host_file("var/lib/kubelet/kubelet.conf", &format!("providerID: aws:///{REGION}a/{id}\n"))
    }

    /// With a VPC that has no subnet yet.
    pub fn moto(&mut self) -> Result<Moto> {
        self.use_aws()?;
        let server = self.background(
            "node",
            "moto",
            "env MOTO_EC2_LOAD_DEFAULT_AMIS=false $TOOLS/bin/moto_server -H 127.0.0.1 -p 5000",
        )?;
        Ok(Moto {
            _server: server,
            vpc: eventually(|| call("CreateVpc", "CidrBlock=192.0.2.0/24", "vpcId"))?,
        })
    }

    /// Makes the node an instance with this interface. `parameters` are more of RunInstances.
    pub fn launch(&self, interface: &str, parameters: &str) -> Result<()> {
        let mac =
            call("DescribeNetworkInterfaces", &format!("NetworkInterfaceId.1={interface}"), "macAddress")?;
        self.node(&format!("ip link set ens5 address {mac}; ip -n vpc neigh flush all"))?;
        let launch = format!(
            "ImageId=ami-12345678&InstanceType=m5.large&MinCount=1&MaxCount=1&NetworkInterface.1.DeviceIndex=0&\
             NetworkInterface.1.NetworkInterfaceId={interface}&{parameters}"
        );
        self.is_instance(&call("RunInstances", &launch, "instanceId")?)
    }

    pub fn replay_with_aws(&self, recordings: &[&str]) -> Result<Transcript> {
        let mut command = command_in("node", binary()?);
        command.env_clear().envs(self.probe_environment.clone());
        Probe::start(command.args(["replay", "--aws", "--output=json"]).args(recordings))?.wait()
    }

    /// Runs lines as a workstation would. Gives whether all worked, and what they printed.
    pub fn on_workstation(&self, script: &str) -> Result<(bool, String)> {
        let output = command_in("node", "sh")
            .env_clear()
            .envs(self.probe_environment.clone())
            .args(["-ec", script])
            .output()?;
        Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    }
}

impl Moto {
    /// `ipv6` may be empty.
    pub fn subnet(&self, ipv4: &str, ipv6: &str) -> Result<String> {
        let ipv6 = if ipv6.is_empty() { String::new() } else { format!("&Ipv6CidrBlock={ipv6}") };
        call(
            "CreateSubnet",
            &format!("VpcId={}&CidrBlock={ipv4}&AvailabilityZone={REGION}a{ipv6}", self.vpc),
            "subnetId",
        )
    }

    /// It lets all of IPv4 out, and nothing in.
    pub fn group(&self, name: &str) -> Result<String> {
        call(
            "CreateSecurityGroup",
            &format!("VpcId={}&GroupName={name}&GroupDescription=lab", self.vpc),
            "groupId",
        )
    }

    pub fn interface(&self, subnet: &str, group: &str, address: std::net::IpAddr) -> Result<String> {
        let field = if address.is_ipv4() { "PrivateIpAddress" } else { "Ipv6Addresses.1.Ipv6Address" };
        call(
            "CreateNetworkInterface",
            &format!("SubnetId={subnet}&SecurityGroupId.1={group}&{field}={address}"),
            "networkInterfaceId",
        )
    }

    /// The rules of every group and ACL.
    pub fn rules(&self) -> Result<String> {
        let answers = [call("DescribeSecurityGroupRules", "", "")?, call("DescribeNetworkAcls", "", "")?];
        let items =
            |answer: &String| Some(answer.get(answer.find("<item>")?..answer.rfind("</item>")?)?.to_owned());
        answers.iter().map(items).collect::<Option<_>>().context("there are no rules")
    }
}
