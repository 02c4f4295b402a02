// From protobuf's messages to the plain data of file.h.
#include <fmt/format.h>
#include <onnx_schema.pb.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "onnx/disk.h"
#include "onnx/file.h"

namespace warpfold::graph::onnx {
namespace {

namespace schema = onnx_schema;
using Problems = std::vector<std::string>;

static_assert(std::endian::native == std::endian::little, "ONNX stores tensors little-endian");

/// Two bytes of a file can ask for a message a hundred times their size, so the parser has a
/// budget.
thread_local std::size_t parser_budget = 0;

void* allocate_for_parser(std::size_t bytes) {
  if (bytes > parser_budget) throw InputError("it has far more parts than a model of its size can");
  parser_budget -= bytes;
  return operator new(bytes);
}

bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

/// Views the bytes where it can, as copying large weights takes longer than the rest of loading.
Array from_bytes(const std::shared_ptr<void>& data, const Integers& shape, DType type,
                 std::size_t bytes) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data.get()) % type.bytes() == 0;
  if (bytes > 0 && aligned && !type.is_bool()) return Array::view(data, shape, type).read_only();
  Array array(shape, type);
  const std::span from(static_cast<const char*>(data.get()), bytes);
  std::ranges::transform(from, array.data<char>(), [&](char byte) {
    return type.is_bool() ? static_cast<char>(byte != 0) : byte;
  });
  return array;
}

/// The field that a type's elements are listed in holds the bits of each in its lowest bytes.
template <class Field>
Array from_field(const Field& field, const Integers& shape, DType type, std::size_t bytes) {
  const std::size_t width = type.bytes();
  if (field.size() * width != bytes) {
    throw InputError(
        fmt::format("it has {} values, but its shape needs {}", field.size(), bytes / width));
  }
  Array array(shape, type);
  char* to = array.data<char>();
  for (auto value : field) {
    if (type.is_bool()) value = value != 0;
    to = std::copy_n(reinterpret_cast<const char*>(&value), width, to);
  }
  return array;
}

using Model = std::shared_ptr<schema::ModelProto>;

class Reader {
 public:
  Reader(Model model, const std::string& path, Problems& unsupported)
      : model_(std::move(model)), external_(path), unsupported_(unsupported) {}

  const DataFiles& data_files() const { return external_.files(); }

  Graph graph(schema::GraphProto& message) {
    Graph result;
    for (schema::TensorProto& tensor : *message.mutable_initializer()) {
      const Array values = array(tensor, "tensor " + quote(tensor.name()));
      if (!result.initializers.emplace(tensor.name(), values).second) {
        throw InputError(quote(tensor.name()) + " is defined twice");
      }
    }
    for (const schema::SparseTensorProto& tensor : message.sparse_initializer()) {
      unsupported_.push_back(fmt::format("tensor {}: it is sparse", quote(tensor.values().name())));
    }
    for (const schema::ValueInfoProto& info : message.input()) {
      if (!result.initializers.contains(info.name())) result.inputs.push_back(input(info));
    }
    for (schema::NodeProto& each : *message.mutable_node()) result.nodes.push_back(node(each));
    for (const schema::ValueInfoProto& info : message.output()) {
      result.outputs.push_back(info.name());
    }
    return result;
  }

 private:
  std::optional<DType> type_of(int code, const std::string& what) {
    try {
      return element_type(code);
    } catch (const InputError& error) {
      unsupported_.push_back(fmt::format("{}: {}", what, error.what()));
      return std::nullopt;
    }
  }

  Input input(const schema::ValueInfoProto& info) {
    const std::string what = "input " + quote(info.name());
    Input result{info.name()};
    if (!info.type().has_tensor_type()) {
      unsupported_.push_back(what + ": it is not a dense tensor");
      return result;
    }
    const schema::TypeProto::Tensor& tensor = info.type().tensor_type();
    result.type = type_of(tensor.elem_type(), what).value_or(f32);
    if (!tensor.has_shape()) return result;
    result.shape.emplace();
    for (const auto& size : tensor.shape().dim()) {
      result.shape->push_back({size.has_dim_value() ? size.dim_value() : -1, size.dim_param()});
    }
    Integers least = result.port().shape;
    std::ranges::replace(least, -1, 1);
    try {
      checked_bytes(least, result.type);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", what, error.what()));
    }
    return result;
  }

  Node node(schema::NodeProto& message) {
    Node result{
        .op = (is_standard(message.domain()) ? "" : message.domain() + ".") + message.op_type(),
        .name = message.name(),
        .position = nodes_++,
        .inputs = {message.input().begin(), message.input().end()},
        .outputs = {message.output().begin(), message.output().end()}};
    for (schema::AttributeProto& each : *message.mutable_attribute()) {
      if (!result.attributes.emplace(each.name(), attribute(each, result)).second) {
        throw InputError(fmt::format("{} sets {} twice", result.describe(), quote(each.name())));
      }
    }
    return result;
  }

  Attribute attribute(schema::AttributeProto& message, const Node& owner) {
    using Kind = schema::AttributeProto;
    switch (message.type()) {
      case Kind::INT: return message.i();
      case Kind::FLOAT: return double{message.f()};
      case Kind::STRING: return message.s();
      case Kind::INTS: return Integers(message.ints().begin(), message.ints().end());
      case Kind::FLOATS: return Reals(message.floats().begin(), message.floats().end());
      case Kind::GRAPH: return std::make_shared<Graph>(graph(*message.mutable_g()));
      case Kind::TENSOR:
        return array(*message.mutable_t(),
                     fmt::format("tensor {} of {}", quote(message.t().name()), owner.describe()));
      default: return {};
    }
  }

  Array array(schema::TensorProto& tensor, const std::string& what) {
    const std::optional<DType> type = type_of(tensor.data_type(), what);
    if (!type) return {};
    try {
      return elements(tensor, *type);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", what, error.what()));
    }
  }

  Array elements(schema::TensorProto& tensor, DType type) {
    if (tensor.has_segment()) throw InputError("it is stored in segments");
    const Integers shape(tensor.dims().begin(), tensor.dims().end());
    const std::size_t bytes = checked_bytes(shape, type);
    if (tensor.data_location() == schema::TensorProto::EXTERNAL) {
      std::map<std::string, std::string> entries;
      for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
      return from_bytes(external_.find(entries, bytes), shape, type, bytes);
    }
    if (tensor.has_raw_data()) {
      std::string& raw = *tensor.mutable_raw_data();
      if (raw.size() != bytes) {
        throw InputError(fmt::format("it has {} bytes, but its shape needs {}", raw.size(), bytes));
      }
      return from_bytes({model_, raw.data()}, shape, type, bytes);
    }
    if (type == f32) return from_field(tensor.float_data(), shape, type, bytes);
    if (type == f64) return from_field(tensor.double_data(), shape, type, bytes);
    if (type == i64) return from_field(tensor.int64_data(), shape, type, bytes);
    if (type == u32 || type == u64) return from_field(tensor.uint64_data(), shape, type, bytes);
    return from_field(tensor.int32_data(), shape, type, bytes);
  }

  Model model_;  // Arrays view its bytes, and keep it alive.
  ExternalData external_;
  Problems& unsupported_;
  int nodes_ = 0;
};

Model parse(const std::string& path) {
  FileCopy file(path);
  if (file.size() >= std::numeric_limits<int>::max()) {
    throw InputError("it is past protobuf's limit of 2 GiB. Save its weights as external data");
  }
  google::protobuf::ArenaOptions options;
  options.block_alloc = allocate_for_parser;
  options.block_dealloc = [](void* block, std::size_t) { operator delete(block); };
  parser_budget = (std::size_t{256} << 20) + 8 * file.size();
  const auto arena = std::make_shared<google::protobuf::Arena>(options);
  Model model(arena, google::protobuf::Arena::CreateMessage<schema::ModelProto>(arena.get()));
  if (!model->ParseFromArray(file.read(0, file.size()).get(), static_cast<int>(file.size())) ||
      !model->has_graph()) {
    throw InputError("it is truncated, or is not an ONNX model");
  }
  if (model->opset_import().empty()) throw InputError("it names no opset, so it may be truncated");
  return model;
}

}  // namespace

File read_file(const std::string& path, Problems& unsupported) {
  const Model model = parse(path);
  Reader reader(model, path, unsupported);
  File file{.path = path, .graph = reader.graph(*model->mutable_graph())};
  file.serialize = [model] { return model->SerializeAsString(); };
  file.data_files = reader.data_files();
  for (const schema::OperatorSetIdProto& set : model->opset_import()) {
    if (is_standard(set.domain())) file.opset = set.version();
  }
  for (const Input& input : file.graph.inputs) file.ports.push_back(input.port());
  if (file.graph.outputs.empty()) throw InputError("its graph has no output");
  return file;
}

}  // namespace warpfold::graph::onnx
