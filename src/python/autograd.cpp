#include "python/autograd.h"

#include <string>

namespace warpfold::python {
namespace {

// These handles are never released.
struct Torch {
  nb::handle tensor_type;
  nb::handle is_grad_enabled;
  nb::handle forward_ad;
  nb::handle increment_version;
};

// Null until the program has imported PyTorch.
const Torch* find_torch() {
  static const nb::handle name = PyUnicode_InternFromString("torch");
  static Torch torch;
  if (torch.tensor_type.is_valid()) return &torch;
  const nb::handle package = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  // Another thread may be part of the way through the import.
  if (!package.is_valid() || !nb::hasattr(package, "autograd")) return nullptr;
  const auto kept = [](nb::object object) { return object.release(); };
  torch = {kept(package.attr("Tensor")), kept(package.attr("is_grad_enabled")),
           kept(package.attr("autograd").attr("forward_ad")),
           kept(package.attr("autograd").attr("graph").attr("increment_version"))};
  return &torch;
}

bool is_tensor(const Torch& torch, nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr()));
}

}  // namespace

bool is_differentiated(nb::handle values) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  static const nb::handle level = PyUnicode_InternFromString("_current_level");
  const Torch* const torch = find_torch();
  if (torch == nullptr) return false;
  std::optional<bool> forward_mode;
  for (const nb::handle value : values) {
    if (!is_tensor(*torch, value)) continue;
    if (nb::getattr(value, requires_grad).is(Py_True) && torch->is_grad_enabled().is(Py_True)) {
      return true;
    }
    // Looking for a tangent is slow, and there is none outside a dual level.
    if (!forward_mode) forward_mode = nb::cast<int>(nb::getattr(torch->forward_ad, level)) >= 0;
    if (*forward_mode && !nb::object(torch->forward_ad.attr("unpack_dual")(value)[1]).is_none()) {
      return true;
    }
  }
  return false;
}

void refuse_if_differentiated(nb::handle values, const char* what) {
  if (!is_differentiated(values)) return;
  throw InputError(std::string(what) +
                   " has no gradient, but a tensor requires one. Pass tensor.detach(), call it "
                   "under torch.no_grad(), or wrap it in a torch.autograd.Function");
}

void mark_written(nb::handle tensor) {
  const Torch* const torch = find_torch();
  if (torch != nullptr && is_tensor(*torch, tensor)) torch->increment_version(tensor);
}

}  // namespace warpfold::python
