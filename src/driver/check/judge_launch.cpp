#include "driver/check/judge_launch.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "codegen/emulator/machine.h"
#include "driver/check/kernel_files.h"

namespace warpfold::driver {
namespace {

using namespace codegen::emulator;
using Regions = std::vector<Region>;

/// The same buffers, with memory of their own where they can be written.
class Copies {
 public:
  explicit Copies(Regions originals) : regions(std::move(originals)) {
    for (Region& r : regions) {
      if (r.is_read_only()) continue;
      r.origin = storage_.emplace_back(r.origin + r.begin, r.origin + r.end).data() - r.begin;
    }
  }
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;

  Regions regions;

 private:
  std::deque<std::vector<std::byte>> storage_;
};

/// The name of the first element that differs.
std::optional<std::string> first_difference(const Regions& first, const Regions& second) {
  for (std::size_t i = 0; i < first.size(); ++i) {
    const Region& region = first[i];
    std::byte* const end = region.origin + region.end;
    const std::byte* const at =
        std::mismatch(region.origin + region.begin, end, second[i].origin + region.begin).first;
    if (at != end) return region.element_name(region.element_at(at - region.origin));
  }
  return std::nullopt;
}

class Judge {
 public:
  Judge(const Image& image, const Launch& launch, const Regions& buffers,
        const KernelCheckOptions& options)
      : image_(image), launch_(launch), buffers_(buffers), options_(options), start_(buffers) {}

  CheckReport report() {
    const Run first = run(buffers_, options_.seed, &doubts_);
    std::vector<Fault> faults = first.log.faults();
    std::optional<std::string> unstable;
    if (faults.empty()) {
      const Copies copies(start_.regions);
      faults = run(copies.regions, options_.seed ^ 1, &doubts_).log.faults();
      unstable = first_difference(buffers_, copies.regions);
    }
    if (doubts_.size() > 0 && (!faults.empty() || unstable || doubts_matter())) {
      faults = faults_with_every_race();
    }
    // Atomic operations happen in another order under another seed, and may then round otherwise.
    if (faults.empty() && unstable && !first.used_atomics) {
      faults.push_back({Fault::Kind::unstable_result,
                        fmt::format("{} changes with the seed: it depends on an absent lane or on "
                                    "a value that was never set",
                                    *unstable)});
    }
    return {.ran_on = CheckReport::RanOn::emulator,
            .ok = faults.empty(),
            .faults = std::move(faults),
            .kernels = 1,
            .counters = first.counters};
  }

 private:
  Run run(Regions regions, std::uint64_t seed, DoubtfulReads* doubts) const {
    Run state{.thorough = true, .seed = seed, .loop_limit = options_.loop_limit, .doubts = doubts};
    Surroundings surroundings{.kernel = readable_name(image_.entries()[launch_.entry].name)};
    for (Region& region : regions) {
      if (!region.name.empty()) surroundings.buffers.push_back(&region);
    }
    execute(image_, launch_, std::move(surroundings), state);
    return state;
  }

  std::array<std::uint64_t, 2> seeds() const { return {options_.seed, options_.seed ^ 1}; }

  /// Whether anything changes when the reads that may race give poison values, of either sign.
  bool doubts_matter() {
    const std::size_t known = doubts_.size();
    doubts_.poisoned = true;
    return std::ranges::any_of(seeds(), [&](std::uint64_t seed) {
      const Copies copies(start_.regions);
      return !run(copies.regions, seed, &doubts_).log.faults().empty() || doubts_.size() != known ||
             first_difference(buffers_, copies.regions);
    });
  }

  std::vector<Fault> faults_with_every_race() const {
    for (const std::uint64_t seed : seeds()) {
      std::vector<Fault> faults = run(Copies(start_.regions).regions, seed, nullptr).log.faults();
      if (!faults.empty()) return faults;
    }
    return {};
  }

  const Image& image_;
  const Launch& launch_;
  const Regions& buffers_;
  const KernelCheckOptions& options_;
  const Copies start_;
  DoubtfulReads doubts_;
};

}  // namespace

CheckReport judge_launch(const Image& image, const Launch& launch, const Regions& buffers,
                         const KernelCheckOptions& options) {
  return Judge(image, launch, buffers, options).report();
}

}  // namespace warpfold::driver
