// Reads and checks a node's inputs and attributes.
#include "onnx/call.h"

#include <algorithm>
#include <numeric>

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t longest_list = 1 << 16;

}  // namespace

void Context::enter(const Node& node) {
  sizes.set_place(node.describe() + ": ");
  builder.label(node.name.empty() ? node.op : node.name);
}

Tensor Context::constant(const Array& values) {
  if (values.size() == 1) {
    return compute("scalar", Shape(values.shape().size(), 1),
                   [&](const Index&) { return element_of(values, 0); });
  }
  Tensor tensor = builder.constant(values);
  host.add_source(tensor, [values] { return values; }, false);
  return tensor;
}

Tensor Context::constant(const Packed& values) {
  const Shape shape(values.shape.begin(), values.shape.end());
  const Tensor bytes = constant(values.bytes);
  const int bits = values.type->bits;
  return decode(*values.type, shape, [&](const Index& i) {
    if (bytes.rank() == 1) return packed_item(bytes, {}, flatten(i, shape), bits);
    return packed_item(bytes, part(i, 0, i.size() - 1), i.back(), bits);
  });
}

Tensor Context::decode(const SmallType& type, const Shape& shape, const Body& code) {
  Tensor values =
      compute(std::string(type.name), shape, [&](const Index& i) { return type.decode(code(i)); });
  small_types[values.definition()] = &type;
  return values;
}

Call::Call(Context& context, const Node& node, Values inputs)
    : context(context),
      builder(context.builder),
      sizes(context.sizes),
      host(context.host),
      node(node),
      opset(node.opset),
      inputs_(std::move(inputs)) {}

bool Call::has(std::size_t input) const {
  return input < node.inputs.size() && !node.inputs[input].empty();
}

bool Call::wants(std::size_t output) const {
  return output < node.outputs.size() && !node.outputs[output].empty();
}

Tensor Call::operator[](std::size_t input) const {
  const Tensor* tensor = std::get_if<Tensor>(&value(input));
  expect(tensor != nullptr, "input {} must be a tensor, not a sequence", input);
  expect(tensor->definition() != nullptr, "input {} is an empty optional", input);
  return *tensor;
}

const Value& Call::value(std::size_t input) const {
  expect(has(input), "it lacks input {}", input);
  return inputs_[input];
}

Tensor Call::floats(std::size_t input, int least_rank) const {
  Tensor x = (*this)[input];
  expect(x.type().is_float(), "input {} must hold floats, not {}", input, x.type().name());
  expect(x.rank() >= least_rank, "input {} must have {} axes or more, not {}", input, least_rank,
         x.rank());
  return x;
}

Tensor Call::floats_of_rank(std::size_t input, int rank) const {
  Tensor x = floats(input);
  expect(x.rank() == rank, "input {} must have {} axes, not {}", input, rank, x.rank());
  return x;
}

Tensor Call::indices(std::size_t input) const {
  Tensor x = (*this)[input];
  expect(x.type().is_integer(), "input {} must hold integers, not {}", input, x.type().name());
  return x;
}

Tensor Call::like(std::size_t input, const Tensor& model) const {
  expect_type((*this)[input], model);
  return (*this)[input];
}

Tensor Call::like(std::size_t input, const Tensor& model, const Shape& shape) const {
  return conform(like(input, model), shape);
}

Tensor Call::optional(std::size_t input, const Tensor& model, const Shape& shape) const {
  return has(input) ? like(input, model, shape) : Tensor();
}

Tensors Call::all() const {
  Tensors tensors{(*this)[0]};
  for (std::size_t i = 1; i < inputs_.size(); ++i) tensors.push_back(like(i, tensors[0]));
  return tensors;
}

Expr Call::scalar(std::size_t input) const {
  const Tensor x = (*this)[input];
  for (const Expr& size : x.shape()) {
    sizes.require(size == 1, "input {} must have just one element", input);
  }
  return x(Index(x.rank(), 0));
}

ElementType Call::type_of(const Tensor& x) const {
  const auto found = context.small_types.find(x.definition());
  return {x.type(), found == context.small_types.end() ? nullptr : found->second};
}

Tensor Call::mark(const Tensor& x, const ElementType& type) const {
  if (type.small != nullptr) context.small_types[x.definition()] = type.small;
  return x;
}

Tuple Call::elements(std::size_t input) const {
  const Tensor x = (*this)[input];
  expect(x.rank() <= 1, "input {} must be a list, but has {} axes", input, x.rank());
  const std::int64_t count = sizes.constant(element_count(x.shape()));
  expect(count <= longest_list, "input {} is too long a list: {}", input, count);
  Tuple values;
  for (std::int64_t i = 0; i < count; ++i) values.push_back(x(Index(x.rank(), i)));
  return values;
}

Shape Call::formulas(std::size_t input) const {
  indices(input);
  Shape values = elements(input);
  for (Expr& value : values) value = host.evaluate(value);
  return values;
}

Integers Call::integers(std::size_t input) const {
  Integers values;
  for (const Expr& value : formulas(input)) values.push_back(sizes.constant(value));
  return values;
}

std::int64_t Call::integer(std::size_t input) const {
  return host.constant(cast(i64, scalar(input)))->integer;
}

Reals Call::reals(std::size_t input) const {
  Reals values;
  for (const Expr& value : elements(input)) values.push_back(host.constant(cast(f64, value))->real);
  return values;
}

std::optional<Shape> Call::list(std::string_view name, std::int64_t since,
                                std::size_t input) const {
  if (opset >= since) return has(input) ? std::optional(formulas(input)) : std::nullopt;
  const std::optional<Integers> values = find<Integers>(name);
  return values ? std::optional(Shape(values->begin(), values->end())) : std::nullopt;
}

std::optional<Integers> Call::fixed_list(std::string_view name, std::int64_t since,
                                         std::size_t input) const {
  if (opset < since) return find<Integers>(name);
  return has(input) ? std::optional(integers(input)) : std::nullopt;
}

std::int64_t Call::whole(std::string_view name, std::int64_t otherwise) const {
  return find<std::int64_t>(name).value_or(otherwise);
}

std::int64_t Call::positive(std::string_view name, std::optional<std::int64_t> otherwise) const {
  const std::int64_t value = otherwise ? whole(name, *otherwise) : need<std::int64_t>(name);
  expect(modest(value) > 0, "its {} must be positive", name);
  return value;
}

bool Call::flag(std::string_view name, bool otherwise) const {
  return whole(name, otherwise ? 1 : 0) != 0;
}

double Call::real(std::string_view name, double otherwise) const {
  return find<double>(name).value_or(static_cast<float>(otherwise));
}

std::string Call::text(std::string_view name, const std::string& otherwise) const {
  return find<std::string>(name).value_or(otherwise);
}

int Call::axis(std::int64_t otherwise, int rank) const {
  return position(whole("axis", otherwise), rank);
}

std::vector<int> Call::axes(int rank) const {
  const std::optional<Integers> named = find<Integers>("axes");
  return named ? positions(*named, rank) : first_axes(rank);
}

Attributes Call::attributes(std::initializer_list<std::string_view> names) const {
  Attributes chosen = node.attributes;
  std::erase_if(chosen,
                [&](const auto& entry) { return std::ranges::count(names, entry.first) == 0; });
  return chosen;
}

void expect_type(const Tensor& x, const Tensor& model) {
  expect(x.type() == model.type(), "its inputs must be of one type, but are {} and {}",
         model.type().name(), x.type().name());
}

void expect(bool condition, std::string_view message) {
  if (!condition) throw InputError(std::string(message));
}

int position(std::int64_t axis, int rank) {
  expect(axis >= -rank && axis < rank, "there is no axis {} among {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> positions(const Integers& axes, int rank) {
  std::vector<int> result;
  for (const std::int64_t axis : axes) {
    const int place = position(axis, rank);
    expect(std::ranges::count(result, place) == 0, "axis {} is named twice", place);
    result.push_back(place);
  }
  return result;
}

std::vector<int> first_axes(int count) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

std::int64_t modest(std::int64_t number) {
  constexpr std::int64_t limit = std::int64_t{1} << 31;
  expect(number > -limit && number < limit, "{} is too large", number);
  return number;
}

}  // namespace warpfold::graph::onnx
