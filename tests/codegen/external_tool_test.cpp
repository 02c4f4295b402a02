#include "codegen/external_tool.h"

#include <gmock/gmock.h>

#include "warpfold/error.h"

namespace warpfold::codegen {
namespace {

TEST(ToolFolder, ReceivesMoreThanAPipeHolds) {
  std::string sent;
  for (int i = 0; i < 100'000; ++i) sent += std::to_string(i);
  const ToolFolder folder;
  EXPECT_EQ(folder.receive("pipe", [&] { folder.write("pipe", sent); }), sent);
}

TEST(ToolFolder, AWriterThatNeverOpensThePipeGivesItsError) {
  const ToolFolder folder;
  EXPECT_THAT([&] { folder.receive("pipe", [] { throw Error("no input"); }); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("no input")));
}

}  // namespace
}  // namespace warpfold::codegen
