#include "driver/check/launches.h"

#include <fmt/core.h>

#include <algorithm>

#include "driver/jit.h"

namespace warpfold {
namespace driver {
namespace {

std::int64_t rounded_up(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step * step;
}

// Blocks are resident whole, as many as the scarcest resource allows.
double occupancy(const codegen::Multiprocessor& unit, int warp_size, const LaunchReport& launch,
                 int registers) {
  const std::int64_t warps = rounded_up(launch.threads, warp_size) / warp_size;
  const std::int64_t by_registers =
      unit.registers / rounded_up(std::max(registers, 1), unit.register_step);
  std::int64_t blocks = std::min<std::int64_t>(by_registers, unit.warps) * unit.schedulers / warps;
  blocks = std::min<std::int64_t>(blocks, unit.blocks);
  if (const std::int64_t shared = launch.shared_bytes + unit.reserved_bytes; shared > 0) {
    blocks = std::min(blocks, unit.shared_bytes / shared);
  }
  return static_cast<double>(blocks * warps) / (unit.warps * unit.schedulers);
}

class RecordingModule final : public runtime::Module {
 public:
  RecordingModule(std::unique_ptr<runtime::Module> module, const ir::Program& program,
                  Target target, std::vector<codegen::Resources> used,
                  std::function<Counters()> counted, std::function<void(LaunchReport)> record)
      : module_(std::move(module)),
        target_(std::move(target)),
        used_(std::move(used)),
        counted_(std::move(counted)),
        record_(std::move(record)) {
    for (const ir::Function& function : program.functions) names_.push_back(function.name);
  }

  void launch(const runtime::LaunchCall& call) override {
    const Counters before = counted_ ? counted_() : Counters();
    module_->launch(call);
    const runtime::Launch& planned = call.code.launches[call.index];
    LaunchReport report{.name = names_[call.index],
                        .blocks = call.blocks,
                        .threads = planned.threads,
                        .shared_bytes = planned.scratch_bytes.evaluate(call.slots),
                        .multiprocessors = target_.multiprocessors()};
    if (counted_) {
      report.read_bytes = counted_().global_read_bytes - before.global_read_bytes;
      report.written_bytes = counted_().global_written_bytes - before.global_written_bytes;
    }
    if (!used_.empty()) {
      const codegen::Resources& used = used_.at(call.index);
      report.shared_bytes += used.shared_bytes;
      report.registers = used.registers;
      if (const auto unit = backend_of(target_).multiprocessor(target_.info())) {
        report.occupancy = occupancy(*unit, target_.warp_size(), report, used.registers);
      }
    }
    record_(std::move(report));
  }

 private:
  std::unique_ptr<runtime::Module> module_;
  Target target_;
  std::vector<codegen::Resources> used_;
  std::function<Counters()> counted_;
  std::function<void(LaunchReport)> record_;
  std::vector<std::string> names_;
};

}  // namespace

std::unique_ptr<runtime::Module> recording(std::unique_ptr<runtime::Module> module,
                                           const ir::Program& program, const Target& target,
                                           std::vector<codegen::Resources> used,
                                           std::function<Counters()> counted,
                                           std::function<void(LaunchReport)> record) {
  return std::make_unique<RecordingModule>(std::move(module), program, target, std::move(used),
                                           std::move(counted), std::move(record));
}

}  // namespace driver

std::string LaunchReport::to_string() const {
  std::string text =
      fmt::format("{}: {} block{} of {} threads", name, blocks, blocks == 1 ? "" : "s", threads);
  if (read_bytes && written_bytes) {
    text += fmt::format(", read {} B, written {} B", *read_bytes, *written_bytes);
  }
  if (shared_bytes > 0) text += fmt::format(", shared {} B", shared_bytes);
  if (registers) text += fmt::format(", registers {}", *registers);
  if (occupancy) text += fmt::format(", occupancy {:.0f}%", *occupancy * 100);
  if (leaves_chip_idle()) {
    text += fmt::format("; at these sizes {} of {} multiprocessors are idle",
                        multiprocessors - blocks, multiprocessors);
  }
  return text;
}

}  // namespace warpfold
