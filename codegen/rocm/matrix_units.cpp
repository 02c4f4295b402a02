// Every instruction here has 16 by 16 sums, and gives a lane part of one column. So the two factors
// change places, which transposes the sums and leaves each lane a run of one row to store.
#include "codegen/rocm/matrix_units.h"

#include <fmt/core.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <algorithm>

#include "warpfold/error.h"

namespace warpfold::codegen::rocm {
namespace {

using enum MatrixCores;
using Offset = ir::FragmentLayout::Offset;

constexpr int side = 16;
constexpr int run = 8;  // The columns of a block that a lane has.
constexpr int widest_load = 16;

struct Instruction {
  std::string name;  // After "llvm.amdgcn.".
  DType left;
  DType right;
  int depth = 0;
};

// The best first.
std::vector<Instruction> instructions_of(MatrixCores cores) {
  const bool is_wmma = cores == rdna3 || cores == rdna4;
  std::vector<Instruction> all;
  const DType e4m3 = cores == cdna3 ? f8e4m3fnuz : f8e4m3;
  const DType e5m2 = cores == cdna3 ? f8e5m2fnuz : f8e5m2;
  for (const DType left : {e4m3, e5m2}) {
    for (const DType right : {e4m3, e5m2}) {
      if (cores == cdna2 || cores == rdna3) continue;
      const auto word = [&](DType type) { return type == e4m3 ? "fp8" : "bf8"; };
      all.push_back({fmt::format("{}.{}.{}", is_wmma ? "wmma.f32.16x16x16" : "mfma.f32.16x16x32",
                                 word(right), word(left)),
                     left, right, is_wmma ? 16 : 32});
    }
  }
  if (is_wmma) {
    for (const DType left : {i8, u8}) {
      for (const DType right : {i8, u8}) all.push_back({"wmma.i32.16x16x16.iu8", left, right, 16});
    }
    all.insert(all.end(), {{"wmma.f32.16x16x16.f16", f16, f16, 16},
                           {"wmma.f32.16x16x16.bf16", bf16, bf16, 16}});
    return all;
  }
  if (cores == cdna4) all.push_back({"mfma.i32.16x16x64.i8", i8, i8, 64});
  all.push_back(cores == cdna2 ? Instruction{"mfma.i32.16x16x16i8", i8, i8, 16}
                               : Instruction{"mfma.i32.16x16x32.i8", i8, i8, 32});
  if (cores == cdna4) all.push_back({"mfma.f32.16x16x32.f16", f16, f16, 32});
  all.push_back({"mfma.f32.16x16x16f16", f16, f16, 16});
  if (cores == cdna4) all.push_back({"mfma.f32.16x16x32.bf16", bf16, bf16, 32});
  all.push_back({"mfma.f32.16x16x16bf16.1k", bf16, bf16, 16});
  if (cores == cdna3) all.push_back({"mfma.f32.16x16x8.xf32", f32, f32, 8});
  return all;
}

// Which column each of 16 lanes must supply, for the sums to come out in runs.
std::vector<Offset> column_bits(MatrixCores cores, int warp_size) {
  const auto bits = [](int a, int b, int c, int d) {
    return std::vector<Offset>{{a}, {b}, {c}, {d}};
  };
  if (cores == rdna3) return warp_size == 32 ? bits(8, 1, 2, 4) : bits(8, 16, 1, 2);
  if (cores == rdna4) return warp_size == 32 ? bits(1, 2, 4, 8) : bits(1, 2, 16, 8);
  return bits(1, 2, 8, 16);
}

// Any order of the depth serves if both factors have it. So a lane takes `each` neighbouring steps,
// in one load, even where they go to several instructions.
ir::MatrixUnit unit_of(const Instruction& instruction, MatrixCores cores, int warp_size, int each) {
  const int groups = warp_size / side;
  const bool repeats = cores == rdna3;  // Each group of lanes has the whole depth.
  ir::MatrixUnit unit{.instruction = fmt::format("{} of {} and {}", instruction.name,
                                                 instruction.left.name(), instruction.right.name()),
                      .left = instruction.left,
                      .right = instruction.right,
                      .sum = instruction.left.is_float() ? f32 : i32,
                      .depth = repeats ? each : each * groups,
                      .left_layout = {{{1}, {2}, {4}, {8}}},
                      .right_layout = {column_bits(cores, warp_size)},
                      .column_parts = groups * run / side,
                      .math = instruction.left == f32 ? Math::tf32 : Math::strict};
  unit.depth_parts = unit.depth / instruction.depth;
  for (ir::FragmentLayout* layout : {&unit.left_layout, &unit.right_layout}) {
    for (int group = 1; group < groups; group *= 2)
      layout->lane_bits.push_back({0, repeats ? 0 : group * each});
    for (int step = 1; step < each; step *= 2) layout->element_bits.push_back({0, step});
  }
  if (unit.column_parts > 1) unit.right_layout.element_bits.push_back({run / 2, 0});
  return unit;
}

// The type in which a WMMA takes a fragment.
llvm::Type* wmma_operand(llvm::IRBuilderBase& b, DType type, const llvm::Type* given) {
  const auto bits = static_cast<unsigned>(given->getPrimitiveSizeInBits());
  if (type.bits == 16)
    return llvm::FixedVectorType::get(type == f16 ? b.getHalfTy() : b.getInt16Ty(), bits / 16);
  return bits == 32 ? static_cast<llvm::Type*>(b.getInt32Ty())
                    : llvm::FixedVectorType::get(b.getInt32Ty(), bits / 32);
}

}  // namespace

std::vector<ir::MatrixUnit> matrix_units(const Chip& chip, int warp_size) {
  std::vector<ir::MatrixUnit> units;
  if (chip.cores == none) return units;
  for (const Instruction& instruction : instructions_of(chip.cores)) {
    const int least =
        chip.cores == rdna3 ? instruction.depth : instruction.depth / (warp_size / side);
    for (int each = std::max(widest_load / instruction.left.bytes(), least); each >= least;
         each /= 2) {
      units.push_back(unit_of(instruction, chip.cores, warp_size, each));
    }
  }
  return units;
}

llvm::Value* multiply(const std::vector<ir::MatrixUnit>& units, llvm::IRBuilderBase& b,
                      const std::string& name, llvm::Type* result,
                      std::span<llvm::Value* const> args) {
  const auto unit = std::ranges::find(units, name, &ir::MatrixUnit::instruction);
  if (unit == units.end()) return nullptr;
  const auto has_bits = [](const llvm::Value* value, int bits) {
    return value->getType()->getPrimitiveSizeInBits() == static_cast<unsigned>(bits);
  };
  const int factor_bits =
      (unit->left.bits << unit->left_layout.element_bits.size()) / unit->depth_parts;
  if (args.size() != 3 || args[0]->getType() != result ||
      result->isFPOrFPVectorTy() != unit->sum.is_float() ||
      !has_bits(args[0], run / unit->column_parts * unit->sum.bits) ||
      !has_bits(args[1], factor_bits) || !has_bits(args[2], factor_bits)) {
    throw InputError(fmt::format("the target has no instruction {} for these operands", name));
  }
  const llvm::Intrinsic::ID id =
      llvm::Intrinsic::lookupIntrinsicID("llvm.amdgcn." + name.substr(0, name.find(' ')));
  llvm::Module* const module = b.GetInsertBlock()->getModule();
  if (name.starts_with("mfma")) {
    llvm::Function* const function = llvm::Intrinsic::getOrInsertDeclaration(module, id);
    llvm::Type* const type = function->getArg(0)->getType();
    llvm::Value* const zero = b.getInt32(0);
    return b.CreateCall(function, {b.CreateBitCast(args[2], type), b.CreateBitCast(args[1], type),
                                   args[0], zero, zero, zero});
  }
  llvm::Type* const type = wmma_operand(b, unit->left, args[1]->getType());
  llvm::Function* const function =
      llvm::Intrinsic::getOrInsertDeclaration(module, id, {result, type});
  llvm::Value* const first = b.CreateBitCast(args[2], type);
  llvm::Value* const second = b.CreateBitCast(args[1], type);
  if (unit->sum.is_float()) return b.CreateCall(function, {first, second, args[0]});
  llvm::Value* const saturates = b.getFalse();
  return b.CreateCall(function, {b.getInt1(unit->right.is_signed()), first,
                                 b.getInt1(unit->left.is_signed()), second, args[0], saturates});
}

}  // namespace warpfold::codegen::rocm
