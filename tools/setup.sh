# shellcheck shell=bash
# What Warpfold needs, and how to install what is missing. Sourced by tools/dev.

# shellcheck source=tools/setup_conda.sh
source tools/setup_conda.sh

build_packages=(
  g++ cmake ninja-build ccache python3
  clang-22 lld-22 llvm-22-dev liblld-22-dev llvm-22-tools zlib1g-dev libzstd-dev
  libfmt-dev libcli11-dev nlohmann-json3-dev libdlpack-dev libboost-context-dev
  libonnx-dev libonnx-testdata libprotobuf-dev protobuf-compiler
  pkgconf libgdk-pixbuf-2.0-0 libzip-dev libgtest-dev libgmock-dev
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

# Settles WARPFOLD_PACKAGES, which is debian, conda, or none for a system that is set up by hand.
choose_packages() {
  [[ -z ${packages_chosen:-} ]] || return 0
  packages_chosen=yes
  if [[ -z ${WARPFOLD_PACKAGES:-} ]]; then
    WARPFOLD_PACKAGES=conda
    if [[ ! -f build/conda/installed ]] && { grep -qs '^12\.' /etc/debian_version ||
      apt-cache show liblld-22-dev &>/dev/null; }; then WARPFOLD_PACKAGES=debian; fi
  fi
  case $WARPFOLD_PACKAGES in
    conda) use_conda ;;
    debian | none) ;;
    *) fail "WARPFOLD_PACKAGES is debian, conda or none, not '$WARPFOLD_PACKAGES'." ;;
  esac
}

# install_packages DEBIAN_NAME...: conda's one environment already has what any command needs.
install_packages() {
  choose_packages
  [[ $WARPFOLD_PACKAGES == debian ]] || return 0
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
    fail "could not install them. Debian 12 has LLVM 22 in its bookworm-security suite." \
      "On another system, set WARPFOLD_PACKAGES=conda."
}

# install_python FOLDER REQUIREMENT...: a virtual environment of $base_python, or of python3, that
# holds the requirements.
install_python() {
  local folder=$1
  shift
  [[ -x $folder/bin/python && $(cat "$folder/installed" 2>/dev/null) == "$*" ]] && return
  "${base_python:-python3}" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  say "Installing $* into $folder"
  "${base_python:-python3}" -m venv "$folder"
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
