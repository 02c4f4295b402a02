#include "tests/scheduling/fuzz/problem.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "tensor/definition.h"
#include "tensor/tape.h"

namespace warpfold::fuzz {
namespace {

constexpr std::array types{boolean, i8,  i16, i32,  i32, i32, i64, u8, u16,
                           u32,     u64, f16, bf16, f32, f32, f32, f64};
constexpr int largest_input = 9;
// Every float type holds the whole numbers up to this.
constexpr double largest_exact = 256;
constexpr double anything = HUGE_VAL;

// A float is a whole number of at most `bound` in magnitude, unless the bound is `anything`.
struct Number {
  Expr expr;
  double bound = anything;
};

struct Source {
  Tensor tensor;
  double bound = anything;
};

// An index that lies in 0..size.
struct Axis {
  Expr index;
  Expr size;
};
using Axes = std::vector<Axis>;

std::string join(const std::vector<Expr>& items) {
  std::string text;
  for (const Expr& item : items) text += (text.empty() ? "" : ", ") + item.to_string();
  return text;
}

std::string describe(const tensor::Definition& stage) {
  std::string text = fmt::format("{}({}) of [{}] = {}\n", stage.name,
                                 join(Tuple(stage.axes.begin(), stage.axes.end())),
                                 join(stage.shape), join(stage.body));
  const auto& reduction = stage.reduction;
  if (!reduction) return text;
  text += fmt::format("  combining {}\n  by {} from {}", join(reduction->values),
                      join(reduction->combiner->result), join(reduction->initial));
  for (const auto& axis : reduction->axes) {
    text += fmt::format(" over {} in [{}]", axis.var.name(), join({axis.begin, axis.extent}));
  }
  for (const auto& [axis, index] : reduction->destinations()) {
    text += fmt::format(" to {} where {}", join({axis, index}), reduction->where.to_string());
  }
  if (stage.is_fold()) text += " as a fold";
  if (const tensor::Scan* scan = stage.scan()) {
    text += fmt::format(" along {}, exclusive {}, reverse {}", scan->axis.name(), scan->exclusive,
                        scan->reverse);
  }
  return text + "\n";
}

class Generator {
 public:
  explicit Generator(Random& random) : random_(random) {}

  Problem run() && {
    choose_sizes();
    Shape shape = some_sizes(random_.pick({1, 2, 2, 2, 3}));
    for (int left = random_.pick({1, 1, 2, 2, 2, 3, 3, 4}); left > 0; --left) {
      last_stage_ = left == 1;
      shape = add_stage(shape);
    }
    return finish();
  }

  // A product, perhaps between other stages.
  Problem run_product() && {
    choose_sizes();
    sizes_.emplace_back(random_.pick({5, 8, 20, 37}));
    if (random_.percent(30)) add_stage(some_sizes(2));
    int after = random_.pick({0, 1, 1, 2});
    last_stage_ = after == 0;
    for (Shape shape = add_product(); after > 0; --after) {
      last_stage_ = after == 1;
      shape = add_stage(shape);
    }
    return finish();
  }

 private:
  Problem finish() {
    bind_arguments();
    for (const auto& stage : tensor::dependencies(problem_.outputs)) {
      if (!stage->is_input()) problem_.description += describe(*stage);
    }
    return std::move(problem_);
  }

  // Few sizes, so that the axes of different stages match.
  void choose_sizes() {
    const std::array values{random_.pick({1, 2, 3, 4, 5, 6}),
                            random_.pick({1, 2, 3, 4, 5, 7, 8, 9}),
                            random_.pick({3, 4, 8, 11, 12, 16, 17, 24, 32, 33, 64, 70, 131})};
    for (const int planned : values) {
      const int value = random_.percent(2) ? 0 : planned;
      if (random_.percent(70)) {
        sizes_.emplace_back(value);
        continue;
      }
      const Var size(fmt::format("n{}", sizes_.size()));
      sizes_.push_back(size);
      scalars_.emplace_back(size, value);
      problem_.sizes[size] = value;
      problem_.truths.push_back(size <= value + random_.pick({0, 1, 7, 30}));
      if (value % 4 == 0) problem_.truths.push_back(size % 4 == 0);
    }
  }

  Shape some_sizes(int rank) {
    Shape shape = random_.shuffled(sizes_);
    shape.resize(rank);
    return shape;
  }

  // Returns the shape for the next stage to start from.
  Shape add_stage(const Shape& start) {
    Shape shape = random_.percent(15) ? random_.shuffled(start) : start;
    const int kind = random_.between(0, 9);
    Shape reduced;
    if (kind < 4) {
      for (int count = random_.percent(20) ? 2 : 1; count > 0 && !shape.empty(); --count) {
        const auto place = random_.percent(60) ? shape.end() - 1 : shape.begin();
        reduced.push_back(*place);
        shape.erase(place);
      }
      // A window, or the inner dimension of a matrix product.
      if (reduced.empty() || random_.percent(20)) {
        shape.insert(shape.end(), reduced.begin(), reduced.end());
        reduced = {random_.percent(50) ? Expr(random_.between(1, 4)) : sizes_[0]};
      }
    }
    const bool scans = (kind == 4 || kind == 5) && !shape.empty();

    std::vector<Number> values;
    unread_ = !sources_.empty() ? std::optional(sources_.back()) : std::nullopt;
    const auto tensors =
        compute(fmt::format("s{}", stages_++), shape, [&](const std::vector<Expr>& indices) {
          Axes axes;
          for (std::size_t d = 0; d < shape.size(); ++d) axes.push_back({indices[d], shape[d]});
          if (scans || !reduced.empty()) {
            const int form = scans ? 0 : random_.between(0, 9);
            values = form == 9                   ? folded(axes, reduced[0])
                     : form > 6 && !axes.empty() ? scattered(axes, reduced)
                                                 : combination(axes, reduced);
            if (random_.percent(30)) values[0] = operation(values[0], value(axes, 0));
          } else {
            do {
              values.push_back(value(axes, random_.between(0, 2)));
            } while (values.size() < 3 && random_.percent(12));
          }
          Tuple body;
          for (const Number& number : values) body.push_back(number.expr);
          return body;
        });
    const bool is_output = last_stage_ || random_.percent(10);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      sources_.push_back({tensors[i], values[i].bound});
      if (is_output && (i == 0 || random_.percent(80))) problem_.outputs.push_back(tensors[i]);
    }
    if (random_.percent(10)) return some_sizes(random_.between(1, 3));
    return random_.percent(60) ? start : shape;
  }

  // Each axis of the result belongs to one factor or to both.
  Shape add_product() {
    const Shape all = some_sizes(4);
    const Shape shape(all.begin(), all.begin() + random_.pick({1, 2, 2, 2, 3}));
    std::array<Axes, 2> sides;
    std::vector<Var> over;
    Expr position = 0;
    for (const Expr& size : random_.percent(25) ? Shape{sizes_[0], all[3]} : Shape{all[3]}) {
      const Var k = over.emplace_back(reduce_axis(fmt::format("k{}", over.size()), size));
      for (Axes& side : sides) side.push_back({k, size});
      position = position * 1000 + k;
    }
    unread_ = !sources_.empty() ? std::optional(sources_.back()) : std::nullopt;
    const auto body = [&](const std::vector<Expr>& indices) {
      for (std::size_t d = 0; d < shape.size(); ++d) {
        const int owner =
            d < 2 && random_.percent(90) ? static_cast<int>(d) : random_.between(0, 2);
        if (owner != 0) sides[1].push_back({indices[d], shape[d]});
        if (owner != 1) sides[0].push_back({indices[d], shape[d]});
      }
      const Number left = factor(sides[0]);
      const auto [reducer, terms] = reducer_for(operation(left, factor(sides[1])), position);
      return reduce(reducer, terms, over);
    };
    for (const Tensor& tensor : compute(fmt::format("s{}", stages_++), shape, body)) {
      sources_.push_back({tensor});
      if (last_stage_) problem_.outputs.push_back(tensor);
    }
    return shape;
  }

  // A read along all of these axes, which may be shifted, gathered or padded, with work on it.
  Number factor(const Axes& all) {
    const Axes axes = random_.shuffled(all);
    Shape shape;
    for (const Axis& axis : axes) shape.push_back(axis.size);
    if (!unread_) {
      inputs_.push_back(
          placeholder(fmt::format("x{}", inputs_.size()), shape, random_.pick(types)));
      unread_ = {inputs_.back(), largest_input};
    }
    const Number element = value(axes, 0);
    return random_.percent(20) ? operation(element, input({axes[0]})) : element;
  }

  // A reduction over `sizes`, or a scan if there are none.
  std::vector<Number> combination(const Axes& own, const Shape& sizes) {
    Axes axes = own;
    std::vector<Var> over;
    Expr position = 0;
    for (const Expr& size : sizes) {
      const int begin = random_.percent(15) ? random_.between(-3, 2) : 0;
      Expr count = size;
      if (!own.empty() && random_.percent(8)) count = min(random_.pick(own).index + 1, size);
      if (random_.percent(6)) count = cast(index_type, cast(u8, input(own).expr)) % (size + 1);
      const Var k =
          reduce_axis(fmt::format("k{}", over.size()), begin, begin == 0 ? count : count + begin);
      over.push_back(k);
      axes.push_back({begin == 0 ? Expr(k) : k - begin, size});
      position = position * 1000 + axes.back().index;
    }
    const Var along = sizes.empty() ? Var(random_.pick(own).index) : Var();
    if (sizes.empty()) position = along;
    const ScanOptions options{random_.percent(30), random_.percent(30)};

    const Number x = value(axes, random_.between(0, 1));
    const auto [reducer, inputs] = reducer_for(x, position);
    Tuple initial;
    if (!over.empty() && random_.percent(15)) {
      for (const Expr& e : inputs)
        initial.push_back(small(converted(input(own), e.type()), 9).expr);
    }
    std::vector<Number> results;
    for (const Expr& result : over.empty() ? scan(reducer, inputs, along, options)
                                           : reduce(reducer, inputs, over, initial)) {
      results.push_back({result});
    }
    return results;
  }

  // A scatter of updates over `sizes`, along one or two of the stage's axes.
  std::vector<Number> scattered(const Axes& own, const Shape& sizes) {
    Axes axes = random_.shuffled(own);
    const Axes along(axes.end() - (axes.size() > 1 && random_.percent(20) ? 2 : 1), axes.end());
    axes.resize(axes.size() - along.size());
    std::vector<Var> over;
    Expr position = 0;
    for (const Expr& size : sizes) {
      axes.push_back({over.emplace_back(reduce_axis(fmt::format("k{}", over.size()), size)), size});
      position = position * 1000 + over.back();
    }
    std::vector<Destination> to;
    for (const Axis& axis : along) {
      to.push_back({axis.index, cast(index_type, cast(i8, input(axes).expr)) % axis.size});
    }
    const auto [reducer, inputs] = reducer_for(value(axes, random_.between(0, 1)), position);
    ScatterOptions options;
    if (random_.percent(25)) options.where = cast(i8, input(axes).expr) > -3;
    for (std::size_t i = random_.percent(30) ? 0 : inputs.size(); i < inputs.size(); ++i) {
      options.initial.push_back(small(converted(input(own), inputs[i].type()), 9).expr);
    }
    std::vector<Number> results;
    for (const Expr& result : scatter(reducer, inputs, over, to, options)) {
      results.push_back({result});
    }
    return results;
  }

  // A fold whose step is not associative.
  std::vector<Number> folded(const Axes& own, const Expr& steps) {
    const auto next = [&](const Var& step, const Tuple& state) {
      Axes axes = own;
      axes.push_back({step, steps});
      return Tuple{state[1] ^ cast(i32, value(axes, 1).expr), state[0] * 3 + state[1] / 2};
    };
    return {{fold({cast(i32, input(own).expr), cast(i32, 1)}, steps, next)[0]}};
  }

  std::pair<Reducer, Tuple> reducer_for(const Number& x, const Expr& position) {
    const DType type = x.expr.type();
    const DType word = random_.pick({u8, i16, i32, u32, i64});
    const Expr whole = cast(word, x.expr);
    const Expr odd = type.is_float() && random_.percent(30)
                         ? select(x.expr == 7, std::nanf(""), x.expr)
                         : x.expr;
    const auto of = [&](int number) { return ir::constant(word, number); };
    switch (random_.between(0, 11)) {
      case 0: return {Reducer::max(type), {odd}};
      case 1: return {Reducer::min(type), {odd}};
      case 2:
        return {random_.percent(50) ? Reducer::max_number(type) : Reducer::min_number(type), {odd}};
      case 3: return {Reducer::prod(word), {whole | 1}};
      case 4: {
        const auto make = random_.percent(50) ? Reducer::argmax : Reducer::argmin;
        return {make(type, random_.percent(30)), {odd, position}};
      }
      case 5:
      case 6: {  // Composes the maps h -> a * h + b, in order.
        const auto compose = [](const Tuple& f, const Tuple& g) {
          return Tuple{f[0] * g[0], f[1] * g[0] + g[1]};
        };
        return {Reducer({of(1), of(0)}, compose), {whole * 2 + 3, whole + cast(word, position)}};
      }
      case 7: {
        const auto latest = [](const Tuple& a, const Tuple& b) {
          return Tuple{select(b[0] != 0, b[0], a[0])};
        };
        return {Reducer({of(0)}, latest), {whole}};
      }
      case 8: {
        const auto mixed = [](const Tuple& a, const Tuple& b) {
          return Tuple{a[0] ^ b[0], a[1] + b[1], a[2] || b[2]};
        };
        return {Reducer({of(0), cast(f32, 0), false}, mixed, Symmetry::commutative),
                {whole, small(converted(x, f32), largest_exact).expr, whole == 3}};
      }
      default: break;
    }
    const DType wide = type.is_bool() ? i32 : (type == f16 || type == bf16 ? f32 : type);
    return {Reducer::sum(wide), {small(converted(x, wide), largest_exact).expr}};
  }

  static Number converted(const Number& x, DType type) {
    const DType from = x.expr.type();
    const bool keeps_bound = from.is_float() && x.bound <= largest_exact;
    return {cast(type, x.expr), keeps_bound ? x.bound : anything};
  }

  // Folds a float into a small range, so that it still depends on its low bits.
  static Number small(const Number& x, double bound) {
    if (!x.expr.type().is_float() || x.bound <= bound) return x;
    return {cast(x.expr.type(), cast(i32, x.expr) % 19 - 9), 9};
  }

  Number value(const Axes& axes, int depth) {
    if (depth > 0) {
      const Number first = value(axes, depth - 1);
      if (random_.percent(20)) return converted(first, random_.pick(types));
      const Number second = value(axes, random_.between(0, depth - 1));
      if (axes.empty() || random_.percent(85)) return operation(first, second);
      const Number other = converted(second, first.expr.type());
      const Expr test = random_.pick(axes).index % 3 == 0;
      return {select(test, first.expr, other.expr), std::max(first.bound, other.bound)};
    }
    if (unread_) return read(*std::exchange(unread_, std::nullopt), axes);
    const int kind = random_.between(0, 19);
    if (kind == 0 && !axes.empty()) return {cast(i32, random_.pick(axes).index)};
    if (kind == 1) {
      const Var scalar(fmt::format("a{}", scalars_.size()), random_.pick(types));
      scalars_.emplace_back(scalar, random_.between(0, scalar->type.is_bool() ? 1 : largest_input));
      return {scalar, largest_input};
    }
    return kind < 12 && !sources_.empty() ? read(random_.pick(sources_), axes) : input(axes);
  }

  Number operation(const Number& first, const Number& second) {
    const DType type = first.expr.type();
    const Number x = small(first, 15);
    const Number y = small(converted(second, type), 15);
    const Expr& a = x.expr;
    const Expr& b = y.expr;
    if (type.is_bool()) return {random_.pick({a && b, a || !b, a ^ b, a == b})};
    const double most = std::max(x.bound, y.bound);
    Number common = random_.pick<Number>({{a + b, 2 * most},
                                          {a + b, 2 * most},
                                          {a - b, 2 * most},
                                          {a * b, most * most},
                                          {a * b + a, most * most + most},
                                          {max(a, b), most},
                                          {min(a, -b), most},
                                          {select(a < b, b, abs(a)), most}});
    if (random_.percent(75)) return common;
    if (type.is_float()) {
      return random_.pick<Number>({{floor(a / (abs(b) + 1)), most},
                                   {round(a * 0.5F) + ceil(b * 0.25F), 2 * most},
                                   {fma(a, b, b), most * most + most},
                                   {a / (abs(b) + 3)},
                                   {a <= b}});
    }
    const DType twin{type.is_signed() ? DType::Kind::uint : DType::Kind::sint, type.bits};
    return {random_.pick({a / b, a % b, a / 3 + b % 5, trunc_div(a, b), trunc_mod(a, b), a << b,
                          a >> b, a & ~b, a | b, a ^ b, bitcast(twin, a - b), a != b})};
  }

  // A new input, whose dimensions are some of the axes, or sums of two as in a convolution.
  Number input(const Axes& all) {
    Axes axes;
    for (const Axis& axis : random_.percent(25) ? random_.shuffled(all) : all) {
      if (!axes.empty() && ir::as_integer(axis.size) > 0 &&
          random_.percent(all.size() > 2 ? 25 : 8)) {
        axes.back() = {axes.back().index + axis.index, axes.back().size + (axis.size->integer - 1)};
      } else if (random_.percent(85)) {
        axes.push_back(axis);
      }
    }
    Shape shape;
    std::vector<Expr> indices;
    for (const Axis& axis : axes) {
      shape.push_back(axis.size);
      indices.push_back(axis.index);
    }
    const Tensor tensor =
        placeholder(fmt::format("x{}", inputs_.size()), shape, random_.pick(types));
    inputs_.push_back(tensor);
    sources_.push_back({tensor, largest_input});
    return {tensor(indices), largest_input};
  }

  Number read(const Source& source, Axes axes) {
    const Axes all = axes;
    std::vector<Expr> indices;
    Expr inside;
    const auto require = [&](const Expr& e) { inside = inside.defined() ? inside && e : e; };
    for (const Expr& size : source.tensor.shape()) {
      const auto match =
          std::ranges::find_if(axes, [&](const Axis& axis) { return ir::equal(axis.size, size); });
      const bool matched = match != axes.end();
      const Expr i = matched ? match->index : (all.empty() ? Expr(1) : random_.pick(all).index);
      if (matched) axes.erase(match);
      const int shift = random_.pick({-2, -1, 1, 1, 3});
      const int kind = matched ? random_.between(0, 27) : random_.between(0, 4);
      if (kind < 2) {
        const Expr other = all.empty() ? Expr(0) : random_.pick(all).index;
        indices.push_back(kind == 0 ? i + shift : random_.pick({i * 2, i + other, i - other + 1}));
        require(indices.back() >= 0 && indices.back() < size);
      } else if (kind < 5) {
        const Expr free = kind == 2 ? cast(index_type, cast(i8, input(all).expr))
                                    : i * random_.between(0, 2) + shift;
        // A bad index is an error only where the element is needed, as all of an output are.
        const bool unchecked = kind == 2 && last_stage_ && random_.percent(15);
        indices.push_back(unchecked ? free
                                    : random_.pick({free % size, max(min(free, size - 1), 0)}));
        if (!(ir::as_integer(size) > 0)) require(size > 0);
      } else {
        indices.push_back(kind == 5 ? size - 1 - i : (kind == 6 ? i / 2 : i));
      }
    }
    const Expr element = source.tensor(indices);
    return {inside.defined() ? select(inside, element, ir::constant(element.type(), 1)) : element,
            source.bound};
  }

  void bind_arguments() {
    const auto used = tensor::dependencies(problem_.outputs);
    std::erase_if(inputs_,
                  [&](const Tensor& x) { return std::ranges::count(used, x.definition()) == 0; });
    ir::ExprSet given;
    for (const Tensor& x : inputs_) given.insert(x.shape().begin(), x.shape().end());
    for (const auto& [scalar, number] : scalars_) {
      values_[scalar] = {.integer = number};
      problem_.description += fmt::format("{} = {}\n", scalar.name(), number);
      if (given.contains(scalar)) continue;
      problem_.parameters.emplace_back(scalar);
      problem_.arguments.push_back(scalar->type.is_float() ? Argument(1.0 * number)
                                                           : Argument(number));
    }
    const bool views = random_.percent(15);
    for (const auto* group : {&inputs_, &problem_.outputs}) {
      for (const Tensor& tensor : *group) bind_tensor(tensor, views && random_.percent(60));
    }
  }

  // A view has gaps, starts off alignment, and may be transposed or run backwards.
  void bind_tensor(const Tensor& tensor, bool view) {
    std::vector<std::int64_t> shape;
    tensor::Tape sizes(tensor.shape(), {.variable = [&](const Expr& v) { return &values_.at(v); }});
    for (const tensor::Value size : sizes.run()) shape.push_back(size.integer);
    std::vector<std::size_t> order;
    for (std::size_t d = shape.size(); d-- > 0;) order.push_back(d);
    std::vector<std::int64_t> strides(shape.size());
    const int lead = view ? random_.between(0, 1) : 0;
    std::int64_t start = lead;
    std::int64_t length = 1;
    for (const std::size_t d : view ? random_.shuffled(order) : order) {
      const std::int64_t size = std::max<std::int64_t>(shape[d], 1);
      strides[d] = view && random_.percent(20) ? -length : length;
      if (strides[d] < 0) start += length * (size - 1);
      length *= size + (view ? random_.between(0, 1) : 0);
    }

    const DType type = tensor.type();
    const Array memory({length + lead}, type);
    const bool full_range = type.is_integer() && random_.percent(30);
    for (std::int64_t i = 0; i < memory.size(); ++i) {
      const std::int64_t number = full_range       ? static_cast<std::int64_t>(random_.bits())
                                  : type.is_bool() ? random_.between(0, 1)
                                                   : random_.between(-largest_input, largest_input);
      tensor::store(memory, i, tensor::convert({.integer = number}, i64, type));
    }
    problem_.storage.push_back(std::make_shared<const Array>(memory));
    problem_.storage.push_back(std::make_shared<const Array>(
        Array::view(memory.data<char>() + start * type.bytes(), shape, type, {}, strides)));
    problem_.parameters.emplace_back(tensor);
    problem_.arguments.emplace_back(*problem_.storage.back());
    problem_.description +=
        fmt::format("{}: {}[{}] with strides [{}] at offset {}\n", tensor.name(), type.name(),
                    join(tensor.shape()), fmt::join(strides, ", "), start);
  }

  Random& random_;
  Problem problem_;
  Shape sizes_;
  std::vector<std::pair<Var, int>> scalars_;
  ir::ExprMap<tensor::Value> values_;
  std::vector<Tensor> inputs_;
  std::vector<Source> sources_;
  std::optional<Source> unread_;  // The previous stage, until this one has read it.
  int stages_ = 0;
  bool last_stage_ = false;
};

}  // namespace

Problem random_problem(Random& random) { return Generator(random).run(); }
Problem random_product(Random& random) { return Generator(random).run_product(); }

}  // namespace warpfold::fuzz
