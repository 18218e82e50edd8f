# shellcheck shell=bash
# What the machine must offer. Everything that is missing is named at once, each with its fix.

KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
NAMESPACES=(--net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc)

has() { command -v "$1" >/dev/null; }

debian_mirror() {
  # shellcheck disable=SC2016 # The format is apt's own.
  apt-get indextargets --no-release-info --format '$(REPO_URI)' 2>/dev/null | awk '/\/debian\/?$/ && !seen++'
}

missing_programs() {
  local pair
  for pair in ip:iproute2 unshare:util-linux nsenter:util-linux flock:util-linux setsid:util-linux mount:mount \
    openssl:openssl hostname:hostname tar:tar dpkg:dpkg; do
    has "${pair%:*}" || echo "the program ${pair%:*}: install Debian's ${pair#*:}"
  done
  ! has nsenter || [[ $(nsenter --help) = *--wdns* ]] || echo "nsenter --wdns: install util-linux 2.38 or later"
}

missing_sources() { # Only a first start needs them.
  installed "$CACHE/$K8S" || has micromamba ||
    echo "the program micromamba, which installs Kubernetes $K8S: put it on PATH"
  installed "$CACHE/$SUITE" || missing_debian_source "containerd and etcd"
}

missing_debian_source() { # WHAT_IT_FETCHES
  has apt-get || { echo "the program apt-get, which fetches $1: use a Debian machine"; return; }
  [ -n "$(debian_mirror)" ] || echo "a Debian source for apt, to fetch $1: add one under /etc/apt"
  [ -f $KEYRING ] || echo "$KEYRING: install Debian's debian-archive-keyring"
}

missing_rights() {
  [ "$(id -u)" = 0 ] || { echo "root: run it with sudo"; return; }
  has unshare && has ip || return 0
  local refusal
  if ! refusal=$(unshare "${NAMESPACES[@]}" true 2>&1); then
    echo "the right to make namespaces ($refusal): a container must be privileged"
  elif ! refusal=$(unshare --net sh -c 'ip link add type veth && ip link add type bridge' 2>&1); then
    echo "veth and bridge interfaces ($refusal): load those kernel modules"
  fi
  grep -qE '^\S+ \S+ cgroup2? rw' /proc/mounts || echo "writable cgroups: mount them under /sys/fs/cgroup"
}

hidden_folders() {
  local dir
  for dir in "$STATE" "$CACHE" "${SELF%/*}"; do
    [[ ! $dir/ =~ ^/(var/lib|var/log|run|dev)/ ]] ||
      echo "another place for $dir: the node has its own ${BASH_REMATCH[0]}, and would not see it"
  done
}

require() { # MISSING: one line for each thing that the machine lacks
  [ -z "$1" ] || fail "cannot run here. Missing:"$'\n'"  - ${1//$'\n'/$'\n'  - }" 3
}

check_requirements() {
  [ "$(uname -s)" = Linux ] || fail "cannot run here: it needs Linux" 3
  require "$(missing_rights; missing_programs; missing_sources; hidden_folders)"
}
