# shellcheck shell=bash
# What Warpfold needs, and how to install what is missing. Sourced by tools/dev.

build_packages=(
  g++ cmake ninja-build ccache python3
  clang-22 lld-22 llvm-22-dev liblld-22-dev llvm-22-tools zlib1g-dev libzstd-dev
  libfmt-dev libcli11-dev nlohmann-json3-dev libdlpack-dev libpthreadpool-dev libboost-context-dev
  libonnx-dev libonnx-testdata libprotobuf-dev protobuf-compiler
  pkgconf libgdk-pixbuf-2.0-dev libzip-dev libgtest-dev libgmock-dev librapidcheck-dev
  libamdhip64-dev rocm-device-libs
  spirv-tools intel-opencl-icd ocl-icd-opencl-dev
)

left_out=()

say() { printf '\n== %s\n' "$*"; }

fail() {
  printf 'tools/dev: %s\n' "$*" >&2
  exit 1
}

leave_out() { left_out+=("$*"); }

report_left_out() {
  ((${#left_out[@]})) || return 0
  say "Left out"
  printf -- '- %s\n' "${left_out[@]}"
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    leave_out "installing packages, as there is no apt-get. These are Debian's names: $*"
    return
  fi
  local missing=() name
  for name; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
      missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  say "Installing ${missing[*]}"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  # An unreachable source of other packages need not stop us.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "could not install them. Debian 12 has LLVM 22 in its bookworm-security suite."
}

# install_python FOLDER REQUIREMENT...: a virtual environment that holds the requirements.
install_python() {
  local folder=$1
  shift
  [[ -x $folder/bin/python && $(cat "$folder/installed" 2>/dev/null) == "$*" ]] && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  say "Installing $* into $folder"
  python3 -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet "$@"
  echo "$*" >"$folder/installed"
}

# install_conda FOLDER PURPOSE PACKAGE...: for what Debian lacks. If it cannot, it notes that
# PURPOSE is left out and fails.
install_conda() {
  local folder=$1 purpose=$2
  shift 2
  [[ $(cat "$folder/installed" 2>/dev/null) == "$*" ]] && return
  if ! command -v micromamba >/dev/null; then
    leave_out "$purpose: install micromamba, which fetches it from conda-forge, and run this again."
    return 1
  fi
  say "Installing $* into $folder"
  rm -rf "$folder"
  if ! micromamba create --quiet --yes --prefix "$(realpath -m "$folder")" --override-channels \
    --channel conda-forge "$@"; then
    leave_out "$purpose: micromamba could not install $*."
    return 1
  fi
  echo "$*" >"$folder/installed"
}

install_for_building() { install_packages "${build_packages[@]}"; }
