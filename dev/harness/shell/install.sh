# shellcheck shell=bash
# Fills the cache with the cluster's programs. Nothing is installed on the machine itself.

installed() { [ -e "$1/.installed" ]; }

install_once() { # FOLDER INSTALLER ARGUMENT...: one at a time, and afresh if an earlier try was cut short
  installed "$1" && return
  mkdir -p "$CACHE"
  (
    flock 9
    installed "$1" && exit
    echo "${SELF##*/}: installing into $1" >&2
    rm -rf "$1"
    "$2" "$1" "${@:3}" </dev/null >&2
    touch "$1/.installed"
  ) 9>"$CACHE/install.lock"
}

install_conda() { # FOLDER PACKAGE...
  has micromamba || fail "cannot run here. Missing the program micromamba, which installs ${*:2}: put it on PATH" 3
  micromamba create -qy -p "$1" -c conda-forge "${@:2}" || fail "micromamba could not install ${*:2}"
}

expose() { # FOLDER PROGRAM...: only these go on PATH, so that the packages' other programs hide none of the machine's
  mkdir "$1/node-bin"
  ln -s "${@:2}" "$1/node-bin/"
}

install_kubernetes() { # FOLDER
  install_conda "$1" "kubernetes-server=$K8S" "kubernetes-node=$K8S" "kubernetes-client=$K8S" runc cni-plugins
  expose "$1" "$1"/bin/{kube*,runc}
}

unpack_from_suite() { # FOLDER "SUITE COMPONENT..." PACKAGE...: leaves the machine's own package lists alone
  local dir=$1 deb
  mkdir -p "$dir/lists/partial"
  echo "deb [signed-by=$KEYRING] $(debian_mirror) $2" >"$dir/sources.list"
  local apt=(apt-get -qq "-oDir::Etc::SourceList=$dir/sources.list" -oDir::Etc::SourceParts=/nonexistent
    "-oDir::State::Lists=$dir/lists" "-oDir::Cache=$dir" -oDir::State::status=/dev/null -oAPT::Sandbox::User=root)
  cd "$dir" || exit
  { "${apt[@]}" update && "${apt[@]}" download "${@:3}"; } || fail "apt could not fetch ${*:3} from Debian's $2"
  for deb in *.deb; do dpkg -x "$deb" .; done
  rm -rf ./*.deb ./*.bin lists
}

install_nvidia() { # FOLDER. These packages are proprietary, so they stay in the cache.
  unpack_from_suite "$1" "bookworm non-free" libcuda1 libnvidia-ml1 libnvidia-ptxjitcompiler1 nvidia-smi
}

install_runtime() { # FOLDER. Debian 12's containerd 1.6 has neither CDI nor NRI, so unpack a later suite's.
  local dir=$1
  unpack_from_suite "$dir" "$SUITE main" containerd etcd-server busybox-static
  usr/bin/containerd --version >/dev/null || fail "$SUITE's containerd does not run on this machine; try SUITE=trixie"
  expose "$dir" "$dir"/usr/bin/{containerd*,ctr,etcd}
}

unpack_debian() { # FOLDER PACKAGE: from the machine's own suite, and without the service that installing would start
  mkdir -p "$1" && cd "$1" || exit
  local apt=(apt-get -qq -oAPT::Sandbox::User=root)
  "${apt[@]}" download "$2" || { "${apt[@]}" update; "${apt[@]}" download "$2"; } || fail "apt could not fetch $2" 3
  dpkg -x ./*.deb . && rm ./*.deb
}

install_programs() {
  install_once "$CACHE/$K8S" install_kubernetes
  install_once "$CACHE/$SUITE" install_runtime
}
