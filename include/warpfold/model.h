#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "warpfold/compile.h"
#include "warpfold/ops/convolution.h"
#include "warpfold/recurrence.h"

namespace warpfold {

namespace graph {
class Draft;
struct Graph;
}  // namespace graph
namespace runtime {
class Network;
struct StateStore;
}  // namespace runtime

using ops::Window;

struct PoolEdges {
  bool ceil_mode = false;      ///< Keep a last window that overhangs the padding.
  bool count_padding = false;  ///< An average divides by the padded cells too.
};

/// What the body of a loop gives.
struct Iteration {
  std::vector<Tensor> state;
  std::vector<Tensor> outputs;  ///< Each is appended to those so far, along its first axis.
  Expr go_on = true;
};

struct LoopOptions {
  Expr count;             ///< The most iterations, if there is a limit.
  Expr condition = true;  ///< Whether there is a first iteration.
  /// For each tensor of the state, the axes whose sizes may change from one iteration to the next.
  std::vector<std::vector<int>> varying_axes;
};

/// Describes a network whose values are ordinary tensors. The members below give placeholders, for
/// operators with schedules of their own; everything between them is a plain `compute`, which
/// `compile` fuses. Any member takes any such tensor.
class ModelBuilder {
 public:
  ModelBuilder();

  /// A size is a constant, a Var, or a formula of Vars that stand alone in some input's shape.
  Tensor input(const std::string& name, const Shape& shape, DType type);
  /// `values` is on the CPU. It is shared, not copied, and must not change until `compile` returns.
  Tensor constant(const Array& values, const std::string& name = "constant");
  void output(const std::string& name, const Tensor& tensor);

  /// `x` is [batch, channels, spatial...] with one to three spatial axes, and `weights` is
  /// [filters, channels / groups, window...]. Add a bias with `compute`. Here and below, `result`
  /// is the result's type if it is not the operands': f32 leaves a sum of halves unrounded.
  Tensor conv(const Tensor& x, const Tensor& weights, const Window& window = {},
              std::int64_t groups = 1, std::optional<DType> result = {});
  /// `weights` is [channels, filters / groups, window...]. Padding crops the result.
  Tensor conv_transpose(const Tensor& x, const Tensor& weights, const Window& window = {},
                        std::int64_t groups = 1,
                        const std::vector<std::int64_t>& output_padding = {},
                        std::optional<DType> result = {});
  Tensor max_pool(const Tensor& x, const std::vector<std::int64_t>& size, const Window& window = {},
                  PoolEdges edges = {});
  Tensor avg_pool(const Tensor& x, const std::vector<std::int64_t>& size, const Window& window = {},
                  PoolEdges edges = {});
  /// [..., m, k] by [..., k, n]. Both have two axes or more, and the leading ones broadcast.
  /// Transpose an operand with `compute`.
  Tensor matmul(const Tensor& a, const Tensor& b, std::optional<DType> result = {});
  Tensor softmax(const Tensor& x, int axis = -1);
  Tensor log_softmax(const Tensor& x, int axis = -1);

  /// Calls any operator whose parameters are `inputs` and then `outputs`, which are new
  /// placeholders that the call defines. `make` may be called from another thread.
  void call(const std::string& name, std::function<Operator(const Target&)> make,
            const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

  /// A run-time size with the value of `count`, an integer tensor with no axes, from 0 to `most`.
  /// A run waits for a GPU to read it.
  Var size_from(const Tensor& count, const Expr& most);
  /// A size that counts the model's runs, from 0, for use as a stream of random numbers.
  Var run_number();
  /// Makes a run throw InputError with `message` unless its sizes meet `condition`.
  void require(const Expr& condition, const std::string& message);

  /// Loops and branches lie at most this deep inside each other.
  static constexpr int deepest_nesting = 16;
  /// A run computes only one of two lists of tensors, which have like types and numbers of axes.
  /// Each function is called once, and may use the builder and any tensor from outside. Here and in
  /// `loop`, a condition or a count may use sizes and read tensors, as `size_from` does.
  std::vector<Tensor> branch(const Expr& condition,
                             const std::function<std::vector<Tensor>()>& then,
                             const std::function<std::vector<Tensor>()>& otherwise);
  /// A run repeats what `body` describes. The iteration's number, from 0, is a size. Returns the
  /// last state, and the outputs of all iterations.
  Steps loop(const std::vector<Tensor>& initial,
             const std::function<Iteration(const Var& i, const std::vector<Tensor>& state)>& body,
             const LoopOptions& options = {});

  /// A tensor that stays in a State between runs, and starts as zeros. The inputs' shapes must
  /// settle its own. It has the value that the last run left, also after `update`.
  Tensor state(const std::string& name, const Shape& shape, DType type);
  /// Leaves `next` in that state for the next run. A scatter into it touches only its updates.
  void update(const Tensor& state, const Tensor& next);
  /// Makes `length` a run-time size that stays in the State, under its name, and starts as 0.
  void state(const Var& length);
  void update(const Var& length, const Expr& next);
  /// Updates the state `cache`, whose size along `axis` is its capacity, with `rows` after the
  /// first `length`, and adds their number to `length`. Returns the rows so far, without copying
  /// them. A run that would overfill the cache throws InputError, and leaves the State as it was.
  Tensor append(const Tensor& cache, const Tensor& rows, int axis, const Var& length);
  /// The first `length` rows of a cache, without copying them.
  Tensor rows_of(const Tensor& cache, int axis, const Expr& length);

  /// Names the layers that are added from now on, for profiles and errors.
  void label(const std::string& text);

  const graph::Graph& graph() const;

 private:
  std::shared_ptr<graph::Draft> draft_;
};

/// An input or an output of a model.
struct Port {
  std::string name;
  DType type;
  std::vector<std::int64_t> shape;  ///< -1 for a size that is known only at run time.
  std::string shape_text;           ///< "[batch, 1000]".
};

/// One kernel call of a run.
struct LayerProfile {
  std::string name;
  std::string kind;  ///< Such as "conv" or "fused".
  std::vector<std::int64_t> shape;
  std::optional<double> milliseconds;  ///< None from the emulator.
  std::size_t live_bytes = 0;          ///< Activations and workspace in use during the call.
};

struct ModelMemory {
  std::size_t weight_bytes = 0;  ///< Shared by all runs.
  std::size_t arena_bytes = 0;   ///< For each concurrent run.
};

/// What a model keeps between runs for one sequence, or one batch of them. It gets its memory in
/// its first run. Copies share it, and runs that are given the same one take turns.
class State {
 public:
  State();

  /// Starts again from zeros, after which the batch may have another size. It waits for a GPU.
  void reset();
  /// A state of its own that goes on from the same point.
  State clone() const;

  /// The rows in its longest cache.
  std::int64_t length() const;
  /// Forgets the rows of each cache from this one on. A tensor of fixed size stays as it is.
  void truncate(std::int64_t length);

  std::vector<std::string> names() const;
  /// A copy of a tensor. A cache has its whole capacity.
  Array get(const std::string& name) const;
  /// Copies `values` in, as for a first value other than zeros.
  void set(const std::string& name, const Array& values);

  runtime::StateStore& store() const { return *store_; }

 private:
  std::shared_ptr<runtime::StateStore> store_;
};

/// A compiled network. It may be run from many threads at once; each run has an arena of its own.
class Model {
 public:
  Model() = default;
  explicit Model(std::shared_ptr<runtime::Network> network) : network_(std::move(network)) {}

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  /// The first device that runs the target's code. A run goes to whichever its inputs are on.
  Device device() const;

  /// Queues a run. Each element of `outputs` is overwritten if it has the right shape, type and
  /// device, and otherwise replaced; `outputs` may start empty. The first run on a device loads the
  /// kernels and weights there. Repeating a run allocates nothing.
  void run(std::span<const Array> inputs, std::vector<Array>& outputs,
           const RunOptions& options = {}) const;
  std::vector<Array> operator()(const std::vector<Array>& inputs,
                                const RunOptions& options = {}) const;

  /// The same for a model that keeps state.
  void run(State& state, std::span<const Array> inputs, std::vector<Array>& outputs,
           const RunOptions& options = {}) const;
  std::vector<Array> operator()(State& state, const std::vector<Array>& inputs,
                                const RunOptions& options = {}) const;

  /// Runs once, and times each kernel call. Without a state, it uses a new one, as `memory` does.
  std::vector<LayerProfile> profile(std::span<const Array> inputs,
                                    const RunOptions& options = {}) const;
  std::vector<LayerProfile> profile(State& state, std::span<const Array> inputs,
                                    const RunOptions& options = {}) const;
  /// Runs once, and tells what the run held beside the inputs and outputs themselves.
  ModelMemory memory(std::span<const Array> inputs) const;
  /// The number of different kernels: equal layers share one.
  int kernels() const;

  runtime::Network& network() const;

 private:
  std::shared_ptr<runtime::Network> network_;
};

/// Folds, fuses and lays out the network, builds its kernels on all cores, and packs its weights.
Model compile(const ModelBuilder& builder, const Target& target,
              const CompileOptions& options = {});

}  // namespace warpfold
