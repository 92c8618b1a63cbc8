#!/bin/bash
# Installs the programs that the tests need into .tools, and does nothing if they are there.
#   tools.sh test   for `make test`: an API server, kubectl, helm and an S3 server from conda-forge, Prometheus from Debian
#   tools.sh e2e    for `make e2e` too: a node's programs from conda-forge and Debian, KubeRay and Kueue by `go install`
#   tools.sh go     those two alone
#   tools.sh stores for `make test-nightly`: emulators of Google's and Azure's stores, by `go install` and npm
#   tools.sh images for `make e2e-images` too: buildah and mmdebstrap, from Debian
set -euo pipefail
TOOLS=$(realpath -m "$(dirname "$0")/../.tools")
KUBERNETES=1.34
KUBERAY=github.com/ray-project/kuberay/ray-operator@v1.5.0
KUEUE=sigs.k8s.io/kueue@v0.17.0
FAKE_GCS=github.com/fsouza/fake-gcs-server@v1.56.1
AZURITE=azurite@3.35.0
PROMETHEUS_OPERATOR=github.com/prometheus-operator/prometheus-operator@v0.93.1

# retried COMMAND...: Go gives up at the first connection that fails. What it has fetched and compiled is kept.
retried() {
  local pause
  for pause in 5 15 45 90; do
    "$@" && return
    sleep $pause
  done
  "$@"
}

# module_folder MODULE@VERSION
module_folder() {
  (cd / && retried go mod download "$1" && retried go list -m -f '{{.Dir}}' "$1")
}

# conda PROGRAM=PACKAGE...
conda() {
  local pair packages=() verb=create
  for pair; do [[ -x $TOOLS/bin/${pair%%=*} ]] || packages+=("${pair#*=}"); done
  ((${#packages[@]})) || return 0
  command -v micromamba >/dev/null || { echo "micromamba is not installed (https://mamba.readthedocs.io)." >&2; return 1; }
  [[ ! -d $TOOLS/conda-meta ]] || verb=install
  micromamba $verb --quiet --yes --prefix "$TOOLS" --override-channels --channel conda-forge "${packages[@]}"
}

debian() {
  local package missing=()
  for package; do dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "The private cluster needs root and these Debian packages: ${missing[*]}." >&2
    echo "To use a cluster of your own instead, see docs/administration.md." >&2
    return 1
  fi
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
}

# go_module NAME MODULE@VERSION PROGRAM MANIFESTS: PROGRAM and MANIFESTS are folders of the module.
go_module() {
  local source
  [[ ! -x $TOOLS/bin/$1 || ! -d $TOOLS/share/$1 ]] || return 0
  command -v go >/dev/null || { echo "$1 is built with Go, which is not installed (https://go.dev/dl)." >&2; return 1; }
  [[ -x $TOOLS/bin/$1 ]] ||
    GOBIN=$TOOLS/bin GOGC=400 retried go install -gcflags=all=-dwarf=false -ldflags='-s -w' "${2%@*}$3@${2#*@}"
  source=$(module_folder "$2")
  mkdir -p "$TOOLS/share"
  cp -r --no-preserve=mode "$source$4" "$TOOLS/share/$1"
}

# Debian's build, since conda-forge's has no promtool. It is only unpacked: installing it would start a service.
prometheus() {
  [[ ! -x $TOOLS/bin/prometheus || ! -x $TOOLS/bin/promtool ]] || return 0
  local folder=$TOOLS/debian package
  download() { (cd "$folder" && apt-get download -qq prometheus $(apt-cache pkgnames promtool)); }
  mkdir -p "$folder"
  download || { apt-get update -q && download; } || return 1
  for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder"; done
  install -D --target-directory "$TOOLS/bin" "$folder"/usr/bin/{prometheus,promtool} && rm -r "$folder"
}

prometheus_crds() {
  local source target=$TOOLS/share/prometheus/crd/bases
  [[ ! -d $target ]] || return 0
  command -v go >/dev/null || return 1
  source=$(module_folder $PROMETHEUS_OPERATOR) || return 1
  install -D --mode 644 --target-directory "$target" "$source"/example/prometheus-operator-crd/*_{podmonitors,prometheusrules}.yaml
}

for_test() {
  conda kube-apiserver=kubernetes-server=$KUBERNETES kubectl=kubernetes-client=$KUBERNETES etcd=etcd \
    helm=kubernetes-helm weed=seaweedfs
}

go_programs() {
  go_module ray-operator $KUBERAY '' /config
  go_module kueue $KUEUE /cmd/kueue /config/components
}

stores() {
  [[ -x $TOOLS/bin/fake-gcs-server ]] || GOBIN=$TOOLS/bin retried go install -ldflags='-s -w' $FAKE_GCS
  [[ -x $TOOLS/bin/azurite-blob ]] || npm install --global --prefix "$TOOLS" --no-audit --no-fund $AZURITE
}

for_e2e() {
  for_test
  conda kubelet=kubernetes-node=$KUBERNETES coredns=coredns
  debian containerd runc containernetworking-plugins iptables iproute2 busybox-static openssl podman
  go_programs
}

case ${1:-} in
  test)
    for_test || echo "Tests of the CRD, the chart, the operator and S3 will be skipped unless their programs are on PATH." >&2
    { prometheus && prometheus_crds; } || echo "Tests of the alerts and dashboards will be skipped." >&2 ;;
  e2e) for_e2e ;;
  go) go_programs ;;
  stores) stores ;;
  images) for_e2e; debian buildah mmdebstrap ;;
  *) sed -n '2,7s/^# //p' "$0" >&2; exit 2 ;;
esac
