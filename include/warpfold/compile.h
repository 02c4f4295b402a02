#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "warpfold/runtime.h"
#include "warpfold/schedule.h"
#include "warpfold/target.h"

namespace warpfold {

/// A schedule with the order of its kernel's arguments.
struct Variant {
  Schedule schedule;
  std::vector<Parameter> parameters;
};

/// What to compile: variants with like parameters, or a program as IR text. A call runs the first
/// variant whose assumptions hold.
class Operator {
 public:
  Operator(Schedule schedule, std::vector<Parameter> parameters);
  explicit Operator(std::vector<Variant> variants);
  static Operator from_ir(std::string text);

  const std::vector<Variant>& variants() const { return variants_; }
  const std::string& ir_text() const { return ir_text_; }

 private:
  Operator() = default;
  std::vector<Variant> variants_;
  std::string ir_text_;
};

struct CompileOptions {
  /// Run a GPU target's code in the emulator, without checks, on CPU arrays.
  bool emulate = false;
  /// Run the IR verifier after every pass.
  bool verify = false;
};

/// Reports an illegal schedule at once. Machine code for a variant is built when it is first used.
Kernel compile(const Operator& op, const Target& target, const CompileOptions& options = {});
Kernel compile(const Schedule& schedule, const std::vector<Parameter>& parameters,
               const Target& target, const CompileOptions& options = {});

/// Schedules the computed tensors among `parameters`, in as few kernels as it finds profitable.
/// Each variant's schedule is an ordinary one, which can be printed and changed.
Operator auto_schedule(const std::vector<Parameter>& parameters, const Target& target);
Kernel compile(const std::vector<Parameter>& parameters, const Target& target,
               const CompileOptions& options = {});

enum class Format : std::uint8_t {
  ir,        ///< The loops before any pass, as text that Operator::from_ir reads.
  source,    ///< What the back end starts from: CUDA C++, or the IR after the last pass.
  llvm,      ///< Optimised LLVM IR.
  assembly,  ///< PTX or assembly text.
  binary,    ///< A cubin, an AMD code object, a SPIR-V module or an object file.
};

/// The code of one variant, for dense and aligned arguments.
std::string emit(const Operator& op, const Target& target, Format format, int variant = 0);

}  // namespace warpfold
