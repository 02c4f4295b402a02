#include "python/arrays.h"

#include <nanobind/stl/pair.h>

#include <algorithm>
#include <array>

#include "python/interrupts.h"
#include "runtime/arguments.h"
#include "runtime/arrays/dlpack_codes.h"
#include "runtime/driver.h"

namespace warpfold::python {

/// DLPack 1.3's table of C functions, which a library such as PyTorch hangs on its tensor type.
/// They do not synchronise: the consumer works on the producer's current stream.
struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  DLPackVersion version;
  const ExchangeApi* older;
  int (*allocate)(DLTensor* like, DLManagedTensorVersioned** out, void* context, SetError);
  int (*from_object)(void* object, DLManagedTensorVersioned** out);
  int (*to_object)(DLManagedTensorVersioned* tensor, void** out);
  int (*view_object)(void* object, DLTensor* out);
  int (*current_stream)(DLDeviceType type, std::int32_t device, void** out);
};

namespace {

constexpr const char* legacy_name = "dltensor";
constexpr const char* versioned_name = "dltensor_versioned";

// An Array as Python holds it.
struct Result {
  Array array;
  Stream stream;  // On which it is written.
};

// Tensors that stay borrowed until an event has passed.
struct InFlight {
  runtime::Context* context;
  std::shared_ptr<void> event;
  std::vector<Array> tensors;
};

// The GIL guards it. It is never destroyed, as a deleter may need the interpreter.
std::list<InFlight>& in_flight() {
  static auto* const calls = new std::list<InFlight>;
  return *calls;
}

void check(int status) {
  if (status != 0) throw nb::python_error();
}

const ExchangeApi* exchange_api_of(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  static nb::handle last_without;  // A failed look-up is slow. This keeps its type alive.
  if (object.type().is(last_without)) return nullptr;
  const nb::object capsule = nb::getattr(object.type(), name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) {
    std::exchange(last_without, object.type().inc_ref()).dec_ref();
    return nullptr;
  }
  const auto* api =
      static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api != nullptr && api->version.major != 1) api = api->older;
  return api;
}

// DLPack has no way to say that a view is negated or conjugated, as one of PyTorch's may be.
void refuse_lazy_view(nb::handle object, DType type) {
  static const nb::handle negated = PyUnicode_InternFromString("is_neg");
  static const nb::handle conjugated = PyUnicode_InternFromString("is_conj");
  const auto holds = [&](nb::handle test) {
    const nb::object method = nb::getattr(object, test, nb::none());
    return !method.is_none() && nb::cast<bool>(method());
  };
  if (holds(negated) || (type.is_complex() && holds(conjugated))) {
    throw InputError(
        "a tensor is lazily negated or conjugated. Call resolve_neg() or resolve_conj()");
  }
}

template <class Managed>
void release(Managed* tensor) {
  if (tensor != nullptr && tensor->deleter != nullptr) tensor->deleter(tensor);
}

nb::object request_capsule(nb::handle object, const std::optional<std::int64_t>& stream) {
  static const nb::handle method = PyUnicode_InternFromString("__dlpack__");
  static const nb::handle version = nb::make_tuple(1, 0).release();
  // Interned, so that the callee finds them by address.
  static const nb::handle keywords =
      nb::make_tuple(nb::steal(PyUnicode_InternFromString("stream")),
                     nb::steal(PyUnicode_InternFromString("max_version")))
          .release();
  const nb::object code = nb::cast(stream);
  const std::array arguments{object.ptr(), code.ptr(), version.ptr()};
  PyObject* capsule = PyObject_VectorcallMethod(method.ptr(), arguments.data(), 1, keywords.ptr());
  if (capsule != nullptr) return nb::steal(capsule);
  check(PyErr_ExceptionMatches(PyExc_TypeError) == 0);
  PyErr_Clear();
  return object.attr(method)("stream"_a = code);
}

Array consume(nb::handle capsule) {
  const bool versioned = PyCapsule_IsValid(capsule.ptr(), versioned_name) != 0;
  void* tensor = PyCapsule_GetPointer(capsule.ptr(), versioned ? versioned_name : legacy_name);
  check(tensor == nullptr || PyCapsule_SetName(capsule.ptr(), versioned ? "used_dltensor_versioned"
                                                                        : "used_dltensor") != 0);
  return versioned ? runtime::borrow_dlpack(static_cast<DLManagedTensorVersioned*>(tensor))
                   : runtime::borrow_dlpack(static_cast<DLManagedTensor*>(tensor));
}

template <class Managed>
nb::object capsule_of(Managed* tensor) {
  static constexpr const char* name =
      std::is_same_v<Managed, DLManagedTensor> ? legacy_name : versioned_name;
  PyObject* capsule = PyCapsule_New(tensor, name, [](PyObject* self) {
    // A consumer renames the capsule when it takes the tensor over.
    if (PyCapsule_IsValid(self, name) == 0) return;
    const nb::error_scope pending;
    release(static_cast<Managed*>(PyCapsule_GetPointer(self, name)));
  });
  if (capsule == nullptr) release(tensor);
  check(capsule == nullptr);
  return nb::steal(capsule);
}

Device device_of(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("__dlpack_device__");
  const nb::object method = nb::getattr(object, name, nb::none());
  if (nb::isinstance<Tensor>(object)) {
    throw nb::type_error((nb::cast<Tensor>(object).name() +
                          " is part of a definition, and holds no data. Pass an array in its place")
                             .c_str());
  }
  if (method.is_none()) {
    const std::string type = nb::inst_name(object).c_str();
    throw nb::type_error(
        (type + " is not a tensor. Pass one of NumPy's, PyTorch's or any with DLPack").c_str());
  }
  const auto [type, index] = nb::cast<std::pair<int, int>>(method());
  return runtime::device_from({static_cast<DLDeviceType>(type), index});
}

nb::object object_of(const ExchangeApi& api, DLManagedTensorVersioned* tensor) {
  void* object = nullptr;
  check(api.to_object(tensor, &object));
  return nb::steal(static_cast<PyObject*>(object));
}

nb::object numpy_from_dlpack(nb::handle object) {
  static const nb::handle function =
      nb::object(nb::module_::import_("numpy").attr("from_dlpack")).release();
  return function(object);
}

// It does not import NumPy, which the program may lack.
bool is_numpy(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("numpy");
  static nb::handle ndarray;
  if (!ndarray.is_valid()) {
    const nb::handle package = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
    if (!package.is_valid() || !nb::hasattr(package, "ndarray")) return false;
    ndarray = nb::object(package.attr("ndarray")).release();
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(ndarray.ptr())) != 0;
}

// DLPack would pass the elements that a mask hides like any others.
void refuse_masked(nb::handle array) {
  static const nb::handle name = PyUnicode_InternFromString("recordmask");
  static nb::handle last_without;  // A failed look-up is slow. This keeps its type alive.
  if (array.type().is(last_without)) return;
  if (nb::hasattr(array.type(), name)) {
    throw InputError("a tensor is a masked array, whose mask would be lost. Call filled() on it");
  }
  std::exchange(last_without, array.type().inc_ref()).dec_ref();
}

nb::object lend(const Result& self, std::optional<std::int64_t> stream,
                std::optional<std::pair<int, int>> max_version,
                std::optional<std::pair<int, int>> device, std::optional<bool> copy) {
  const Device wanted =
      device ? runtime::device_from({static_cast<DLDeviceType>(device->first), device->second})
             : self.array.device();
  const bool moves = wanted != self.array.device();
  if (moves && copy == false) throw nb::buffer_error("the array is on another device");
  std::optional<Array> copied;
  if (moves || copy == true) {
    const nb::gil_scoped_release released;
    copied = self.array.to(wanted);
  }
  const Array& array = copied ? *copied : self.array;
  const Handover handover{moves ? Stream() : self.stream, stream};
  return max_version && max_version->first >= 1 ? capsule_of(to_dlpack_versioned(array, handover))
                                                : capsule_of(to_dlpack(array, handover));
}

// NumPy cannot pass the types of ml_dtypes through DLPack, so such arrays cross as integers.
constexpr std::pair<DType, const char*> ml_dtypes[] = {{bf16, "bfloat16"},
                                                       {f8e4m3, "float8_e4m3fn"},
                                                       {f8e5m2, "float8_e5m2"},
                                                       {f8e4m3fnuz, "float8_e4m3fnuz"},
                                                       {f8e5m2fnuz, "float8_e5m2fnuz"}};

// Null for a type that NumPy has itself.
const char* ml_dtypes_name(DType type) {
  const auto* const found =
      std::ranges::find(ml_dtypes, type, [](auto entry) { return entry.first; });
  return found == std::end(ml_dtypes) ? nullptr : found->second;
}

std::optional<DType> ml_dtypes_type(nb::handle array) {
  const nb::object given = array.attr("dtype").attr("name");
  for (const auto& [type, name] : ml_dtypes) {
    if (given.equal(nb::str(name))) return type;
  }
  return std::nullopt;
}

Array retyped(const Array& array, DType type) {
  const Array view =
      Array::view(std::shared_ptr<void>(std::make_shared<Array>(array), array.data()),
                  array.shape(), type, array.device(), array.strides());
  return array.is_read_only() ? view.read_only() : view;
}

nb::object to_numpy(const Array& array) {
  const char* const name = ml_dtypes_name(array.type());
  if (name == nullptr) return numpy_from_dlpack(nb::cast(Result{array, {}}));
  const nb::object type = nb::module_::import_("ml_dtypes").attr(name);
  return to_numpy(retyped(array, {DType::Kind::uint, array.type().bits})).attr("view")(type);
}

// NumPy's __array__ protocol.
nb::object as_numpy(const Result& self, nb::handle type, std::optional<bool> copy) {
  const bool moves = self.array.device() != Device();
  if (moves && copy == false) throw nb::value_error("the array is on a GPU, and must be copied");
  const Array array = moves ? (nb::gil_scoped_release(), self.array.to({})) : self.array;
  nb::object values = to_numpy(array);
  if (type.is_none() && copy != true) return values;
  return nb::module_::import_("numpy").attr("array")(values, type, "copy"_a = copy);
}

bool is_aligned(const Argument& tensor) {
  return tensor.device != Device() ||
         reinterpret_cast<std::uintptr_t>(tensor.data) % tensor.type.part().bytes() == 0;
}

}  // namespace

Array aligned(const Array& array) { return is_aligned(array) ? array : array.to({}); }

void release_finished_tensors() {
  // A deleter may give up the GIL, so the list must be whole again before any runs.
  std::list<InFlight> finished;
  for (auto call = in_flight().begin(); call != in_flight().end();) {
    const auto current = call++;
    if (current->context->passed(current->event.get()))
      finished.splice(finished.end(), in_flight(), current);
  }
}

void Exchange::begin(nb::handle object, Device device, const ExchangeApi* api) {
  if (first_.is_valid() && (device_ != Device() || device == Device())) return;
  first_ = object;
  api_ = api;
  device_ = device;
  if (device == Device()) return;
  if (api != nullptr) {
    check(api->current_stream(runtime::dlpack_device(device).device_type, device.index,
                              &library_stream_));
  }
  stream_ = Stream(device, chosen_ ? reinterpret_cast<void*>(*chosen_) : library_stream_);
}

Array Exchange::borrow(nb::handle object) {
  const ExchangeApi* api = exchange_api_of(object);
  if (api != nullptr && (api == api_ || device_ == Device())) {
    DLManagedTensorVersioned* tensor = nullptr;
    check(api->from_object(object.ptr(), &tensor));
    Array array = runtime::borrow_dlpack(tensor);
    refuse_lazy_view(object, array.type());
    begin(object, array.device(), api);
    return array;
  }
  const bool from_numpy = is_numpy(object);
  if (from_numpy) refuse_masked(object);
  const Device device = from_numpy ? Device() : device_of(object);
  begin(object, device, nullptr);
  nb::object capsule;
  try {
    capsule =
        request_capsule(object, dlpack_stream_code(device, device == device_ ? stream_ : Stream()));
  } catch (const nb::python_error&) {
    const std::optional<DType> type = from_numpy ? ml_dtypes_type(object) : std::nullopt;
    if (!type) throw;
    has_ml_dtypes_ = true;
    return retyped(borrow(object.attr("view")(type->bits == 8 ? "uint8" : "uint16")), *type);
  }
  Array array = consume(capsule);
  if (api != nullptr) refuse_lazy_view(object, array.type());
  if (device != Device()) foreign_.push_back(array);
  return array;
}

std::vector<Argument> Exchange::arguments(nb::handle values) {
  std::vector<Argument> result;
  result.reserve(nb::len(values));
  borrowed_.reserve(nb::len(values));
  for (const nb::handle value : values) {
    // NumPy's scalars have __index__ or __float__, but so has a tensor.
    const bool number = PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) ||
                        (PySequence_Check(value.ptr()) == 0 && PyNumber_Check(value.ptr()) != 0 &&
                         !nb::hasattr(value, "__dlpack__"));
    if (!number) {
      result.emplace_back(borrowed_.emplace_back(borrow(value)));
    } else if (PyIndex_Check(value.ptr()) != 0) {
      result.emplace_back(PyLong_AsLongLong(nb::int_(value).ptr()));
      check(PyErr_Occurred() != nullptr);
    } else {
      result.emplace_back(nb::cast<double>(nb::float_(value)));
    }
  }
  return result;
}

void Exchange::realign(Argument& input) {
  if (input.kind != Argument::Kind::tensor || is_aligned(input)) return;
  const Array view = Array::view(input.data, {input.shape.begin(), input.shape.end()}, input.type,
                                 input.device, {input.strides, input.strides + input.shape.size()});
  input = copies_.emplace_back(aligned(view));
}

DLManagedTensorVersioned* Exchange::allocate_managed(std::vector<std::int64_t> shape,
                                                     DType type) const {
  DLTensor like{.device = runtime::dlpack_device(device_),
                .ndim = static_cast<int>(shape.size()),
                .dtype = runtime::dlpack_type(type),
                .shape = shape.data()};
  DLManagedTensorVersioned* tensor = nullptr;
  std::string problem;
  const auto note = [](void* text, const char*, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (api_->allocate(&like, &tensor, &problem, note) != 0) throw Error(problem);
  return tensor;
}

runtime::Allocator Exchange::allocator() {
  if (api_ == nullptr) return {};
  return [this](std::vector<std::int64_t> shape, DType type) {
    Array array = runtime::borrow_dlpack(allocate_managed(std::move(shape), type));
    if (forked_) {
      // Another thread's work may have used this memory since the fork.
      runtime::order_streams(device_, library_stream_, stream_.handle());
      allocated_.push_back(array);
    }
    return array;
  };
}

std::pair<nb::object, Array> Exchange::allocate(std::vector<std::int64_t> shape, DType type) const {
  if (api_ == nullptr) {
    Array array(std::move(shape), type, device_);
    return {give(array), std::move(array)};
  }
  DLManagedTensorVersioned* tensor = allocate_managed(std::move(shape), type);
  Array array = runtime::view_of(tensor->dl_tensor);
  return {object_of(*api_, tensor), std::move(array)};
}

// A library with a table reuses memory in the order of its current stream. So work on any other
// stream is forked from that one and joined to it again, which holds up the device but not the
// host.
void Exchange::queue(const std::function<void(const runtime::Allocator&)>& work) {
  if (device_ == Device()) return without_gil([&] { work({}); });
  void* const stream = stream_.handle();
  const auto capturing = [&](void* handle) {
    return runtime::context_of(device_).capturing(handle);
  };
  // A graph that the library knows nothing of can neither wait for its stream nor keep its memory.
  const bool ordered = api_ != nullptr && (stream == library_stream_ || !capturing(stream) ||
                                           capturing(library_stream_));
  forked_ = ordered && stream != library_stream_;
  const auto finish = [&] {
    if (forked_) runtime::order_streams(device_, stream, library_stream_);
    if (!foreign_.empty() && !capturing(stream)) keep_foreign_tensors();
  };
  if (forked_) runtime::order_streams(device_, library_stream_, stream);
  try {
    without_gil([&] { work(ordered ? allocator() : runtime::Allocator()); });
  } catch (...) {
    finish();  // Some kernels may be queued.
    throw;
  }
  finish();
}

// Nothing says when their library would reuse their memory.
void Exchange::keep_foreign_tensors() {
  if (!chosen_) {
    const nb::gil_scoped_release released;
    return stream_.synchronize();
  }
  runtime::Context& context = runtime::context_of(device_);
  std::shared_ptr<void> event = context.create_event();
  context.record(event.get(), stream_.handle());
  in_flight().push_back({&context, std::move(event), std::move(foreign_)});
  release_finished_tensors();
}

nb::object Exchange::give(const Array& array) const {
  if (api_ != nullptr) return object_of(*api_, to_dlpack_versioned(array, {stream_, -1}));
  nb::object own = nb::cast(Result{array, stream_});
  if (!first_.is_valid() || nb::isinstance<Result>(first_)) return own;
  if (is_numpy(first_)) {
    if (ml_dtypes_name(array.type()) == nullptr) return numpy_from_dlpack(own);
    return has_ml_dtypes_ ? to_numpy(array) : own;
  }
  // Such as cupy.from_dlpack.
  const nb::object package = nb::str(first_.type().attr("__module__")).attr("partition")(".")[0];
  const nb::object convert = nb::getattr(nb::module_::import_(package), "from_dlpack", nb::none());
  return convert.is_none() ? own : convert(own);
}

void bind_arrays(nb::module_& m) {
  nb::class_<Result>(m, "Array", constructed_in_python(),
                     "A view of memory on a device, which any DLPack consumer takes.")
      .def(
          "__init__",
          [](Result* self, nb::handle tensor) {
            Exchange exchange;
            Array array = exchange.borrow(tensor);
            new (self) Result{std::move(array), exchange.stream()};
          },
          "tensor"_a)
      .def_prop_ro(
          "shape", [](const Result& self) { return nb::tuple(nb::cast(self.array.shape())); },
          nb::sig("def shape(self) -> tuple[int, ...]"), "A tuple of its sizes.")
      .def_prop_ro(
          "dtype", [](const Result& self) { return self.array.type(); },
          "The type of its elements.")
      .def_prop_ro(
          "device", [](const Result& self) { return self.array.device().name(); },
          "Such as 'cpu' or 'cuda:0'.")
      .def_prop_ro(
          "target", [](const Result& self) { return target_for(self.array.device()); },
          "What to compile for, to run on its device.")
      .def("__repr__",
           [](const Result& self) {
             return nb::str("<Array {}{} on {}>")
                 .format(self.array.type(), self.array.shape(), self.array.device().name());
           })
      .def("__array__", as_numpy, "dtype"_a = nb::none(), "copy"_a = nb::none(),
           nb::sig("def __array__(self, dtype: typing.Any = None, copy: bool | None = None) -> "
                   "typing.Any"))
      .def("__dlpack__", lend, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Result& self) {
        const DLDevice device = runtime::dlpack_device(self.array.device());
        return std::pair<int, int>(device.device_type, device.device_id);
      });
}

}  // namespace warpfold::python
