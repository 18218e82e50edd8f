# shellcheck shell=bash
# Writes the guest's disk. Whatever can be done out here is, since the emulated processor is about 20 times slower.

# Drivers of the emulated board that no test uses. Probing them takes several seconds of each boot.
UNUSED_MODULES=(ahci lpc_ich i2c_i801 iTCO_wdt psmouse serio_raw pcspkr powernow_k8 acpi_cpufreq qemu_fw_cfg button
  sha1_ssse3 sha256_ssse3 sha512_ssse3)

write_disk() {
  local disk=$STATE/disk own=$STATE/disk/guest/labvm
  mkdir -p "$disk"/{work,lib,log}
  cp -a "$PROGRAMS/guest" "$disk/"
  mkdir -m 700 "$own" "$disk/guest/root"
  : >"$disk/guest/root/.bashrc" # Otherwise every "exec" would run the machine's own.
  ln -sn "$PROGRAMS/suite/usr/lib/modules" "$disk/guest/usr/lib/modules"
  mkdir -p "$disk/guest/etc/modprobe.d"
  printf 'blacklist %s\n' "${UNUSED_MODULES[@]}" >"$disk/guest/etc/modprobe.d/labvm.conf"
  cp "${SELF%/*}/vm/boot.sh" "$own/"
  ln -s "$VERBS" "$own/verbs"
  ssh-keygen -q -t ed25519 -N '' -f "$STATE/key"
  cp "$STATE/key.pub" "$own/"
  printf 'ADDRESS=%q GATEWAY=%q\nexport PATH=%q\n' "$ADDRESS" "$GATEWAY" "$PATH" >"$own/environment"
  [ -z "${JOIN:-}" ] || { write_node_config "$own"; import_images "$own" "$disk/lib/containerd"; }
  mkfs.ext4 -q -d "$disk" "$STATE/disk.img" 8G >/dev/null
  rm -rf "$disk"
}

on_first_node() { NODE=node-1 "${SELF%/*}/realnode" exec "$@"; }

write_node_config() { # FOLDER: node-1's programs and settings, with this node's addresses
  # shellcheck disable=SC2016 # These are the cluster's variables.
  on_first_node sh -ec 'cd "$REALNODE"; cp -r kubeconfig kubelet.yaml containerd.toml cni "$0"
    { cat settings; echo "export PATH=\"$PATH\" KUBECONFIG=/labvm/kubeconfig"; } >>"$0/environment"' "$1"
  sed -i 's|//127.0.0.1:|//198.18.0.1:|' "$1/kubeconfig"
  sed -i 's|conf_dir = .*|conf_dir = "/labvm/cni"|' "$1/containerd.toml"
  sed -i "s|198.18.1.0/24|$PODS|" "$1"/cni/*
  # The guest has a cgroup tree to itself.
  sed -i '/^cgroupRoot:/d' "$1/kubelet.yaml"
  # By default a container's restarts are 10 s to 5 min apart, and tests would wait for that.
  echo 'crashLoopBackOff: {maxContainerRestartPeriod: 2s}' >>"$1/kubelet.yaml"
}

import_images() { # FOLDER ROOT: a containerd out here unpacks the images into what becomes the guest's /var/lib/containerd
  local work=$STATE/import
  mkdir "$work"
  on_first_node ctr -n k8s.io images export --local "$work/base.tar" localhost/pause:1 localhost/busybox:1
  cat >"$work/containerd.toml" <<CONFIG
version = 2
root = "$2"
state = "$work/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
grpc.address = "$work/socket"
CONFIG
  # shellcheck disable=SC2016,SC2086 # The inner shell expands these. IMAGES is a list of words.
  on_first_node sh -ec 'containerd --config="$0/containerd.toml" & trap "kill $!; wait" EXIT
    until [ -S "$0/socket" ]; do kill -0 $!; sleep 0.05; done
    for archive; do ctr --address "$0/socket" -n k8s.io images import --local "$archive"; done' \
    "$work" "$work/base.tar" ${IMAGES:-} >"$STATE/log/import.log" 2>&1 ||
    { tail -n 15 "$STATE/log/import.log" >&2; fail "the images could not be imported"; }
  rm -rf "$work"
}
