#!/usr/bin/env bash
# Pack the environment that the `pipeline` model needs, for a stock Triton image.
set -euo pipefail

usage() {
  cat <<'END'
usage: pack_conda_env.sh [--python 3.12] [OUTPUT.tar.gz]

Run it on Linux, on the server's architecture, with micromamba, mamba or conda installed.
--python must be the version of the image's Python backend. The default output is sam3-env.tar.gz.
END
}

fail() {
  echo "Error: $1" >&2
  exit "${2:-1}"
}

python=3.12
output=sam3-env.tar.gz
while [[ $# -gt 0 ]]; do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --python) python=${2:-} && shift ;;
    --python=*) python=${1#*=} ;;
    -*) fail "there is no option $1; see --help" 2 ;;
    *) output=$1 ;;
  esac
  shift || true
done
[[ $python == 3.1[12] ]] || fail "--python is '$python'; the image's NumPy 1 allows 3.11 or 3.12" 2
[[ $output == *.tar.gz ]] || fail "$output must end in .tar.gz, the only kind that Triton unpacks" 2
[[ -d $(dirname -- "$output") ]] || fail "the folder of $output does not exist" 2
conda=$(type -P micromamba || type -P mamba || type -P conda) || fail "install micromamba, mamba or conda"

project=$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")/..
output=$(realpath -- "$output")
work=$(mktemp -d)
trap 'rm -rf -- "$work"' EXIT
export PYTHONNOUSERSITE=1  # or packages in ~/.local would count as installed, and be left out

create() {
  "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}
# Triton's stub loads the environment's libstdc++, which must be no older than the image's.
create "$work/env" "python=$python" pip "libstdcxx-ng>=14"
create "$work/tools" conda-pack uv

# The versions that the Docker image has.
grep -E '^[a-z0-9]' "$project/docker/requirements.txt" | sed 's/ *\\$//' >"$work/versions.txt"
# Refreshed, or uv would reuse its build of the project after the source has changed.
(cd "$project" && "$work/tools/bin/uv" pip install --python "$work/env/bin/python" \
  --constraints "$work/versions.txt" --refresh-package sam3-triton ".[torch]" prometheus-client psutil)

# uv replaces conda's own setuptools and packaging, which conda-pack would take for damage.
"$work/tools/bin/conda-pack" --quiet --prefix "$work/env" --output "$work/env.tar.gz" \
  --ignore-missing-files --compress-level 1 --n-threads -1
chmod 644 "$work/env.tar.gz"  # Triton may run as another user
mv -- "$work/env.tar.gz" "$output"

cat <<END
Wrote $output. Put it in the pipeline model's folder, and add to that model's config.pbtxt:

parameters {
  key: "EXECUTION_ENV_PATH"
  value { string_value: "\$\$TRITON_MODEL_DIRECTORY/${output##*/}" }
}
END
