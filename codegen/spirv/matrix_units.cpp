// The instruction gives a lane 8 sums of one column. So the two factors change places, which
// transposes the sums and leaves each lane a run of one row to store.
#include "codegen/spirv/matrix_units.h"

#include <fmt/core.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <algorithm>

#include "warpfold/error.h"

namespace warpfold::codegen::spirv {
namespace {

constexpr int run = 8;
constexpr int depth_bytes = 32;

// The function takes three vectors of 8. In a mangled name, one that repeats is a back reference.
std::string mangled(const std::string& name, std::string_view element_types) {
  std::string text = fmt::format("_Z{}{}", name.size(), name);
  std::string seen;
  for (const char type : element_types) {
    const std::size_t earlier = seen.find(type);
    if (earlier == std::string::npos) {
      text += fmt::format("Dv{}_{}", run, type);
      seen += type;
    } else {
      text += earlier == 0 ? "S_" : "S0_";
    }
  }
  return text;
}

// A lane has all of its own row of the left factor, and a share of each column of the right.
ir::MatrixUnit unit_of(DType left, DType right, int warp_size) {
  ir::MatrixUnit unit{.left = left,
                      .right = right,
                      .sum = left.is_float() ? f32 : i32,
                      .depth = depth_bytes / left.bytes()};
  const int share = unit.depth / warp_size;
  for (int lane = 1; lane < warp_size; lane *= 2) {
    unit.left_layout.lane_bits.push_back({lane, 0});
    unit.right_layout.lane_bits.push_back({0, lane * share});
  }
  for (int step = 1; step < unit.depth; step *= 2)
    unit.left_layout.element_bits.push_back({0, step});
  for (int step = 1; step < share; step *= 2) unit.right_layout.element_bits.push_back({0, step});
  for (int column = 1; column < run; column *= 2)
    unit.right_layout.element_bits.push_back({column, 0});

  const std::string_view shares = warp_size == 8 ? "ij" : "st";
  const std::string types{shares[right == u8 ? 1 : 0], left == u8 ? 'j' : 'i',
                          left.is_float() ? 'f' : 'i'};
  unit.instruction = mangled(
      fmt::format("intel_sub_group_{}_{}_matrix_mad_k{}", right.name(), left.name(), unit.depth),
      types);
  return unit;
}

}  // namespace

std::vector<ir::MatrixUnit> matrix_units(int warp_size) {
  std::vector<ir::MatrixUnit> units;
  for (const DType left : {i8, u8}) {
    for (const DType right : {i8, u8}) units.push_back(unit_of(left, right, warp_size));
  }
  for (const DType type : {f16, bf16}) units.push_back(unit_of(type, type, warp_size));
  return units;
}

llvm::Value* multiply(const std::vector<ir::MatrixUnit>& units, llvm::IRBuilderBase& b,
                      const std::string& name, llvm::Type* result,
                      std::span<llvm::Value* const> args) {
  const auto unit = std::ranges::find(units, name, &ir::MatrixUnit::instruction);
  if (unit == units.end()) return nullptr;
  const auto vector_of = [&](unsigned bits) {
    return llvm::FixedVectorType::get(b.getIntNTy(bits / run), run);
  };
  llvm::Type* const first = vector_of(unit->right.bits << unit->right_layout.element_bits.size());
  llvm::Type* const second = vector_of(depth_bytes * 8);
  llvm::Type* const sums =
      llvm::FixedVectorType::get(unit->sum == f32 ? b.getFloatTy() : b.getInt32Ty(), run);
  if (args.size() != 3 || result != sums || args[0]->getType() != sums ||
      !llvm::CastInst::isBitCastable(args[1]->getType(), second) ||
      !llvm::CastInst::isBitCastable(args[2]->getType(), first)) {
    throw InputError(fmt::format("the target has no instruction {} for these operands", name));
  }
  // Word by word, since SPIR-V has no vector of 32 elements.
  const auto packed = [&](llvm::Value* value, llvm::Type* type) {
    const unsigned bits = value->getType()->getScalarSizeInBits();
    const unsigned count = type->getScalarSizeInBits() / bits;
    llvm::Value* words = llvm::PoisonValue::get(type);
    for (unsigned i = 0; i < run; ++i) {
      llvm::Value* word = llvm::Constant::getNullValue(type->getScalarType());
      for (unsigned part = 0; part < count; ++part) {
        word = b.CreateOr(word,
                          b.CreateShl(b.CreateZExt(b.CreateExtractElement(value, i * count + part),
                                                   word->getType()),
                                      part * bits));
      }
      words = b.CreateInsertElement(words, word, i);
    }
    return words;
  };
  auto* const function =
      llvm::cast<llvm::Function>(b.GetInsertBlock()
                                     ->getModule()
                                     ->getOrInsertFunction(name, sums, first, second, sums)
                                     .getCallee());
  function->setCallingConv(llvm::CallingConv::SPIR_FUNC);
  function->setConvergent();
  function->setDoesNotThrow();
  llvm::CallInst* const call =
      b.CreateCall(function, {packed(args[2], first), packed(args[1], second), args[0]});
  call->setCallingConv(llvm::CallingConv::SPIR_FUNC);
  return call;
}

}  // namespace warpfold::codegen::spirv
