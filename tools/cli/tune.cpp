#include "warpfold/tune.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "tools/cli/commands.h"
#include "tools/cli/json.h"

namespace warpfold::cli {
namespace {

void draw_bar(const TuneReport& report, double seconds) {
  constexpr int width = 30;
  const auto done = static_cast<std::size_t>(width * std::min(report.seconds / seconds, 1.0));
  fmt::print(stderr, "\r[{:<{}}] {:.0f} of {:.0f} s, {} candidates, {:.2f} times as fast ",
             std::string(done, '#'), width, report.seconds, seconds, report.candidates,
             report.speedup);
}

}  // namespace

ExitStatus tune_command(const Options& options) {
  const Target target = options.target();
  const Workload workload(options);
  const Instance instance = workload.instantiate(target);
  TuneOptions asked{
      .seconds = options.seconds, .threads = options.threads, .sizes = instance.values};
  if (!workload.inputs().empty()) asked.inputs = instance.arguments(workload.inputs());
  const bool watched = isatty(STDERR_FILENO) != 0;
  asked.progress = [&](const TuneReport& report) {
    if (watched) draw_bar(report, options.seconds);
    return true;
  };
  const TuneReport report =
      tune([&](const Target& on) { return workload.instantiate(on).op; }, target, asked);
  if (watched) fmt::print(stderr, "\n");

  if (options.json) {
    const Json object{{"what", options.what},          {"target", target.name()},
                      {"seconds", report.seconds},     {"candidates", report.candidates},
                      {"refused", report.refused},     {"wrong", report.wrong},
                      {"before_ms", report.before_ms}, {"speedup", report.speedup},
                      {"knobs", report.knobs},         {"file", report.file}};
    print_json(object);
    return success;
  }
  fmt::print(
      "{} on {}: timed {} candidates in {:.0f} s; {} more were illegal, and {} gave other "
      "results\n",
      options.what, target.name(), report.candidates, report.seconds, report.refused, report.wrong);
  if (report.speedup == 1) {
    fmt::print("None beat the present {:.4g} ms.\n", report.before_ms);
    return success;
  }
  fmt::print("{:.2f} times as fast as the {:.4g} ms before, with", report.speedup,
             report.before_ms);
  for (const auto& [knob, value] : report.knobs) fmt::print(" {}={}", knob, value);
  fmt::print(". Recorded in {}\n", report.file);
  return success;
}

}  // namespace warpfold::cli
