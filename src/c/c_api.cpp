#include "warpfold/c_api.h"

#include <fmt/format.h>

#include <iterator>
#include <optional>
#include <sstream>

#include "runtime/arguments.h"
#include "runtime/arrays/dlpack_codes.h"
#include "runtime/exported/c_calls.h"
#include "runtime/module.h"
#include "schedules/named/table.h"
#include "warpfold/dlpack.h"
#include "warpfold/onnx.h"
#include "warpfold/ops/named.h"

using namespace warpfold;
using runtime::CCall;
using runtime::guarded;
using Role = runtime::PlanParameter::Role;

struct WarpfoldKernel {
  explicit WarpfoldKernel(Kernel compiled) : kernel(std::move(compiled)) {
    for (const runtime::PlanParameter& parameter : runtime::plan_of(kernel).parameters) {
      (parameter.role == Role::output ? outputs : inputs).push_back(parameter.name);
    }
  }
  WarpfoldKernel(const OnnxFile& file, const Target& target)
      : model(std::in_place, file, target), outputs(file.output_names()) {
    for (const Port& port : file.inputs()) inputs.push_back(port.name);
  }

  Kernel kernel;
  std::optional<OnnxModel> model;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

namespace {

template <class T>
T* present(T* pointer, const char* what) {
  if (pointer == nullptr) throw InputError(fmt::format("the pointer to {} is null", what));
  return pointer;
}

std::vector<std::string> words(const char* text) {
  std::istringstream stream(text != nullptr ? text : "");
  return {std::istream_iterator<std::string>(stream), {}};
}

template <class Make>
WarpfoldStatus create(const char* target, WarpfoldKernel** kernel, const Make& make) {
  return guarded([&] {
    *present(kernel, "the result") = nullptr;
    *kernel = new WarpfoldKernel(make(Target(target != nullptr ? target : "cpu")));
  });
}

const char* name_at(const std::vector<std::string>& names, int position) {
  return position >= 0 && position < std::ssize(names) ? names[position].c_str() : nullptr;
}

std::vector<Array> run_into_new(const Kernel& kernel, const CCall& call) {
  std::vector<Array> outputs = kernel.allocate_outputs(call.arguments());
  kernel.run(runtime::with_outputs(runtime::plan_of(kernel), call.arguments(), outputs),
             call.options());
  return outputs;
}

}  // namespace

const char* warpfold_version() { return WARPFOLD_VERSION; }
const char* warpfold_error() { return runtime::last_error(); }

WarpfoldStatus warpfold_compile_operator(const char* name, const char* shapes, const char* type,
                                         const char* settings, const char* target,
                                         WarpfoldKernel** kernel) {
  return create(target, kernel, [&](const Target& on) {
    const Operator op = ops::named(present(name, "the name"), by_name::parse_shapes(words(shapes)),
                                   type != nullptr ? DType::parse(type) : f32, words(settings), on);
    return WarpfoldKernel(compile(op, on));
  });
}

WarpfoldStatus warpfold_compile_ir(const char* text, const char* target, WarpfoldKernel** kernel) {
  return create(target, kernel, [&](const Target& on) {
    return WarpfoldKernel(compile(Operator::from_ir(present(text, "the text")), on));
  });
}

WarpfoldStatus warpfold_compile_onnx(const char* path, const char* target,
                                     WarpfoldKernel** kernel) {
  return create(target, kernel, [&](const Target& on) {
    return WarpfoldKernel(OnnxFile(present(path, "the path")), on);
  });
}

void warpfold_release(WarpfoldKernel* kernel) { delete kernel; }

const char* warpfold_input_name(const WarpfoldKernel* kernel, int position) {
  return kernel != nullptr ? name_at(kernel->inputs, position) : nullptr;
}

const char* warpfold_output_name(const WarpfoldKernel* kernel, int position) {
  return kernel != nullptr ? name_at(kernel->outputs, position) : nullptr;
}

WarpfoldStatus warpfold_run(const WarpfoldKernel* kernel, const WarpfoldArgument* arguments,
                            int count, const WarpfoldRunOptions* options) {
  return guarded([&] {
    const CCall call(arguments, count, options);
    if (!present(kernel, "the kernel")->model)
      return kernel->kernel.run(call.arguments(), call.options());
    call.run(kernel->model->plan_for(call.arrays(0, kernel->inputs.size())));
  });
}

WarpfoldStatus warpfold_call(const WarpfoldKernel* kernel, const WarpfoldArgument* inputs,
                             int input_count, DLManagedTensor** outputs, int output_count,
                             const WarpfoldRunOptions* options) {
  return guarded([&] {
    if (output_count != std::ssize(present(kernel, "the kernel")->outputs)) {
      throw InputError(
          fmt::format("there are {} outputs, not {}", kernel->outputs.size(), output_count));
    }
    std::fill_n(present(outputs, "the outputs"), output_count, nullptr);
    const CCall call(inputs, input_count, options);
    const std::vector<Array> results =
        kernel->model ? (*kernel->model)(call.arrays(0, input_count), call.options())
                      : run_into_new(kernel->kernel, call);
    for (const Array& result : results) *outputs++ = to_dlpack(result, {.consumer = -1});
  });
}

WarpfoldStatus warpfold_synchronize(DLDevice device, void* stream) {
  return guarded([&] { Stream(runtime::device_from(device), stream).synchronize(); });
}

WarpfoldStatus warpfold_load(const WarpfoldKernel* kernel, DLDevice device) {
  return guarded([&] {
    if (!present(kernel, "the kernel")->model) kernel->kernel.load(runtime::device_from(device));
  });
}

WarpfoldStatus warpfold_workspace_bytes(const WarpfoldKernel* kernel,
                                        const WarpfoldArgument* arguments, int count,
                                        size_t* bytes) {
  return guarded([&] {
    const CCall call(arguments, count, nullptr);
    const std::optional<OnnxModel>& model = present(kernel, "the kernel")->model;
    *present(bytes, "the result") =
        model ? call.workspace_bytes(model->plan_for(call.arrays(0, kernel->inputs.size())))
              : kernel->kernel.workspace_bytes(call.arguments());
  });
}
