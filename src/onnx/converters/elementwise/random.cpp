// The random operators, and Dropout.
#include "warpfold/random.h"

#include <bit>

#include "onnx/converters.h"

namespace warpfold::graph::onnx {
namespace {

/// A node's random numbers. Without a seed they follow from its place in the file, and from its
/// output's name, which tells the calls of a function apart. Each run, and each iteration of a
/// loop, has a stream of its own.
class Source {
 public:
  explicit Source(const Call& c) : stream_(cast(u64, c.context.draws[&c.node]++)) {
    for (const Expr& count : joined(c.context.iterations, {c.builder.run_number()})) {
      stream_ = stream_ * cast(u64, 0x9e3779b97f4a7c15) + cast(u64, count);
    }
    const auto seed = c.node.attributes.find("seed");
    if (seed == c.node.attributes.end()) {
      seed_ ^= static_cast<std::uint64_t>(c.node.position) << 32;
      for (const std::string& name : c.node.outputs) {
        for (const unsigned char letter : name) seed_ = (seed_ ^ letter) * 0x100000001b3;
      }
    } else if (const auto* whole = std::get_if<std::int64_t>(&seed->second)) {
      seed_ = *whole;
    } else {
      seed_ = std::bit_cast<std::uint64_t>(c.need<double>("seed"));
    }
  }

  Expr uniform(const Index& i, const Shape& shape, DType type) const {
    return random_uniform(seed_, flatten(i, shape), stream_, type);
  }
  Expr normal(const Index& i, const Shape& shape) const {
    return random_normal(seed_, flatten(i, shape), stream_);
  }

 private:
  std::uint64_t seed_ = 0xcbf29ce484222325;  // With the factor above, the hash FNV-1a.
  Expr stream_;
};

DType result_type(const Call& c, DType otherwise) {
  const std::optional<std::int64_t> code = c.find<std::int64_t>("dtype");
  return code ? element_type(*code) : otherwise;
}

Tensor draw(const Call& c) {
  Shape shape;
  if (c.node.op.ends_with("Like")) {
    shape = c[0].shape();
  } else {
    const Integers sizes = c.need<Integers>("shape");
    shape.assign(sizes.begin(), sizes.end());
  }
  const DType type = result_type(c, c.has(0) ? c[0].type() : f32);
  expect(type.is_float(), "it gives floats, not " + type.name());
  const Source source(c);
  return c.compute(shape, [&](const Index& i) {
    if (c.node.op.starts_with("RandomNormal")) {
      const Expr z = cast(wide_type(type), source.normal(i, shape));
      return cast(type, z * c.real("scale", 1) + c.real("mean", 0));
    }
    const double low = c.real("low", 0);
    return cast(type, widen(source.uniform(i, shape, type)) * (c.real("high", 1) - low) + low);
  });
}

Tensor bernoulli(const Call& c) {
  const Tensor p = c.floats(0);
  const Source source(c);
  return c.compute(p.shape(), [&](const Index& i) {
    const Expr happens = source.uniform(i, p.shape(), wide_type(p.type())) < widen(p(i));
    return cast(result_type(c, p.type()), happens);
  });
}

/// Takes the class whose logit is the greatest once Gumbel noise is added.
Tensor multinomial(const Call& c) {
  const Tensor logits = c.floats_of_rank(0, 2);
  const Expr& classes = logits.shape()[1];
  c.sizes.require(classes > 0, "it has no class to choose");
  const DType type = result_type(c, i32);
  expect(type == i32 || type == i64, "it gives i32 or i64, not " + type.name());
  const Shape shape{logits.shape()[0], modest(c.whole("sample_size", 1))};
  const DType real = wide_type(logits.type());
  const Source source(c);
  return c.compute(shape, [&](const Index& i) {
    const Var k = reduce_axis("k", classes);
    const Expr u = source.uniform(joined(i, {k}), joined(shape, {classes}), real);
    const Expr noisy = widen(logits(i[0], k)) - log(-log(max(u, 0x1p-64)));
    return cast(type, reduce(Reducer::argmax(real), {noisy, k}, k)[1]);
  });
}

Values dropout(const Call& c) {
  const Tensor x = c[0];
  if (!c.has(2) || c.integer(2) == 0) {
    const DType mask = c.opset < 10 ? x.type() : boolean;
    return {x, c.filled(x.shape(), number(mask, 1))};
  }
  const DType real = wide_type(c.floats(0).type());
  const Expr ratio = c.has(1) ? cast(real, c.scalar(1)) : number(real, 0.5);
  const Source source(c);
  const Tensor kept = c.compute(
      x.shape(), [&](const Index& i) { return source.uniform(i, x.shape(), real) >= ratio; });
  const Tensor y = c.compute(x.shape(), [&](const Index& i) {
    return cast(x.type(), widen(x(i)) * cast(real, kept(i)) * (1 / (1 - ratio)));
  });
  return {y, kept};
}

const Family family({
    {"Bernoulli", {15}, 1, "dtype seed", bernoulli},
    {"Dropout", {7, 11}, 1, "ratio", dropout},
    {"Dropout", {12}, 3, "seed", dropout},
    {"Multinomial", {7}, 1, "dtype sample_size seed", multinomial},
    {"RandomNormal", {1}, 0, "dtype mean scale seed shape", draw},
    {"RandomNormalLike", {1}, 1, "dtype mean scale seed", draw},
    {"RandomUniform", {1}, 0, "dtype high low seed shape", draw},
    {"RandomUniformLike", {1}, 1, "dtype high low seed", draw},
});

}  // namespace
}  // namespace warpfold::graph::onnx
