// Global objects that outlive the vendor's runtime.
#include <thread>

#include "tests/runtime/standin/gpus.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace {

// Exits with 1 if the driver is asked to free anything after the point where it would shut down.
void exit_with_globals(const Gpu& gpu, bool from_another_thread) {
  static standin::Counts at_shutdown;
  const auto shut_down = [] { at_shutdown = standin::counts(); };
  std::atexit(
      [] { std::_Exit(at_shutdown.modules > 0 && standin::counts() == at_shutdown ? 0 : 1); });
  static Kernel kernel;
  static std::optional<Array> array;
  static std::optional<Stream> stream;
  static std::optional<Event> event;
  // A runtime registers its handlers when it is opened, and may add more at any later call.
  if (from_another_thread) std::atexit(shut_down);
  kernel = compile(Operator::from_ir("warpfold ir 1\noutput y: f32[1] kernel k { y[0] = 1.0 }"),
                   gpu.kind + ":" + gpu.arch);
  kernel.load(gpu.device);
  array = Array({1}, f32, gpu.device);
  stream.emplace(gpu.device);
  event.emplace(gpu.device);
  if (from_another_thread) std::thread([] { std::exit(2); }).join();
  std::atexit(shut_down);
  std::exit(2);
}

class Exit : public testing::TestWithParam<Gpu> {};

TEST_P(Exit, GlobalObjectsLeaveARuntimeThatHasShutDownAlone) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_globals(GetParam(), false), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(exit_with_globals(GetParam(), true), testing::ExitedWithCode(0), "");
}

INSTANTIATE_TEST_SUITE_P(, Exit, testing::ValuesIn(standin_gpus()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfold
