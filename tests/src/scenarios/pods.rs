//! Naming pods, and finding the targets, with no API server.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Imds},
    Wiring,
    cgroups::Cgroups,
    processes::resident,
    rules::{Backend, family},
};

pub const ALL: &[Scenario] = &[
    scenario!(pods_on_the_host_network_are_told_apart_by_cgroup, &[Wiring::Host]).once(),
    scenario!(a_nested_container_goes_by_its_pods_name, &[Wiring::Nested]).once(),
    scenario!(the_pod_flag_hides_other_pods, ROUTED).once(),
    scenario!(an_address_that_is_used_again_names_the_new_pod, ROUTED).once(),
    scenario!(targets_are_found_in_kube_proxys_rules, ROUTED),
    scenario!(targets_are_found_when_kube_proxy_wrote_no_rules, ROUTED).once(),
];

/// Each client has exited by the time that its finding is made.
pub fn names_by_cgroup(lab: &mut Lab, controller: Option<&str>) -> Result<()> {
    let (cgroups, container) = (Cgroups::new(controller)?, "9f".repeat(32));
    let layouts = [
        ("containerd-cgroupfs", format!("kubepods/burstable/podUID/{container}")),
        ("crio-cgroupfs", format!("kubepods/podUID/crio-{container}")),
        (
            "containerd-systemd",
            format!(
                "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_D.slice/cri-containerd-{container}.scope"
            ),
        ),
        ("crio-systemd", format!("kubepods.slice/kubepods-podU_D.slice/crio-{container}.scope/container")),
    ];
    lab.servers.behaviour().refusal = Some("429 Too Many Requests");
    lab.passive_only = true;
    for (name, layout) in layouts {
        let uid = lab.kubelet_knows(&format!("shop_{name}"), lab.at.node)?;
        lab.habit(&[
            &cgroups.make(&layout.replace("UID", &uid).replace("U_D", &uid.replace('-', "_")))?,
            "--name=checkout",
        ]);
        lab.explains(Imds, "imds-refused")?
            .has("/client/pod", format!("shop/{name}"))?
            .has("/client/process", "checkout")?;
    }
    lab.habit(&["--name=kubelet"]);
    lab.explains(Imds, "imds-refused")?
        .has("/client/pod", Value::Null)?
        .has("/client/process", "kubelet")
        .map(drop)
}

fn pods_on_the_host_network_are_told_apart_by_cgroup(lab: &mut Lab) -> Result<()> {
    names_by_cgroup(lab, None)
}

fn a_nested_container_goes_by_its_pods_name(lab: &mut Lab) -> Result<()> {
    let cgroups = Cgroups::new(None)?;
    let uid = lab.kubelet_knows("ci_builder", lab.at.pod(200))?;
    let procs = cgroups.make(&format!("kubepods/pod{uid}/pause"))?.replace("--cgroup=", "");
    let pause = resident("pod", &[])?;
    std::fs::write(procs, pause.0.id().to_string())?;
    lab.servers.behaviour().hop_limit = 2;
    let named = lab
        .explains(Imds, "imds-hop-limit")
        .and_then(|finding| finding.has("/client/pod", "ci/builder").map(drop));
    drop(pause);
    named
}

fn the_pod_flag_hides_other_pods(lab: &mut Lab) -> Result<()> {
    let other = lab.routed_pod("other", lab.at.pod(8))?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    lab.kubelet_knows("bank_web-0", other.ip)?;
    lab.servers.behaviour().hop_limit = 1;
    lab.probe_flags.push("--pod=shop/web-*".into());
    lab.check(&[])?.expect(1, &["imds-hop-limit"])?;
    lab.passive_only = true;
    lab.trace()?;
    lab.request(&other, Imds)?;
    lab.explains(Imds, "imds-hop-limit")?.has("/client/pod", "shop/web-0")?;
    lab.stop_trace()?.expect(1, &["imds-hop-limit"])
}

fn an_address_that_is_used_again_names_the_new_pod(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().refusal = Some("403 Forbidden");
    lab.passive_only = true;
    for generation in 0..6 {
        lab.node(&format!(
            "ip link del $LINK; ip netns del pod; rm -rf {}/var/lib/kubelet",
            crate::lab::HOST_ROOT
        ))?;
        lab.client = lab.pod("pod", lab.client.ip)?;
        lab.kubelet_knows(&format!("jobs_run-{generation}"), lab.client.ip)?;
        lab.explains(Imds, "imds-refused")?.has("/client/pod", format!("jobs/run-{generation}"))?;
    }
    Ok(())
}

fn discovered(lab: &mut Lab, sources: [&str; 2]) -> Result<()> {
    lab.probe_flags.truncate(1);
    let targets = lab.check(&[])?.of_type("ready").remove(0)["targets"].take();
    for (index, (target, source)) in [Api, crate::lab::Target::Dns].into_iter().zip(sources).enumerate() {
        let found = &targets[index + 1];
        ensure!(
            found["address"] == lab.address(target).to_string() && found["source"] == source,
            "wanted {target:?} {source}: {targets:#}"
        );
    }
    Ok(())
}

fn targets_are_found_in_kube_proxys_rules(lab: &mut Lab) -> Result<()> {
    let (family, kind) = (family(lab.at.api), if lab.variant.ipv6 { "ipv6_addr" } else { "ipv4_addr" });
    let tool = format!(
        "{family}tables-{} -t nat",
        if lab.variant.backend == Backend::IptablesNft { "nft" } else { "legacy" }
    );
    lab.node(&if lab.variant.backend == Backend::Nftables {
        format!(
            "nft 'add table {family} kube-proxy {{
                chain nat-output {{ type nat hook output priority -100; }}
                chain service-2QRHZV4L-default/kubernetes/tcp/https {{ }}
                chain service-FY5PMXPG-kube-system/kube-dns/udp/dns {{ }}
                map service-ips {{ type {kind} . inet_proto . inet_service : verdict; }}
            }}'
            nft add element {family} kube-proxy service-ips {{ $API . tcp . 443 : goto service-2QRHZV4L-default/kubernetes/tcp/https, \
                $DNS . udp . 53 : goto service-FY5PMXPG-kube-system/kube-dns/udp/dns }}"
        )
    } else {
        format!(
            "{tool} -N KUBE-SERVICES; {tool} -N KUBE-SVC-NPX46M4PTMTKRN6Y
            {tool} -A KUBE-SERVICES -d $DNS -p tcp --dport 9153 -m comment --comment 'kube-system/kube-dns:metrics cluster IP'
            {tool} -A KUBE-SERVICES -d $DNS -p udp --dport 53 -m comment --comment 'kube-system/kube-dns:dns cluster IP'
            {tool} -A KUBE-SERVICES -d $API -p tcp --dport 443 -j KUBE-SVC-NPX46M4PTMTKRN6Y"
        )
    })?;
    discovered(lab, ["from kube-proxy's rules"; 2])
}

fn targets_are_found_when_kube_proxy_wrote_no_rules(lab: &mut Lab) -> Result<()> {
    lab.services(None, None)?;
    lab.probe_flags.truncate(1);
    let blind = lab.check(&[])?;
    ensure!(
        blind.status == Some(0) && blind.log.contains("--api") && blind.log.contains("--dns"),
        "it should name the flags and carry on: {blind:#?}"
    );
    let _app = resident("pod", &[("KUBERNETES_SERVICE_HOST", &lab.at.api.to_string())])?;
    lab.host_file(
        "var/lib/kubelet/config.yaml",
        &format!("kind: KubeletConfiguration\nclusterDNS:\n- {}\n", lab.at.dns),
    )?;
    discovered(lab, ["from the pods' environments", "from the kubelet's config"])?;
    lab.explains(Api, "service-not-translated")?;
    Ok(())
}
