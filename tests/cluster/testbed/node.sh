#!/bin/bash
# PID 1 of a node. nodes.py starts it in new namespaces, with its settings in the environment.
set -euo pipefail
[[ $$ == 1 ]] || { echo "node.sh changes mounts: only nodes.py may start it" >&2; exit 1; }

# The runtime's fixed paths lead to this node's own folders.
make_paths_private() {
    for name in lib log; do
        mkdir "$NODE_FOLDER/$name"
        mount --bind "$NODE_FOLDER/$name" "/var/$name"
    done
    mount -t tmpfs tmpfs /run
    umount --recursive /sys
    mount -t sysfs sysfs /sys
}

mount_cgroup_v1() {
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controllers in $(cut -d: -f2 /proc/self/cgroup); do
        local folder=/sys/fs/cgroup/${controllers#name=}
        mkdir "$folder"
        mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$folder"
    done
}

mount_cgroup_v2() {
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A cgroup must be empty before it can pass its controllers down.
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
    for controller in $(</sys/fs/cgroup/cgroup.controllers); do
        echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
    done
}

# The kubelet sets these for the whole machine. It gets plain files to write to instead.
shield_host_sysctls() {
    for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} \
        kernel/keys/root_max{keys,bytes}; do
        cat "/proc/sys/$name" >"/run/${name//\//.}"
        mount --bind "/run/${name//\//.}" "/proc/sys/$name"
    done
}

# The kubelet offers one CPU for each cpuN folder in sysfs, and runs pods on those that have a
# topology. Containers mount a sysfs of their own, and so see the truth.
pretend_cpus() {
    local cpus=/sys/devices/system/cpu online
    online=$(<$cpus/online)
    [[ ! -d /sys/devices/system/node ]] || mount -t tmpfs tmpfs /sys/devices/system/node
    mount -t tmpfs tmpfs $cpus
    echo "$online" >$cpus/online
    for cpu in $REAL_CPUS; do
        mkdir -p "$cpus/cpu$cpu/topology"
        echo "$cpu" >"$cpus/cpu$cpu/topology/core_id"
        echo 0 >"$cpus/cpu$cpu/topology/physical_package_id"
    done
    seq --format "$cpus/cpu%g" 0 $((OFFERED_CPUS - 1)) | xargs mkdir -p
}

spawn() {
    "$@" &>"$LOGS/$NODE_NAME-$1.log" &
}

cd /
hostname "$NODE_NAME"
ulimit -n hard
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then cgroup=v2; else cgroup=v1; fi
make_paths_private
"mount_cgroup_$cgroup"
shield_host_sysctls
pretend_cpus
mount --make-rshared /
# These two belong to the node's network namespace.
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

spawn containerd --config "$NODE_FOLDER/containerd.toml"
timeout 60 sh -c 'until ctr version; do sleep 0.2; done' &>/dev/null
spawn kubelet --config "$NODE_FOLDER/kubelet.json" --kubeconfig "$KUBELET_KUBECONFIG" \
    --node-ip "$NODE_ADDRESS"
# A conntrack maximum of 0 leaves the machine's own limit alone.
spawn kube-proxy --kubeconfig "$PROXY_KUBECONFIG" --cluster-cidr "$POD_NETWORK" \
    --conntrack-max-per-core 0 --oom-score-adj 0

wait -n || true
echo "containerd, the kubelet or kube-proxy ended: see $LOGS/$NODE_NAME-*.log" >&2
exit 1
