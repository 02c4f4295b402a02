#include "tools/cli/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "driver/jit.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/pipeline.h"
#include "tools/cli/json.h"
#include "tools/cli/npy.h"
#include "tools/cli/onnx.h"
#include "tools/cli/profile.h"
#include "tools/cli/timing.h"
#include "warpfold/check.h"

namespace warpfold::cli {
namespace {

Device device_of(const Target& target, std::string_view remedy) {
  if (target.has_device()) return {target.device_kind()};
  std::string reason;
  try {
    const DeviceInfo found = devices(target.device_kind()).at(0);
    reason = fmt::format("{} is {} ({})", found.device.name(), found.name, found.arch);
  } catch (const Error& error) {
    reason = error.what();
    if (reason.ends_with('.')) reason.pop_back();
  }
  throw Error(fmt::format("no device here runs {}: {}.\n{}", target.name(), reason, remedy));
}

Device device_to_run_on(const Target& target, const Options& options) {
  if (options.emulate && target.is_gpu()) return {};
  return device_of(target, "Add --emulate to run its code on the CPU instead.");
}

Device device_to_time(const Target& target) {
  return device_of(
      target, "Only a device gives times. `warpfold check` counts memory traffic without one.");
}

std::vector<Array> moved_to(Device device, std::vector<Array> arrays) {
  if (device == Device{}) return arrays;
  for (Array& array : arrays) array = array.to(device);
  return arrays;
}

/// A kernel with its inputs and outputs on a device.
struct Call {
  Call(const Instance& instance, const Target& target, Device device, bool emulate,
       std::vector<Array> host_inputs)
      : kernel(compile(instance.op, target, {.emulate = emulate})),
        inputs(moved_to(device, std::move(host_inputs))) {
    outputs = kernel.allocate_outputs(instance.arguments(inputs));
    // An output that may overwrite an input does.
    std::map<ir::Buffer, Array> given;
    auto input = inputs.begin();
    auto output = outputs.begin();
    for (const ir::ProgramParameter& parameter : instance.parameters) {
      if (parameter.role == ir::ProgramParameter::Role::input) given[parameter.buffer] = *input++;
      if (parameter.overwritten) *output = given.at(parameter.overwritten);
      if (parameter.role == ir::ProgramParameter::Role::output) ++output;
    }
    arguments = instance.arguments(inputs, outputs);
  }

  Kernel kernel;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  std::vector<Argument> arguments;
};

Json to_json(const BackendStatus& status) {
  Json found = Json::array();
  for (const DeviceInfo& info : status.devices) {
    found.push_back({{"device", info.device.name()},
                     {"name", info.name},
                     {"arch", info.arch},
                     {"warp_size", info.warp_size},
                     {"multiprocessors", info.multiprocessors}});
  }
  return {{"kind", status.kind},
          {"built", status.built},
          {"can_compile", status.can_compile},
          {"toolchain", status.toolchain},
          {"devices", found},
          {"device_problem", status.device_problem}};
}

Json to_json(const LaunchReport& launch) {
  Json object{{"name", launch.name},
              {"blocks", launch.blocks},
              {"threads", launch.threads},
              {"shared_bytes", launch.shared_bytes},
              {"leaves_chip_idle", launch.leaves_chip_idle()}};
  if (launch.read_bytes) object["read_bytes"] = *launch.read_bytes;
  if (launch.written_bytes) object["written_bytes"] = *launch.written_bytes;
  if (launch.registers) object["registers"] = *launch.registers;
  if (launch.occupancy) object["occupancy"] = *launch.occupancy;
  return object;
}

Json to_json(const CheckReport& report) {
  constexpr std::array places{"nothing", "device", "emulator"};
  Json object{{"target", report.target},
              {"ran_on", places.at(static_cast<std::size_t>(report.ran_on))},
              {"ok", report.ok},
              {"kernels", report.kernels}};
  if (!report.not_checked.empty()) object["not_checked"] = report.not_checked;
  if (report.error) object["error"] = *report.error;
  if (const std::optional<Counters>& counters = report.counters) {
    object["global_read_bytes"] = counters->global_read_bytes;
    object["global_written_bytes"] = counters->global_written_bytes;
    object["narrowest_access"] = counters->narrowest_access;
    object["widest_access"] = counters->widest_access;
    object["sectors"] = counters->sectors;
    object["min_sectors"] = counters->min_sectors;
    object["bank_conflicts"] = counters->bank_conflicts;
    object["barriers"] = counters->barriers;
    object["cross_lane_operations"] = counters->cross_lane_operations;
  }
  if (report.registers) object["registers"] = *report.registers;
  if (report.spill_bytes) object["spill_bytes"] = *report.spill_bytes;
  object["faults"] = Json::array();
  for (const Fault& fault : report.faults) {
    object["faults"].push_back({{"kind", fault.name()}, {"message", fault.message}});
  }
  object["notes"] = report.notes;
  for (const LaunchReport& launch : report.launches) object["launches"].push_back(to_json(launch));
  return object;
}

void print_report(const CheckReport& report, const Options& options) {
  if (options.json) {
    print_json(to_json(report));
  } else {
    fmt::print("{}\n", report.to_string());
  }
}

std::function<CheckReport(const Target&)> checker_of(const Options& options) {
  if (is_onnx(options)) {
    return [&, workload = OnnxWorkload(options, true, options.seed)](const Target& target) {
      return workload.check(
          target, {.seed = options.seed, .emulate = options.emulate, .compare = options.compare});
    };
  }
  return [&, workload = Workload(options)](const Target& target) {
    const Instance instance = workload.instantiate(target);
    const std::vector<Argument> inputs =
        workload.inputs().empty() ? std::vector<Argument>() : instance.arguments(workload.inputs());
    return check(instance.op, target, inputs,
                 {.sizes = instance.values,
                  .seed = options.seed,
                  .emulate = options.emulate,
                  .compare = options.compare});
  };
}

void describe_kernels(const Operator& op, const Target& target, int variant) {
  const ir::Program program = driver::run_passes(driver::lower(op, target, variant), target, false);
  const std::vector<codegen::Resources> used =
      driver::backend_of(target).resources(program, target.info());
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    const ir::Function& function = program.functions[i];
    const std::optional<std::int64_t> blocks = ir::as_integer(function.grid[0]);
    Json object{{"target", target.name()},
                {"kernel", ir::signature_of(program, i).symbol},
                {"blocks", blocks ? Json(*blocks) : Json(function.grid[0].to_string())},
                {"threads", function.threads[0]}};
    if (i < used.size()) {
      object["registers"] = used[i].registers;
      object["spill_bytes"] = used[i].spill_bytes;
      object["shared_bytes"] = used[i].shared_bytes + function.placed_bytes();
    }
    print_json(object);
  }
}

void expect_files(const Options& options, bool has_inputs, std::size_t outputs) {
  if (!has_inputs) throw InputError("run reads its inputs from files. Add -i IN.npy for each");
  if (options.outputs.size() != outputs) {
    throw InputError(fmt::format("{} has {} output{}. Give one -o for each", options.what, outputs,
                                 outputs == 1 ? "" : "s"));
  }
}

std::vector<Array> run_operator(const Target& target, const Options& options) {
  const Workload workload(options);
  const Instance instance = workload.instantiate(target);
  expect_files(options, workload.inputs().size() == instance.input_shapes.size(),
               std::ranges::count(instance.parameters, ir::ProgramParameter::Role::output,
                                  &ir::ProgramParameter::role));
  const Device device = device_to_run_on(target, options);
  const Call call(instance, target, device, options.emulate && target.is_gpu(), workload.inputs());
  call.kernel.run(call.arguments, {.threads = options.threads});
  synchronize(device);
  return call.outputs;
}

std::vector<Array> run_model(const Target& target, const Options& options) {
  const OnnxWorkload workload(options, false);
  expect_files(options, workload.inputs().size() == workload.file().inputs().size(),
               workload.file().output_names().size());
  const Device device = device_to_run_on(target, options);
  const Model model = compile(workload.builder(), target, {.emulate = options.emulate});
  std::vector<Array> outputs =
      model(moved_to(device, workload.inputs()), {.threads = options.threads});
  synchronize(device);
  return outputs;
}

/// Times `call`, which reads `inputs` and leaves its results in `outputs`. `profile` may be null.
void report_times(const Target& target, const Options& options, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs, const std::function<void()>& call,
                  const Json& profile = {}) {
  const Device device{target.device_kind()};
  const std::vector<double> times = time_calls(device, call);
  std::vector<std::vector<std::int64_t>> shapes;
  for (const Array& input : inputs) shapes.push_back(input.shape());
  double bytes = 0;
  for (const std::vector<Array>* arrays : {&inputs, &outputs}) {
    for (const Array& array : *arrays) {
      bytes += static_cast<double>(array.size()) * array.type().bytes();
    }
  }
  const auto percentile = [&](std::size_t percent) { return times[times.size() * percent / 100]; };
  const double gb_per_s = bytes / percentile(50) / 1e6;
  const std::string device_name = devices(device.kind).at(0).name;
  const std::string type = inputs.empty() ? "" : inputs[0].type().name();
  if (options.json) {
    Json object{{"what", options.what},     {"target", target.name()},
                {"device", device_name},    {"dtype", type},
                {"shapes", shapes},         {"median_ms", percentile(50)},
                {"p10_ms", percentile(10)}, {"p90_ms", percentile(90)},
                {"samples", times.size()},  {"gb_per_s", gb_per_s}};
    if (!target.is_gpu()) object["threads"] = options.threads;
    if (!profile.is_null()) object.update(profile);
    print_json(object);
    return;
  }
  fmt::print("{} {}", options.what, type);
  for (const auto& shape : shapes) fmt::print(" [{}]", fmt::join(shape, ", "));
  fmt::print(" on {} ({}): median {:.4g} ms (10% to 90%: {:.4g} to {:.4g}), {:.1f} GB/s\n",
             target.name(), device_name, percentile(50), percentile(10), percentile(90), gb_per_s);
  if (!profile.is_null()) print_profile(profile);
}

std::vector<passes::Pass> passes_named(const std::vector<std::string>& names) {
  const std::span<const passes::Pass> all = passes::pipeline();
  std::vector<passes::Pass> chosen;
  for (const std::string& name : names) {
    if (name == "all") {
      std::ranges::copy_if(all, std::back_inserter(chosen),
                           std::not_fn(&passes::Pass::only_if_confined));
    } else if (const auto found = std::ranges::find(all, name, &passes::Pass::name);
               found != all.end()) {
      chosen.push_back(*found);
    } else {
      std::vector<std::string_view> known;
      for (const passes::Pass& pass : all) {
        if (std::ranges::count(known, pass.name) == 0) known.push_back(pass.name);
      }
      throw InputError(fmt::format("there is no pass '{}'. Name one of {}, or all", name,
                                   fmt::join(known, ", ")));
    }
  }
  return chosen;
}

}  // namespace

ExitStatus targets_command(const Options& options) {
  // A kind alone must serve even where it has no device, or is not built.
  const std::vector<BackendStatus> all = backend_status();
  std::string only = options.targets.empty() ? "" : options.targets[0];
  if (!only.empty() && std::ranges::count(all, only, &BackendStatus::kind) == 0) {
    only = options.target().info().kind;
  }
  for (const BackendStatus& status : all) {
    if (!only.empty() && status.kind != only) continue;
    if (options.json) {
      print_json(to_json(status));
      continue;
    }
    const char* trouble = status.built ? "cannot compile: " : "not built: ";
    fmt::print("{:7}{}{}\n", status.kind, status.can_compile ? "" : trouble, status.toolchain);
    for (const DeviceInfo& info : status.devices) {
      fmt::print("{:7}device {}: {} ({})\n", "", info.device.name(), info.name, info.arch);
    }
    if (status.built && status.devices.empty()) {
      fmt::print("{:7}no device: {}\n", "", status.device_problem);
    }
  }
  return success;
}

ExitStatus run_command(const Options& options) {
  const Target target = options.target();
  const std::vector<Array> outputs =
      is_onnx(options) ? run_model(target, options) : run_operator(target, options);
  OutputFiles files;
  for (std::size_t i = 0; i < outputs.size(); ++i) write_npy(files, options.outputs[i], outputs[i]);
  files.commit();
  return success;
}

ExitStatus check_command(const Options& options) {
  if (wants_kernel_file(options)) {
    const CheckReport report = check_kernel_file(options);
    print_report(report, options);
    return report.ok ? success : failure;
  }
  const bool named = !options.targets.empty();
  const std::vector<Target> targets =
      named ? std::vector<Target>(options.targets.begin(), options.targets.end())
            : representative_targets();
  const auto check_on = checker_of(options);

  // A target that the user did not name may refuse the input, as a CPU refuses IR with threads.
  // Refusals wait for a target that accepts it: if none does, the input itself is at fault.
  std::vector<CheckReport> waiting;
  bool accepted = false;
  bool ran = false;
  bool failed = false;
  for (const Target& target : targets) {
    try {
      waiting.push_back(check_on(target));
      accepted = true;
    } catch (const InputError& error) {
      // An operator is scheduled for each target, so an illegal schedule is never excused.
      const bool illegal = dynamic_cast<const ScheduleError*>(&error) != nullptr;
      if (named || (illegal && by_name::find_operator(options.what) != nullptr)) throw;
      waiting.push_back({.target = target.name(), .not_checked = error.what()});
    }
    if (!accepted) continue;
    for (const CheckReport& report : std::exchange(waiting, {})) {
      print_report(report, options);
      const bool checked = report.ran_on != CheckReport::RanOn::nothing;
      ran |= checked;
      failed |= !report.ok && (checked || named);
    }
    std::fflush(stdout);
  }
  if (!waiting.empty()) throw InputError(waiting.front().not_checked);
  return ran && !failed ? success : failure;
}

ExitStatus bench_command(const Options& options) {
  const Target target = options.target();
  const RunOptions run_options{.threads = options.threads};
  if (is_onnx(options)) {
    const OnnxWorkload workload(options, true);
    const std::vector<Array> inputs = moved_to(device_to_time(target), workload.inputs());
    const Model model = compile(workload.builder(), target);
    std::vector<Array> outputs;
    report_times(
        target, options, inputs, outputs, [&] { model.run(inputs, outputs, run_options); },
        options.profile ? profile_of(model, inputs, 10, options.threads) : Json());
    return success;
  }
  if (options.profile) throw InputError("--profile lists a model's layers. Name an .onnx file");
  const Workload workload(options);
  const Instance instance = workload.instantiate(target);
  const Device device = device_to_time(target);
  const Call call(instance, target, device, false,
                  workload.inputs().empty() ? instance.generate_inputs() : workload.inputs());
  report_times(target, options, call.inputs, call.outputs,
               [&] { call.kernel.run(call.arguments, run_options); });
  return success;
}

ExitStatus compile_command(const Options& options) {
  if (options.outputs.empty() && !options.json && options.format == Format::binary) {
    throw InputError("a binary needs a file. Add -o FILE, or -o - for standard output");
  }
  const Target target = options.target();
  const std::vector<Operator> ops = is_onnx(options) ? OnnxWorkload(options, false).kernels(target)
                                                     : std::vector{Workload(options).make(target)};
  if (!options.outputs.empty() || !options.json) {
    if (options.format == Format::binary && ops.size() != 1) {
      throw InputError(
          fmt::format("a binary holds one of the {} kernels. Add --set kernel=N", ops.size()));
    }
    std::string code;
    for (const Operator& op : ops) code += emit(op, target, options.format, options.variant);
    OutputFiles files;
    files.write(options.outputs.empty() ? "-" : options.outputs[0], {code});
    files.commit();
  }
  for (const Operator& op : ops) {
    if (options.json) describe_kernels(op, target, options.variant);
  }
  return success;
}

ExitStatus opt_command(const Options& options) {
  const Target target = options.target();
  const std::vector<passes::Pass> chosen = passes_named(options.passes);
  const ir::IntrinsicRules rules = driver::backend_of(target).rules(target.info());
  ir::Program program = read_ir_file(options.what).program;
  std::string text;
  for (const passes::Pass& pass : chosen) {
    program = passes::run_pass(pass, std::move(program), target.info(), rules);
    ir::verify(program);
    if (options.print_after_all)
      text += fmt::format("// after {}\n{}", pass.name, to_text(program));
  }
  if (text.empty()) text = to_text(program);
  OutputFiles files;
  files.write(options.outputs.empty() ? "-" : options.outputs[0], {text});
  files.commit();
  return success;
}

}  // namespace warpfold::cli
