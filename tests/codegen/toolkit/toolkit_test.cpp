// Every file of a compile comes from the one CUDA toolkit that was chosen. Each step is a process
// of its own, with toolkit B first on its loader's path.
#include "codegen/nvidia/toolkit.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "driver/cache.h"
#include "tests/codegen/backend_harness.h"
#include "tests/support/environment.h"

namespace warpfold::codegen {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

class Toolkits : public testing::Test {
 protected:
  // A is CUDA 12.6. B is 13.0, with a stray copy of 12.6's builtins. C has the real libdevice
  // alone.
  void SetUp() override {
    expect_in_new_process(
        [&] {
          fs::remove_all(folder);
          for (const std::string& root : {a, b}) {
            fs::create_directories(root + "/lib");
            fs::copy(mocks / "libnvrtc-builtins.so.12.6", root + "/lib");
          }
          fs::copy(mocks / "libnvrtc-builtins.so.13.0", b + "/lib");
          fs::copy(mocks / "libmock_nvrtc.so", a + "/lib/libnvrtc.so.12");
          fs::copy(mocks / "libmock_nvrtc.so", b + "/lib/libnvrtc.so.13");
          fs::create_directories(c + "/nvvm/libdevice");
          fs::copy(nvidia::find_toolkit().libdevice, c + "/nvvm/libdevice");
          return "ready";
        },
        "ready");
  }

  static std::string compile_with(const std::string& root, const std::string& kind = "cuda",
                                  const std::string& arch = "sm_90") {
    const Setting chosen("WARPFOLD_CUDA_ROOT", root);
    const BackendHarness harness(kind, arch);
    const ir::Program program = harness.program("output y: f32[1] kernel k { y[0] = exp(y[0]) }");
    const std::string binary = driver::cached_binary(program, harness.target, harness.backend);
    constexpr std::size_t cubin_in_fatbin = 80;
    return binary.starts_with("\x50\xed") ? binary.substr(cubin_in_fatbin) : binary;
  }

  static std::string toolchain(const std::string& kind) {
    return BackendHarness(kind, "sm_90").backend.toolchain();
  }

  const fs::path mocks = fs::canonical(WARPFOLD_FOLDER "/mock");
  const fs::path folder = mocks.parent_path() / "toolkits";
  const std::string a = folder / "A";
  const std::string b = folder / "B";
  const std::string c = folder / "C";
  const Setting loader_path{"LD_LIBRARY_PATH", b + "/lib"};
  const Setting cache{"WARPFOLD_CACHE_DIR", folder / "cache"};
};

TEST_F(Toolkits, EachUsesItsOwnFilesAndItsOwnCacheEntries) {
  const std::string first_by_a =
      "compile 1 of " + a + "/lib/libnvrtc.so.12 with " + a + "/lib/libnvrtc-builtins.so.12.6";
  expect_in_new_process([&] { return compile_with(a); }, first_by_a);
  expect_in_new_process(
      [&] { return compile_with(b); },
      "compile 1 of " + b + "/lib/libnvrtc.so.13 with " + b + "/lib/libnvrtc-builtins.so.13.0");
  expect_in_new_process([&] { return compile_with(a); }, first_by_a);
}

TEST_F(Toolkits, MissingBuiltinsAreNotTakenFromTheLoadersPath) {
  expect_in_new_process(
      [&] {
        fs::remove(a + "/lib/libnvrtc-builtins.so.12.6");
        return compile_with(a);
      },
      AllOf(HasSubstr(a + " has no libnvrtc-builtins.so.12.6"), Not(HasSubstr(b))));
}

TEST_F(Toolkits, OtherBuiltinsThatAreLoadedAlreadyServeOnlyIfTheyAreACopy) {
  const std::string other = b + "/lib/libnvrtc-builtins.so.12.6";
  const auto after_other = [&] { return dlopen(other.c_str(), RTLD_NOW) ? compile_with(a) : ""; };
  expect_in_new_process(after_other, StartsWith("compile 1"));
  expect_in_new_process(
      [&] {
        fs::remove_all(folder / "cache");
        std::ofstream(other, std::ios::app) << "another release";
        return after_other();
      },
      HasSubstr("would use " + other));
}

TEST_F(Toolkits, BuiltinsThatAWheelLoadedAreUsedWithThatWheelsNvrtc) {
  const std::string wheel = folder / "wheel";
  const std::string builtins = "/lib/libnvrtc-builtins.so.12.6";
  const auto by = [&](const std::string& root) {
    return "compile 1 of " + root + "/lib/libnvrtc.so.12 with " + root + builtins;
  };
  expect_in_new_process(
      [&] {
        fs::copy(a, wheel, fs::copy_options::recursive);
        std::ofstream(wheel + builtins, std::ios::app) << "another release";
        return compile_with(a);
      },
      by(a));
  const auto after_wheel = [&] {
    return dlopen((wheel + builtins).c_str(), RTLD_NOW | RTLD_GLOBAL) ? compile_with(a) : "";
  };
  expect_in_new_process(after_wheel, by(wheel));
  expect_in_new_process([&] { return compile_with(a); }, by(a));
}

TEST_F(Toolkits, AWheelOfAnotherVersionKeepsItsNvrtcForItsOwnUsers) {
  const std::string wheel = folder / "wheel/lib";
  expect_in_new_process(
      [&]() -> std::string {
        fs::create_directories(wheel);
        fs::copy(mocks / "libmock_nvrtc.so", wheel + "/libnvrtc.so.12");
        fs::copy(mocks / "libnvrtc-builtins.so.13.0", wheel + "/libnvrtc-builtins.so.12.9");
        dlopen((wheel + "/libnvrtc-builtins.so.12.9").c_str(), RTLD_NOW);
        const std::string ours = compile_with(a);
        Dl_info by_name{};
        dladdr(dlsym(dlopen("libmock_nvrtc.so", RTLD_NOW | RTLD_NOLOAD), "nvrtcVersion"), &by_name);
        return std::string(by_name.dli_fname) + "; " + ours;
      },
      StartsWith(wheel + "/libnvrtc.so.12; compile 1 of " + a));
}

TEST_F(Toolkits, TheRealNvrtcIgnoresBuiltinsOnTheLoadersPath) {
  expect_in_new_process([&] { return compile_with(nvidia::find_toolkit().root).substr(1, 3); },
                        "ELF");
}

TEST_F(Toolkits, OurVariableOutranksCudaHomeAndTheChoiceIsNamed) {
  expect_in_new_process(
      [&] {
        const Setting unset("WARPFOLD_CUDA_ROOT", "");
        const Setting home("CUDA_HOME", b);
        const std::string by_home = toolchain("cuda");
        const Setting ours("WARPFOLD_CUDA_ROOT", a);
        return by_home + "; " + toolchain("cuda");
      },
      "NVRTC 13.0 from the CUDA toolkit in " + b + "; NVRTC 12.6 from the CUDA toolkit in " + a);
}

TEST_F(Toolkits, WheelsOutrankTheSystemsToolkitOnlyIfTheyAreWhole) {
  const auto chosen = [&](const std::string& home) {
    const Setting unset("WARPFOLD_CUDA_ROOT", "");
    const Setting no_path("CUDA_PATH", "");
    const Setting by_home("CUDA_HOME", home);
    const Setting path("PATH", c + "/bin");
    dlopen((a + "/lib/libnvrtc-builtins.so.12.6").c_str(), RTLD_NOW);
    dlopen((b + "/lib/libnvrtc-builtins.so.13.0").c_str(), RTLD_NOW);
    return nvidia::find_toolkit().root;
  };
  const auto add_ptxas = [](const std::string& root) {
    fs::create_directories(root + "/bin");
    std::ofstream(root + "/bin/ptxas") << "#!/bin/sh\n";
    fs::permissions(root + "/bin/ptxas", fs::perms::owner_all);
  };
  expect_in_new_process(
      [&] {
        add_ptxas(c);
        return chosen("");
      },
      c);
  expect_in_new_process(
      [&] {
        add_ptxas(b);
        fs::copy(c + "/nvvm", b + "/nvvm", fs::copy_options::recursive);
        return chosen("");
      },
      b);
  expect_in_new_process([&] { return chosen(c); }, c);
}

TEST_F(Toolkits, AMissingPartIsNamed) {
  expect_in_new_process([&] { return compile_with(c); }, HasSubstr(c + " has no libnvrtc.so"));
  expect_in_new_process([&] { return compile_with(a, "nvptx"); },
                        HasSubstr(a + " has no nvvm/libdevice"));
  expect_in_new_process([&] { return compile_with(a, "cuda", "sm_120"); },
                        HasSubstr(a + " has no support for sm_120"));
}

TEST_F(Toolkits, WithoutPtxasTheBinaryIsPtx) {
  expect_in_new_process(
      [&] {
        const Setting chosen("WARPFOLD_CUDA_ROOT", c);
        return toolchain("nvptx") + compile_with(c, "nvptx");
      },
      AllOf(HasSubstr("It has no ptxas"), HasSubstr(".target sm_90")));
}

}  // namespace
}  // namespace warpfold::codegen
