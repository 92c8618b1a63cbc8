#!/bin/bash
# Makes the images for the private cluster, as archives in build/images, with no registry.
#   test-images.sh thin   links to this machine's Python environment; prints the folders that the cluster must mount
#   test-images.sh real   both targets of the Dockerfile, with buildah, on a Debian base made by mmdebstrap
set -euo pipefail
cd "$(dirname "$0")/.."
OUT=$PWD/build/images
mkdir -p "$OUT"

thin() {
  local work=$OUT/thin python base packages folder entry
  { read -r python; read -r base; read -r packages; } < <(python -c 'import os, sys, sysconfig
print(os.path.realpath(sys.executable), sys.base_prefix, sysconfig.get_path("purelib"), sep="\n")')
  local system=(/usr) code=("$PWD"/{crds,operator,runtime} "$packages") venv=$work/root/opt/rljob
  [[ $base == /usr || $base == /usr/* ]] || system+=("$base")
  python -m compileall -q crds operator runtime >&2 # pods cannot write bytecode
  rm -rf "$work"
  mkdir -p "$work"/root/{etc,tmp} "$venv"/{bin,"lib/${packages##*/lib/}"}
  chmod 1777 "$work/root/tmp"
  for folder in "${system[@]}"; do
    mkdir -p "$work/root$(dirname "$folder")"
    ln -s "/mnt/host$folder" "$work/root$folder"
  done
  ln -s usr/{bin,sbin,lib,lib64} "$work/root"
  cp -a /etc/{alternatives,ld.so.cache} "$work/root/etc"
  echo 'rljob:x:1000:1000::/home/rljob:/bin/bash' >"$work/root/etc/passwd"
  # An environment of its own, since a pod's volumes may hide the checkout's path.
  echo "home = $(dirname "$python")" >"$venv/pyvenv.cfg"
  ln -s "$python" "$venv/bin/python"
  printf '/mnt/host%s\n' "${code[@]}" >"$venv/lib/${packages##*/lib/}/host.pth"
  for entry in ray=ray.scripts.scripts rljob=rljob.cli rljob-operator=rljob_operator.cli; do
    printf '#!/opt/rljob/bin/python\nfrom %s import main\nif __name__ == "__main__": raise SystemExit(main())\n' \
      "${entry#*=}" | install /dev/stdin "$venv/bin/${entry%=*}"
  done
  tar -C "$work/root" --mode=a+rX -cf "$work/layer.tar" .
  cat >"$work/config.json" <<END
{"os": "linux", "architecture": "amd64",
 "config": {"Env": ["PATH=/opt/rljob/bin:/usr/bin", "PYTHONUNBUFFERED=1"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer.tar" | cut -c-64)"]}}
END
  echo '[{"Config": "config.json", "Layers": ["layer.tar"],
          "RepoTags": ["localhost/rljob-operator:test", "localhost/rljob-runtime:test"]}]' >"$work/manifest.json"
  tar -C "$work" -cf "$OUT/thin.tar" config.json manifest.json layer.tar
  (IFS=: && echo "${system[*]}:${code[*]}")
}

real() {
  local base=localhost/rljob-base:test certificates=/etc/ssl/certs/ca-certificates.crt container target
  if ! buildah inspect --type image $base &>/dev/null; then
    mmdebstrap --variant=minbase --include=python3-venv,python3-dev,ca-certificates bookworm "$OUT/base.tar"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$OUT/base.tar" /
    buildah config --env PATH=/usr/sbin:/usr/bin --env SSL_CERT_FILE=$certificates --env PIP_CERT=$certificates "$container"
    buildah commit --quiet --rm "$container" $base
  fi
  for target in operator runtime; do
    # This machine's certificates, in case its package index is behind a proxy.
    buildah build --layers --isolation chroot --pull-never --volume $certificates:$certificates:ro \
      --build-arg OPERATOR_BASE=$base --build-arg RUNTIME_BASE=$base --target $target --tag localhost/rljob-$target:test .
    rm -f "$OUT/$target.tar"
    buildah push --quiet localhost/rljob-$target:test "docker-archive:$OUT/$target.tar:localhost/rljob-$target:test"
  done
}

case ${1:-} in
  thin | real) "$1" ;;
  *) sed -n '2,4s/^# //p' "$0" >&2; exit 2 ;;
esac
