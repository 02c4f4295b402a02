#include "onnx/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

namespace warpfold::graph::onnx {
namespace {

constexpr std::int64_t longest_list = 1 << 16;
/// A chain of selects is kept this short, so that no expression grows deep.
constexpr std::size_t most_parts = 64;

void expect_type(const Tensor& x, const Tensor& model) {
  if (x.type() == model.type()) return;
  throw InputError(fmt::format("its inputs must be of one type, but are {} and {}",
                               model.type().name(), x.type().name()));
}

}  // namespace

Tensor Context::constant(const Array& values) {
  if (values.size() == 1) {
    return compute("scalar", Shape(values.shape().size(), 1),
                   [&](const Index&) { return element_of(values, 0); });
  }
  Tensor tensor = builder.constant(values);
  host.add_source(tensor, [values] { return values; });
  return tensor;
}

Call::Call(Context& context, const Node& node, Values inputs)
    : context(context),
      builder(context.builder),
      sizes(context.sizes),
      host(context.host),
      node(node),
      opset(context.opset),
      inputs_(std::move(inputs)) {}

bool Call::has(std::size_t input) const {
  return input < node.inputs.size() && !node.inputs[input].empty();
}

bool Call::wants(std::size_t output) const {
  return output < node.outputs.size() && !node.outputs[output].empty();
}

Tensor Call::operator[](std::size_t input) const {
  expect(has(input), fmt::format("it lacks input {}", input));
  const Tensor* tensor = std::get_if<Tensor>(&inputs_[input]);
  expect(tensor != nullptr, fmt::format("input {} must be a tensor, not a sequence", input));
  return *tensor;
}

const Tensors& Call::sequence(std::size_t input) const {
  const Tensors* tensors = has(input) ? std::get_if<Tensors>(&inputs_[input]) : nullptr;
  expect(tensors != nullptr, fmt::format("input {} must be a sequence", input));
  return *tensors;
}

Tensor Call::floats(std::size_t input, int least_rank) const {
  Tensor x = (*this)[input];
  expect(x.type().is_float(),
         fmt::format("input {} must hold floats, not {}", input, x.type().name()));
  expect(x.rank() >= least_rank,
         fmt::format("input {} must have {} axes or more, not {}", input, least_rank, x.rank()));
  return x;
}

Tensor Call::indices(std::size_t input) const {
  Tensor x = (*this)[input];
  expect(x.type().is_integer(),
         fmt::format("input {} must hold integers, not {}", input, x.type().name()));
  return x;
}

Tensor Call::like(std::size_t input, const Tensor& model) const {
  expect_type((*this)[input], model);
  return (*this)[input];
}

Tensors Call::all() const {
  Tensors tensors{(*this)[0]};
  for (std::size_t i = 1; i < inputs_.size(); ++i) tensors.push_back(like(i, tensors[0]));
  return tensors;
}

Expr Call::scalar(std::size_t input) const {
  const Tensor x = (*this)[input];
  for (const Expr& size : x.shape()) {
    sizes.require(size == 1, fmt::format("input {} must have just one element", input));
  }
  return x(Index(x.rank(), 0));
}

Tuple Call::elements(std::size_t input) const {
  const Tensor x = (*this)[input];
  expect(x.rank() <= 1, fmt::format("input {} must be a list, but has {} axes", input, x.rank()));
  const std::int64_t count = sizes.constant(product(x.shape()));
  expect(count <= longest_list, fmt::format("input {} is too long a list: {}", input, count));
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

Tensor Call::compute(const Shape& shape, const Body& body) const {
  Shape simple;
  Integers least;
  for (const Expr& size : shape) {
    simple.push_back(sizes.simplify(size));
    least.push_back(sizes.example(simple.back()).value_or(1));
  }
  checked_bytes(least, u8);
  // Stages are named for their operator, never their node, so that equal layers share a kernel.
  std::string name = node.op;
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  Tensor result = warpfold::compute(name, simple, body);
  checked_bytes(least, result.type());
  return result;
}

Tensor Call::map(const Tensor& x, const std::function<Expr(const Expr&)>& f) const {
  return compute(x.shape(), [&](const Index& i) { return f(x(i)); });
}

Tensor Call::as(DType type, const Tensor& x) const {
  return x.type() == type ? x : map(x, [&](const Expr& value) { return cast(type, value); });
}

Tensor Call::zip(const Tensors& operands, const std::function<Expr(const Tuple&)>& f) const {
  Shape shape;
  for (const Tensor& x : operands) shape = broadcast(shape, x.shape());
  return compute(shape, [&](const Index& i) {
    Tuple values;
    for (const Tensor& x : operands) values.push_back(spread(x, i));
    return f(values);
  });
}

Shape Call::broadcast(const Shape& a, const Shape& b) const {
  Shape shape = a.size() >= b.size() ? a : b;
  for (std::size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Expr& m = a[a.size() - back];
    const Expr& n = b[b.size() - back];
    Expr& size = shape[shape.size() - back];
    if (sizes.proves(m == 1) || sizes.proves(n == 1)) {
      size = sizes.proves(n == 1) ? m : n;
    } else if (const Expr same = sizes.simplify(m == n); sizes.depends_on_data(same)) {
      const auto may_stretch = [&](const Expr& own) {
        if (!sizes.depends_on_data(own)) return sizes.decide(own == 1) == true;
        context.stretchable.insert(own);
        return true;
      };
      const Expr first_stretches = may_stretch(m) ? m == 1 : Expr(false);
      const Expr second_stretches = may_stretch(n) ? n == 1 : Expr(false);
      sizes.require(
          same || first_stretches || second_stretches,
          fmt::format("the shapes {} and {} do not broadcast", sizes.text(a), sizes.text(b)));
      size = ir::is_false(second_stretches) ? n : sizes.simplify(select(first_stretches, n, m));
    } else if (sizes.decide(m == n).value_or(true)) {
      sizes.require(m == n, fmt::format("{} must equal {}", m.to_string(), n.to_string()));
      size = n.constant() ? n : m;
    } else if (sizes.decide(m == 1) == true) {
      size = n;
    } else {
      sizes.require(n == 1, fmt::format("the shapes {} and {} do not broadcast", sizes.text(a),
                                        sizes.text(b)));
      size = m;
    }
  }
  return shape;
}

void Call::stretch(const Tensor& x, const Shape& shape) const {
  const std::string message =
      fmt::format("{} does not broadcast to {}", sizes.text(x.shape()), sizes.text(shape));
  const Shape both = broadcast(shape, x.shape());
  expect(both.size() == shape.size(), message);
  for (std::size_t i = 0; i < both.size(); ++i) sizes.require(both[i] == shape[i], message);
}

Expr Call::spread(const Tensor& x, const Index& index) const {
  Index own = part(index, index.size() - x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr& size = x.shape()[axis];
    if (context.stretchable.contains(size)) own[axis] = min(own[axis], size - 1);
    if (sizes.proves(size == 1)) own[axis] = 0;
  }
  return x(own);
}

Tensor Call::conform(const Tensor& x, const Shape& shape) const {
  if (std::ranges::equal(x.shape(), shape, ir::equal)) return x;
  const std::string message = fmt::format("an input has the shape {} where {} is needed",
                                          sizes.text(x.shape()), sizes.text(shape));
  expect(x.shape().size() == shape.size(), message);
  for (int axis = 0; axis < x.rank(); ++axis)
    sizes.require(x.shape()[axis] == shape[axis], message);
  return warpfold::compute("same", shape, [&](const Index& i) { return x(i); });
}

Tensor Call::reshape(const Tensor& x, const Shape& shape) const {
  const Shape& old = x.shape();
  if (std::ranges::equal(old, shape, ir::equal)) return x;
  return compute(shape, [&](const Index& i) {
    // Each run of axes whose sizes have the same product is mapped by itself, which spares the
    // divisions.
    Index from;
    std::size_t done = 0;
    for (std::size_t end = 0; end <= shape.size(); ++end) {
      const Shape run = part(shape, done, end);
      for (std::size_t old_end = from.size(); old_end <= old.size(); ++old_end) {
        const Shape old_run = part(old, from.size(), old_end);
        if (!sizes.proves(product(run) == product(old_run))) continue;
        from = joined(from, unflatten(flatten(part(i, done, end), run), old_run));
        done = end;
        break;
      }
    }
    const Expr rest = flatten(part(i, done), part(shape, done));
    return x(joined(from, unflatten(rest, part(old, from.size()))));
  });
}

Tensor Call::transpose(const Tensor& x, const std::vector<int>& order) const {
  Shape shape;
  for (const int axis : order) shape.push_back(x.shape()[axis]);
  return compute(shape, [&](const Index& i) {
    Index from(i.size());
    for (std::size_t k = 0; k < i.size(); ++k) from[order[k]] = i[k];
    return x(from);
  });
}

Tensor Call::concat(const Tensors& parts, int axis) const {
  Tensors kept;
  if (parts.size() > most_parts) {
    for (auto first = parts.begin(); first != parts.end();) {
      const auto last = first + std::min<std::ptrdiff_t>(most_parts, parts.end() - first);
      kept.push_back(concat({std::exchange(first, last), last}, axis));
    }
    return concat(kept, axis);
  }
  const Shape& first = parts.at(0).shape();
  Shape starts{0};
  for (const Tensor& x : parts) {
    expect_type(x, parts[0]);
    expect(x.rank() == parts[0].rank(), "its inputs differ in their numbers of axes");
    const Expr& size = x.shape()[axis];
    const Tensor same = conform(x, replaced(first, axis, size));
    if (size.constant() == 0) continue;
    kept.push_back(same);
    starts.push_back(sizes.simplify(starts.back() + size));
  }
  if (kept.size() <= 1) return kept.empty() ? parts[0] : kept[0];
  return compute(replaced(first, axis, starts.back()), [&](const Index& i) {
    Expr value;
    for (std::size_t k = kept.size(); k-- > 0;) {
      const Expr own = kept[k](replaced(i, axis, k == 0 ? i[axis] : i[axis] - starts[k]));
      value = value.defined() ? select(i[axis] < starts[k + 1], own, value) : own;
    }
    return value;
  });
}

Tensors Call::split(const Tensor& x, int axis, const Shape& lengths) const {
  const Expr& size = x.shape()[axis];
  const std::string message =
      fmt::format("cannot split {} into {}", sizes.text({size}), sizes.text(lengths));
  Tensors parts;
  Expr begin = 0;
  for (const Expr& length : lengths) {
    sizes.require(length >= 0, message);
    parts.push_back(narrow(x, axis, begin, length));
    begin = sizes.simplify(begin + length);
  }
  sizes.require(begin == size, message);
  return parts;
}

Tensor Call::narrow(const Tensor& x, int axis, const Expr& begin, const Expr& count) const {
  return compute(replaced(x.shape(), axis, count),
                 [&](const Index& i) { return x(replaced(i, axis, i[axis] + begin)); });
}

void expect(bool condition, std::string_view message) {
  if (!condition) throw InputError(std::string(message));
}

int position(std::int64_t axis, int rank) {
  expect(axis >= -rank && axis < rank, fmt::format("there is no axis {} among {}", axis, rank));
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> positions(const Integers& axes, int rank) {
  std::vector<int> result;
  for (const std::int64_t axis : axes) {
    const int place = position(axis, rank);
    expect(std::ranges::count(result, place) == 0, fmt::format("axis {} is named twice", place));
    result.push_back(place);
  }
  return result;
}

std::int64_t modest(std::int64_t number) {
  constexpr std::int64_t limit = std::int64_t{1} << 31;
  expect(number > -limit && number < limit, fmt::format("{} is too large", number));
  return number;
}

Index part(const Index& list, std::size_t begin, std::size_t end) {
  const auto at = [&](std::size_t i) {
    return list.begin() + static_cast<std::ptrdiff_t>(std::min(i, list.size()));
  };
  return {at(std::min(begin, end)), at(end)};
}

Index joined(Index first, const Index& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Index replaced(Index list, int axis, const Expr& item) {
  list.at(axis) = item;
  return list;
}

Index inserted(Index list, int axis, const Expr& item) {
  list.insert(list.begin() + axis, item);
  return list;
}

Index without(Index list, int axis) {
  list.erase(list.begin() + axis);
  return list;
}

Expr product(const Shape& shape) {
  Expr result;
  for (const Expr& size : shape) result = result.defined() ? result * size : size;
  return result.defined() ? result : 1;
}

Expr flatten(const Index& index, const Shape& shape) {
  Expr result;
  for (std::size_t i = 0; i < index.size(); ++i) {
    if (shape[i].constant() != 1)
      result = result.defined() ? result * shape[i] + index[i] : index[i];
  }
  return result.defined() ? result : 0;
}

Index unflatten(Expr position, const Shape& shape) {
  Index index(shape.size(), 0);
  std::size_t first = 0;
  while (first < shape.size() && shape[first].constant() == 1) ++first;
  for (std::size_t i = shape.size(); i-- > first;) {
    if (shape[i].constant() == 1) continue;
    index[i] = i == first ? position : position % shape[i];
    position = position / shape[i];
  }
  return index;
}

Expr number(DType type, double value) { return ir::real_constant(type, value); }

bool is_whole(double value) { return value == std::floor(value) && std::abs(value) < 0x1p62; }

std::optional<Expr> literal_of(const Tensor& x) {
  if (x.definition()->is_input()) return std::nullopt;
  const Expr& value = x.definition()->body.at(x.component());
  return value->op == ir::Op::constant ? std::optional(value) : std::nullopt;
}

DType wide_type(DType type) { return type.is_float() && type.bits < 32 ? f32 : type; }

Expr widen(const Expr& x) { return wide_type(x.type()) == x.type() ? x : cast(f32, x); }

DType real_type(DType type) {
  return type.is_float() ? wide_type(type) : type.bits < 32 ? f32 : f64;
}

Expr from_end(const Expr& index, const Expr& size) {
  const Expr i = cast(index_type, index);
  return select(i < 0, i + size, i);
}

}  // namespace warpfold::graph::onnx
