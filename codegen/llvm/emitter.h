// The parts of the translation from our IR to LLVM's.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "codegen/llvm/module.h"

namespace warpfold::codegen {

using Builder = llvm::IRBuilder<>;
using Values = std::span<llvm::Value* const>;

/// Adds a kernel for each function.
void emit_kernels(const ir::Program& program, const LlvmTarget& target, bool locations,
                  llvm::Module& module);

/// A bool is an i1, and a 16-bit float an i16, since it is only moved and converted.
llvm::Type* value_type(Builder& b, DType type, int lanes = 1);
/// A bool is a byte.
llvm::Type* memory_type(Builder& b, DType type, int lanes = 1);
/// Of a shared or local buffer.
llvm::Type* array_type(Builder& b, const ir::Buffer& buffer);

/// One lane of a vector, or a scalar itself.
llvm::Value* lane_of(Builder& b, llvm::Value* value, int lane);
/// The inverse of lane_of.
llvm::Value* from_lanes(Builder& b, int lanes, const std::function<llvm::Value*(int)>& lane);

/// Any node but a variable, a load or an address, given the values of its operands.
llvm::Value* emit_operation(Builder& b, const LlvmTarget& target, const ir::Node& node,
                            Values args);
llvm::Value* emit_call(Builder& b, const LlvmTarget& target, const std::string& name,
                       llvm::Type* result, Values args);

/// The buffers of one kernel.
class Memory {
 public:
  using Evaluate = std::function<llvm::Value*(const Expr&)>;

  Memory(Builder& builder, bool gpu, Evaluate evaluate)
      : b_(builder), gpu_(gpu), evaluate_(std::move(evaluate)) {}

  void place(const ir::Buffer& buffer, llvm::Value* address) { addresses_[buffer] = address; }
  /// Call it in the entry block.
  void allocate_locals(const ir::Function& function);

  llvm::Value* load(const ir::Node& load);
  /// An Op::address, as an integer.
  llvm::Value* address_of(const ir::Node& node);
  void store(const ir::Store& store);
  /// If two stores in a row write the even and the odd elements of one run, as for the parts of
  /// complex numbers, makes them one and returns true.
  bool store_interleaved(const ir::Store& even, const ir::Store& odd);
  void prefetch(const ir::Prefetch& prefetch);

 private:
  struct Access;
  /// A run of a local buffer's elements that is always loaded and stored whole.
  struct Register {
    std::int64_t first = 0;
    int lanes = 0;
    llvm::Value* slot = nullptr;
  };

  std::span<const Register> registers_over(const ir::Buffer& buffer,
                                           const std::vector<std::int64_t>& elements) const;
  llvm::Value* gather_registers(const ir::Buffer& buffer,
                                const std::vector<std::int64_t>& elements);
  llvm::Value* gather_column(const ir::Buffer& buffer, const std::vector<std::int64_t>& elements);
  llvm::Value* read_registers(const Access& access);
  void write_registers(const Access& access, llvm::Value* value);

  llvm::Value* address(const ir::Buffer& buffer, const Expr& index, bool in_bounds);
  /// Runs `action` where `predicate` holds. Returns its value, if it has one, or else zero.
  llvm::Value* guarded(llvm::Value* predicate, const std::function<llvm::Value*()>& action);
  /// Loads if `value` is null, and otherwise stores it.
  llvm::Value* transfer(const Access& access, llvm::Value* value);
  llvm::Value* transfer_whole(const Access& access, llvm::Value* value);
  llvm::Value* transfer_masked(const Access& access, llvm::Value* value);
  llvm::Value* transfer_lines(const Access& access, llvm::Value* start, llvm::Value* value);
  llvm::Value* spare_line();
  llvm::Value* transfer_lanes(const Access& access, llvm::Value* value);
  llvm::Value* transfer_in_loop(const Access& access, llvm::Value* value);
  llvm::Value* load_alternate(const Access& access);

  Builder& b_;
  bool gpu_;
  Evaluate evaluate_;
  std::map<ir::Buffer, llvm::Value*> addresses_;
  std::map<ir::Buffer, std::vector<Register>> registers_;
  llvm::Value* spare_line_ = nullptr;
};

}  // namespace warpfold::codegen
