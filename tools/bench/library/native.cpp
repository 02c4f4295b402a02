// The library as native.py calls it: a kernel bound to the caller's buffers, behind a C interface.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "schedules/named/table.h"
#include "tools/bench/library/native.h"
#include "warpfold/check.h"
#include "warpfold/ops/named.h"

namespace warpfold::bench {

struct CallDescription {
  const char* name;
  const char* target;
  const char* const* settings;
  const BufferDescription* buffers;  ///< The inputs, then the outputs.
  int setting_count;
  int input_count;
  int buffer_count;
  int threads;
  int run_time_sizes;  ///< If not 0, each distinct size becomes a variable.
};

struct BoundKernel {
  Kernel kernel;
  std::vector<Array> given;
  std::vector<Array> arrays;  ///< The same, or copies on the target's device.
  std::vector<std::pair<std::ptrdiff_t, double>>
      scalars;  ///< With their places among the arguments.
  std::vector<Argument> arguments;
  RunOptions options;
};

namespace {

std::unique_ptr<BoundKernel> bind(const CallDescription& call) {
  const by_name::MakeOperator named = by_name::find_operator(call.name);
  if (named == nullptr) throw InputError("the operators are " + by_name::operator_names());
  const Target target(call.target);
  auto bound = std::make_unique<BoundKernel>();
  std::vector<Shape> shapes;
  for (const BufferDescription& buffer : std::span(call.buffers, call.buffer_count)) {
    shapes.push_back(by_name::parse_shapes({buffer.shape})[0]);
    const Array& given = bound->given.emplace_back(buffer.view(target));
    bound->arrays.push_back(on_device(given, target));
  }
  shapes.resize(call.input_count);
  std::map<std::string, Var> variables;
  for (Shape& shape : shapes) {
    for (Expr& size : shape) {
      const std::string name = "n" + size.to_string();
      if (call.run_time_sizes != 0) size = variables.try_emplace(name, name).first->second;
    }
  }
  by_name::Settings settings({call.settings, call.settings + call.setting_count});
  const Operator op = named({shapes, bound->arrays[0].type(), settings, target});
  const std::vector<Parameter>& parameters = op.variants()[0].parameters;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].scalar.defined()) continue;
    const std::string& name = parameters[i].scalar.name();
    const std::optional<double> value = settings.real(name);
    if (!value) throw InputError("the case's settings lack the scalar " + name);
    bound->scalars.emplace_back(i, *value);
  }
  bound->kernel = compile(op, target);
  settings.refuse_unknown_keys();
  bound->options.threads = call.threads;
  return bound;
}

}  // namespace

extern "C" const char* warpfold_bench_bind(const CallDescription* call, BoundKernel** bound) {
  return guarded([&] { *bound = bind(*call).release(); });
}

/// Each call starts from the Arrays, as `kernel(x, y)` does. A GPU's go to its default stream.
extern "C" const char* warpfold_bench_call(BoundKernel* bound, int calls) {
  return guarded([&] {
    const bool copies = bound->given[0].device() != bound->arrays[0].device();
    for (std::size_t i = 0; copies && i < bound->given.size(); ++i) {
      bound->arrays[i].copy_from(bound->given[i]);
    }
    for (int call = 0; call < calls; ++call) {
      bound->arguments.assign(bound->arrays.begin(), bound->arrays.end());
      for (const auto& [place, value] : bound->scalars) {
        bound->arguments.insert(bound->arguments.begin() + place, value);
      }
      bound->kernel.run(bound->arguments, bound->options);
    }
    for (std::size_t i = 0; copies && i < bound->given.size(); ++i) {
      bound->given[i].copy_from(bound->arrays[i]);
    }
  });
}

/// Runs the operator in the emulator, on buffers in the host's memory. A fault is an error.
extern "C" const char* warpfold_bench_count_bytes(const CallDescription* call,
                                                  std::int64_t* bytes) {
  return guarded([&] {
    const Target target(call->target);
    std::vector<Array> arrays;
    std::vector<Shape> shapes;
    for (const BufferDescription& buffer : std::span(call->buffers, call->buffer_count)) {
      arrays.push_back(buffer.view(target));
      shapes.push_back(by_name::parse_shapes({buffer.shape})[0]);
    }
    shapes.resize(call->input_count);
    const Operator op = ops::named(call->name, shapes, arrays[0].type(),
                                   {call->settings, call->settings + call->setting_count}, target);
    const CheckReport report =
        check(op, target, {arrays.begin(), arrays.begin() + call->input_count},
              {.emulate = true, .assemble = false, .compare = false});
    if (!report.ok || !report.counters) throw Error(report.to_string());
    for (std::size_t i = 0; i < report.outputs.size(); ++i) {
      arrays.at(call->input_count + i).copy_from(report.outputs[i]);
    }
    *bytes = report.counters->global_read_bytes + report.counters->global_written_bytes;
  });
}

extern "C" std::size_t warpfold_bench_workspace(const BoundKernel* bound) {
  return bound->kernel.workspace_bytes(bound->arguments);
}

extern "C" void warpfold_bench_release(BoundKernel* bound) { delete bound; }

}  // namespace warpfold::bench
