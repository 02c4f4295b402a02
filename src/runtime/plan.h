// What `compile` hands to the runtime: plain data that says how to check a call and launch it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/runtime.h"

namespace warpfold::runtime {

/// A call is laid out in 64-bit slots. These come first; each parameter's own follow.
enum Slot : std::uint8_t {
  dense_slot,      ///< 1 if every tensor is row-major with no gaps (size-1 axes aside), else 0.
  alignment_slot,  ///< The largest power of two, up to 256, that divides every tensor's address.
  workspace_slot,  ///< The workspace's address.
  error_slot,      ///< The address of an i32 that a kernel sets to 1 for an index out of range.
  threads_slot,    ///< The CPU threads that run the call.
  first_parameter_slot,
};

/// Integer arithmetic over the slots, in postfix order. Division floors and gives 0 for a zero
/// divisor; comparisons give 0 or 1; `select` pops condition, if-true and if-false, pushed in that
/// order. An empty formula is 0.
struct Formula {
  enum class Op : std::uint8_t {
    constant,
    slot,
    add,
    sub,
    mul,
    div,
    mod,
    min,
    max,
    eq,
    lt,
    select
  };
  struct Step {
    Op op = Op::constant;
    std::int64_t operand = 0;  ///< The value of `constant`, the position of `slot`.
  };

  std::vector<Step> steps;

  std::int64_t evaluate(const std::int64_t* slots) const;
};

struct PlanParameter {
  enum class Role : std::uint8_t { input, output, scalar };

  std::string name;
  Role role = Role::input;
  DType type;
  /// A tensor fills its address, then its sizes, then its strides from here. A scalar fills one
  /// slot: an integer's value, or a float's bits in its own type, zero-extended.
  int slot = 0;
  /// What each size must equal. A run-time size is the slot where it first stands alone: among the
  /// scalars, else the inputs, else the outputs.
  std::vector<Formula> shape;
  std::string shape_text;  ///< "[rows, 1000]", for messages.
  /// For an output: the position of an input that a call may pass the same view for, or -1.
  int overwritten = -1;
};

inline constexpr int tensor_map_bytes = 128;
inline constexpr int tensor_map_alignment = 64;
inline constexpr int most_map_axes = 5;
inline constexpr int longest_box_side = 256;

/// A tensor of which a kernel copies whole tiles. Its axes are listed from the contiguous one up.
struct TensorMapValues {
  std::uint64_t address = 0;
  std::array<std::uint64_t, most_map_axes> shape{};
  std::array<std::uint64_t, most_map_axes - 1> strides{};  ///< In bytes, from the second axis on.
  std::array<std::uint32_t, most_map_axes> box{};          ///< The shape of a tile.
  int rank = 0;
  int element_bytes = 0;
  int swizzle_bytes = 0;  ///< Or 0 for none.
};

/// The same, for any call.
struct TensorMap {
  Formula address;
  int element_bytes = 1;
  std::vector<Formula> shape;
  std::vector<Formula> strides;
  std::vector<int> box;
  int swizzle_bytes = 0;

  TensorMapValues evaluate(const std::int64_t* slots) const;
};

/// One kernel launch over a flat grid of flat blocks. Nothing is launched for zero blocks.
///
/// A GPU kernel's arguments are `pointers` and then `words`, 8 bytes each, and then `maps` as its
/// driver encodes them. A CPU kernel is a CpuFunction, which reads the same values from an array.
struct Launch {
  std::string symbol;
  Formula blocks;
  int threads = 1;
  /// On a CPU, memory private to a thread, aligned to 64 bytes. On a GPU, a block's dynamic shared
  /// memory, which is a constant.
  Formula scratch_bytes;
  std::vector<Formula> pointers;
  std::vector<Formula> words;
  std::vector<TensorMap> maps;
};

/// Runs blocks `begin` to `end - 1`.
using CpuFunction = void (*)(const std::int64_t* arguments, std::int64_t begin, std::int64_t end,
                             void* scratch);

/// A tensor that lives in the workspace between launches.
struct Temporary {
  std::string name;
  Formula offset;
  Formula bytes;
};

/// The launches of one variant, in order, and their code.
struct Code {
  std::vector<Launch> launches;
  std::vector<Temporary> temporaries;
  Formula workspace_bytes;
  bool sets_error = false;
  std::string binary;
};

struct PlanVariant {
  Formula guard;
  std::string guard_text;  ///< For the message when no variant fits.
  Code code;               ///< Empty where the JIT builds it on first use.
};

struct Plan {
  std::string name;
  std::string target;
  Device::Kind device = Device::Kind::cpu;  ///< Where the arguments live.
  std::vector<PlanParameter> parameters;
  int slots = first_parameter_slot;
  std::vector<PlanVariant> variants;  ///< The first whose guard holds is run.
};

}  // namespace warpfold::runtime
