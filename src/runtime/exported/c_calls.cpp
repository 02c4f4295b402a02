#include "runtime/exported/c_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>
#include <string>
#include <utility>

#include "runtime/arguments.h"
#include "runtime/arrays/layout.h"
#include "runtime/models/network.h"

namespace warpfold::runtime {
namespace {

thread_local std::string message;
thread_local std::vector<Argument> spare_arguments;

Argument argument_from(const WarpfoldArgument& given) {
  if (given.kind == WARPFOLD_INTEGER) return given.integer;
  if (given.kind == WARPFOLD_REAL) return given.real;
  if (given.kind == WARPFOLD_TENSOR && given.tensor != nullptr) return *given.tensor;
  throw InputError("an argument is a null tensor, or of no known kind");
}

}  // namespace

const char* last_error() { return message.c_str(); }

WarpfoldStatus record_error() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    message = "out of memory";
  } catch (const InputError& error) {
    message = error.what();
    return WARPFOLD_BAD_INPUT;
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "a callback threw an exception";
  }
  return message.find("out of memory") != std::string::npos ? WARPFOLD_OUT_OF_MEMORY
                                                            : WARPFOLD_FAILED;
}

CCall::CCall(const WarpfoldArgument* arguments, int count, const WarpfoldRunOptions* options)
    : arguments_(std::move(spare_arguments)) {
  if (count < 0 || (count > 0 && arguments == nullptr)) {
    throw InputError("the arguments are null, or their count is negative");
  }
  arguments_.clear();
  for (int i = 0; i < count; ++i) arguments_.push_back(argument_from(arguments[i]));
  const auto tensor = std::ranges::find(arguments_, Argument::Kind::tensor, &Argument::kind);
  if (tensor != arguments_.end()) device_ = tensor->device;
  if (options == nullptr) return;
  if (options->stream != nullptr) options_.stream = Stream(device_, options->stream);
  options_.threads = options->threads;
  options_.workspace = {static_cast<std::byte*>(options->workspace), options->workspace_bytes};
  if (options->parallel_for == nullptr) return;
  options_.parallel_for = [options](int tasks, const std::function<void(int)>& task) {
    const auto run = [](void* work, int index) {
      (*static_cast<std::function<void(int)>*>(work))(index);
    };
    options->parallel_for(options->context, tasks, run,
                          const_cast<std::function<void(int)>*>(&task));
  };
}

CCall::~CCall() { spare_arguments = std::move(arguments_); }

std::vector<Array> CCall::arrays(std::size_t first, std::size_t count) const {
  if (first + count > arguments_.size()) {
    throw InputError(fmt::format("the model needs {} tensors, but was given {}", first + count,
                                 arguments_.size()));
  }
  std::vector<Array> views;
  for (const Argument& argument : arguments().subspan(first, count)) {
    if (argument.kind != Argument::Kind::tensor) throw InputError("a model takes only tensors");
    views.push_back(view_of(argument));
  }
  return views;
}

std::vector<std::int64_t*> CCall::lend_sizes(const Model& model, StateStore& state) const {
  const std::vector<NetworkPlan::KeptSize>& kept = model.network().plan().kept_sizes;
  if (kept.empty()) return {};
  const std::size_t first =
      model.inputs().size() + model.outputs().size() + model.network().state().size();
  std::vector<std::int64_t*> addresses;
  for (const Array& size : arrays(first, kept.size())) {
    const std::string& name = kept[addresses.size()].name;
    if (size.type() != i64 || size.size() != 1 || size.device() != Device() ||
        *size.data<std::int64_t>() < 0) {
      throw InputError(fmt::format("the length {} must be one i64 on the cpu, from 0 up", name));
    }
    state.sizes[name] = *addresses.emplace_back(size.data<std::int64_t>());
  }
  return addresses;
}

void CCall::run(const Model& model) const {
  Network& network = model.network();
  const std::size_t inputs = model.inputs().size();
  const std::size_t count = model.outputs().size();
  const std::size_t kept = network.state().size() + network.plan().kept_sizes.size();
  if (arguments_.size() != inputs + count + kept) {
    throw InputError(fmt::format(
        "the model has {} inputs and {} outputs{}, but was given {} tensors", inputs, count,
        kept == 0 ? "" : fmt::format(", and keeps {}", kept), arguments_.size()));
  }
  StateStore state;
  for (const Array& tensor : arrays(inputs + count, network.state().size())) {
    const std::string& name = network.state()[state.tensors.size()].name;
    const auto overlaps = [&](const Array& other) {
      return tensor.size() != 0 && other.size() != 0 && other.device() == tensor.device() &&
             overlap(layout_of(tensor), layout_of(other));
    };
    const auto holds_it = [&](const auto& entry) { return overlaps(entry.second.values); };
    if (tensor.device() != network.plan().device || std::ranges::any_of(state.tensors, holds_it) ||
        std::ranges::any_of(arrays(0, inputs + count), overlaps)) {
      throw InputError(fmt::format("the state {} must have memory of its own on {}", name,
                                   network.plan().device.name()));
    }
    state.tensors[name] = {tensor};
  }
  const std::vector<std::int64_t*> sizes = lend_sizes(model, state);
  const std::vector<Array> given = arrays(inputs, count);
  std::vector<Array> outputs = given;
  network.run(arrays(0, inputs), outputs, options_, {.state = kept == 0 ? nullptr : &state});
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    *sizes[i] = state.sizes[network.plan().kept_sizes[i].name];
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (outputs[i].data() == given[i].data()) continue;
    if (outputs[i].shape() != given[i].shape() || outputs[i].type() != given[i].type()) {
      throw InputError(fmt::format("the output {} must be {}[{}]", model.outputs()[i].name,
                                   outputs[i].type().name(), fmt::join(outputs[i].shape(), ", ")));
    }
    given[i].copy_from(outputs[i]);
  }
}

std::size_t CCall::workspace_bytes(const Model& model) const {
  StateStore state;
  lend_sizes(model, state);
  std::vector<Array> outputs;
  return model.network().run(arrays(0, model.inputs().size()), outputs, {}, {.state = &state});
}

}  // namespace warpfold::runtime
