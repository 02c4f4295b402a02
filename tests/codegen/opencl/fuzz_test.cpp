// PoCL against the emulator, over random definitions and schedules. WARPFOLD_FUZZ_SEEDS=FIRST..END
// picks them, and a seed is the same case in tests/scheduling/fuzz with the same target.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "tests/codegen/lowered_programs.h"
#include "tests/codegen/opencl/pocl.h"
#include "tests/codegen/spirv_val.h"
#include "tests/scheduling/fuzz/schedules.h"
#include "tests/support/stray_index.h"
#include "warpfold/check.h"

namespace warpfold::fuzz {
namespace {

// A few schedules repeat so much work that the emulator would take minutes.
constexpr std::int64_t loop_limit = 1 << 18;
struct TooSlow {};
constexpr unsigned seconds_per_seed = 60;

// Every bit of the outputs, but for the signs of zeros and NaNs; or else the error.
std::string outcome(const Operator& op, const Target& target, const Problem& problem,
                    bool emulate) {
  const CheckReport report =
      check(op, target, problem.arguments,
            {.emulate = emulate, .assemble = false, .compare = false, .loop_limit = loop_limit});
  if (std::ranges::count(report.faults, Fault::Kind::runaway, &Fault::kind) != 0) throw TooSlow();
  EXPECT_EQ(report.ran_on, emulate ? CheckReport::RanOn::emulator : CheckReport::RanOn::device);
  if (test::caught_stray_index(report)) return "an index is out of range";
  EXPECT_TRUE(report.ok) << report.to_string();
  std::string text;
  for (const Array& output : report.outputs) {
    if (!output.type().is_float()) {
      const std::span bytes(output.data<std::uint8_t>(), output.size() * output.type().bytes());
      text += fmt::format("{:02x}\n", fmt::join(bytes, ""));
      continue;
    }
    for (const double value : output.values()) {
      text += std::isnan(value) ? "nan\n" : fmt::format("{}\n", value + 0.0);
    }
  }
  return text;
}

// Returns false if the schedule is refused or too slow.
bool compare(std::uint64_t seed) {
  const Target target(fmt::format("spirv,warp={}", 8 << seed % 4));
  SCOPED_TRACE(fmt::format("seed {} on {}", seed, target.name()));
  Random random(seed);
  const Problem problem = random_problem(random);
  RandomSchedule made{Schedule(problem.outputs)};
  schedule_randomly(problem, target, random, made);
  if (!made.legal) return false;
  const Operator op(made.schedule, problem.parameters);
  try {
    const std::string emulated = outcome(op, target, problem, true);
    codegen::validate(emit(op, target, Format::binary));
    EXPECT_EQ(outcome(op, target, problem, false), emulated);
  } catch (const ScheduleError&) {
    return false;
  } catch (const TooSlow&) {
    return false;
  } catch (const Error& error) {
    ADD_FAILURE() << error.what();
  }
  return true;
}

// PoCL's own compiler never finishes a few kernels, so a seed gets a process with a time limit.
bool compare_apart(std::uint64_t seed) {
  enum Status : std::uint8_t { same, passed_over, different };
  const auto child = [&] {
    alarm(seconds_per_seed);
    const bool compared = compare(seed);
    _exit(testing::Test::HasFailure() ? different : (compared ? same : passed_over));
  };
  bool compared = false;
  const auto is_fine = [&](int status) {
    compared = testing::ExitedWithCode(same)(status);
    const bool late = testing::KilledBySignal(SIGALRM)(status);
    if (late) fmt::print("seed {} ran out of time\n", seed);
    return compared || late || testing::ExitedWithCode(passed_over)(status);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(child(), is_fine, "") << "To repeat it, set WARPFOLD_FUZZ_SEEDS=" << seed;
  return compared;
}

TEST_F(Pocl, WorkgroupsThatRunAtOnceHaveTheirOwnSharedMemory) {
  const Operator op = Operator::from_ir(R"(warpfold ir 1
    output y: i32[20000, 16]
    kernel k grid(20000) threads(16) {
      shared s: i32[16]
      s[thread_x] = i32(block_x)
      y[block_x * 16 + thread_x] = s[15 - thread_x] - i32(block_x)
    })");
  const CheckReport report = check(op, "spirv,warp=16");
  EXPECT_EQ(report.ran_on, CheckReport::RanOn::device);
  EXPECT_EQ(std::ranges::count(report.outputs.at(0).values(), 0), 20000 * 16);
}

TEST_F(Pocl, RandomSchedulesGiveWhatTheyDoInTheEmulator) {
  int first = 0;
  int end = test::is_full_run() ? 400 : 4;
  const char* const seeds = std::getenv("WARPFOLD_FUZZ_SEEDS");
  if (seeds != nullptr) {
    char* rest = nullptr;
    first = static_cast<int>(std::strtol(seeds, &rest, 10));
    end = std::string_view(rest).starts_with("..") ? std::stoi(rest + 2) : first + 1;
  }
  int compared = 0;
  for (int seed = first; seed < end; ++seed) {
    compared += (seeds != nullptr ? compare : compare_apart)(seed) ? 1 : 0;
  }
  fmt::print("compared {} of {} schedules\n", compared, end - first);
  EXPECT_GE(compared, (end - first) * 3 / 4);
}

}  // namespace
}  // namespace warpfold::fuzz
