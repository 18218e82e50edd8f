# shellcheck shell=bash
# Process 1 of the guest. It starts udev and an SSH server and, if the guest joins a cluster, containerd and the kubelet.
set -euo pipefail
cd /labvm
# shellcheck source=/dev/null
. ./environment

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs -o mode=755 run /run
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount --make-rshared /
echo lab >/proc/sys/kernel/hostname
ip -batch - <<NETWORK
link set lo up
link set eth0 name uplink up
address add $ADDRESS/24 dev uplink
route add 198.18.0.0/16 via $GATEWAY
NETWORK

/lib/systemd/systemd-udevd --daemon # It loads the drivers, and makes the links under /dev.
udevadm trigger --action=add
udevadm settle --timeout=300
modprobe -a tun vfio-pci # A whole system would load these when their nodes are first opened.

mkdir -p /etc/dropbear /root/.ssh
mount -t tmpfs -o mode=700 keys /root/.ssh # Hides the machine's own keys.
cp key.pub /root/.ssh/authorized_keys
mount -t tmpfs keys /etc/dropbear # A reset could leave half a host key on the disk.
dropbear -R -E -s -p "$ADDRESS:22" 2>>/var/log/dropbear.log

if [ -e kubeconfig ]; then
  export GOGC=400
  containerd --config=containerd.toml >>/var/log/containerd.log 2>&1 &
  until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
  # No test reads the containers' statistics, and gathering them would keep the processor busy.
  cat >/run/kubelet.sh <<KUBELET
cd /labvm; . ./environment
exec kubelet --feature-gates=${GATES:+$GATES,}KubeletCrashLoopBackOffMax=true --kubeconfig=kubeconfig \
  --config=kubelet.yaml --node-ip=$ADDRESS --housekeeping-interval=1m -v=2 >>/var/log/kubelet.log 2>&1
KUBELET
  # A test that wants the kubelet started in another way leaves this script, which must see that the one above is run.
  if [ -e start-kubelet.sh ]; then bash start-kubelet.sh; else bash /run/kubelet.sh; fi &
fi
echo "labvm: ready"
while :; do sleep 3600 & wait $! || true; done # and reap orphans
