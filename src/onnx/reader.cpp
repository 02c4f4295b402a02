// From protobuf's messages to the plain data of file.h.
#include <fmt/format.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <malloc.h>
#include <onnx_schema.pb.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>
#include <ranges>
#include <set>

#include "onnx/disk.h"
#include "onnx/file.h"
#include "runtime/fork.h"

namespace warpfold::graph::onnx {
namespace {

namespace schema = onnx_schema;

static_assert(std::endian::native == std::endian::little, "ONNX stores tensors little-endian");

/// Two bytes of a file can ask for a message a hundred times their size, so the parser has a
/// budget.
thread_local std::size_t parser_budget = 0;

void* allocate_for_parser(std::size_t bytes) {
  if (bytes > parser_budget) throw InputError("it has far more parts than a model of its size can");
  parser_budget -= bytes;
  return operator new(bytes);
}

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

/// Codes of 6 bits are listed one to an item, and are packed here as raw data has them.
template <class Field>
Array from_codes(const Field& field, std::int64_t count, const Integers& shape, int bits) {
  if (field.size() != count) {
    throw InputError(fmt::format("it has {} values, but its shape needs {}", field.size(), count));
  }
  Array array(shape, u8);
  auto* bytes = array.data<std::uint8_t>();
  std::fill_n(bytes, array.size(), 0);
  std::int64_t at = 0;
  for (const auto code : field) {
    for (int bit = 0; bit < bits; ++bit, ++at) bytes[at / 8] |= ((code >> bit) & 1) << (at % 8);
  }
  return array;
}

std::optional<std::vector<Dimension>> shape_of(const schema::ValueInfoProto& info) {
  if (!info.type().tensor_type().has_shape()) return std::nullopt;
  std::vector<Dimension> shape;
  for (const auto& size : info.type().tensor_type().shape().dim()) {
    shape.push_back({size.has_dim_value() ? size.dim_value() : -1, size.dim_param()});
  }
  return shape;
}

using Model = std::shared_ptr<schema::ModelProto>;
using Opsets = google::protobuf::RepeatedPtrField<schema::OperatorSetIdProto>;

/// A model's message, whose raw data has moved to a WeightFile.
class Skeleton {
 public:
  explicit Skeleton(Model model) : model_(std::move(model)) {}

  schema::ModelProto& message() const { return *model_; }

  Array take_raw_data(schema::TensorProto& tensor, WeightFile& store, const Integers& shape,
                      DType type) {
    const std::string raw = std::move(*tensor.mutable_raw_data());
    const std::shared_ptr<char> data = store.add(
        raw.size(),
        [&](char* to, std::size_t first, std::size_t count) { raw.copy(to, count, first); });
    moved_.emplace_back(&tensor, Array::view(data, {std::ssize(raw)}, u8));
    return from_bytes(data, shape, type, raw.size());
  }

  std::string serialize() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [tensor, bytes] : moved_) {
      tensor->mutable_raw_data()->assign(bytes.data<char>(), bytes.size());
      release_pages(bytes);
    }
    std::string text = model_->SerializeAsString();
    for (const auto& [tensor, bytes] : moved_) std::string().swap(*tensor->mutable_raw_data());
    return text;
  }

 private:
  Model model_;
  std::vector<std::pair<schema::TensorProto*, Array>> moved_;
  runtime::ForkSafeMutex mutex_;
};

class Reader {
 public:
  Reader(Skeleton& skeleton, const std::string& path, Refusals& unsupported)
      : skeleton_(skeleton),
        model_(&skeleton.message()),
        external_(path, store_),
        unsupported_(unsupported) {
    use(model_->opset_import(), opsets_);
  }

  const DataFiles& data_files() const { return external_.files(); }

  /// The inputs of a body take the types of whatever they are given.
  Graph graph(schema::GraphProto& message, bool is_body = false) {
    Graph result;
    std::set<std::string> constants;
    for (schema::TensorProto& tensor : *message.mutable_initializer()) {
      if (!constants.insert(tensor.name()).second) {
        throw InputError(quote(tensor.name()) + " is defined twice");
      }
      Attribute value = constant(tensor, "tensor " + quote(tensor.name()));
      if (const Array* values = std::get_if<Array>(&value)) {
        result.initializers.emplace(tensor.name(), *values);
        continue;
      }
      result.nodes.push_back({.op = "Constant",
                              .name = tensor.name(),
                              .opset = 21,
                              .outputs = {tensor.name()},
                              .attributes = {{"value", std::move(value)}}});
    }
    for (const schema::SparseTensorProto& tensor : message.sparse_initializer()) {
      unsupported_.add("tensor " + quote(tensor.values().name()),
                       "sparse tensors are not supported");
    }
    for (const schema::ValueInfoProto& info : message.input()) {
      if (constants.contains(info.name())) continue;
      result.inputs.push_back(is_body ? Input{info.name(), {}, shape_of(info)} : input(info));
    }
    for (schema::NodeProto& each : *message.mutable_node()) result.nodes.push_back(node(each));
    for (const schema::ValueInfoProto& info : message.output()) {
      const schema::TypeProto& type = info.type();
      if (!is_body && (type.has_sequence_type() || type.has_map_type() ||
                       type.optional_type().elem_type().has_sequence_type())) {
        unsupported_.add("output " + quote(info.name()),
                         "an output that is not a tensor is not supported");
      }
      result.outputs.push_back(info.name());
      result.declared_outputs.push_back(
          {info.name(), type.tensor_type().elem_type(), shape_of(info)});
    }
    return result;
  }

  Functions functions() {
    Functions result;
    for (schema::FunctionProto& message : *model_->mutable_functions()) {
      const Node owner{.op = qualified_name(message.domain(), message.name())};
      const auto [entry, is_new] = result.try_emplace({owner.op, message.overload()});
      if (!is_new) throw InputError("the function " + quote(owner.op) + " is defined twice");
      Function& function = entry->second;
      function.inputs.assign(message.input().begin(), message.input().end());
      function.outputs.assign(message.output().begin(), message.output().end());
      function_opsets_.clear();
      use(message.opset_import(), function_opsets_);
      for (schema::AttributeProto& each : *message.mutable_attribute_proto()) {
        function.defaults.emplace(each.name(), attribute(each, owner));
      }
      for (schema::NodeProto& each : *message.mutable_node()) function.nodes.push_back(node(each));
    }
    return result;
  }

 private:
  using Versions = std::map<std::string, std::int64_t>;

  static void use(const Opsets& sets, Versions& versions) {
    for (const auto& set : sets) versions[qualified_name(set.domain(), "")] = set.version();
  }

  /// Some tools leave out the version of a domain that has only one.
  std::int64_t opset_of(const std::string& domain) const {
    const std::string key = qualified_name(domain, "");
    for (const Versions* versions : {&function_opsets_, &opsets_}) {
      if (const auto found = versions->find(key); found != versions->end()) return found->second;
    }
    return key.empty() ? 0 : 1;
  }

  std::optional<ElementType> type_of(int code, const std::string& what) {
    try {
      return ElementType::of(code);
    } catch (const InputError& error) {
      unsupported_.add(what, error.what());
      return std::nullopt;
    }
  }

  Input input(const schema::ValueInfoProto& info) {
    const std::string what = "input " + quote(info.name());
    Input result{info.name()};
    if (!info.type().has_tensor_type()) {
      unsupported_.add(what, "an input that is not a dense tensor is not supported");
      return result;
    }
    const ElementType type =
        type_of(info.type().tensor_type().elem_type(), what).value_or(ElementType{f32});
    result.small = type.small;
    result.type = type.small != nullptr ? u8 : type.held_as;
    result.shape = shape_of(info);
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
    Node result{.op = qualified_name(message.domain(), message.op_type()),
                .name = message.name(),
                .position = nodes_++,
                .opset = opset_of(message.domain()),
                .inputs = {message.input().begin(), message.input().end()},
                .outputs = {message.output().begin(), message.output().end()},
                .overload = message.overload()};
    for (schema::AttributeProto& each : *message.mutable_attribute()) {
      if (!result.attributes.emplace(each.name(), attribute(each, result)).second) {
        throw InputError(fmt::format("{} sets {} twice", result.describe(), quote(each.name())));
      }
    }
    return result;
  }

  Attribute attribute(schema::AttributeProto& message, const Node& owner) {
    using Kind = schema::AttributeProto;
    if (!message.ref_attr_name().empty()) return Reference{message.ref_attr_name()};
    switch (message.type()) {
      case Kind::INT: return message.i();
      case Kind::FLOAT: return double{message.f()};
      case Kind::STRING: return message.s();
      case Kind::INTS: return Integers(message.ints().begin(), message.ints().end());
      case Kind::FLOATS: return Reals(message.floats().begin(), message.floats().end());
      case Kind::STRINGS: return Strings(message.strings().begin(), message.strings().end());
      case Kind::GRAPH: return std::make_shared<Graph>(graph(*message.mutable_g(), true));
      case Kind::TYPE_PROTO: return std::string("a type");
      case Kind::TENSOR:
        return constant(
            *message.mutable_t(),
            fmt::format("tensor {} of {}", quote(message.t().name()), owner.describe()));
      default: return {};
    }
  }

  /// An Array, or a Packed.
  Attribute constant(schema::TensorProto& tensor, const std::string& what) {
    const std::optional<ElementType> type = type_of(tensor.data_type(), what);
    if (!type) return Array();
    try {
      const Integers shape(tensor.dims().begin(), tensor.dims().end());
      if (type->small != nullptr) return packed(tensor, shape, *type->small);
      return elements(tensor, shape, type->held_as);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", what, error.what()));
    }
  }

  Packed packed(schema::TensorProto& tensor, const Integers& shape, const SmallType& type) {
    const auto count = static_cast<std::int64_t>(checked_bytes(shape, u8));
    Integers bytes{(count * type.bits + 7) / 8};
    if (!shape.empty() && shape.back() * type.bits % 8 == 0) {
      bytes = shape;
      bytes.back() = shape.back() * type.bits / 8;
    }
    if (8 % type.bits != 0 && !tensor.int32_data().empty()) {
      return {&type, shape, from_codes(tensor.int32_data(), count, bytes, type.bits)};
    }
    return {&type, shape, elements(tensor, bytes, u8)};
  }

  Array elements(schema::TensorProto& tensor, const Integers& shape, DType type) {
    if (tensor.has_segment()) throw InputError("it is stored in segments");
    const std::size_t bytes = checked_bytes(shape, type);
    if (tensor.data_location() == schema::TensorProto::EXTERNAL) {
      std::map<std::string, std::string> entries;
      for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
      return from_bytes(external_.find(entries, bytes), shape, type, bytes);
    }
    if (tensor.has_raw_data()) {
      const std::string& raw = tensor.raw_data();
      if (raw.size() != bytes) {
        throw InputError(fmt::format("it has {} bytes, but its shape needs {}", raw.size(), bytes));
      }
      return skeleton_.take_raw_data(tensor, store_, shape, type);
    }
    if (type == f32) return from_field(tensor.float_data(), shape, type, bytes);
    if (type == f64) return from_field(tensor.double_data(), shape, type, bytes);
    if (type == i64) return from_field(tensor.int64_data(), shape, type, bytes);
    if (type == u32 || type == u64) return from_field(tensor.uint64_data(), shape, type, bytes);
    return from_field(tensor.int32_data(), shape, type, bytes);
  }

  Skeleton& skeleton_;
  schema::ModelProto* model_;
  WeightFile store_;
  ExternalData external_;
  Refusals& unsupported_;
  Versions opsets_;
  Versions function_opsets_;  // Of the function that is being read.
  int nodes_ = 0;
};

/// Feeds the parser a piece at a time, so that the file is not in memory beside its message.
class Pieces : public google::protobuf::io::CopyingInputStream {
 public:
  static constexpr int bytes = 256 << 10;

  explicit Pieces(const FileCopy& file) : file_(file) {}

  int Read(void* to, int most) override {
    const std::size_t count = std::min<std::size_t>(most, file_.size() - position_);
    file_.read(static_cast<char*>(to), std::exchange(position_, position_ + count), count);
    return static_cast<int>(count);
  }

 private:
  const FileCopy& file_;
  std::size_t position_ = 0;
};

Model parse(const std::string& path) {
  const FileCopy file(path);
  if (file.size() >= std::numeric_limits<int>::max()) {
    throw InputError("it is past protobuf's limit of 2 GiB. Save its weights as external data");
  }
  google::protobuf::ArenaOptions options;
  options.block_alloc = allocate_for_parser;
  options.block_dealloc = [](void* block, std::size_t) { operator delete(block); };
  parser_budget = (std::size_t{256} << 20) + 8 * file.size();
  const auto arena = std::make_shared<google::protobuf::Arena>(options);
  Model model(arena, google::protobuf::Arena::CreateMessage<schema::ModelProto>(arena.get()));
  Pieces pieces(file);
  google::protobuf::io::CopyingInputStreamAdaptor stream(&pieces, Pieces::bytes);
  if (!model->ParseFromBoundedZeroCopyStream(&stream, static_cast<int>(file.size())) ||
      !model->has_graph()) {
    throw InputError("it is truncated, or is not an ONNX model");
  }
  if (model->opset_import().empty()) throw InputError("it names no opset, so it may be truncated");
  return model;
}

}  // namespace

File read_file(const std::string& path, Refusals& unsupported) {
  const auto skeleton = std::make_shared<Skeleton>(parse(path));
  Reader reader(*skeleton, path, unsupported);
  File file{.path = path, .graph = reader.graph(*skeleton->message().mutable_graph())};
  file.functions = reader.functions();
  file.serialize = [skeleton] { return skeleton->serialize(); };
  // The C library would keep the memory that the raw data had.
  if (std::ranges::any_of(file.graph.initializers | std::views::values, is_on_disk)) malloc_trim(0);
  file.data_files = reader.data_files();
  for (const Input& input : file.graph.inputs) file.ports.push_back(input.port());
  if (file.graph.outputs.empty()) throw InputError("its graph has no output");
  return file;
}

}  // namespace warpfold::graph::onnx
