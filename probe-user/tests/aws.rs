//! `replay --aws` of the lab's recordings, with a stand-in for `aws` whose answers are written from EC2's API reference.

use std::{fs, io::Read, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

const SILENCE: &str = "guide_vpc";
const HOP_LIMIT: &str = "the_hop_limits_remedy_fits_the_instance";
const INSTANCE: &str = "/Reservations/0/Instances/0";

struct Case {
    folder: TempDir,
    answers: Value,
    environment: Vec<(&'static str, &'static str)>,
    recordings: Vec<String>,
}

struct Said {
    status: Option<i32>,
    findings: Vec<Value>,
    notes: Vec<String>,
    summary: Value,
    calls: Vec<String>,
}

impl Case {
    fn new() -> Self {
        let answers = serde_json::from_str(include_str!("ec2/answers.json")).unwrap();
        Self { folder: TempDir::new().unwrap(), answers, environment: Vec::new(), recordings: Vec::new() }
    }

    /// A recording, as if it were from the answers' instance. `edit` gets its header.
    fn of(name: &str, edit: impl Fn(&mut Value)) -> Self {
        let mut case = Self::new();
        case.add(name, edit);
        case
    }

    fn add(&mut self, name: &str, edit: impl Fn(&mut Value)) {
        let (file, mut text) =
            (fs::File::open(format!("tests/recordings/{name}.jsonl.gz")).unwrap(), String::new());
        flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();
        let (header, rest) = text.split_once('\n').unwrap();
        let mut header: Value = serde_json::from_str(header).unwrap();
        header["settings"]["instance"] = json!({ "id": "i-0123456789abcdef0", "region": "eu-west-1" });
        edit(&mut header);
        let path = self.folder.path().join(self.recordings.len().to_string());
        fs::write(&path, format!("{header}\n{rest}")).unwrap();
        self.recordings.push(path.display().to_string());
    }

    fn set(&mut self, pointer: &str, field: &str, value: Value) -> &mut Self {
        self.answers.pointer_mut(pointer).unwrap()[field] = value;
        self
    }

    fn tag(&mut self, key: &str, value: &str) -> &mut Self {
        let tags = self.answers.pointer_mut(&format!("{INSTANCE}/Tags")).unwrap().as_array_mut().unwrap();
        tags.push(json!({ "Key": key, "Value": value }));
        self
    }

    fn run(&self, flags: &[&str]) -> Said {
        let (answers, calls) = (self.folder.path().join("answers"), self.folder.path().join("calls"));
        fs::write(&answers, self.answers.to_string()).and_then(|()| fs::write(&calls, "")).unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_probe"))
            .env_clear()
            .envs([("PATH", Path::new("tests/ec2")), ("ANSWERS", &answers), ("CALLS", &calls)])
            .envs(self.environment.clone())
            .args(["replay", "--output=json"])
            .args(&self.recordings)
            .args(flags)
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let lines: Vec<Value> = String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let of_type = |kind: &'static str| lines.iter().filter(move |line| line["type"] == kind);
        Said {
            status: output.status.code(),
            findings: of_type("finding").cloned().collect(),
            notes: of_type("note").map(|note| note["text"].as_str().unwrap().to_owned()).collect(),
            summary: of_type("summary").next().unwrap().clone(),
            calls: fs::read_to_string(calls).unwrap().lines().map(str::to_owned).collect(),
        }
    }

    fn finding(&self) -> Value {
        let mut said = self.run(&["--aws"]);
        assert_eq!((said.status, said.findings.len()), (Some(1), 1), "{:?}", said.findings);
        said.findings.remove(0)
    }
}

#[track_caller]
fn mentions(value: &Value, words: &str) {
    assert!(value.to_string().contains(words), "wanted `{words}` in {value:#}");
}

#[test]
fn nothing_but_the_flag_runs_aws() {
    let mut case = Case::of(SILENCE, |_| {});
    case.environment = vec![("PROBE_AWS", "true")];
    assert_eq!(case.run(&[]).calls, [""; 0]);
    let said = case.run(&["--aws"]);
    assert_eq!(said.findings[0]["cause"], "security-group");
    assert!(said.notes.iter().any(|note| note.contains("as it is today")));
    assert!(
        said.calls
            .iter()
            .all(|call| call.starts_with("ec2 describe-")
                && call.ends_with("--region eu-west-1 --output json"))
    );
}

#[test]
fn what_keeps_aws_from_answering_is_one_line_and_changes_no_word_of_the_finding() {
    let expired = "An error occurred (RequestExpired) when calling the DescribeInstances operation: Request has expired.";
    let refusing = |refusal| vec![("REFUSED", "describe-instances"), ("REFUSAL", refusal)];
    for (environment, reason) in [
        (vec![("PATH", "/nowhere")], "there is no `aws` command on PATH"),
        (refusing(expired), "RequestExpired: Request has expired."),
        (refusing("Error when retrieving token from sso: \x1b[2Jexpired"), r"from sso: \u{1b}[2Jexpired"),
        (vec![("ANSWERS", "tests/aws.rs")], "its output does not parse"),
    ] {
        let case = Case { environment, ..Case::of(SILENCE, |_| {}) };
        let (alone, mut said) = (case.run(&[]), case.run(&["--aws"]));
        assert!(matches!(&said.notes[..], [note] if note.contains(reason)), "{:?}", said.notes);
        let unread = said.findings[0]["details"].as_object_mut().unwrap().remove("unread");
        assert_eq!(unread, Some(json!(["the instance i-0123456789abcdef0"])));
        assert_eq!((said.status, said.findings), (alone.status, alone.findings));
    }
}

#[test]
fn a_refusal_is_not_taken_for_an_allowance() {
    let mut case = Case::of(SILENCE, |_| {});
    case.environment = vec![("REFUSED", "describe-security-groups"), ("REFUSAL", "no")];
    let finding = case.finding();
    assert_eq!(finding["details"]["unread"], json!(["the security groups of vpc-0a1b2c3d"]));
    mentions(&finding["fix"], "could not read the security groups");
}

#[test]
fn a_node_that_is_no_instance_asks_nothing_and_says_so() {
    let said = Case::of(SILENCE, |header| header["settings"]["instance"] = json!({})).run(&["--aws"]);
    assert!(said.calls.is_empty() && said.notes[0].contains("names an EC2 instance"), "{:?}", said.notes);
}

#[test]
fn two_blocks_get_a_step_each_and_one_without_a_step_leaves_none() {
    let mut case = Case::of(SILENCE, |_| {});
    let finding = case.set("/SecurityGroups/0", "IpPermissionsEgress", json!([])).finding();
    assert_eq!(finding["details"]["direction"], "egress");
    mentions(&finding["evidence"], "a further block: eni-0db0db02");
    assert_eq!(finding["steps"].as_array().unwrap().len(), 2);
    let finding = case.set("/NetworkInterfaces/0", "PrivateIpAddress", json!("192.0.2.11")).finding();
    assert_eq!((&finding["cause"], &finding["steps"]), (&json!("source-dest-check"), &json!([])));
}

#[test]
fn expect_covers_what_only_the_vpc_shows() {
    let expect =
        |header: &mut Value| header["settings"]["expectations"] = json!([{ "cause": "security-group" }]);
    let mut case = Case::of(SILENCE, expect);
    for count in [1, 2] {
        let said = case.run(&["--aws"]);
        assert_eq!((said.status, &said.summary["targets"]["db"]), (Some(0), &json!({ "expected": count })));
        case.add(SILENCE, |header| {
            expect(header);
            header["ready"]["node"]["name"] = json!("node-b");
        });
    }
}

#[test]
fn a_fleet_shares_its_calls() {
    let (mut case, mut instances) = (Case::new(), Vec::new());
    for node in 0..201 {
        let id = format!("i-{node:017x}");
        case.add(SILENCE, |header| header["settings"]["instance"]["id"] = json!(id));
        instances.push(json!({ "InstanceId": id, "VpcId": "vpc-0a1b2c3d" }));
    }
    let said = case.set("/Reservations/0", "Instances", instances.into()).run(&["--aws"]);
    assert_eq!(said.findings.iter().filter(|finding| finding["cause"] == "security-group").count(), 201);
    assert_eq!(said.calls.len(), 2 + 5, "{:?}", said.calls);
}

#[test]
fn a_plain_template_gets_a_new_version_that_still_requires_tokens() {
    let finding = Case::of(HOP_LIMIT, |_| {}).finding();
    assert_eq!(finding["origin"]["id"], "launch-template");
    mentions(&finding["origin"]["evidence"], "version 7 of lt-0c4d5e6f (workers)");
    mentions(
        &finding["origin"]["commands"],
        r#"{\"HttpPutResponseHopLimit\":2,\"HttpTokens\":\"required\"}"#,
    );
    assert!(!finding.to_string().contains("c2VjcmV0"), "the user data is in {finding:#}");
}

#[test]
fn a_template_that_somebody_else_writes_is_not_edited() {
    for (tag, owner) in [
        ("eks:nodegroup-name", "managed node group blue"),
        ("karpenter.k8s.aws/ec2nodeclass", "EC2NodeClass blue"),
        ("kops.k8s.io/instancegroup", "kops"),
    ] {
        let finding = Case::of(HOP_LIMIT, |_| {}).tag(tag, "blue").finding();
        mentions(&finding["origin"]["fix"], owner);
        assert_eq!(finding["origin"]["steps"], json!([]));
    }
}

#[test]
fn karpenter_is_named_although_its_template_is_gone() {
    let mut case = Case::of(HOP_LIMIT, |_| {});
    case.environment = vec![("REFUSED", "describe-launch-template-versions"), ("REFUSAL", "not found")];
    let finding = case.tag("karpenter.k8s.aws/ec2nodeclass", "blue").finding();
    assert_eq!(finding["origin"], Value::Null);
    mentions(&finding["fix"], "EC2NodeClass blue");
}

#[test]
fn a_template_with_a_higher_limit_is_not_blamed() {
    let options = "/LaunchTemplateVersions/0/LaunchTemplateData/MetadataOptions";
    let finding = Case::of(HOP_LIMIT, |_| {}).set(options, "HttpPutResponseHopLimit", json!(2)).finding();
    assert_eq!(finding["origin"], Value::Null);
    mentions(&finding["evidence"], "it was lowered to 1");
}

#[test]
fn no_step_is_given_under_auto_mode_or_for_a_limit_that_has_been_raised() {
    let auto_mode = ("Operator", json!({ "Managed": true, "Principal": "eks.amazonaws.com" }));
    for (field, value) in [auto_mode, ("MetadataOptions", json!({ "HttpPutResponseHopLimit": 3 }))] {
        assert_eq!(Case::of(HOP_LIMIT, |_| {}).set(INSTANCE, field, value).finding()["steps"], json!([]));
    }
}
