// The converters that users register.
#include <deque>
#include <mutex>

#include "onnx/converters.h"
#include "runtime/fork.h"
#include "warpfold/onnx.h"

namespace warpfold {
namespace graph::onnx {
namespace {

struct Custom : Converter {
  std::string name;
  OnnxConverter function;
};

/// Open files point to their converters, so one that is replaced stays here.
struct Registry {
  runtime::ForkSafeMutex mutex;
  std::deque<Custom> all;
  std::map<std::string_view, const Custom*> current;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

Values convert_custom(const Call& c) {
  OnnxNode node{.name = c.node.name, .opset = c.opset, .outputs = c.node.outputs.size()};
  for (std::size_t i = 0; i < c.node.inputs.size(); ++i) {
    node.inputs.push_back(c.has(i) ? std::optional(c[i]) : std::nullopt);
  }
  for (const auto& [name, attribute] : c.node.attributes) {
    std::visit(
        [&, &name = name]<class T>(const T& value) {
          if constexpr (std::is_constructible_v<OnnxAttribute, std::in_place_type_t<T>, T>) {
            node.attributes.emplace(name, value);
          } else {
            throw InputError("a registered converter cannot take its attribute " + quote(name));
          }
        },
        attribute);
  }
  const Tensors results = static_cast<const Custom*>(c.node.converter)->function(c.builder, node);
  for (std::size_t i = 0; i < node.outputs; ++i) {
    expect(!c.wants(i) || (i < results.size() && results[i].definition()),
           "its registered converter gave no output {}", i);
  }
  return {results.begin(), results.end()};
}

}  // namespace

const Converter* custom_converter(std::string_view op) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().current.find(op);
  return found == registry().current.end() ? nullptr : found->second;
}

}  // namespace graph::onnx

void register_onnx_converter(const std::string& domain, const std::string& op,
                             OnnxConverter converter) {
  using namespace graph::onnx;
  expect(!op.empty(), "a converter needs the name of an operator");
  const std::string name = qualified_name(domain, op);
  const std::scoped_lock lock(registry().mutex);
  registry().current.erase(name);
  if (!converter) return;
  Custom& custom =
      registry().all.emplace_back(Custom{{.convert = convert_custom}, name, std::move(converter)});
  registry().current[custom.name] = &custom;
}

}  // namespace warpfold
