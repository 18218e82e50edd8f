# shellcheck shell=bash
# The files that a node starts from: images, credentials and configuration.

write_image() { # NAME COMMAND_JSON: a one-layer image that holds a static busybox
  local dir=$STATE/image applet
  mkdir -p "$dir/rootfs/bin" "$dir/rootfs/tmp"
  cp "$CACHE/$SUITE/usr/bin/busybox" "$dir/rootfs/bin/"
  for applet in $("$dir/rootfs/bin/busybox" --list | grep -vx busybox); do ln -sf busybox "$dir/rootfs/bin/$applet"; done
  tar -C "$dir/rootfs" -cf "$dir/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Cmd":%s},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$2" "$(sha256sum <"$dir/layer.tar" | cut -d' ' -f1)" >"$dir/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$1" >"$dir/manifest.json"
  tar -C "$dir" -cf "$STATE/image.tar" manifest.json config.json layer.tar
}

write_credentials() {
  cd "$STATE" || exit
  openssl ecparam -genkey -name prime256v1 -noout -out sa.key
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout api.key -out api.crt -days 2 -subj /CN=api \
    -addext subjectAltName=IP:127.0.0.1,IP:198.18.0.1,IP:198.18.2.1 2>/dev/null
  echo "$(openssl rand -hex 16),admin,admin,system:masters" >tokens.csv
}

write_config() {
  cd "$OWN" || exit
  local token; token=$(cut -d, -f1 "$STATE/tokens.csv")
  cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://$API:443", certificate-authority: $STATE/api.crt}}]
users: [{name: u, user: {token: $token}}]
contexts: [{name: c, context: {cluster: c, user: u}}]
current-context: c
END
  # restrict_oom_score_adj: lowering an OOM score needs CAP_SYS_RESOURCE.
  cat >containerd.toml <<END
version = 2
root = "/var/lib/containerd"
state = "/run/containerd"
[plugins."io.containerd.internal.v1.opt"]
  path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  enable_cdi = true
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$CACHE/$K8S/lib/cni"
    conf_dir = "$OWN/cni"
[plugins."io.containerd.nri.v1.nri"]
  disable = false
END
  mkdir -p cni
  cat >cni/10-pods.conflist <<END
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"pods0","isGateway":true,
 "ipam":{"type":"host-local","subnet":"$PODS","routes":[{"dst":"198.18.0.0/16"}]}}]}
END
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupRoot: /$CGROUP
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
maxPods: 250
$KUBELET_CONFIG
END
}
