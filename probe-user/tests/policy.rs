//! `probe policy` on manifests as people keep them.

use std::{
    fs::{self, File},
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

const SHOP: &str = "\
# Source: shop/templates/web.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: web}
    spec:
      containers: [{name: app}]
---
# A template that rendered to nothing.
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {podSelector: café}
---
apiVersion: v1
kind: Pod
metadata: {name: cart-0, namespace: shop, labels: {app: cart}}
spec:
  containers:
    - name: app
      ports: [{name: orders, containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: cart, namespace: shop}
spec:
  selector: {app: cart}
  ports: [{port: 80, targetPort: orders}]
";
const POLICY: &str = "\
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cart-clients
  namespace: shop
spec:
  podSelector:
    matchLabels: {app: cart}  # the server
  ingress:
    - from:
        - podSelector: {matchLabels: {app: web}}
      ports:
        - port: orders
";

/// The exit status, stdout and stderr. `stdin` is the last file.
fn ask(question: &str, files: &[&[u8]], stdin: &str) -> Result<(Option<i32>, String, String)> {
    let folder = tempfile::tempdir()?;
    for (index, bytes) in files.iter().enumerate() {
        fs::write(folder.path().join(format!("{index}.yaml")), bytes)?;
    }
    let mut child = Command::new(env!("CARGO_BIN_EXE_probe"))
        .args(["policy", "--from=shop/web"])
        .args(question.split(' '))
        .args(["-f", ".", "-"])
        .current_dir(&folder)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    // It reads no further after a bad file.
    _ = child.stdin.take().context("no stdin")?.write_all(stdin.as_bytes());
    let output = child.wait_with_output()?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

#[test]
fn a_service_is_judged_by_its_backends_port() -> Result<()> {
    let (status, answer, _) = ask("--to=svc/shop/cart --port=80 -ojson", &[SHOP.as_bytes()], POLICY)?;
    let answer: Value = serde_json::from_str(&answer)?;
    let both = json!({ "isolated_by": ["shop/cart-clients"], "allowed_by": ["shop/cart-clients"] });
    assert_eq!((status, &answer["port"], &answer["ingress"]), (Some(0), &json!(8080), &both));
    Ok(())
}

#[test]
fn the_rule_that_a_denial_suggests_admits_the_request() -> Result<()> {
    let (status, answer, _) = ask("--to=shop/cart-0 --port=9090 -ojson", &[SHOP.as_bytes()], POLICY)?;
    assert_eq!(status, Some(1));
    assert!(answer.contains("names the port `orders`, which is TCP port 8080 of shop/cart-0"), "{answer}");
    let answer: Value = serde_json::from_str(&answer)?;
    let (_, rule) =
        answer["fix"][0].as_str().and_then(|fix| fix.split_once("shop/cart-0: ")).context("no rule")?;
    let amended = format!("{POLICY}    - {}\n", rule.trim_start_matches("- "));
    assert_eq!(ask("--to=shop/cart-0 --port=9090", &[SHOP.as_bytes()], &amended)?.0, Some(0), "{amended}");
    assert_eq!(ask("--to=shop/cart-0 --port=9091", &[SHOP.as_bytes()], &amended)?.0, Some(1));
    Ok(())
}

#[test]
fn however_a_file_was_saved_the_answer_is_the_same() -> Result<()> {
    let (question, whole) = ("--to=shop/cart-0 --port=9090", format!("{SHOP}---\n{POLICY}"));
    let clean = ask(question, &[whole.as_bytes()], "")?;
    assert!(clean.0 == Some(1) && clean.1.starts_with("DENIED"), "{clean:?}");
    let as_item = POLICY.replace('\n', "\n  ");
    for saved in [
        whole.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{whole}").into_bytes(),
        format!("\u{feff}{whole}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("---\n{}", whole.replace('\n', "  \n").trim_end()).into_bytes(),
        format!("{SHOP}---\napiVersion: v1\nkind: List\nitems:\n- {as_item}").into_bytes(),
    ] {
        assert_eq!(ask(question, &[&saved], "")?, clean);
    }
    Ok(())
}

#[test]
fn a_bad_file_gets_its_name_its_place_and_the_cause() -> Result<()> {
    for (old, new, words) in [
        ("port: orders", "port: [", "line 13"),
        ("port: orders", "port: 70000", "spec.ingress[0].ports[0]"),
        ("  ingress:", "  ingres:", "ingres"),
        ("name: cart-clients", "name: {{ .Release.Name }}", "helm template"),
        ("networking.k8s.io/v1", "v1", "its apiVersion must be"),
        ("kind: NetworkPolicy", "", "lacks its apiVersion or its kind"),
        ("podSelector: {matchLabels: {app: web}}", "ipBlock: {cidr: 192.0.2.0/33}", "192.0.2.0/33"),
    ] {
        let broken = POLICY.replace(old, new);
        let (status, _, error) =
            ask("--to=shop/cart-0 --port=80", &[SHOP.as_bytes(), broken.as_bytes()], "")?;
        assert!(status == Some(2) && error.contains("1.yaml") && error.contains(words), "{new}: {error}");
    }
    Ok(())
}

#[test]
fn manifests_past_the_limit_are_refused_unread() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    File::set_len(file.as_file(), 257 << 20)?;
    let (status, _, error) =
        ask(&format!("--to=shop/cart-0 --port=80 -f {}", file.path().display()), &[], "")?;
    assert!(status == Some(2) && error.contains("more than 256 MiB"), "{error}");
    Ok(())
}
