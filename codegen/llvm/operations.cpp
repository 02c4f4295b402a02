// Types, arithmetic and calls.
#include <fmt/core.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/IR/Module.h>
#include <llvm/TargetParser/Triple.h>

#include <algorithm>

#include "codegen/llvm/emitter.h"
#include "runtime/half.h"
#include "warpfold/error.h"

namespace warpfold::codegen {
namespace {

using ir::Op;
using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

llvm::Type* with_lanes(llvm::Type* element, int lanes) {
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

llvm::Type* arithmetic_type(Builder& b, DType type, int lanes) {
  if (type == f16) return with_lanes(b.getHalfTy(), lanes);
  if (type == bf16) return with_lanes(b.getBFloatTy(), lanes);
  return value_type(b, type, lanes);
}

Value* emit_constant(Builder& b, const ir::Node& node) {
  const std::uint64_t bits = node.type.is_float() ? runtime::float_to_bits(node.type, node.real)
                                                  : static_cast<std::uint64_t>(node.integer);
  const unsigned width = node.type.is_bool() ? 1 : node.type.bits;
  return b.CreateBitCast(b.getInt(llvm::APInt(64, bits).trunc(width)), value_type(b, node.type));
}

// A GPU keeps two u16 in a register. Taken out by a mask and a shift, each then becomes the f32 of
// a bf16 in one instruction, where LLVM's own unpacking makes it two.
Value* widen_pairs(Builder& b, Value* value, int lanes) {
  Value* const words = b.CreateBitCast(value, value_type(b, u32, lanes / 2));
  return from_lanes(b, lanes, [&](int lane) {
    Value* const word = lane_of(b, words, lane / 2);
    return lane % 2 == 0 ? b.CreateAnd(word, 0xffff) : b.CreateLShr(word, 16);
  });
}

Value* emit_cast(Builder& b, const LlvmTarget& target, const ir::Node& node, Value* value) {
  const DType from = node.args[0]->type;
  if (target.is_gpu() && from == u16 && node.type == u32 && node.lanes % 2 == 0) {
    return widen_pairs(b, value, node.lanes);
  }
  value = b.CreateBitCast(value, arithmetic_type(b, from, node.lanes));
  llvm::Type* const type = arithmetic_type(b, node.type, node.lanes);
  const auto opcode =
      llvm::CastInst::getCastOpcode(value, from.is_signed(), type, node.type.is_signed());
  return b.CreateBitCast(b.CreateCast(opcode, value, type), value_type(b, node.type, node.lanes));
}

Value* emit_ramp(Builder& b, const ir::Node& node, Value* base, Value* stride) {
  Value* const steps = from_lanes(b, node.lanes, [&](int lane) {
    return emit_constant(b, *ir::constant(node.type, lane).node());
  });
  base = b.CreateVectorSplat(node.lanes, base);
  stride = b.CreateVectorSplat(node.lanes, stride);
  if (node.type.is_float()) return b.CreateFAdd(base, b.CreateFMul(steps, stride));
  return b.CreateAdd(base, b.CreateMul(steps, stride));
}

Value* emit_pack(Builder& b, llvm::Type* type, Values parts) {
  Value* word = b.CreateZExt(parts[0], type);
  for (std::size_t i = 1; i < parts.size(); ++i) {
    word = b.CreateOr(word, b.CreateShl(b.CreateZExt(parts[i], type), i * u32.bits / parts.size()));
  }
  return word;
}

// As a shift, AMD's code generator can fold it into an addition.
Value* multiply(Builder& b, Value* x, Value* y, bool no_wrap) {
  const auto* factor = llvm::dyn_cast<llvm::ConstantInt>(y);
  if (factor == nullptr || factor->isNegative() || !factor->getValue().isPowerOf2()) {
    return b.CreateMul(x, y, "", false, no_wrap);
  }
  return b.CreateShl(x, factor->getValue().logBase2(), "", false, no_wrap);
}

// LLVM will not hoist what it knows to depend on a division by a variable, so it would work out
// addresses again in the innermost loop. Freezing the result hides where it came from.
Value* divided(Builder& b, Value* result, const Value* divisor) {
  return llvm::isa<llvm::Constant>(divisor) ? result : b.CreateFreeze(result);
}

// Null if the operation has no meaning for integers or bools.
Value* on_integers(Builder& b, Op op, DType type, Value* x, Value* y) {
  const bool sign = type.is_signed();
  const bool no_wrap = type.is_index();
  // clang-format off
  switch (op) {
    case Op::add: return b.CreateAdd(x, y, "", false, no_wrap);
    case Op::sub: return b.CreateSub(x, y, "", false, no_wrap);
    case Op::mul: return multiply(b, x, y, no_wrap);
    case Op::neg: return b.CreateNeg(x, "", no_wrap);
    case Op::trunc_div: return divided(b, sign ? b.CreateSDiv(x, y) : b.CreateUDiv(x, y), y);
    case Op::trunc_mod: return divided(b, sign ? b.CreateSRem(x, y) : b.CreateURem(x, y), y);
    case Op::min: return b.CreateBinaryIntrinsic(sign ? intrinsic::smin : intrinsic::umin, x, y);
    case Op::max: return b.CreateBinaryIntrinsic(sign ? intrinsic::smax : intrinsic::umax, x, y);
    case Op::abs: return sign ? b.CreateBinaryIntrinsic(intrinsic::abs, x, b.getFalse()) : x;
    case Op::bit_and: return b.CreateAnd(x, y);
    case Op::bit_or: return b.CreateOr(x, y);
    case Op::bit_xor: return b.CreateXor(x, y);
    case Op::bit_not: return b.CreateNot(x);
    case Op::shl: return b.CreateShl(x, y);
    case Op::shr: return sign ? b.CreateAShr(x, y) : b.CreateLShr(x, y);
    case Op::eq: return b.CreateICmpEQ(x, y);
    case Op::ne: return b.CreateICmpNE(x, y);
    case Op::lt: return sign ? b.CreateICmpSLT(x, y) : b.CreateICmpULT(x, y);
    case Op::le: return sign ? b.CreateICmpSLE(x, y) : b.CreateICmpULE(x, y);
    default: return nullptr;
  }
  // clang-format on
}

// Null if the operation has no meaning for f32 or f64.
Value* on_floats(Builder& b, const LlvmTarget& target, Op op, Values args) {
  Value* const x = args.front();
  Value* const y = args.back();
  llvm::Type* const type = x->getType();
  const auto call = [&](const char* name) { return emit_call(b, target, name, type, args); };
  // clang-format off
  switch (op) {
    case Op::add: return b.CreateFAdd(x, y);
    case Op::sub: return b.CreateFSub(x, y);
    case Op::mul: return b.CreateFMul(x, y);
    case Op::div: return b.CreateFDiv(x, y);
    case Op::neg: return b.CreateFNeg(x);
    case Op::eq: return b.CreateFCmpOEQ(x, y);
    case Op::ne: return b.CreateFCmpUNE(x, y);
    case Op::lt: return b.CreateFCmpOLT(x, y);
    case Op::le: return b.CreateFCmpOLE(x, y);
    case Op::min: return call("llvm.minimum");
    case Op::max: return call("llvm.maximum");
    case Op::min_number: return call("llvm.minnum");
    case Op::max_number: return call("llvm.maxnum");
    case Op::abs: return call("llvm.fabs");
    case Op::floor: return call("llvm.floor");
    case Op::ceil: return call("llvm.ceil");
    case Op::round: return call("llvm.roundeven");
    case Op::fma: return call("llvm.fma");
    case Op::sqrt: return call("llvm.sqrt");
    case Op::exp: case Op::fast_exp: return call("llvm.exp");
    case Op::log: return call("llvm.log");
    case Op::tanh: return call("llvm.tanh");
    case Op::sin: return call("llvm.sin");
    case Op::cos: return call("llvm.cos");
    case Op::pow: return call("llvm.pow");
    case Op::erf: return call(type->getScalarType()->isFloatTy() ? "erff" : "erf");
    case Op::fast_reciprocal: return b.CreateFDiv(llvm::ConstantFP::get(type, 1), x);
    default: return nullptr;
  }
  // clang-format on
}

llvm::Function* declare_intrinsic(llvm::Module& module, const LlvmTarget& target,
                                  const std::string& name, llvm::FunctionType* type) {
  const intrinsic::ID id = intrinsic::lookupIntrinsicID(name);
  const llvm::StringRef ours = llvm::Triple::getArchTypePrefix(module.getTargetTriple().getArch());
  const bool on_chip = name.starts_with("llvm." + ours.str() + ".") &&
                       (!target.has_intrinsic || target.has_intrinsic(name));
  llvm::SmallVector<llvm::Type*> overloads;
  if (id == intrinsic::not_intrinsic || (intrinsic::isTargetIntrinsic(id) && !on_chip) ||
      !intrinsic::getIntrinsicSignature(id, type, overloads)) {
    throw InputError(fmt::format("the target has no intrinsic {} for these operands", name));
  }
  return intrinsic::getOrInsertDeclaration(&module, id, overloads);
}

llvm::Function* declare_external(llvm::Module& module, const LlvmTarget& target,
                                 const std::string& name, llvm::FunctionType* type) {
  const auto plain = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, plain)) {
    throw InputError("a called function's name must be made of letters, digits and _");
  }
  // The host's linker offers these for LLVM's own calls.
  if (!target.is_gpu() && (name.starts_with("mem") || name.starts_with("sincos"))) {
    throw InputError(fmt::format("cannot call {}: it takes addresses, which the IR lacks", name));
  }
  auto* function =
      llvm::dyn_cast<llvm::Function>(module.getOrInsertFunction(name, type).getCallee());
  if (function == nullptr || !function->empty() || function->getFunctionType() != type) {
    throw InputError(fmt::format("the call to {} clashes with another use of that name", name));
  }
  function->setCallingConv(target.call_convention);
  function->setDoesNotThrow();
  if (target.is_gpu()) function->setConvergent();
  if (!type->getReturnType()->isVoidTy() && !target.is_gpu()) {
    function->setDoesNotAccessMemory();
    function->setWillReturn();
  }
  return function;
}

}  // namespace

llvm::Type* value_type(Builder& b, DType type, int lanes) {
  if (type == f32) return with_lanes(b.getFloatTy(), lanes);
  if (type == f64) return with_lanes(b.getDoubleTy(), lanes);
  return with_lanes(b.getIntNTy(type.is_bool() ? 1 : type.bits), lanes);
}

llvm::Type* memory_type(Builder& b, DType type, int lanes) {
  return value_type(b, type.is_bool() ? u8 : type, lanes);
}

Value* lane_of(Builder& b, Value* value, int lane) {
  return value->getType()->isVectorTy() ? b.CreateExtractElement(value, b.getInt32(lane)) : value;
}

Value* from_lanes(Builder& b, int lanes, const std::function<Value*(int)>& lane) {
  if (lanes == 1) return lane(0);
  Value* vector = nullptr;
  for (int i = 0; i < lanes; ++i) {
    Value* const element = lane(i);
    if (i == 0) vector = llvm::PoisonValue::get(with_lanes(element->getType(), lanes));
    vector = b.CreateInsertElement(vector, element, b.getInt32(i));
  }
  return vector;
}

Value* emit_call(Builder& b, const LlvmTarget& target, const std::string& name, llvm::Type* result,
                 Values args) {
  if (target.special_call) {
    if (Value* const special = target.special_call(b, name, result, args)) return special;
  }
  const bool is_intrinsic = name.starts_with("llvm.");
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(result);
  if (vector != nullptr &&
      (!is_intrinsic || intrinsic::isTargetIntrinsic(intrinsic::lookupIntrinsicID(name)))) {
    return from_lanes(b, static_cast<int>(vector->getNumElements()), [&](int lane) {
      std::vector<Value*> scalars;
      for (Value* arg : args) scalars.push_back(lane_of(b, arg, lane));
      return emit_call(b, target, name, vector->getElementType(), scalars);
    });
  }
  std::vector<llvm::Type*> types;
  for (const Value* arg : args) types.push_back(arg->getType());
  auto* const type = llvm::FunctionType::get(result, types, false);
  llvm::Module& module = *b.GetInsertBlock()->getModule();
  llvm::Function* const function = is_intrinsic ? declare_intrinsic(module, target, name, type)
                                                : declare_external(module, target, name, type);
  llvm::CallInst* const call = b.CreateCall(function, {args.data(), args.size()});
  call->setCallingConv(function->getCallingConv());
  return call;
}

Value* emit_operation(Builder& b, const LlvmTarget& target, const ir::Node& node, Values args) {
  llvm::Type* const result = value_type(b, node.type, node.lanes);
  // clang-format off
  switch (node.op) {
    case Op::constant: return emit_constant(b, node);
    case Op::cast: return emit_cast(b, target, node, args[0]);
    case Op::bitcast: return b.CreateBitCast(args[0], result);
    case Op::ramp: return emit_ramp(b, node, args[0], args[1]);
    case Op::broadcast: return b.CreateVectorSplat(node.lanes, args[0]);
    case Op::call: return emit_call(b, target, node.name, result, args);
    case Op::select: return b.CreateSelect(args[0], args[1], args[2]);
    case Op::pack: return emit_pack(b, result, args);
    case Op::dot: return emit_call(b, target, "dot", result, args);
    default: break;
  }
  // clang-format on
  const DType type = args.empty() ? node.type : node.args[0]->type;
  Value* value = nullptr;
  if (!args.empty() && !type.is_float()) {
    value = on_integers(b, node.op, type, args.front(), args.back());
  } else if (!args.empty() && type.bits >= 32) {
    value = on_floats(b, target, node.op, args);
  }
  if (value == nullptr) {
    throw Error(fmt::format("{} of {} reached code generation, but this target cannot compute it",
                            ir::op_name(node.op), type.name()));
  }
  return value;
}

}  // namespace warpfold::codegen
