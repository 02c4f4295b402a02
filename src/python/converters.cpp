// Users' converters for ONNX nodes.
#include "python/arrays.h"
#include "warpfold/onnx.h"

namespace warpfold::python {
namespace {

std::vector<Tensor> call_converter(nb::handle converter, const ModelBuilder& builder,
                                   const OnnxNode& node) {
  const nb::gil_scoped_acquire gil;
  nb::object result;
  try {
    result = converter(ModelBuilder(builder), OnnxNode(node));
  } catch (const nb::python_error& error) {
    // The importer adds the node's name to this kind.
    if (!error.matches(nb::module_::import_("warpfold._core").attr("InputError"))) throw;
    throw InputError(nb::str(error.value()).c_str());
  }
  if (nb::isinstance<Tensor>(result)) return {nb::cast<Tensor>(result)};
  if (std::vector<Tensor> tensors; nb::try_cast(result, tensors)) return tensors;
  throw InputError("its registered converter must return a Tensor, or a list of them");
}

nb::dict attributes_of(const OnnxNode& node) {
  nb::dict attributes;
  for (const auto& [name, attribute] : node.attributes) {
    attributes[nb::cast(name)] = std::visit(
        []<class T>(const T& value) {
          if constexpr (std::is_same_v<T, Array>) {
            return Exchange().give(value);
          } else {
            return nb::cast(value);
          }
        },
        attribute);
  }
  return attributes;
}

void register_converter(const std::string& domain, const std::string& op,
                        const std::optional<nb::callable>& converter) {
  if (!converter) return register_onnx_converter(domain, op, nullptr);
  // The module owns it, so that Python can free it at exit.
  nb::module_::import_("warpfold._core").attr("_converters").attr("append")(*converter);
  register_onnx_converter(
      domain, op, [held = nb::handle(*converter)](ModelBuilder& builder, const OnnxNode& node) {
        return call_converter(held, builder, node);
      });
}

}  // namespace

void bind_converters(nb::module_& m) {
  m.attr("_converters") = nb::list();
  nb::class_<OnnxNode>(m, "OnnxNode", "A node of an ONNX file, as a registered converter sees it.")
      .def_ro("name", &OnnxNode::name, "Its name in the file, which may be empty.")
      .def_ro("opset", &OnnxNode::opset, "The version of its domain.")
      .def_ro("inputs", &OnnxNode::inputs, "Its inputs, with None for one that is absent.")
      .def_ro("outputs", &OnnxNode::outputs, "How many outputs it lists.")
      .def_prop_ro("attributes", attributes_of,
                   nb::sig("def attributes(self) -> dict[str, typing.Any]"),
                   "Its attributes, by name. A tensor is an Array.")
      .def("__repr__",
           [](const OnnxNode& node) { return nb::str("<OnnxNode {!r}>").format(node.name); });
  m.def("register_onnx_converter", register_converter, "domain"_a, "op"_a, "converter"_a.none(),
        nb::sig("def register_onnx_converter(domain: str, op: str, converter: "
                "collections.abc.Callable[[ModelBuilder, OnnxNode], Tensor | "
                "collections.abc.Sequence[Tensor]] | None) -> None"),
        "Makes files that are opened from now on use `converter(builder, node)` for an operator. "
        "It returns the node's outputs. The standard domain is ''. None undoes it.");
}

}  // namespace warpfold::python
