# shellcheck shell=bash
# Starts and stops one program of the cluster. Runs on the node.

start() {
  local gates=${GATES:+--feature-gates=$GATES} auth="--kubeconfig=$OWN/kubeconfig" command
  case $1 in
    etcd) command="etcd --data-dir=/var/lib/etcd --unsafe-no-fsync" ;;
    kube-apiserver) command="kube-apiserver $gates --etcd-servers=http://127.0.0.1:2379 --runtime-config=api/all=true
      --secure-port=443 --advertise-address=198.18.0.1 --service-cluster-ip-range=198.18.2.0/24 --allow-privileged
      --tls-cert-file=$STATE/api.crt --tls-private-key-file=$STATE/api.key --token-auth-file=$STATE/tokens.csv
      --authorization-mode=Node,RBAC --service-account-issuer=https://kubernetes.default.svc
      --service-account-key-file=$STATE/sa.key --service-account-signing-key-file=$STATE/sa.key
      --kubelet-preferred-address-types=InternalIP --client-ca-file=$STATE/api.crt $API_FLAGS" ;;
    kube-controller-manager) command="kube-controller-manager $gates $auth --leader-elect=false --secure-port=0
      --service-account-private-key-file=$STATE/sa.key --root-ca-file=$STATE/api.crt
      --flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins" ;;
    kube-scheduler) command="kube-scheduler $gates $auth --leader-elect=false --secure-port=0" ;;
    containerd) command="containerd --config=$OWN/containerd.toml" ;;
    kubelet) command="kubelet $gates $auth --config=$OWN/kubelet.yaml --node-ip=$ADDRESS -v=${KUBELET_V:-2}" ;;
    *) fail "no such program: $1" 2 ;;
  esac
  # They are small here, and by default would spend much of their time collecting garbage.
  # shellcheck disable=SC2086 # The command is a list of words.
  GOGC=400 setsid $command </dev/null >>"$OWN/log/$1.log" 2>&1 &
  echo $! >"$OWN/$1.pid"
}

stop() {
  [ -f "$OWN/$1.pid" ] || fail "$1 is not running on $NODE" 2
  local pid; pid=$(cat "$OWN/$1.pid")
  rm "$OWN/$1.pid" # The number will be some other process's one day.
  kill -KILL "$pid" 2>/dev/null || true
  while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
}
