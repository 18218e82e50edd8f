# shellcheck shell=bash
# Brings a cluster up and takes it down, from outside. Other clusters may be running beside it.

use_node() { # NAME: its own folder, its address, its pods' range and its way to the API server
  case $1 in
    node-1) OWN=$STATE ADDRESS=198.18.0.1 PODS=198.18.1.0/24 API=127.0.0.1 ;;
    node-2) OWN=$STATE/node-2 ADDRESS=198.18.0.2 PODS=198.18.3.0/24 API=198.18.0.1 ;;
    *) fail "no such node: $1" 2 ;;
  esac
  # Nodes share the machine's cgroup tree, and a kubelet removes the pods' cgroups that it does not know.
  CGROUP=realnode-$(sha256sum <<<"$OWN" | cut -c-12)
  export KUBECONFIG=$OWN/kubeconfig
}

init_pid() { # The first process of the node in use. A stale number may be another cluster's by now, so check.
  local parent pid
  parent=$(cat "$OWN/unshare.pid" 2>/dev/null) && pid=$(cat "/proc/$parent/task/$parent/children" 2>/dev/null) &&
    grep -qszxF "$OWN" "/proc/${pid% }/cmdline" && echo "${pid% }"
}

running_pid() { init_pid || fail "$NODE is not running in $STATE; run 'realnode up' first"; }

launch() { # NAME
  use_node "$1"; mkdir -p "$OWN/log"
  NODE=$1 setsid unshare "${NAMESPACES[@]}" "$SELF" _boot "$OWN" </dev/null >"$OWN/log/boot.log" 2>&1 &
  echo $! >"$OWN/unshare.pid"
  until [ -e "$OWN/ready" ]; do
    kill -0 $! 2>/dev/null || { tail -n 15 "$OWN"/log/*.log >&2; fail "$1 did not start"; }
    sleep 0.2
  done
  disown
}

up() { # Leaves a trap that takes the cluster down when the script ends, however it ends.
  [[ $NODES = [12] ]] || fail "NODES must be 1 or 2" 2
  check_requirements
  install_programs
  mkdir -p "${STATE%/*}/"
  mkdir -m 700 "$STATE" 2>/dev/null || fail "$STATE exists; run 'realnode down', or set REALNODE to another folder"
  printf 'K8S=%q SUITE=%q GATES=%q KUBELET_CONFIG=%q API_FLAGS=%q\n' \
    "$K8S" "$SUITE" "$GATES" "$KUBELET_CONFIG" "$API_FLAGS" >"$STATE/settings"
  trap down EXIT
  cat /proc/self/cgroup >"$STATE/cgroups"
  exec 8>"$CACHE/running.lock"; flock --shared 8 # The nodes inherit it, and hold it for as long as they live.
  launch node-1
  [ "$NODES" = 1 ] || launch node-2 3<"/proc/$(init_pid)/ns/net"
  exec 8>&-
}

cgroups_named() { # NAME: that cgroup in each hierarchy
  local controller path dir
  [ ! -f "$STATE/cgroups" ] || while IFS=: read -r _ controller path; do
    for dir in /sys/fs/cgroup/{"${controller#name=}",unified}"$path/$1"; do
      [ ! -d "$dir" ] || echo "$dir"
    done
  done <"$STATE/cgroups"
}

remove_cgroups() { # Only this node's: another node's is empty too, just before its process joins.
  local parent task
  cgroups_named "$CGROUP" | xargs -r -d '\n' -I{} find {} -depth -type d -delete 2>/dev/null || true
  # With cgroupsPerQOS off, containerd puts the containers of all clusters in one cgroup.
  cgroups_named k8s.io | while read -r parent; do
    for task in "$OWN"/root/var/lib/containerd/io.containerd.runtime.v2.task/k8s.io/*; do
      rmdir "$parent/${task##*/}" 2>/dev/null || true
    done
  done
}

down() {
  [ -f "$STATE/settings" ] || return 0
  trap '' INT TERM HUP PIPE # A second Ctrl-C must not leave half a cluster.
  exec 8>&-
  local node pid
  for node in node-2 node-1; do
    use_node "$node"
    if pid=$(init_pid); then
      kill -KILL "$pid" || true # The namespace ends with its first process.
      while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
    fi
    remove_cgroups
  done
  # The last cluster to leave removes the shared parents, and the empty cgroups of containers that containerd lost track
  # of: each of those would slow the start of every later kubelet.
  cgroups_named k8s.io | xargs -r -d '\n' -I{} find {} -depth -type d 2>/dev/null |
    flock --wait 0.5 "$CACHE/running.lock" xargs -r -d '\n' rmdir 2>/dev/null || true
  rm -rf "$STATE"
}
