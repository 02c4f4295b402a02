#include "tests/onnx/net.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "onnx/file.h"

namespace warpfold::test {
namespace {

namespace fs = std::filesystem;
using onnx_schema::AttributeProto;
using onnx_schema::TensorProto;

int code_of(DType type) {
  const std::vector<std::string> names{"",     "f32", "u8",  "i8",  "u16", "i16", "i32", "i64", "",
                                       "bool", "f16", "f64", "u32", "u64", "",    "",    "bf16"};
  return static_cast<int>(std::ranges::find(names, type.name()) - names.begin());
}

void fill(TensorProto& tensor, const Array& values) {
  tensor.set_data_type(code_of(values.type()));
  for (const std::int64_t size : values.shape()) tensor.add_dims(size);
  tensor.set_raw_data(values.data(), values.size() * values.type().bytes());
}

void fill(AttributeProto& to, const Net::Attribute& value) {
  constexpr std::array kinds{AttributeProto::INT,  AttributeProto::FLOAT,  AttributeProto::STRING,
                             AttributeProto::INTS, AttributeProto::TENSOR, AttributeProto::GRAPH};
  to.set_type(kinds.at(value.index()));
  if (const auto* v = std::get_if<int>(&value)) to.set_i(*v);
  if (const auto* v = std::get_if<double>(&value)) to.set_f(static_cast<float>(*v));
  if (const auto* v = std::get_if<std::string>(&value)) to.set_s(*v);
  if (const auto* v = std::get_if<Ints>(&value)) to.mutable_ints()->Add(v->begin(), v->end());
  if (const auto* v = std::get_if<Array>(&value)) fill(*to.mutable_t(), *v);
  if (const auto* v = std::get_if<const Net*>(&value)) *to.mutable_g() = (*v)->model.graph();
}

std::string new_name() {
  static int count = 0;
  return "v" + std::to_string(count++);
}

}  // namespace

Folder::Folder() {
  std::string pattern = fs::temp_directory_path() / "warpfold-onnx-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot make a folder");
  path_ = pattern;
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Net::Net(int opset) {
  model.set_ir_version(10);
  model.add_opset_import()->set_version(opset);
}

std::string Net::input(const std::string& name, const std::string& shape, DType type) {
  onnx_schema::ValueInfoProto& info = *graph().add_input();
  info.set_name(name);
  auto& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(code_of(type));
  tensor.mutable_shape();
  std::istringstream sizes(shape);
  for (std::string size; std::getline(sizes, size, ',');) {
    auto& dimension = *tensor.mutable_shape()->add_dim();
    if (std::isdigit(size[0]) != 0) {
      dimension.set_dim_value(std::stoll(size));
    } else {
      dimension.set_dim_param(size);
    }
  }
  return name;
}

std::string Net::constant(const Array& values) {
  TensorProto& tensor = *graph().add_initializer();
  tensor.set_name(new_name());
  fill(tensor, values);
  return tensor.name();
}

std::string Net::list(const Ints& values) {
  const Array array({std::ssize(values)}, i64);
  std::ranges::copy(values, array.data<std::int64_t>());
  return constant(array);
}

std::string Net::add(const std::string& op, const Names& inputs, const Attributes& attributes) {
  return add(1, op, inputs, attributes)[0];
}

Names Net::add(int outputs, const std::string& op, const Names& inputs,
               const Attributes& attributes) {
  onnx_schema::NodeProto& node = *graph().add_node();
  node.set_op_type(op);
  for (const std::string& name : inputs) node.add_input(name);
  for (int i = 0; i < outputs; ++i) node.add_output(new_name());
  for (const auto& [name, value] : attributes) {
    AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(name);
    fill(attribute, value);
  }
  return {node.output().begin(), node.output().end()};
}

Net& Net::output(const std::string& name) {
  graph().add_output()->set_name(name);
  return *this;
}

void Net::save(const fs::path& path) const { write_file(path, model.SerializeAsString()); }

OnnxFile Net::file() const {
  const Folder folder;
  save(folder / "model.onnx");
  return OnnxFile(folder / "model.onnx");
}

Array first_output(Net& net, const Target& target, std::vector<Array> inputs) {
  const bool emulate = !target.has_device();
  for (Array& input : inputs) input = input.to(emulate ? Device() : Device{target.device_kind()});
  return OnnxModel(net.file(), target, {.emulate = emulate})(inputs).at(0).to({});
}

Array run_node(const Target& target, int opset, const std::string& op,
               const std::vector<Array>& inputs, const Net::Attributes& attributes) {
  Net net(opset);
  Names names;
  std::vector<Array> given;
  for (const Array& input : inputs) {
    std::string shape;
    for (const std::int64_t size : input.shape()) shape += std::to_string(size) + ",";
    const bool absent = input.data() == nullptr && input.shape().empty();
    names.push_back(absent ? ""
                           : net.input("x" + std::to_string(names.size()), shape, input.type()));
    if (!absent) given.push_back(input);
  }
  net.output(net.add(op, names, attributes));
  return first_output(net, target, given);
}

void write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

Array read_tensor(const fs::path& path) {
  TensorProto tensor;
  if (!tensor.ParseFromString(read_file(path))) throw Error("cannot read " + path.string());
  Array array({tensor.dims().begin(), tensor.dims().end()},
              graph::onnx::element_type(tensor.data_type()));
  const std::string& raw = tensor.raw_data();
  if (std::ssize(raw) != array.size() * array.type().bytes()) throw Error("it is not raw data");
  std::ranges::copy(raw, array.data<char>());
  return array;
}

}  // namespace warpfold::test
