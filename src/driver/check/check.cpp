#include "driver/check/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "arith/simplify.h"
#include "codegen/abandonable.h"
#include "codegen/emulator/emulator.h"
#include "driver/check/compare.h"
#include "driver/check/formulas.h"
#include "driver/check/ir_text.h"
#include "driver/check/launches.h"
#include "driver/check/mirror.h"
#include "driver/check/samples.h"
#include "driver/jit.h"
#include "ir/text.h"
#include "runtime/arguments.h"
#include "runtime/driver.h"
#include "runtime/index_error.h"
#include "tensor/reference.h"
#include "warpfold/tune.h"

namespace warpfold {
namespace driver {
namespace {

using codegen::emulator::Findings;
using codegen::emulator::Guards;
using runtime::view_of;
using RanOn = CheckReport::RanOn;
using Role = runtime::PlanParameter::Role;

/// This machine cannot emulate the target, whatever the operator.
class CannotEmulate : public Error {
 public:
  using Error::Error;
};

CheckOptions faults_only(CheckOptions options) {
  options.assemble = options.compare = false;
  return options;
}

/// False for a kernel that has blocks only if an output and the input that it may overwrite lie
/// apart. In a check they never do.
bool is_launched(const ir::Function& function) {
  const Expr blocks = ir::rewrite(function.grid[0], [](const Expr& e) {
    return e->op == ir::Op::address ? ir::constant(e->type, 0) : e;
  });
  return !ir::contains(function.grid[0], ir::Op::address) ||
         !ir::is_constant(arith::simplify(blocks), 0);
}

// What matrix units add to the rounding that a definition shows.
struct UnitRounding {
  UnitRounding(const ir::Program& program, Math math) {
    const auto allow = [&](double share, bool of_factors) {
      tolerance = std::max(tolerance, share);
      rounds_factors = rounds_factors || of_factors;
    };
    for (const ir::Function& function : program.functions) {
      ir::walk(function.body, [&](const ir::Stmt& stmt) {
        const auto* product = stmt.as<ir::MatrixProduct>();
        if (product == nullptr || !product->sums->type.is_float()) return;
        // A unit may cut off the last bits of every sum.
        allow(0x1p-10, false);
        if (math >= Math::tf32) allow(math == Math::bf16 ? 0x1p-5 : 0x1p-7, true);
        // A sweep rounds its weights.
        if (product->left_in_lanes)
          allow(ir::unwidened(product->left)->type == bf16 ? 0x1p-7 : 0x1p-10, true);
      });
    }
  }

  double tolerance = 0;
  bool rounds_factors = false;  ///< If so, the reference's own bounds do not hold.
};

class Check {
 public:
  Check(const Operator& op, const Target& target, const CheckOptions& options,
        const std::function<void(ir::Program&)>& edit, Guards guards = Guards::none)
      : op_(op),
        target_(target),
        options_(options),
        edit_(edit),
        guards_(guards),
        backend_(backend_of(target)),
        emulated_(target.is_gpu() && (options.emulate || !target.has_device())),
        device_{emulated_ ? Device::Kind::cpu : target.device_kind()},
        kernel_(make_jit_kernel(op, target, device_.kind, options.verify,
                                [this](const ir::Program& program, runtime::Code& code) {
                                  return load(program, code);
                                })) {}

  CheckReport run(const std::vector<Argument>& inputs) {
    for (std::size_t i = 0; i < parameters().size(); ++i) {
      if (parameters()[i].role == Role::output) outputs_.push_back(i);
    }
    bind(inputs);
    Findings findings = call(options_.seed, report_.outputs);
    report_.launches = launches_;
    report_.target = target_.name();
    report_.ran_on = emulated_ ? RanOn::emulator : RanOn::device;
    if (emulated_) report_.counters = findings.counters;
    report_.faults = std::move(findings.faults);
    if (bad_index_ && report_.faults.empty()) {
      add(explain_bad_index());
      return std::move(report_);
    }
    if (program_ && guards_ == Guards::none) try_guards();
    if (options_.compare && report_.faults.empty()) try_another_seed();
    if (options_.compare && op_.variants().empty() && !edit_) try_absent_lanes();
    if (options_.compare && findings.finished && !op_.variants().empty()) try_reference();
    report_.ok = report_.faults.empty();
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const auto note = note_if_vacuous(parameters()[outputs_[i]].name, report_.outputs[i]);
      if (note) report_.notes.push_back(*note);
    }
    return std::move(report_);
  }

 private:
  std::unique_ptr<runtime::Module> load(ir::Program program, runtime::Code& code) {
    if (edit_) edit_(program);
    report_.kernels = static_cast<int>(std::ranges::count_if(program.functions, is_launched));
    std::unique_ptr<runtime::Module> module;
    std::vector<codegen::Resources> resources;
    if (emulated_) {
      module = emulate(program_.emplace(program), options_.assemble ? &resources : nullptr);
    } else {
      code.binary = run_abandonably(backend_, program, target_.info(), &codegen::Backend::loadable);
      module = backend_.load(code);
      if (options_.assemble) {
        resources =
            run_abandonably(backend_, program, target_.info(), &codegen::Backend::resources);
      }
    }
    for (const codegen::Resources& used : resources) {
      report_.registers = std::max(report_.registers.value_or(0), used.registers);
      report_.spill_bytes = std::max(report_.spill_bytes.value_or(0), used.spill_bytes);
    }
    if (!target_.is_gpu()) return module;
    std::function<Counters()> counted;
    if (emulated_) counted = [this] { return checker_.counters(); };
    return recording(module ? std::move(module) : runtime::context_of(device_).load(code), program,
                     target_, std::move(resources), std::move(counted),
                     [this](LaunchReport launch) { launches_.push_back(std::move(launch)); });
  }

  std::unique_ptr<runtime::Module> emulate(const ir::Program& program,
                                           std::vector<codegen::Resources>* resources) {
    try {
      return checker_.load(backend_, program, target_.info(), guards_, resources);
    } catch (const Error&) {
      // Only a missing tool also fails on an empty program. Any other failure is a real error.
      try {
        backend_.checked_code({}, target_.info());
      } catch (const Error& missing) {
        throw CannotEmulate(missing.what());
      }
      throw;
    }
  }

  const std::vector<runtime::PlanParameter>& parameters() const {
    return runtime::plan_of(kernel_).parameters;
  }

  /// Finds an argument on the CPU for every parameter.
  void bind(const std::vector<Argument>& inputs) {
    for (const Argument& input : inputs) {
      if (input.kind != Argument::Kind::tensor || input.device == Device{}) continue;
      throw InputError(fmt::format("cannot check on a tensor that is on {}. Copy it to the CPU",
                                   input.device.name()));
    }
    // A kernel for a device cannot take these arguments, but one with the same plan can.
    runtime::Plan plan = runtime::plan_of(kernel_);
    plan.device = Device::Kind::cpu;
    const Kernel on_host = runtime::make_kernel(std::move(plan));
    if (inputs.empty()) {
      host_ = generate_samples(op_, lower(op_, target_), options_, [&](const Samples& samples) {
        host_ = samples;
        std::vector<Array> outputs;
        call(options_.seed, outputs);
        return !bad_index_;
      });
    } else if (inputs.size() == parameters().size()) {
      host_.arguments = inputs;
    } else {
      host_.arrays = on_host.allocate_outputs(inputs);
      host_.arguments = runtime::with_outputs(runtime::plan_of(on_host), inputs, host_.arrays);
    }
    on_host.workspace_bytes(host_.arguments);  // Refuses bad outputs before they are written.
    // Each run overwrites these afresh, and the reference needs them as they were.
    for (const runtime::PlanParameter& output : parameters()) {
      if (output.overwritten < 0) continue;
      Argument& input = host_.arguments[output.overwritten];
      input = originals_.emplace_back(view_of(input).to({}));
    }
  }

  Findings call(std::uint64_t seed, std::vector<Array>& outputs) {
    std::vector<Argument> arguments = host_.arguments;
    std::vector<std::optional<Mirror>> placed(arguments.size());
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (parameters()[i].role == Role::scalar) continue;
      const Array view = view_of(arguments[i]);
      const int overwritten = parameters()[i].overwritten;
      if (overwritten >= 0) {
        fill(view, view_of(host_.arguments[overwritten]));
      } else if (parameters()[i].role == Role::output) {
        spoil(view, seed);
      }
      arguments[i] = placed[i].emplace(view, device_).array();
      if (overwritten >= 0) arguments[overwritten] = arguments[i];
    }

    checker_.start(seed, options_.loop_limit);
    bad_index_ = false;
    launches_.clear();
    try {
      kernel_.run(arguments);
      synchronize(device_);
    } catch (const runtime::IndexError&) {
      bad_index_ = true;
    }
    Findings findings = checker_.finish();

    for (const std::size_t i : outputs_) {
      placed[i]->write_back();
      outputs.push_back(view_of(host_.arguments[i]).to({}));
    }
    return findings;
  }

  void add(std::optional<Fault> fault) {
    if (fault) report_.faults.push_back(std::move(*fault));
  }

  /// A kernel says only that some index was out of range. The reference can say which.
  Fault explain_bad_index() const {
    Fault fault{Fault::Kind::out_of_range,
                "a kernel met an index out of range, and said so in its error word"};
    if (op_.variants().empty()) return fault;
    try {
      tensor::evaluate(formulas_of(op_), host_.arguments);
      fault.message += ", but the definition reads nothing out of range";
    } catch (const runtime::IndexError& error) {
      fault.message = error.what();
    }
    return fault;
  }

  /// Machine code does not show where local and shared buffers end, so the program runs again with
  /// bounds checks. Shared buffers get them only in IR text, or once some other fault has shown.
  void try_guards() {
    const bool suspect = op_.variants().empty() || !report_.faults.empty();
    const Guards guards = suspect ? Guards::all : Guards::local;
    if (codegen::emulator::add_guards(*program_, guards).tripwires.empty()) return;
    std::vector<Fault> found =
        Check(op_, target_, faults_only(options_), edit_, guards).run(host_.arguments).faults;
    const auto strays = [](const Fault& fault) { return fault.kind == Fault::Kind::out_of_range; };
    std::erase_if(found, std::not_fn(strays));
    if (found.empty()) return;
    std::erase_if(report_.faults, strays);
    report_.faults.insert(report_.faults.begin(), found.begin(), found.end());
  }

  void try_another_seed() {
    std::vector<Array> again;
    report_.faults = call(options_.seed ^ 1, again).faults;
    compare_with(again);
  }

  /// Only IR text has its own shuffles. Lowered collectives never use a padding lane's value.
  void try_absent_lanes() {
    for (const bool negative : {false, true}) {
      if (!report_.faults.empty()) return;
      const auto program = poison_absent_lanes(lower(op_, target_), target_.warp_size(), negative);
      if (!program) return;
      const Operator poisoned = Operator::from_ir(ir::to_text(*program));
      const CheckReport again =
          Check(poisoned, target_, faults_only(options_), edit_).run(host_.arguments);
      report_.faults = again.faults;
      compare_with(again.outputs);
    }
  }

  void compare_with(const std::vector<Array>& again) {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      add(compare_seeds(parameters()[outputs_[i]].name, report_.outputs[i], again[i]));
    }
  }

  void try_reference() {
    const std::vector<Parameter> defined = formulas_of(op_);
    std::vector<Array> wanted;
    std::vector<Array> bounds;
    try {
      wanted =
          tensor::evaluate(defined, host_.arguments, {.in_f64 = true, .error_bounds = &bounds});
    } catch (const runtime::IndexError& error) {
      return add(Fault{Fault::Kind::out_of_range, error.what()});
    }
    double& error = report_.error.emplace(0);
    const UnitRounding unit(lower(op_, target_), target_.math());
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const Reference reference{
          wanted[i], unit.rounds_factors ? std::nullopt : std::optional(bounds[i]), unit.tolerance};
      add(compare_with_reference(defined[outputs_[i]].tensor, report_.outputs[i], reference,
                                 options_, error));
    }
  }

  const Operator& op_;
  const Target& target_;
  const CheckOptions& options_;
  const std::function<void(ir::Program&)> edit_;
  const Guards guards_;
  const codegen::Backend& backend_;
  const bool emulated_;
  const Device device_;
  codegen::emulator::Checker checker_;
  std::optional<ir::Program> program_;  ///< That the emulator runs.
  CheckReport report_;
  Samples host_;
  std::vector<std::size_t> outputs_;    ///< Their positions among the parameters.
  bool bad_index_ = false;              ///< Whether the last call reported an index out of range.
  std::vector<Array> originals_;        ///< Of the inputs that outputs overwrite.
  std::vector<LaunchReport> launches_;  ///< Of the last call.
  Kernel kernel_;
};

/// Native code cannot say where IR text goes out of range, nor stop an endless loop. So the text is
/// first emulated as a GPU's kernel, if it can be one. Returns that report if it shows such a
/// fault.
std::optional<CheckReport> emulate_first(const Operator& op, const std::vector<Argument>& inputs,
                                         CheckOptions options) {
  const std::vector<Target> targets = representative_targets();
  if (targets.empty() || !targets.back().is_gpu()) return std::nullopt;
  options.emulate = true;
  CheckReport report;
  try {
    report = Check(op, targets.back(), faults_only(options), {}).run(inputs);
  } catch (const Error&) {
    return std::nullopt;  // The real run will say so, if the fault is not in using a GPU.
  }
  const bool unsafe = std::ranges::any_of(report.faults, [](const Fault& fault) {
    return fault.kind == Fault::Kind::out_of_range || fault.kind == Fault::Kind::misaligned ||
           fault.kind == Fault::Kind::runaway;
  });
  return unsafe ? std::optional(std::move(report)) : std::nullopt;
}

CheckReport run_check(const Operator& op, const Target& target, const std::vector<Argument>& inputs,
                      const CheckOptions& options, const std::function<void(ir::Program&)>& edit) {
  if (!target.is_gpu() && !target.has_device()) {
    return {.target = target.name(),
            .not_checked = "this processor cannot run it. Check it on one that can"};
  }
  if (!target.is_gpu() && op.variants().empty()) {
    if (std::optional<CheckReport> report = emulate_first(op, inputs, options)) {
      report->target = target.name();
      return std::move(*report);
    }
  }
  try {
    return Check(op, target, options, edit).run(inputs);
  } catch (const CannotEmulate& reason) {
    return {.target = target.name(), .not_checked = reason.what()};
  }
}

}  // namespace

CheckReport check_edited(const Operator& op, const Target& target,
                         const std::vector<Argument>& inputs, const CheckOptions& options,
                         const std::function<void(ir::Program&)>& edit) {
  CheckReport report = run_check(op, target, inputs, options, edit);
  const auto note = [&](const std::vector<std::string>& more) {
    report.notes.insert(report.notes.end(), more.begin(), more.end());
  };
  if (!options.sizes.empty()) note(unknown_sizes(lower(op, target), options));
  if (op.variants().empty() && target.is_gpu() && !edit)
    note(added_barriers(lower(op, target), target));
  note(take_tuning_warnings());
  return report;
}

}  // namespace driver

CheckReport check(const Operator& op, const Target& target, const std::vector<Argument>& inputs,
                  const CheckOptions& options) {
  return driver::check_edited(op, target, inputs, options, {});
}

std::vector<CheckReport> check(const std::function<Operator(const Target&)>& op,
                               const std::vector<Argument>& inputs, const CheckOptions& options) {
  std::vector<CheckReport> reports;
  for (const Target& target : representative_targets()) {
    reports.push_back(check(op(target), target, inputs, options));
  }
  return reports;
}

std::string_view Fault::name() const {
  static constexpr std::array names{"race",
                                    "out_of_range",
                                    "misaligned",
                                    "uninitialized",
                                    "unwritten_output",
                                    "store_to_input",
                                    "divergent_barrier",
                                    "divergent_shuffle",
                                    "wrong_mask",
                                    "unstable_result",
                                    "wrong_result",
                                    "runaway",
                                    "missing_wait"};
  static_assert(names.size() == static_cast<std::size_t>(Kind::missing_wait) + 1);
  return names[static_cast<std::size_t>(kind)];
}

std::string CheckReport::to_string() const {
  if (ran_on == RanOn::nothing) return fmt::format("{}: not checked: {}", target, not_checked);
  std::string text =
      fmt::format("{}: {} {}; kernels {}", target, ok ? "ok" : "FAILED",
                  ran_on == RanOn::device ? "on the device" : "in the emulator", kernels);
  if (error) text += fmt::format(", error {:.2g}", *error);
  if (counters) {
    const Counters& c = *counters;
    text += fmt::format(
        ", read {} B, written {} B, accesses {} to {} B, sectors {} (least {}), bank conflicts {}, "
        "barriers {}, cross-lane {}",
        c.global_read_bytes, c.global_written_bytes, c.narrowest_access, c.widest_access, c.sectors,
        c.min_sectors, c.bank_conflicts, c.barriers, c.cross_lane_operations);
  }
  if (registers) text += fmt::format(", registers {}", *registers);
  if (spill_bytes) text += fmt::format(", spills {} B", *spill_bytes);
  for (const Fault& fault : faults) text += fmt::format("\n  {}: {}", fault.name(), fault.message);
  for (const std::string& note : notes) text += "\n  note: " + note;
  for (const LaunchReport& launch : launches) text += "\n  kernel " + launch.to_string();
  return text;
}

}  // namespace warpfold
