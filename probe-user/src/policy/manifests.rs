//! Reads Kubernetes objects from files, as `kubectl apply -f` would take them.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use probe_policy::{Cluster, Metadata, Namespace, Pod, Workload};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

/// Of all files together.
const MAX_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 32;
const WORKLOADS: [&str; 8] = [
    "CronJob",
    "DaemonSet",
    "Deployment",
    "Job",
    "ReplicaSet",
    "ReplicationController",
    "Rollout",
    "StatefulSet",
];

struct Manifests<'a> {
    cluster: Cluster,
    /// The kinds of policy that were met and are not evaluated.
    unevaluated: BTreeSet<String>,
    namespace: &'a str,
    room: u64,
}

/// Objects without a namespace get `namespace`. Gives the kinds of policy that are not evaluated too.
pub fn read(paths: &[PathBuf], namespace: &str) -> Result<(Cluster, Vec<String>)> {
    let mut manifests =
        Manifests { cluster: Cluster::default(), unevaluated: BTreeSet::new(), namespace, room: MAX_BYTES };
    paths.iter().try_for_each(|path| manifests.read_path(path, 0))?;
    Ok((manifests.cluster, manifests.unevaluated.into_iter().collect()))
}

/// Each document with its first line. As for kubectl, a file that starts with a brace is a stream of JSON.
fn documents(text: &str) -> Result<Vec<(u64, Value)>> {
    if text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')) {
        let (mut stream, mut documents, mut line) =
            (serde_json::Deserializer::from_str(text).into_iter(), Vec::new(), 1);
        let mut start = 0;
        while let Some(document) = stream.next() {
            let own = &text[start..stream.byte_offset()];
            let lines = |text: &str| text.matches('\n').count() as u64;
            documents.push((line + lines(own) - lines(own.trim_start()), document?));
            (line, start) = (line + lines(own), stream.byte_offset());
        }
        return Ok(documents);
    }
    // The limit on bytes bounds these. Those on aliases stay.
    let budget = serde_saphyr::budget! {
        max_events: usize::MAX, max_nodes: usize::MAX, max_documents: usize::MAX, max_total_scalar_bytes: usize::MAX,
        max_total_comment_bytes: usize::MAX, enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! {
        budget: budget, duplicate_keys: DuplicateKeyPolicy::LastWins, strict_booleans: true, with_snippet: false,
    };
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let hint = if text.contains("{{") {
                "; a template must be rendered first, as by `helm template`"
            } else {
                ""
            };
            anyhow!("{}{hint}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
        })?;
    Ok(documents.into_iter().map(|document| (document.referenced.line(), document.value)).collect())
}

fn parse<T: DeserializeOwned>(object: Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(object)?)
}

impl Manifests<'_> {
    fn read_path(&mut self, path: &Path, depth: usize) -> Result<()> {
        if path == "-" {
            ensure!(!io::stdin().is_terminal(), "stdin is a terminal; pipe manifests into it");
            return self.read_file(io::stdin()).context("stdin");
        }
        let named = || path.display().to_string();
        if !path.is_dir() {
            let file = File::open(path).with_context(|| format!("cannot read {}", named()))?;
            return self.fits(file.metadata()?.len()).and_then(|()| self.read_file(file)).with_context(named);
        }
        ensure!(depth < MAX_DEPTH, "{} lies more than {MAX_DEPTH} folders deep", named());
        let entries = fs::read_dir(path).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        let entries: BTreeSet<PathBuf> = entries.with_context(|| format!("cannot read {}", named()))?;
        let is_wanted = |path: &&PathBuf| {
            let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            !is_hidden
                && (path.is_dir()
                    || path.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json"))
        };
        entries.iter().filter(is_wanted).try_for_each(|path| self.read_path(path, depth + 1))
    }

    fn fits(&self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.room, "the manifests have more than {} MiB together", MAX_BYTES >> 20);
        Ok(())
    }

    fn read_file(&mut self, file: impl Read) -> Result<()> {
        let mut text = String::new();
        DecodeReaderBytes::new(file)
            .take(self.room + 1)
            .read_to_string(&mut text)
            .context("it is not text in UTF-8 or UTF-16")?;
        self.fits(text.len() as u64)?;
        self.room -= text.len() as u64;
        for (line, document) in documents(text.trim_start_matches('\u{feff}'))? {
            self.take(document, None).with_context(|| format!("in the document at line {line}"))?;
        }
        Ok(())
    }

    /// The items of a `PodList` and its like have no kind of their own, and get `list`'s.
    fn take(&mut self, mut object: Value, list: Option<(&str, &str)>) -> Result<()> {
        let field = |name: &str| object[name].as_str().map(str::to_owned);
        let (version, kind) = match (field("apiVersion"), field("kind"), list) {
            (Some(version), Some(kind), _) => (version, kind),
            (_, None, Some((version, kind))) if !kind.is_empty() => (version.to_owned(), kind.to_owned()),
            _ if object.is_array() => return self.take_items(object, None),
            _ if object["spec"].get("podSelector").is_some() => {
                bail!("a policy lacks its apiVersion or its kind")
            }
            (None, Some(kind), _) if object.get("metadata").is_some() => {
                bail!("a {kind} lacks its apiVersion")
            }
            _ if object.is_string() && list.is_none() => bail!("it is text, and no Kubernetes object"),
            _ => return Ok(()),
        };
        if let Some(items) = kind.strip_suffix("List").filter(|_| object["items"].is_array()) {
            return self.take_items(object["items"].take(), Some((&version, items)));
        }
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        self.take_object(&version, &kind, object).with_context(|| format!("{kind} {name}"))
    }

    fn take_items(&mut self, items: Value, list: Option<(&str, &str)>) -> Result<()> {
        let Value::Array(items) = items else { return Ok(()) };
        let mut objects = items.into_iter().enumerate().filter(|(_, item)| item.is_object());
        objects.try_for_each(|(index, item)| self.take(item, list).with_context(|| format!("items[{index}]")))
    }

    fn id(&self, metadata: &mut Metadata) -> String {
        if metadata.namespace.is_empty() {
            self.namespace.clone_into(&mut metadata.namespace);
        }
        metadata.id()
    }

    fn take_object(&mut self, version: &str, kind: &str, object: Value) -> Result<()> {
        macro_rules! keep {
            ($objects:ident, $type:ty, $object:expr) => {{
                let mut object: $type = $object;
                let id = self.id(&mut object.metadata);
                self.cluster.$objects.insert(id, object);
            }};
        }
        match (version.rsplit_once('/').map_or("", |(group, _)| group), kind) {
            ("", "Namespace") => {
                let namespace: Namespace = parse(object)?;
                self.cluster.namespaces.insert(namespace.metadata.name.clone(), namespace);
            }
            ("", "Pod") => keep!(pods, Pod, parse(object)?),
            ("", "Service") => keep!(services, probe_policy::Service, parse(object)?),
            ("discovery.k8s.io", "EndpointSlice") => {
                keep!(slices, probe_policy::EndpointSlice, parse(object)?)
            }
            ("networking.k8s.io" | "extensions", "NetworkPolicy") => {
                ensure!(object["metadata"]["name"].is_string(), "it has no name");
                keep!(policies, probe_policy::Policy, parse(object)?)
            }
            ("", "NetworkPolicy") => bail!("its apiVersion must be networking.k8s.io/v1"),
            ("" | "apps" | "batch" | "argoproj.io", kind) if WORKLOADS.contains(&kind) => {
                let mut pod = parse::<Workload>(object)?.into_pod();
                let id = self.id(&mut pod.metadata);
                self.cluster.pods.entry(id).or_insert(pod);
            }
            (group, kind) if kind.ends_with("NetworkPolicy") => {
                _ = self.unevaluated.insert(format!("{kind}.{group}"))
            }
            (_, kind) if kind.eq_ignore_ascii_case("NetworkPolicy") => {
                bail!("its kind must be written NetworkPolicy")
            }
            _ => {}
        }
        Ok(())
    }
}
