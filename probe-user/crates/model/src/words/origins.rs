//! An origin is who set the node up that way. It is claimed only on evidence from that node.

super::catalog::catalog! { Origin:
    UdevMacPolicy "udev-mac-policy" {
        "udev replaces the MAC of each new virtual device, after the CNI has noted the first one.",
        "Explains veth-mac-stale and tunnel-mac-stale. With MACAddressPolicy=persistent, systemd-udevd \
         gives every new veth and VXLAN device a MAC derived from its name. That hits Debian 11 and later, \
         Ubuntu 22.04 and later, Amazon Linux 2023 and Flatcar. Ubuntu 20.04 has the same setting and is \
         usually unaffected, so probe names it only once a MAC is stale.",
        "Add a .link file with Driver=veth and MACAddressPolicy=none that sorts before the one in force, \
         then recreate the pods. Do not edit the vendor's file: an update restores it. The AWS VPC CNI \
         sets the MAC itself from 1.20.1."
    }
    CloudIfupdown "cloud-ifupdown" {
        "The cloud image's hotplug rule takes the pod's veth for a NIC.",
        "Explains veth-down. Debian's 75-cloud-ifupdown.rules matches en*, and so eni* too. DHCP then runs \
         on the veth, and takes it down when it times out.",
        "Make the rule skip eni*, then recreate the pods."
    }
    NetworkdForeignRules "networkd-foreign-rules" {
        "systemd-networkd removes the CNI's routing rules.",
        "Explains misrouted. Whenever it restarts or reconfigures a link, it deletes the policy rules that \
         it did not make, unless told otherwise (possible from systemd 249).",
        "Set ManageForeignRoutingPolicyRules=no and ManageForeignRoutes=no in a drop-in, which counts \
        from networkd's next start. Then recreate the pods: the VPC CNI restores no pod's rule."
    }
    NmCloudSetup "nm-cloud-setup" {
        "nm-cloud-setup's routing rules shadow the CNI's.",
        "Explains misrouted. On the RHEL family it adds rules and tables numbered 30200 to 30401, which \
         come before the main table and its routes to the pods.",
        "Disable its service and its timer, then reboot the node."
    }
    Ec2NetUtils "ec2-net-utils" {
        "amazon-ec2-net-utils gives the pods' addresses to the host.",
        "Explains misrouted. On Amazon Linux 2023 it configures every secondary address of an ENI on the \
         host, also those that the CNI gives to pods.",
        "Build the node's image without the package, and with a plain .network file for the primary \
        interface. Do not remove it from a running node: it holds that interface's only configuration."
    }
    SysctlOverride "sysctl-override" {
        "A sysctl file on the node sets it that way.",
        "Explains any finding that rests on a sysctl of the node. Files apply in \
         the order of their names, and again whenever an interface appears, so a hardening file can undo \
         what the CNI set. probe quotes the line that wins, if its value is the one in force.",
        "Override that line in a file that sorts later, or it comes back at the next boot."
    }
    DockerForwardPolicy "docker-forward-policy" {
        "Docker set the FORWARD policy to DROP.",
        "Explains firewall-drop. dockerd does that when it turns forwarding on, and accepts only its own \
         bridges' traffic.",
        "Remove Docker from the node, or set \"ip-forward-no-drop\": true in /etc/docker/daemon.json \
         (Docker 28 and later). Either counts from the next boot."
    }
    Ufw "ufw" {
        "ufw blocks it.",
        "Explains firewall-drop. By default ufw denies routed and incoming traffic, the pods' too.",
        "Allow it in ufw, so that it survives a reload."
    }
    Firewalld "firewalld" {
        "firewalld blocks it.",
        "Explains firewall-drop. The pods' interfaces fall into its default zone, which rejects what it \
         does not know.",
        "Allow it in firewalld, once with and once without --permanent. Do not reload it: firewalld 1 \
        then flushes the CNI's iptables rules."
    }
    NetworkPolicy "network-policy" {
        "A NetworkPolicy blocks it.",
        "Explains firewall-drop and tc-drop. The drop is a policy's own in Calico, kube-router, \
        kube-network-policies or kindnet, or probe finds that the cluster's NetworkPolicies deny what a \
        dataplane dropped. A default-deny egress policy blocks the API, DNS and IMDS too.",
        "If it should be allowed, add a rule to the policy. Policies see the packet after DNAT, so name \
        the endpoint's own address and port."
    }
    IptablesBackendSplit "iptables-backend-split" {
        "The node has rules in both iptables backends, and only one of them accepts the packet.",
        "Explains firewall-drop. A packet must pass both. Each iptables binary shows only its own rules, so \
         the drop is invisible from the other.",
        "Make the host and every container use the same backend, and clear the other one or reboot."
    }
    IptablesVersionSkew "iptables-version-skew" {
        "KUBE-FIREWALL's drop of marked packets has lost its mark match, and drops everything.",
        "Explains firewall-drop. An older iptables-nft, usually in a container, cannot read the mark match \
         that 1.8.8 writes, and saves the rule back without it.",
        "Delete the rule, and bring iptables on the host and in the CNI's and kube-proxy's images to the \
         same version."
    }
    KubeProxyAbsent "kube-proxy-absent" {
        "Nothing on this node implements Services.",
        "Explains service-not-translated. kube-proxy has no rules in any backend and no IPVS services, and \
         no replacement was found.",
        "Check that the kube-proxy DaemonSet exists and tolerates this node's taints, and read its log."
    }
    KernelModuleMissing "kernel-module-missing" {
        "This kernel lacks a module that the node's networking needs.",
        "Explains service-not-translated, snat-missing and reply-not-translated. The module is neither \
         loaded, built in nor installed. RHEL 10 has the iptables modules in a separate package.",
        "Install the module for the running kernel (kernel-modules-extra on the RHEL family), or switch \
         kube-proxy to its nftables mode."
    }
    XtMarkRegression "xt-mark-regression" {
        "This kernel has a broken IPv6 MARK target, so kube-proxy cannot write its IPv6 rules.",
        "Explains service-not-translated over IPv6. It affects 6.6.57, 6.6.58, 6.11.4 and 6.11.5, and \
         Ubuntu's 5.15.0-127, 5.15.0-128, 6.8.0-56 and 6.8.0-57.",
        "Boot a newer kernel, or the one before."
    }
    VxlanChecksumOffload "vxlan-checksum-offload" {
        "Checksum offload on the VXLAN device may be corrupting NATed packets.",
        "May explain no-reply through a tunnel. Some kernels and drivers then send a wrong UDP checksum. \
         It is a suspicion, since the peer does the dropping.",
        "Turn the offload off and try again. If that helps, keep it off with a udev rule or in the CNI."
    }
    LaunchTemplate "launch-template" {
        "The instance has its hop limit from a launch template.",
        "Explains imds-hop-limit, only with --aws. The instance's tags name the template and its version. \
         probe blames that version only if it sets the very limit that the token reply had.",
        "Raise the limit in whatever writes that template, or each new node has the old one."
    }
    ExtraHop "extra-hop" {
        "There is one more hop than usual, so a hop limit of 2 is not enough.",
        "Explains imds-hop-limit. A container inside a pod, as with Docker in Docker, or Cilium's overlay \
         takes a further one off the TTL.",
        "Raise the limit to what the finding gives, or run the inner container on its pod's network."
    }
}
