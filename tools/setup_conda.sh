# shellcheck shell=bash
# Everything that tools/dev needs, from conda-forge, for a Linux that lacks Debian's packages.

# Where a library's interface changes between versions, the version is Debian 12's.
conda_packages=(
  cmake ninja ccache git python=3.12 pkg-config shellcheck xz bubblewrap
  clangxx=22.1 clang-tools=22.1 llvmdev=22.1 lld=22.1
  libstdcxx-devel_linux-64=12 libgcc-devel_linux-64=12 zlib zstd
  fmt=9.1 cli11 nlohmann_json dlpack libboost-devel libprotobuf=3.21 libzip gdk-pixbuf gtest gmock
  rocm-device-libs spirv-tools ocl-icd opencl-headers
)

# Installs them into build/conda, and has this shell and CMake use that folder.
use_conda() {
  local prefix=$PWD/build/conda
  local remedy="Or install what tools/setup.sh lists yourself, and set WARPFOLD_PACKAGES=none."
  install_conda "$prefix" "the compiler and libraries" "${conda_packages[@]}" ||
    fail "this system's packages lack LLVM 22, so it comes from conda-forge by micromamba. $remedy"
  install_conda "$prefix-onnx" "ONNX's schema" --no-deps onnx=1.14 ||
    fail "ONNX is missing. $remedy"
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix
  # The headers stay apart, with no HIP runtime that could hide the system's.
  if [[ ! -d ${ROCM_PATH:-/opt/rocm}/include/hip ]] &&
    install_conda "$prefix-hip" "HIP's headers" --no-deps hip-devel; then
    CMAKE_PREFIX_PATH+=:$prefix-hip
  fi

  local onnx=("$prefix"-onnx/lib/python*/site-packages/onnx)
  ln -sfn "${onnx[0]}" "$prefix/include/onnx"
  ln -sfn "${onnx[0]}/backend/test" "$prefix/share/libonnx-testdata"
  ln -sf clang "$prefix/bin/cc"
  ln -sf clang++ "$prefix/bin/c++"
}
