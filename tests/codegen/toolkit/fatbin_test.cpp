// Our fatbins, against those of NVIDIA's own tool.
#include "codegen/nvidia/fatbin.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "codegen/external_tool.h"
#include "codegen/nvidia/toolkit.h"

namespace warpfold::codegen::nvidia {
namespace {

TEST(Fatbin, IsWhatNvidiasToolWrites) {
  const Toolkit& toolkit = find_toolkit();
  const std::string tool = toolkit.root + "/bin/fatbinary";
  if (!std::filesystem::exists(tool)) GTEST_SKIP() << "the toolkit has no fatbinary";
  const ToolFolder folder;
  for (const Chip& chip : chips()) {
    // The tool drops comments and blank lines, so there are none.
    const std::string ptx = fmt::format(
        ".version {}.{}\n.target {}\n.address_size 64\n.visible .entry k() {{ ret; }}\n",
        chip.ptx / 10, chip.ptx % 10, chip.arch);
    folder.run({toolkit.ptxas, fmt::format("--gpu-name={}", chip.arch), folder.write("k.ptx", ptx),
                "-o", folder.path("k.cubin")});
    const auto image = [&](const char* kind, const char* file) {
      return fmt::format("--image3=kind={},sm={},file={}", kind, chip.arch.substr(3),
                         folder.path(file));
    };
    folder.run({tool, "-64", "--compress=false", "--cmdline= --fmad false ",
                "--create=" + folder.path("k.fatbin"), image("elf", "k.cubin"),
                image("ptx", "k.ptx")});
    EXPECT_TRUE(make_fatbin(chip, folder.read("k.cubin"), ptx) == folder.read("k.fatbin"))
        << chip.arch;
  }
}

}  // namespace
}  // namespace warpfold::codegen::nvidia
