#include "tests/codegen/emulator/foreign/binaries.h"

#include <gtest/gtest.h>

#include <algorithm>

#define WARPFOLD_EMBED(name, path)                                                                 \
  asm(".pushsection .rodata\n" #name "_begin: .incbin \"" path "\"\n" #name "_end:\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name##_begin[], name##_end[];
#include "embedded_files.inc"
#undef WARPFOLD_EMBED

namespace warpfold::test {

std::string_view embedded_file(std::string_view name) {
#define WARPFOLD_EMBED(file, path) \
  if (name == #file) return {file##_begin, file##_end};
#include "embedded_files.inc"
#undef WARPFOLD_EMBED
  return {};
}

std::string source_line(std::string_view code) {
  const std::string_view source = embedded_file("kernels");
  const std::size_t at = source.find(code);
  EXPECT_TRUE(at != std::string_view::npos && at == source.rfind(code))
      << code << " must occur once";
  return "kernels.cu:" + std::to_string(std::ranges::count(source.substr(0, at), '\n') + 1);
}

}  // namespace warpfold::test
