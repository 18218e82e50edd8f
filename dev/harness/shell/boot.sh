# shellcheck shell=bash
# The first process of a node: it shuts the machine out, wires the network and starts the programs.

await() {
  for _ in $(seq 450); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
  fail "gave up waiting for: $*; see $OWN/log"
}

isolate() { # Give the node its own /dev, /run, /var/lib, /sys, cgroup root and kernel tunables.
  local cgroups dir tunable
  cgroups=$(awk '$3 ~ /^cgroup2?$/ {print $2, $3, $4}' /proc/mounts)
  mount -t sysfs sysfs /sys
  grep -q '^/sys/fs/cgroup ' <<<"$cgroups" || mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r dir type options; do
    mkdir -p "$dir"; mount -t "$type" -o "$options" "$type" "$dir"; mkdir -p "$dir/$CGROUP"
  done <<<"$cgroups"
  mount -t tmpfs tmpfs /run
  mkdir /run/dev; mount -t tmpfs -o mode=755 tmpfs /run/dev
  cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} /run/dev/
  cp -a /dev/{fuse,net,loop*} /run/dev/ 2>/dev/null || true
  mkdir /run/dev/{pts,shm}; ln -s pts/ptmx /run/dev/ptmx
  mount -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
  mount --move /run/dev /dev
  for dir in /var/lib /var/log; do mkdir -p "$OWN/root$dir"; mount --bind "$OWN/root$dir" "$dir"; done
  mount --make-rshared /
  # The kubelet insists on these values; show it files so that the host's stay as they are.
  for tunable in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    dir=$OWN/root/$(tr / . <<<"${tunable%=*}")
    echo "${tunable#*=}" >"$dir"; mount --bind "$dir" "/proc/sys/${tunable%=*}"
  done
  hostname "$NODE"
  ip link set lo up
}

wire_first_node() {
  ip address add 198.18.2.1/32 dev lo # the "kubernetes" Service, so in-cluster clients need no kube-proxy
  ip link add eth0 type veth peer name eth0-peer
  ip address add 198.18.0.1/24 dev eth0
  ip link set eth0 up; ip link set eth0-peer up
}

wire_second_node() { # The far end of node-1's eth0 becomes node-2's eth0. Descriptor 3 is node-1's network.
  nsenter --net=/dev/fd/3 ip link set eth0-peer netns $$ name eth0
  nsenter --net=/dev/fd/3 ip route add "$PODS" via "$ADDRESS"
  exec 3<&-
  ip address add "$ADDRESS/24" dev eth0; ip link set eth0 up
  ip route add 198.18.0.0/16 via "$API"
}

untainted() { [ -z "$(kubectl get node "$NODE" -o 'jsonpath={.spec.taints}')" ]; }

boot() {
  isolate
  case $NODE in
    node-1) wire_first_node; write_credentials; start etcd; start kube-apiserver ;;
    node-2) wire_second_node ;;
  esac
  write_config; start containerd
  await ctr version
  write_image localhost/pause:1 '["sleep","2147483647"]'; ctr -n k8s.io images import --local "$STATE/image.tar"
  write_image localhost/busybox:1 '["sh"]'; ctr -n k8s.io images import --local "$STATE/image.tar"
  await kubectl get --raw /readyz
  [ "$NODE" != node-1 ] || { start kube-controller-manager; start kube-scheduler; }
  start kubelet
  await kubectl get serviceaccount default
  await kubectl wait --for=condition=Ready "node/$NODE"
  await untainted
  touch "$OWN/ready"
  while :; do sleep 3600 & wait $! || true; done # and reap orphans
}
