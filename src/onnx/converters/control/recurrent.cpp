// RNN, GRU and LSTM. One product takes the inputs of all steps, and a recurrence does the rest.
// Its state is [directions, batch, hidden].
#include <algorithm>
#include <cctype>
#include <map>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

// With more weights than this for one direction, a step is worth spreading over a whole device. It
// is then an iteration of a loop in the plan.
constexpr std::int64_t most_weights_on_chip = 1 << 20;

bool stays_on_chip(const Call& c) {
  const Shape shape = c.floats(2, 3).shape();
  return modest(c.sizes.constant(shape[1])) <=
         most_weights_on_chip / std::max<std::int64_t>(c.sizes.constant(shape[2]), 1);
}

// One of a bidirectional layer's directions, or nothing for all that a layer has.
using Only = std::optional<int>;

struct Activation {
  std::string name;
  double alpha = 0;
  double beta = 0;

  Expr operator()(const Expr& x) const {
    if (name == "sigmoid") return sigmoid(x);
    if (name == "tanh") return tanh(x);
    if (name == "relu") return max(x, 0);
    if (name == "affine") return alpha * x + beta;
    if (name == "leakyrelu") return select(x < 0, alpha * x, x);
    if (name == "thresholdedrelu") return select(x <= alpha, 0, x);
    if (name == "scaledtanh") return alpha * tanh(beta * x);
    if (name == "hardsigmoid") return min(max(alpha * x + beta, 0), 1);
    if (name == "elu") return select(x < 0, alpha * expm1(x), x);
    if (name == "softsign") return x / (1 + abs(x));
    expect(name == "softplus", "the activation {} is not supported", quote(name));
    return max(x, 0) + log1p(exp(-abs(x)));
  }
  friend bool operator==(const Activation&, const Activation&) = default;
};

// Those of each direction in turn. Each takes as many of the alphas and betas as it has defaults.
std::vector<Activation> read_activations(const Call& c, const Strings& usual,
                                         std::size_t directions) {
  static const std::map<std::string, Reals> defaults{
      {"affine", {1, 0}},     {"leakyrelu", {0.01F}},       {"thresholdedrelu", {1}},
      {"scaledtanh", {1, 1}}, {"hardsigmoid", {0.2F, 0.5}}, {"elu", {1}}};
  Strings names = c.find<Strings>("activations").value_or(usual);
  if (names.size() == usual.size() && directions == 2) {
    for (std::size_t i = 0; i < usual.size(); ++i) names.push_back(names[i]);
  }
  expect(names.size() >= usual.size() * directions, "it names too few activations");
  const std::array given{c.find<Reals>("activation_alpha").value_or(Reals()),
                         c.find<Reals>("activation_beta").value_or(Reals())};
  std::array<std::size_t, 2> taken{};
  std::vector<Activation> activations;
  for (std::string& name : names) {
    for (char& letter : name)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    Reals values = defaults.contains(name) ? defaults.at(name) : Reals();
    for (std::size_t k = 0; k < values.size(); ++k) {
      if (taken[k] < given[k].size()) values[k] = given[k][taken[k]++];
    }
    values.resize(2);
    activations.push_back({name, values[0], values[1]});
  }
  return activations;
}

// What the three layers share.
class Layer {
 public:
  // The values of the next state at one index, [direction, row, unit].
  using Cell = std::function<Tuple(const Index& at)>;
  // Defines a step's products, and returns its cell.
  using Step = std::function<Cell(const Expr& step, const Tensors& state)>;

  Layer(const Call& c, Only only, std::int64_t gates, const Strings& usual_activations)
      : c_(c),
        only_(only),
        direction_(only ? std::array{"forward", "reverse"}[*only] : c.text("direction", "forward")),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        x_(in_time_order(c.floats(0, 3))),
        type_(wide_type(x_.type())),
        length_(x_.shape()[0]),
        hidden_(modest(c.whole("hidden_size", c.sizes.constant(c.floats(2, 3).shape()[2])))),
        width_(gates * hidden_),
        shape_{directions_, x_.shape()[1], hidden_},
        activations_(read_activations(c, usual_activations, only ? 2 : directions_)),
        per_direction_(usual_activations.size()) {
    if (only == 1) activations_.erase(activations_.begin(), activations_.begin() + per_direction_);
    if (c.has(3)) bias_ = own(c.like(3, x_), {2 * width_});
    if (!c.has(4)) return;
    // Looking a length up refuses one that is out of range.
    const Tensor lengths = c.conform(c.indices(4), {shape_[1]});
    const Tensor valid = c.compute({length_ + 1}, [](const Index& i) { return i[0]; });
    lengths_ = c.map(lengths, [&](const Expr& length) { return valid(length); });
  }

  // This layer's directions of an input, which has `shape` for each.
  Tensor own(const Tensor& all, const Shape& shape) const {
    const Tensor checked = c_.conform(all, inserted(shape, 0, only_ ? 2 : directions_));
    return only_ ? c_.narrow(checked, 0, *only_, 1) : checked;
  }

  // The bias of the recurrent product, for a gate's unit.
  Expr state_bias(const Index& at, std::int64_t gate) const {
    return bias_.definition() ? widen(bias_(at[0], width_ + gate * hidden_ + at[2]))
                              : cast(type_, 0);
  }

  // Takes the product of the inputs. The first `biased` gates get both their biases there.
  void project(std::int64_t biased) {
    const Expr depth = x_.shape()[2];
    const Tensor w = own(c_.like(1, x_), {width_, depth});
    const Tensor weights = c_.compute({depth, directions_ * width_}, [&](const Index& i) {
      return w(i[1] / width_, i[1] % width_, i[0]);
    });
    const Tensor rows = c_.reshape(x_, {c_.sizes.simplify(length_ * shape_[1]), depth});
    const Tensor product = c_.builder.matmul(rows, weights, type_);
    const Tensor projected = bias_.definition() ? with_bias(product, biased) : product;
    inputs_ = c_.reshape(projected, replaced(x_.shape(), 2, directions_ * width_));
  }

  Tensor with_bias(const Tensor& product, std::int64_t biased) const {
    const Tensor bias = c_.compute({directions_ * width_}, [&](const Index& i) {
      const Expr direction = i[0] / width_;
      const Expr column = i[0] % width_;
      return widen(bias_(direction, column)) +
             select(column < biased * hidden_, widen(bias_(direction, width_ + column)), 0);
    });
    return c_.compute(product.shape(), [&](const Index& i) { return product(i) + bias(i[1]); });
  }

  // The recurrent weights of some gates.
  Tensor weights(std::int64_t first, std::int64_t gates) const {
    const Tensor r = own(c_.like(2, x_), {width_, hidden_});
    return gates * hidden_ == width_ ? r : c_.narrow(r, 1, first * hidden_, gates * hidden_);
  }

  static Tensor product(const Tensor& h, const Tensor& weights) {
    const Var k = reduce_axis("k", h.shape()[2]);
    return compute("gates", replaced(h.shape(), 2, weights.shape()[1]), [&](Var d, Var row, Var g) {
      return reduce_sum(h(d, row, k) * widen(weights(d, g, k)), k);
    });
  }
  Expr gate_of(const Tensor& products, const Index& at, std::int64_t gate) const {
    return products(at[0], at[1], gate * hidden_ + at[2]);
  }

  Expr input(const Expr& step, const Index& at, std::int64_t gate) const {
    // Past a row's length, any step will do.
    const Expr time = lengths_.definition() ? max(time_of(step, at), 0) : time_of(step, at);
    return inputs_(time, at[1], at[0] * width_ + gate * hidden_ + at[2]);
  }

  Expr activate(std::size_t which, const Index& at, Expr x, bool clips = true) const {
    if (const auto limit = c_.find<double>("clip"); limit && clips)
      x = min(max(x, -*limit), *limit);
    const Activation& first = activations_[which];
    const Activation& second = activations_[which + (directions_ - 1) * per_direction_];
    return first == second ? first(x) : select(at[0] == 0, first(x), second(x));
  }

  // The outputs of all steps, and then each tensor of the last state.
  Values run(std::size_t states, const Step& step) const {
    Tensors initial;
    for (std::size_t i = 5; i < 5 + states; ++i) {
      const Tensor given =
          c_.has(i) ? own(in_time_order(c_.like(i, x_)), part(shape_, 1)) : Tensor();
      initial.push_back(c_.compute(shape_, [&](const Index& at) {
        return cast(type_, given.definition() ? given(at) : 0);
      }));
    }
    const Steps all = take_steps(initial, [&](const Var& t, const Tensors& state) {
      const Cell cell = step(t, state);
      const Tensors next = compute("cell", shape_, [&](const Index& at) {
        Tuple values = cell(at);
        for (std::size_t i = 0; i < states && lengths_.definition(); ++i) {
          values[i] = select(t < length_at(at), values[i], state[i](at));
        }
        return values;
      });
      return Steps{next, {next[0]}};
    });

    const auto result = [&](const Expr& is_live, const Expr& value) {
      return cast(x_.type(), lengths_.definition() ? select(is_live, value, 0) : value);
    };
    const Tensor y = c_.compute(inserted(shape_, 0, length_), [&](const Index& i) {
      const Index at = part(i, 1);
      return result(i[0] < length_at(at), all.outputs[0](inserted(at, 0, time_of(i[0], at))));
    });
    Values results{c_.flag("layout") ? c_.transpose(y, {2, 0, 1, 3}) : y};
    for (const Tensor& last : all.state) {
      results.emplace_back(in_time_order(c_.compute(
          shape_, [&](const Index& at) { return result(length_at(at) > 0, last(at)); })));
    }
    return results;
  }

  std::int64_t hidden() const { return hidden_; }
  const Shape& shape() const { return shape_; }

 private:
  // Exchanges the batch and the axis before it, if the node's layout has the batch first.
  Tensor in_time_order(const Tensor& x) const {
    expect(x.rank() == 3, "its input and its states must have three axes");
    return c_.flag("layout") ? c_.transpose(x, {1, 0, 2}) : x;
  }

  Expr length_at(const Index& at) const {
    return lengths_.definition() ? lengths_(at[1]) : length_;
  }

  // The position in the sequence of a step, and also the step of a position.
  Expr time_of(const Expr& step, const Index& at) const {
    if (direction_ == "forward") return step;
    const Expr backwards = length_at(at) - 1 - step;
    return directions_ == 1 ? backwards : select(at[0] == 0, step, backwards);
  }

  Steps take_steps(const Tensors& initial,
                   const std::function<Steps(const Var&, const Tensors&)>& step) const {
    if (stays_on_chip(c_)) return recurrence("steps", initial, length_, step);
    const auto body = [&](const Var& t, const Tensors& state) {
      const Steps one = step(t, state);
      return Iteration{one.state, {c_.reshape(one.outputs[0], inserted(shape_, 0, 1))}};
    };
    return c_.builder.loop(initial, body, {.count = length_});
  }

  const Call& c_;
  Only only_;
  std::string direction_;
  std::int64_t directions_;
  Tensor x_;
  DType type_;
  Expr length_;
  std::int64_t hidden_;
  std::int64_t width_;  // Of all gates.
  Shape shape_;
  std::vector<Activation> activations_;
  std::size_t per_direction_;
  Tensor bias_;
  Tensor lengths_;
  Tensor inputs_;
};

Values rnn(const Call& c, Only only) {
  Layer layer(c, only, 1, {"Tanh"});
  layer.project(1);
  const Tensor weights = layer.weights(0, 1);
  return layer.run(1, [&](const Expr& t, const Tensors& state) {
    return [&, t, sums = Layer::product(state[0], weights)](const Index& at) {
      return Tuple{layer.activate(0, at, layer.input(t, at, 0) + sums(at))};
    };
  });
}

// The gates are update, reset and hidden.
Values gru(const Call& c, Only only) {
  const bool resets_last = c.flag("linear_before_reset");
  Layer layer(c, only, 3, {"Sigmoid", "Tanh"});
  layer.project(resets_last ? 2 : 3);
  const Tensor weights = layer.weights(0, resets_last ? 3 : 2);
  const Tensor hidden_weights = layer.weights(2, 1);
  return layer.run(1, [&](const Expr& t, const Tensors& state) {
    const Tensor& h = state[0];
    const Tensor sums = Layer::product(h, weights);
    const auto gate = [=, &layer](const Index& at, int which) {
      return layer.activate(0, at, layer.input(t, at, which) + layer.gate_of(sums, at, which));
    };
    const Tensor reset =
        compute("reset", layer.shape(), [&](const Index& at) { return gate(at, 1) * h(at); });
    return [=, &layer, later = Layer::product(reset, hidden_weights)](const Index& at) {
      const Expr recurrent =
          resets_last ? gate(at, 1) * (layer.gate_of(sums, at, 2) + layer.state_bias(at, 2))
                      : later(at);
      const Expr update = gate(at, 0);
      return Tuple{(1 - update) * layer.activate(1, at, layer.input(t, at, 2) + recurrent) +
                   update * h(at)};
    };
  });
}

// The gates are input, output, forget and cell. The first three may have peepholes.
Values lstm(const Call& c, Only only) {
  Layer layer(c, only, 4, {"Sigmoid", "Tanh", "Tanh"});
  layer.project(4);
  const Tensor weights = layer.weights(0, 4);
  const Tensor peepholes = c.has(7) ? layer.own(c.like(7, c[0]), {3 * layer.hidden()}) : Tensor();
  return layer.run(2, [&](const Expr& t, const Tensors& state) {
    return [&, t, cell = state[1], sums = Layer::product(state[0], weights)](const Index& at) {
      const auto sum = [&](int gate) {
        return layer.input(t, at, gate) + layer.gate_of(sums, at, gate);
      };
      const auto gate = [&](int which, const Expr& seen) {
        if (!peepholes.definition()) return layer.activate(0, at, sum(which));
        return layer.activate(
            0, at, sum(which) + widen(peepholes(at[0], which * layer.hidden() + at[2])) * seen);
      };
      const Expr input = gate(0, cell(at));
      const Expr forget = c.flag("input_forget") ? 1 - input : gate(2, cell(at));
      const Expr next = forget * cell(at) + input * layer.activate(1, at, sum(3));
      return Tuple{gate(1, next) * layer.activate(2, at, next, false), next};
    };
  });
}

// A large layer takes one direction after the other, so that a cache need hold only one's weights.
template <Values (*define)(const Call&, Only)>
Values by_direction(const Call& c) {
  if (c.text("direction", "") != "bidirectional" || stays_on_chip(c)) return define(c, {});
  Values both = define(c, 0);
  const Values reverse = define(c, 1);
  for (std::size_t i = 0; i < both.size(); ++i) {
    both[i] = c.concat({std::get<Tensor>(both[i]), std::get<Tensor>(reverse[i])},
                       (i == 0 ? 1 : 0) + (c.flag("layout") ? 1 : 0));
  }
  return both;
}

const std::string common =
    "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional "
    "hidden_size layout@14=0|1";

const Family family({
    {"GRU", {7}, 6, common + " linear_before_reset", by_direction<gru>},
    {"LSTM", {7}, 8, common + " input_forget", by_direction<lstm>},
    {"RNN", {7}, 6, common, by_direction<rnn>},
});

}  // namespace
}  // namespace warpfold::graph::onnx
