// What a converter sees of its node. Every failure is an InputError, to which the importer adds
// the node's name.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnx/expressions.h"
#include "onnx/file.h"
#include "onnx/host.h"
#include "onnx/sizes.h"

namespace warpfold::graph::onnx {

inline constexpr int latest_opset = 29;

using Tensors = std::vector<Tensor>;
/// A sequence whose length only a run can tell: the items of `stacked`, and then those of `tail`.
struct LongSequence {
  Tensor stacked;  ///< With the items along its first axis. It may be undefined.
  Tensors tail;
  /// Not null in a loop's body that is given only the items that it adds. Whoever needs the earlier
  /// ones sets it.
  std::shared_ptr<bool> needs_earlier;
  /// If it is set, `stacked` is items of different lengths, joined along this axis, moved first.
  std::optional<int> joined_axis;
  const Node* joined_by = nullptr;  ///< The loop that made them.
};
/// A tensor, which is undefined if it is absent or an empty optional, or a sequence.
using Value = std::variant<Tensor, Tensors, LongSequence>;
using Values = std::vector<Value>;
using Body = std::function<Expr(const Index&)>;

struct Cache;

/// What the nodes of one import share.
struct Context {
  ModelBuilder builder;
  Sizes sizes;
  Host host{sizes, builder};
  /// The outputs of a node's own graph, which also sees the values around it.
  std::function<Values(const Graph&, const Values& inputs)> convert;
  /// What importing loops and branches has cost so far: bodies converted again, or written out.
  int attempts = 0;
  int unrolled = 0;
  /// The loops to write out. A node that cannot use a loop's result adds it, and the import
  /// restarts.
  std::set<const Node*> loops_to_unroll;
  /// The iteration's number in each loop round the current node, outermost first.
  Tuple iterations;
  /// How often each random node has been converted, as it is once for each turn of a loop that is
  /// written out.
  std::map<const Node*, std::int64_t> draws;
  /// The sizes that have been broadcast, and of which only a run can tell whether they are 1.
  ir::ExprSet stretchable;
  /// The tensors that stand for ones of a small type.
  std::map<std::shared_ptr<const tensor::Definition>, const SmallType*> small_types;
  std::vector<std::shared_ptr<Cache>> caches;
  /// The result of each NonZero so far, by its input.
  std::map<std::pair<std::shared_ptr<const tensor::Definition>, int>, Tensor> non_zeros;

  /// Names the guards and the layers that follow after this node.
  void enter(const Node& node);
  Tensor constant(const Array& values);
  Tensor constant(const Packed& values);
  /// The values of a small type, from the u8 whose low bits are each element's code.
  Tensor decode(const SmallType& type, const Shape& shape, const Body& code);
};

class Call {
 public:
  Call(Context& context, const Node& node, Values inputs);

  Context& context;
  ModelBuilder& builder;
  Sizes& sizes;
  Host& host;
  const Node& node;
  const std::int64_t opset;  ///< The version of the node's own domain.

  /// Runs the node's converter.
  Values convert() const;

  // Inputs and outputs.

  bool has(std::size_t input) const;
  bool wants(std::size_t output) const;
  Tensor operator[](std::size_t input) const;
  /// An input that must hold floats, and have `least_rank` axes or more.
  Tensor floats(std::size_t input, int least_rank = 0) const;
  Tensor floats_of_rank(std::size_t input, int rank) const;
  /// An input that must hold integers.
  Tensor indices(std::size_t input) const;
  /// An input that must have the type of `model`.
  Tensor like(std::size_t input, const Tensor& model) const;
  /// The same with this shape, as `conform` gives it.
  Tensor like(std::size_t input, const Tensor& model, const Shape& shape) const;
  /// The same, or an undefined tensor if the input is absent.
  Tensor optional(std::size_t input, const Tensor& model, const Shape& shape) const;
  /// All the inputs, which must be of one type.
  Tensors all() const;
  const Value& value(std::size_t input) const;
  /// A read of an input's only element.
  Expr scalar(std::size_t input) const;
  /// The type that the file sees, which may be a small one.
  ElementType type_of(const Tensor& x) const;
  /// Records that a new tensor stands for one of this type, and returns it.
  Tensor mark(const Tensor& x, const ElementType& type) const;

  // Inputs whose values are needed now.

  /// Integers, which may be formulas of sizes.
  Shape formulas(std::size_t input) const;
  Integers integers(std::size_t input) const;
  std::int64_t integer(std::size_t input) const;
  Reals reals(std::size_t input) const;
  /// A list that is the attribute `name` before opset `since`, and from then on an input.
  std::optional<Shape> list(std::string_view name, std::int64_t since, std::size_t input) const;
  std::optional<Integers> fixed_list(std::string_view name, std::int64_t since,
                                     std::size_t input) const;

  // Attributes.

  template <class T>
  std::optional<T> find(std::string_view name) const {
    const auto found = node.attributes.find(name);
    if (found == node.attributes.end()) return std::nullopt;
    if (const T* value = std::get_if<T>(&found->second)) return *value;
    throw InputError("its attribute " + quote(name) + " is of the wrong kind");
  }
  template <class T>
  T need(std::string_view name) const {
    if (std::optional<T> value = find<T>(name)) return *std::move(value);
    throw InputError("it lacks the attribute " + quote(name));
  }
  std::int64_t whole(std::string_view name, std::int64_t otherwise) const;
  /// A count, which must be positive and `modest`.
  std::int64_t positive(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  bool flag(std::string_view name, bool otherwise = false) const;
  double real(std::string_view name, double otherwise) const;
  std::string text(std::string_view name, const std::string& otherwise) const;
  /// The attribute "axis", as a position among `rank` axes.
  int axis(std::int64_t otherwise, int rank) const;
  /// The attribute "axes" in the same way. Without it, all of them.
  std::vector<int> axes(int rank) const;
  /// Those of the node's attributes that have these names.
  Attributes attributes(std::initializer_list<std::string_view> names) const;

  // Defining tensors.

  /// The result of another operator. An undefined tensor is an absent input.
  Tensor apply(const std::string& op, const Tensors& inputs, const Attributes& attributes = {},
               std::int64_t version = latest_opset) const;
  Tensors apply_all(const std::string& op, const Tensors& inputs, std::size_t outputs,
                    const Attributes& attributes = {}, std::int64_t version = latest_opset) const;

  Tensor compute(const Shape& shape, const Body& body) const;
  Tensor filled(const Shape& shape, const Expr& value) const;
  Tensor map(const Tensor& x, const std::function<Expr(const Expr&)>& f) const;
  /// One element as Cast gives it, with the node's `saturate` and `round_mode`.
  Expr converted(const ElementType& to, const Expr& x) const;
  /// Casts each element.
  Tensor as(DType type, const Tensor& x) const;
  /// Adds a list along one axis, in the wide type, and rounds to the list's. It may be undefined.
  Tensor add_bias(const Tensor& x, const Tensor& bias, int axis) const;
  /// `f` of the elements that NumPy's broadcasting brings together.
  Tensor zip(const Tensors& operands, const std::function<Expr(const Tuple&)>& f) const;
  Shape broadcast(const Shape& a, const Shape& b) const;
  /// Requires that `x` broadcasts to `shape`, which must not grow.
  void stretch(const Tensor& x, const Shape& shape) const;
  /// Reads a tensor that has been broadcast, at an index of the larger shape.
  Expr spread(const Tensor& x, const Index& index) const;
  /// Requires that `x` has this shape, and gives it those very formulas.
  Tensor conform(const Tensor& x, const Shape& shape) const;
  /// The same elements in row-major order. Their number must not change.
  Tensor reshape(const Tensor& x, const Shape& shape) const;
  Tensor transpose(const Tensor& x, const std::vector<int>& order) const;
  Tensor move_axis(const Tensor& x, int from, int to) const;
  Tensor concat(const Tensors& parts, int axis) const;
  Tensors split(const Tensor& x, int axis, const Shape& lengths) const;
  /// Elements `begin` to `begin + count - 1` along an axis.
  Tensor narrow(const Tensor& x, int axis, const Expr& begin, const Expr& count) const;

 private:
  Tuple elements(std::size_t input) const;

  Values inputs_;
};

/// Throws InputError with the message unless the condition holds.
void expect(bool condition, std::string_view message);
template <class... Parts>
  requires(sizeof...(Parts) > 0)
void expect(bool condition, fmt::format_string<Parts...> form, Parts&&... parts) {
  if (!condition) throw InputError(fmt::format(form, std::forward<Parts>(parts)...));
}
void expect_type(const Tensor& x, const Tensor& model);
/// Counts a negative axis from the end. Throws InputError if it is out of range.
int position(std::int64_t axis, int rank);
/// The same for each. Throws InputError if one is repeated.
std::vector<int> positions(const Integers& axes, int rank);
/// The numbers from 0 to `count - 1`.
std::vector<int> first_axes(int count);
/// Throws InputError unless formulas can hold the number without overflowing.
std::int64_t modest(std::int64_t number);

}  // namespace warpfold::graph::onnx
