// Writing small ONNX files for tests.
#pragma once

#include <onnx_schema.pb.h>
#include <warpfold/onnx.h>

#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "tests/support/on_targets.h"

namespace warpfold {

inline std::ostream& operator<<(std::ostream& out, const Array& array) {
  return out << testing::PrintToString(std::pair(array.shape(), array.values()));
}

}  // namespace warpfold

namespace warpfold::test {

using Ints = std::vector<std::int64_t>;
using Names = std::vector<std::string>;

/// A new folder, removed with all that is in it.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

class Net {
 public:
  using Attribute = std::variant<int, double, std::string, Ints, Array, const Net*>;
  using Attributes = std::map<std::string, Attribute>;

  explicit Net(int opset = 20);

  /// `shape` is such as "batch,3". These three return the name of the value.
  std::string input(const std::string& name, const std::string& shape, DType type = f32);
  std::string constant(const Array& values);
  std::string add(const std::string& op, const Names& inputs, const Attributes& attributes = {});
  std::string list(const Ints& values);
  /// A node with several outputs.
  Names add(int outputs, const std::string& op, const Names& inputs,
            const Attributes& attributes = {});
  Net& output(const std::string& name);

  onnx_schema::GraphProto& graph() { return *model.mutable_graph(); }
  onnx_schema::NodeProto& last_node() { return *graph().mutable_node()->rbegin(); }
  void save(const std::filesystem::path& path) const;
  OnnxFile file() const;

  onnx_schema::ModelProto model;
};

/// On the target's device if there is one, and otherwise in the emulator.
Array first_output(Net& net, const Target& target, std::vector<Array> inputs);

/// Runs one node. An array that has no data is an absent input.
Array run_node(const Target& target, int opset, const std::string& op,
               const std::vector<Array>& inputs, const Net::Attributes& attributes = {});

void write_file(const std::filesystem::path& path, std::string_view bytes);
std::string read_file(const std::filesystem::path& path);
Array read_tensor(const std::filesystem::path& path);

inline Array floats(const Ints& shape, const Values& values) {
  return Array::from_values(shape, f32, values);
}
inline Array ints(const Ints& shape, const Values& values) {
  return Array::from_values(shape, i64, values);
}
/// 0, 1, 2 and so on.
inline Array counting(const Ints& shape, DType type = f32) {
  return array(shape, type, [](auto i) { return i; });
}

/// Matches a function that throws InputError with all these in its message.
template <class... Texts>
auto refuses(const Texts&... texts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(texts)...));
}

/// Matches an array of this shape whose values are within `tolerance` of these.
inline auto holds(const Ints& shape, const Values& values, double tolerance = 0) {
  return testing::AllOf(
      testing::Property(&Array::shape, shape),
      testing::Property(&Array::values,
                        testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance), values)));
}

}  // namespace warpfold::test
