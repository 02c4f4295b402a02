// Random definitions and schedules against the reference evaluator, one target for each seed.
//
//   WARPFOLD_FUZZ_SEEDS    FIRST..END, or one seed
//   WARPFOLD_FUZZ_TARGETS  targets to take in turn, separated by spaces
//   WARPFOLD_FUZZ_VERBOSE  if set, prints each case and its loops before they are compiled
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <regex>
#include <set>
#include <sstream>

#include "driver/check/check.h"
#include "driver/jit.h"
#include "ir/text.h"
#include "tensor/reference.h"
#include "tests/ir/same_program.h"
#include "tests/scheduling/fuzz/schedules.h"
#include "tests/scheduling/fuzz/tiles.h"
#include "tests/support/matrix_chips.h"
#include "tests/support/stray_index.h"

namespace warpfold::fuzz {
namespace {

std::string setting(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<Target> chosen_targets(const std::vector<Target>& usual) {
  std::istringstream names(setting("WARPFOLD_FUZZ_TARGETS", ""));
  std::vector<Target> targets;
  for (std::string name; names >> name;) targets.emplace_back(name);
  return targets.empty() ? usual : targets;
}

// So that even a crash says how to repeat it.
std::string replay;
void report_crash(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, replay.data(), replay.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::logic_error(problem);
}

void require_good_refusal(const std::string& message) {
  static const std::regex form(R"(cannot (.+?)( axis \S+ of)? stage [sx]\d\w*: .+\.\n[A-Z].+\.)");
  // These apply to a whole stage.
  static const std::regex no_axis(
      "inline|double-buffer|pipeline|swizzle|vectorize the stores of|"
      ".* the storage of|prefetch in|copy the tiling .*|share the loops .*");
  std::smatch parts;
  require(std::regex_match(message, parts, form) &&
              (parts[2].matched || std::regex_match(parts[1].str(), no_axis)),
          "this error lacks a stage, an axis or a remedy: " + message);
}

void require_round_trip(const ir::Program& program) {
  require(ir::SameProgram()(program, ir::parse_program(ir::to_text(program))),
          "printing and parsing changed the program");
}

void require_equal(const Tensor& tensor, const Array& actual, const Array& expected) {
  const std::vector<double> got = actual.values();
  const std::vector<double> wanted = expected.values();
  const int bytes = tensor.type().bytes();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const bool same = tensor.type().is_float()
                          ? got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))
                          : std::memcmp(actual.data<char>() + i * bytes,
                                        expected.data<char>() + i * bytes, bytes) == 0;
    if (same) continue;
    require(false,
            fmt::format("element {} of {} is {}, not {}", i, tensor.name(), got[i], wanted[i]));
  }
}

struct Tally {
  int passed = 0;
  int refused = 0;
  int failed = 0;
  int unchecked = 0;                    // This machine lacks a tool that the emulator needs.
  std::size_t refusals = 0;             // With those of the choices that were taken back.
  std::map<std::string, int> features;  // How many legal schedules had each.
};

void count_features(const ir::Program& program, Tally& tally) {
  std::set<std::string> found;
  for (const ir::Function& function : program.functions) {
    for (const ir::Buffer& buffer : function.allocations) {
      if (buffer->scope == ir::Scope::shared) found.insert("shared");
    }
    ir::walk(function.body, [&](const ir::Stmt& stmt) {
      if (const auto* group = stmt.as<ir::Collective>())
        found.insert(group->prefixes.empty() ? "allreduce" : "scan");
      const auto* loop = stmt.as<ir::For>();
      if (loop != nullptr && loop->kind == ir::LoopKind::vectorized) found.insert("vector");
    });
  }
  for (const std::string& feature : found) ++tally.features[feature];
}

// Returns false if the target cannot be checked here.
bool run(const Problem& problem, const Operator& op, const Target& target, std::uint64_t seed) {
  std::optional<std::vector<Array>> expected;
  const auto is_bad_index = [](const InputError& error) {
    return std::strstr(error.what(), "out of range") != nullptr;
  };
  try {
    expected = tensor::evaluate(problem.parameters, problem.arguments);
  } catch (const InputError& error) {
    if (!is_bad_index(error)) throw;
  }
  const auto inspect = [&](const ir::Program& program) {
    require_round_trip(program);
    // The emulator runs neither ptxas nor SPIR-V's generator, so some cases go on to a binary.
    if (!target.is_gpu() || !Random(~seed).percent(25)) return;
    const std::string binary =
        driver::backend_of(target).emit(program, target.info(), Format::binary);
    require(!binary.empty(), "the binary is empty");
  };
  const CheckOptions options{.seed = seed, .assemble = false, .compare = false, .verify = true};
  const CheckReport report = driver::check_edited(op, target, problem.arguments, options, inspect);
  if (report.ran_on == CheckReport::RanOn::nothing) return false;
  if (!expected && test::caught_stray_index(report)) return true;
  require(report.ok, report.to_string());
  require(expected.has_value(), "an index out of range went unreported");
  for (std::size_t i = 0; i < problem.outputs.size(); ++i) {
    require_equal(problem.outputs[i], report.outputs[i], (*expected)[i]);
  }
  return true;
}

void try_seed(std::uint64_t seed, const Target& target, Tally& tally) {
  Random random(seed);
  const Problem problem = random_problem(random);
  RandomSchedule made{Schedule(problem.outputs)};
  const auto describe = [&] {
    return fmt::format("{}{}{}\n", replay, problem.description, fmt::join(made.steps, "\n"));
  };
  try {
    schedule_randomly(problem, target, random, made);
    tally.refusals += made.refusals.size();
    std::ranges::for_each(made.refusals, require_good_refusal);
    if (!made.legal) {
      ++tally.refused;
      return;
    }
    const Operator op(made.schedule, problem.parameters);
    try {
      const ir::Program loops = driver::lower(op, target);
      if (std::getenv("WARPFOLD_FUZZ_VERBOSE") != nullptr) {
        fmt::print(stderr, "{}{}", describe(), ir::to_text(loops));
      }
      require_round_trip(loops);
      ++(run(problem, op, target, seed) ? tally.passed : tally.unchecked);
      count_features(loops, tally);
    } catch (const ScheduleError& error) {
      require_good_refusal(error.what());
      ++tally.refusals;
      ++tally.refused;
    }
  } catch (const std::exception& error) {
    ++tally.failed;
    ADD_FAILURE() << "fault: " << error.what() << describe();
  }
}

void for_each_seed(const std::function<void(std::uint64_t, const Target&)>& attempt,
                   const std::vector<Target>& usual = representative_targets()) {
  const std::string seeds =
      setting("WARPFOLD_FUZZ_SEEDS", test::is_full_run() ? "0..2000" : "0..100");
  const std::size_t dots = seeds.find("..");
  const std::uint64_t first = std::stoull(seeds);
  const std::uint64_t end =
      dots == std::string::npos ? first + 1 : std::stoull(seeds.substr(dots + 2));
  const std::vector<Target> targets = chosen_targets(usual);
  for (const int signal : {SIGSEGV, SIGABRT, SIGFPE, SIGILL, SIGTERM})
    std::signal(signal, report_crash);
  for (std::uint64_t seed = first; seed < end; ++seed) {
    const Target& target = targets[seed % targets.size()];
    replay =
        fmt::format("\nWARPFOLD_FUZZ_SEEDS={} WARPFOLD_FUZZ_TARGETS={}\n", seed, target.name());
    attempt(seed, target);
  }
}

TEST(Regression, AnIllegalSelectAndAWidenedScalarLoadFromLlvmAreNoFaults) {
  if (std::ranges::count(representative_targets(), "rocm:gfx942", &Target::name) == 0) {
    GTEST_SKIP() << "the rocm back end is not built";
  }
  Tally tally;
  try_seed(1564, "rocm:gfx90a", tally);
  try_seed(1427, "rocm:gfx1201,warp=64", tally);
  EXPECT_EQ(tally.passed, 2);
}

TEST(Fuzz, RandomSchedulesMatchTheReferenceOrAreRefused) {
  std::map<std::string, Tally> tallies;
  int tried = 0;
  for_each_seed([&](std::uint64_t seed, const Target& target) {
    try_seed(seed, target, tallies[target.name()]);
    ++tried;
  });
  int refused = 0;
  for (const auto& [name, t] : tallies) {
    fmt::print("{}: passed {} refused {} failed {} unchecked {} refusals {} {}\n", name, t.passed,
               t.refused, t.failed, t.unchecked, t.refusals, t.features);
    refused += t.refused;
  }
  // A compiler that refused everything would pass otherwise.
  EXPECT_LE(refused, 5 + tried / 5);
}

// The generator gives this seed a masked gather from shared memory, whose loads clang hoists.
TEST(Fuzz, AHoistedLoadThatOnlyABranchUsesIsNoFault) {
  for (const Target& target : representative_targets()) {
    Tally tally;
    if (target.info().kind == "cuda") try_seed(30181, target, tally);
    EXPECT_EQ(tally.failed + tally.refused, 0);
  }
}

// The automatic schedule of this seed reads a copy in registers under a guard that is false.
TEST(Fuzz, AReadThatNeverHappensIsOfNoOtherThreadsElement) {
  constexpr std::uint64_t seed = 310;
  const Target target = representative_targets().back();
  Random random(seed);
  const Problem problem = random_problem(random);
  EXPECT_TRUE(run(problem, auto_schedule(problem.parameters, target), target, seed));
}

TEST(Fuzz, AGatherFromRegistersMayHaveAConstantLane) {
  for (const Target& target : representative_targets()) {
    Tally tally;
    if (target.name() == "rocm:gfx942") try_seed(365, target, tally);
    EXPECT_EQ(tally.failed + tally.refused, 0);
  }
}

void try_automatic_schedules(Problem (*make)(Random&)) {
  for_each_seed([&](std::uint64_t seed, const Target& target) {
    Random random(seed);
    const Problem problem = make(random);
    try {
      run(problem, auto_schedule(problem.parameters, target), target, seed);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "fault: " << error.what() << replay << problem.description;
    }
  });
}

TEST(Fuzz, TensorizedProductsMatchTheReferenceOrAreRefused) {
  const std::vector<std::string> chips = test::matrix_chips();
  if (chips.empty()) GTEST_SKIP() << "no GPU's back end is built";
  int tried = 0;
  int refused = 0;
  const auto attempt = [&](std::uint64_t seed, const Target& target) {
    Random random(seed);
    const auto [problem, schedule] = random_tiled_product(random);
    ++tried;
    try {
      const Operator op(schedule, problem.parameters);
      require_round_trip(driver::lower(op, target));
      run(problem, op, target, seed);
    } catch (const ScheduleError& error) {
      ++refused;
      if (std::getenv("WARPFOLD_FUZZ_VERBOSE") != nullptr) fmt::print("{}\n", error.what());
    } catch (const std::exception& error) {
      ADD_FAILURE() << "fault: " << error.what() << replay << problem.description;
    }
  };
  for_each_seed(attempt, {chips.begin(), chips.end()});
  EXPECT_LE(refused, 5 + tried / 5);
}

TEST(Fuzz, AutomaticSchedulesMatchTheReference) { try_automatic_schedules(random_problem); }
TEST(Fuzz, AutomaticProductsMatchTheReference) { try_automatic_schedules(random_product); }

}  // namespace
}  // namespace warpfold::fuzz
