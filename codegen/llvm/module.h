// A program as an LLVM module, from emission to machine code. This header includes none of LLVM's.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "ir/program.h"
#include "ir/target_info.h"
#include "warpfold/compile.h"

namespace llvm {
class Function;
class IRBuilderBase;
class Module;
class Type;
class Value;
}  // namespace llvm

namespace warpfold::codegen {

/// How one LLVM target differs from the others.
///
/// Portable operations become LLVM's generic instructions and intrinsics, so a back end's rules
/// must replace those that its target cannot lower, and always the shuffles. In an Op::call or a
/// Call, a name that starts with "llvm." is an intrinsic, written without type suffixes; any other
/// is an external function. A bool is an i1 and a 16-bit float an i16. A call on vectors is made
/// once for each lane, unless it is to a generic intrinsic.
struct LlvmTarget {
  std::string generator;  ///< See start_llvm.
  std::string triple;
  std::string cpu;
  std::string features;
  std::map<std::string, int> module_flags;
  int optimization_level = 2;  ///< Of the generator, as for llc.

  /// Integer expressions for thread_index(0) and block_index(0). A CPU leaves them undefined, and
  /// its kernels are runtime::CpuFunctions.
  Expr thread_index;
  Expr block_index;
  /// For a kernel that `may_have_rows`: the row of the grid that a block is in. See grid_rows.h.
  Expr block_row;
  unsigned global_space = 0;
  unsigned shared_space = 0;
  unsigned kernel_convention = 0;  ///< An llvm::CallingConv.
  unsigned call_convention = 0;    ///< Of external functions.

  /// Optional: adds attributes and metadata to a kernel.
  std::function<void(llvm::Function&, const ir::Function&)> decorate;
  /// Optional: emits a call that is neither an intrinsic nor a function, or returns null.
  std::function<llvm::Value*(llvm::IRBuilderBase&, const std::string& name, llvm::Type* result,
                             std::span<llvm::Value* const> args)>
      special_call;
  /// Optional: whether the chip has one of its generator's own intrinsics. LLVM itself does not
  /// check, and may crash on one that is missing.
  std::function<bool(std::string_view name)> has_intrinsic;

  bool is_gpu() const { return thread_index.defined(); }
};

/// Whether the kernel's grid can be so large that an AMD GPU needs it in rows.
bool may_have_rows(const ir::Function& function);

/// Owns its LLVM context, so different modules may be used from different threads. Every failure
/// is an Error.
class LlvmModule {
 public:
  /// `program` has been through the pipeline. With `locations`, an instruction's debug line is the
  /// number of its statement.
  LlvmModule(const ir::Program& program, const LlvmTarget& target, bool locations = false);
  LlvmModule(LlvmModule&&) noexcept;
  ~LlvmModule();

  /// Whether an external function whose name starts with `prefix` is still undefined.
  bool needs(std::string_view prefix) const;
  /// Copies in what the module needs from a bitcode file, to be inlined and built for our chip.
  /// `constants` gives values to the integer globals that the library leaves undefined.
  void link(const std::string& path, const std::map<std::string, int>& constants = {});

  /// Inlines, promotes local buffers to registers and cleans up; it never unrolls or vectorizes.
  /// `before` and `after` are further module passes in the syntax of `opt -passes`.
  void optimize(std::string_view before = {}, std::string_view after = {});

  std::string bitcode() const;
  /// Format::llvm, Format::assembly, or for Format::binary an object file. The last two use the
  /// module up.
  std::string emit(Format format);

  llvm::Module& module();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Guards LLVM's command-line options, which are global, and which LLD resets each time it links.
std::unique_lock<std::mutex> lock_llvm_options();

}  // namespace warpfold::codegen
