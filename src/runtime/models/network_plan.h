// What compiling a model hands to the runtime: plain data that lists its kernel calls.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/plan.h"

namespace warpfold::runtime {

/// The slots of its formulas are the model's run-time sizes. An input's size that is a lone slot
/// sets that slot, if no earlier one did.
struct NetworkPlan {
  /// A `carried` buffer is a result of a loop or a branch. Jumps fill it, and it grows as they
  /// need.
  enum class Home : std::uint8_t { input, output, weights, arena, state, carried };

  /// Row-major memory. The inputs come first, in order, then the outputs, and then the state.
  struct Buffer {
    std::string name;
    Home home = Home::arena;
    DType type;
    std::vector<Formula> shape;
    std::string shape_text;   ///< "[batch, 1000]", for messages.
    std::int64_t offset = 0;  ///< Among the weights, in bytes.

    bool is_port() const {
      return home == Home::input || home == Home::output || home == Home::state;
    }
  };

  /// Part of a buffer. The offset and the strides count elements.
  struct View {
    std::size_t buffer = 0;
    Formula offset;
    std::vector<Formula> shape;
    std::vector<Formula> strides;  ///< None for row-major.
  };

  /// A call of a kernel on `tensors` and then `scalars`.
  struct Step {
    std::string name;
    std::string kind;
    std::size_t kernel = 0;
    std::vector<View> tensors;
    std::vector<Formula> scalars;
  };

  struct Requirement {
    Formula condition;
    std::string message;
  };

  /// Sets a slot to an i64, which must lie from 0 to `most`.
  struct SizeRead {
    std::string name;
    View count;
    std::size_t slot = 0;
    Formula most;
  };

  /// A slot that a run takes from its state, where it then leaves `next`.
  struct KeptSize {
    std::string name;
    std::size_t slot = 0;
    Formula next;
  };

  /// A slot that holds the number of the model's earlier runs.
  struct RunNumber {
    std::size_t slot = 0;
  };

  /// Goes on with another phase. It first makes its copies, and then sets its slots together.
  struct Jump {
    struct Copy {
      View from;  ///< It is row-major.
      std::size_t to = 0;
      Formula offset;  ///< In elements. The buffer keeps those before it.
    };
    struct Assignment {
      std::size_t slot = 0;
      Formula value;
    };

    Formula condition;
    std::size_t phase = 0;
    std::vector<Copy> copies;
    std::vector<Assignment> sizes;
  };

  /// Steps whose sizes are all known before the first of them runs. Each has an arena of its own.
  struct Phase {
    std::vector<Requirement> requirements;
    std::vector<Step> steps;
    std::optional<SizeRead> read;  ///< After the steps.
    std::optional<Jump> jump;      ///< Taken at the end, if its condition holds.
  };

  Device device;  ///< It runs on any of this kind. This one is for a run with no inputs.
  bool emulated = false;
  int alignment = 1;  ///< What the kernels assume of an input or an output, in bytes.
  std::size_t slots = 0;
  std::vector<Buffer> buffers;
  std::vector<Phase> phases;
  std::vector<KeptSize> kept_sizes;
  std::vector<RunNumber> run_numbers;
};

}  // namespace warpfold::runtime
