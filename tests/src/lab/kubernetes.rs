//! Real parts: etcd and kube-apiserver in the VPC, and kube-proxy and the CNI project's plugins on the node.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpStream},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    Client, Lab,
    processes::{Background, eventually},
    within,
};

pub const NODE_NAME: &str = "node-1";
pub const ADMIN: &str = "/run/kube/admin";
/// Holds the token of the chart's service account.
pub const CHARTS_KUBECONFIG: &str = "/run/kube/probe";
pub const AUTHORITY: &str = "/run/kube/apiserver.crt";
/// The API server takes certificates that this has signed, if it is there at the start.
pub const CLIENT_AUTHORITY: &str = "/run/clients.crt";
pub const ADMIN_TOKEN: &str = "lab-admin";

impl Lab {
    pub fn real_api_server(&self) -> SocketAddr {
        self.at.spare_server()
    }

    /// Runs a script with an administrator's credentials.
    pub fn kube(&self, script: &str) -> Result<String> {
        self.vpc(&format!("export KUBECONFIG={ADMIN} HOME=/run/kube\n{script}"))
    }

    /// `verb` is `create` or `replace`.
    pub fn submit(&self, verb: &str, objects: &[Value]) -> Result<()> {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
        fs::write("/run/kube/objects.json", list.to_string())?;
        self.kube(&format!("kubectl {verb} --validate=false -f /run/kube/objects.json")).map(drop)
    }

    fn write_kubeconfig(&self, path: &str, token: &str) -> Result<()> {
        let cluster = json!({ "server": format!("https://{}", self.real_api_server()), "certificate-authority": AUTHORITY });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": "lab", "user": { "token": token } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        });
        Ok(fs::write(path, config.to_string())?)
    }

    /// The Services `kubernetes` and `kube-dns` have the lab's ClusterIPs, and an endpoint each.
    pub fn control_plane(&self) -> Result<[Background; 2]> {
        fs::create_dir_all("/run/kube")?;
        fs::write("/run/kube/tokens", format!("{ADMIN_TOKEN},admin,admin,system:masters\n"))?;
        self.write_kubeconfig(ADMIN, ADMIN_TOKEN)?;
        self.vpc("openssl ecparam -name prime256v1 -genkey -noout -out /run/kube/signer")?;
        let etcd = self.background("vpc", "etcd", "etcd --data-dir /run/kube/etcd")?;
        let flags = "--etcd-servers http://127.0.0.1:2379 --cert-dir /run/kube --bind-address $SPARE \
            --advertise-address $SPARE --service-cluster-ip-range $SERVICE_RANGE/25 --endpoint-reconciler-type none \
            --token-auth-file /run/kube/tokens --authorization-mode RBAC --allow-privileged --watch-cache=false \
            --service-account-issuer https://lab --service-account-key-file /run/kube/signer \
            --service-account-signing-key-file /run/kube/signer --kubelet-preferred-address-types InternalIP";
        let clients = if fs::exists(CLIENT_AUTHORITY)? {
            format!("--client-ca-file {CLIENT_AUTHORITY}")
        } else {
            String::new()
        };
        let server =
            self.background("vpc", "kube-apiserver", &format!("kube-apiserver {flags} {clients}"))?;
        let address = self.real_api_server();
        eventually(|| within("vpc", || Ok(TcpStream::connect(address)?)))?;
        eventually(|| self.kube("kubectl get --raw /readyz"))?;
        let ports = json!([{ "name": "dns", "port": 53, "protocol": "UDP" }]);
        self.submit(
            "create",
            &[
                json!({
                    "apiVersion": "v1",
                    "kind": "Service",
                    "metadata": { "namespace": "kube-system", "name": "kube-dns" },
                    "spec": { "clusterIP": self.at.dns, "ports": ports },
                }),
                endpoints("kube-system", "kube-dns", &ports, &[self.at.resolver().ip()]),
                api_endpoints(&[self.real_api_server().ip()]),
            ],
        )?;
        Ok([server, etcd])
    }

    /// The flags keep it from the conntrack settings, which belong to the whole machine.
    pub fn kube_proxy(&self, mode: &str) -> Result<Background> {
        let line = format!(
            "kube-proxy --kubeconfig {ADMIN} --hostname-override {NODE_NAME} --proxy-mode {mode} \
             --cluster-cidr $POD_RANGE/24 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
             --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0"
        );
        self.background("node", "kube-proxy", &line)
    }

    pub fn cni_config(&self, plugin: &str) -> Value {
        let subnet = format!("{}/24", self.at.pod(0));
        json!({
            "cniVersion": "1.0.0",
            "name": "lab",
            "type": plugin,
            "isGateway": true,
            "ipMasq": true,
            "ipam": { "type": "host-local", "subnet": subnet, "routes": [{ "dst": "0.0.0.0/0" }], "dataDir": "/run/cni" },
        })
    }

    pub fn cni_pod(&self, name: &str, plugin: &str) -> Result<Client> {
        self.cni_pod_with(name, &[self.cni_config(plugin)])
    }

    /// Calls each plugin with the result of the one before, as a runtime does.
    pub fn cni_pod_with(&self, name: &str, configs: &[Value]) -> Result<Client> {
        self.namespace(name)?;
        let mut result = Value::Null;
        for config in configs {
            result = self.cni_add(name, "eth0", config, result)?;
        }
        let address = result["ips"][0]["address"].as_str().and_then(|address| address.split('/').next());
        let ip = address.context("the plugin gave no address")?.parse()?;
        let names =
            result["interfaces"].as_array().into_iter().flatten().filter_map(|own| own["name"].as_str());
        let link = names.into_iter().find(|name| name.starts_with("veth")).unwrap_or_default().to_owned();
        self.await_carrier(name, "eth0")?;
        Ok(Client { namespace: name.to_owned(), ip, link, outer_ip: ip })
    }

    pub fn cni_add(&self, pod: &str, interface: &str, config: &Value, previous: Value) -> Result<Value> {
        let mut config = config.clone();
        (config["cniVersion"], config["name"], config["prevResult"]) =
            ("1.0.0".into(), "lab".into(), previous);
        Ok(serde_json::from_str(&self.node(&format!(
        "export CNI_COMMAND=ADD CNI_CONTAINERID={pod} CNI_NETNS=/run/netns/{pod} CNI_IFNAME={interface}
        result=$(echo '{config}' | CNI_PATH=$TOOLS/cni $TOOLS/cni/{}) || {{ echo $result >&2; exit 1; }}; echo $result",
        config["type"].as_str().unwrap_or_default()
    ))?)?)
    }

    /// Applies the plain manifest, and gives probe what the kubelet would give its pod.
    pub fn adopt_the_charts_account(&mut self) -> Result<()> {
        const FOLDER: &str = "/run/secrets/kubernetes.io/serviceaccount";
        let token = self.kube(&format!(
            "kubectl apply -f $TOOLS/deploy/probe.yaml >&2; mkdir -p {FOLDER}; cd {FOLDER}
            cp {AUTHORITY} ca.crt; printf kube-system >namespace
            kubectl -n kube-system create token probe | tee token"
        ))?;
        self.write_kubeconfig(CHARTS_KUBECONFIG, &token)?;
        self.probe_environment = vec![
            ("KUBERNETES_SERVICE_HOST", self.at.api.to_string()),
            ("KUBERNETES_SERVICE_PORT", "443".into()),
        ];
        self.api_endpoint(self.real_api_server())?;
        eventually(|| self.kube(&format!("KUBECONFIG={CHARTS_KUBECONFIG} kubectl get nodes")).map(drop))
    }
}

pub fn endpoints(namespace: &str, service: &str, ports: &Value, addresses: &[IpAddr]) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "namespace": namespace, "name": service, "labels": { "kubernetes.io/service-name": service } },
        "addressType": "IPv4",
        "ports": ports,
        "endpoints": addresses.iter().map(|ip| json!({ "addresses": [ip] })).collect::<Vec<_>>(),
    })
}

pub fn api_endpoints(addresses: &[IpAddr]) -> Value {
    endpoints("default", "kubernetes", &json!([{ "name": "https", "port": 6443 }]), addresses)
}

/// A Node that its cloud has initialised.
pub fn node(name: &str, address: IpAddr) -> Value {
    let labels =
        json!({ "node.kubernetes.io/instance-type": "m7i.large", "topology.kubernetes.io/zone": "lab-1a" });
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": name, "labels": labels },
        "spec": { "providerID": format!("aws:///lab-1a/i-{name}") },
        "status": { "addresses": [{ "type": "InternalIP", "address": address }] },
    })
}
