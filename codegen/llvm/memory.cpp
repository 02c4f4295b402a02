// Loads and stores, and the local buffers that become registers.
#include <fmt/core.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <set>

#include "arith/simplify.h"
#include "codegen/llvm/emitter.h"
#include "warpfold/error.h"

namespace warpfold::codegen {

using ir::Op;
using llvm::Value;

struct Memory::Access {
  ir::Buffer buffer;
  Expr index;
  Value* predicate;
  std::int64_t stated_alignment;
  bool streaming = false;

  bool contiguous() const {
    return index->lanes == 1 || (index->op == Op::ramp && ir::is_constant(index->args[1], 1));
  }
  const Expr& first() const { return index->lanes == 1 ? index : index->args[0]; }
  llvm::Align element_alignment() const { return llvm::Align(buffer->type.bytes()); }
  llvm::Align alignment() const {
    const std::int64_t bytes = std::max<std::int64_t>(stated_alignment, buffer->type.bytes());
    return llvm::Align(bytes & -bytes);
  }
};

namespace {

constexpr int shuffle_group_bytes = 16;
constexpr int line_bytes = 64;
constexpr int most_lanes_written_out = 32;

// How many lanes a constant mask has set, if those are the first ones.
std::optional<int> leading_lanes(Value* mask, int lanes) {
  const auto* constant = llvm::dyn_cast<llvm::Constant>(mask);
  int count = 0;
  for (int lane = 0; lane < lanes && constant != nullptr; ++lane) {
    const llvm::Constant* const bit = constant->getAggregateElement(lane);
    if (bit == nullptr || (bit->isOneValue() && count++ != lane)) return std::nullopt;
  }
  return count > 0 ? std::optional(count) : std::nullopt;
}

bool skips_alternate(const Expr& index) {
  return index->op == Op::ramp && ir::is_constant(index->args[1], 2);
}

Expr unbroadcast(const Expr& e) { return e->op == Op::broadcast ? e->args[0] : e; }

// The element that each lane of an index names, if they are all constant.
std::optional<std::vector<std::int64_t>> constant_elements(const Expr& index) {
  const bool ramp = index->op == Op::ramp;
  const auto first = ir::as_integer(ramp ? index->args[0] : index);
  const auto stride = ramp ? ir::as_integer(index->args[1]) : 0;
  if (!first || !stride) return std::nullopt;
  std::vector<std::int64_t> elements;
  for (int lane = 0; lane < index->lanes; ++lane) elements.push_back(*first + lane * *stride);
  return elements;
}

// `into`, with lane `sources[i]` of `from` in each lane i whose source is not negative.
Value* blend(Builder& b, Value* into, Value* from, std::vector<int> sources) {
  const int lanes = static_cast<int>(sources.size());
  const auto taken = std::ranges::count_if(sources, [](int source) { return source >= 0; });
  if (taken == 0) return into;
  if (lanes == 1) return lane_of(b, from, sources[0]);
  if (!from->getType()->isVectorTy()) {
    for (int i = 0; i < lanes; ++i) {
      if (sources[i] >= 0) into = b.CreateInsertElement(into, from, b.getInt32(i));
    }
    return into;
  }
  from = b.CreateShuffleVector(from, sources);
  if (taken == lanes) return from;
  for (int i = 0; i < lanes; ++i) sources[i] = sources[i] < 0 ? i : lanes + i;
  return b.CreateShuffleVector(into, from, sources);
}

int lanes_in(const llvm::Type* type) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(type);
  return vector != nullptr ? static_cast<int>(vector->getNumElements()) : 1;
}

// Cut short, or padded with poison.
Value* resized(Builder& b, Value* value, int lanes) {
  const int held = lanes_in(value->getType());
  if (held == lanes) return value;
  std::vector<int> sources;
  for (int i = 0; i < lanes; ++i) sources.push_back(i < held ? i : -1);
  return b.CreateShuffleVector(value, sources);
}

llvm::Type* type_in(Value* slot) { return llvm::cast<llvm::AllocaInst>(slot)->getAllocatedType(); }

Value* load_slot(Builder& b, Value* slot, int lanes) {
  return resized(b, b.CreateLoad(type_in(slot), slot), lanes);
}

void store_slot(Builder& b, Value* slot, Value* value) {
  b.CreateStore(resized(b, value, lanes_in(type_in(slot))), slot);
}

}  // namespace

// LLVM's SROA gives up on windows that overlap and on strided lanes. So a buffer whose indices are
// all constant is cut up here instead, into the smallest runs that no contiguous store straddles.
void Memory::allocate_locals(const ir::Function& function) {
  std::set<ir::Buffer> dynamic;
  std::map<ir::Buffer, std::set<std::pair<std::int64_t, int>>> runs;
  ir::visit(function.body, [&](const Expr& e) {
    if (e->op == Op::load && !constant_elements(e->args[0])) dynamic.insert(e->buffer);
  });
  ir::walk(function.body, [&](const ir::Stmt& stmt) {
    const auto* store = stmt.as<ir::Store>();
    if (store == nullptr) return;
    const auto elements = constant_elements(store->index);
    if (!elements) {
      dynamic.insert(store->buffer);
    } else if (Access{.index = store->index}.contiguous()) {
      runs[store->buffer].emplace(elements->front(), store->index->lanes);
    } else {
      for (const std::int64_t element : *elements) runs[store->buffer].emplace(element, 1);
    }
  });

  for (const ir::Buffer& buffer : function.allocations) {
    if (buffer->scope != ir::Scope::local) continue;
    if (dynamic.contains(buffer)) {
      llvm::AllocaInst* const array = b_.CreateAlloca(array_type(b_, buffer));
      array->setAlignment(llvm::Align(buffer->alignment));
      place(buffer, array);
      continue;
    }
    std::vector<Register>& registers = registers_[buffer];
    for (const auto& [first, lanes] : runs[buffer]) {
      if (registers.empty() || first >= registers.back().first + registers.back().lanes) {
        registers.push_back({first});
      }
      Register& last = registers.back();
      last.lanes = std::max(last.lanes, static_cast<int>(first - last.first) + lanes);
    }
    // Between basic blocks, LLVM keeps a vector of any other length as scalars.
    for (Register& r : registers) {
      const int lanes = gpu_ ? r.lanes : static_cast<int>(std::bit_ceil<unsigned>(r.lanes));
      r.slot = b_.CreateAlloca(value_type(b_, buffer->type, lanes));
    }
  }
}

std::span<const Memory::Register> Memory::registers_over(
    const ir::Buffer& buffer, const std::vector<std::int64_t>& elements) const {
  const std::vector<Register>& all = registers_.at(buffer);
  const auto [low, high] = std::minmax(elements.front(), elements.back());
  return {std::ranges::partition_point(
              all, [low](const Register& r) { return r.first + r.lanes <= low; }),
          std::ranges::upper_bound(all, high, {}, &Register::first)};
}

Value* Memory::gather_registers(const ir::Buffer& buffer,
                                const std::vector<std::int64_t>& elements) {
  const DType type = buffer->type;
  Value* result =
      llvm::Constant::getNullValue(value_type(b_, type, static_cast<int>(elements.size())));
  for (const Register& r : registers_over(buffer, elements)) {
    std::vector<int> sources;
    for (const std::int64_t element : elements) {
      const bool inside = element >= r.first && element < r.first + r.lanes;
      sources.push_back(inside ? static_cast<int>(element - r.first) : -1);
    }
    result = blend(b_, result, load_slot(b_, r.slot, r.lanes), sources);
  }
  return result;
}

// A column of a row-major array, by the interleavings of a whole transposition. Those stay inside
// 16-byte groups, where they are cheap, and the reads of neighbouring columns share them.
Value* Memory::gather_column(const ir::Buffer& buffer, const std::vector<std::int64_t>& elements) {
  const int lanes = static_cast<int>(elements.size());
  const int group = shuffle_group_bytes / buffer->type.bytes();
  const auto column = static_cast<int>(elements[0] % (elements[1] - elements[0]) % group);
  std::vector<Value*> rows;
  for (int row = 0; row < group; ++row) {
    std::vector<std::int64_t> pieces;
    for (int lane = 0; lane < lanes; ++lane) {
      pieces.push_back(elements[lane / group * group + row] - column + lane % group);
    }
    rows.push_back(gather_registers(buffer, pieces));
  }
  for (int grain = 1; grain < group; grain *= 2) {
    const int half = (column & (group / 2 / grain)) != 0 ? group / 2 : 0;
    std::vector<int> sources;
    for (int lane = 0; lane < lanes; ++lane) {
      const int place = lane % group;
      sources.push_back(place / grain % 2 * lanes + lane - place + half +
                        place / (2 * grain) * grain + place % grain);
    }
    for (std::size_t i = 0; i < rows.size() / 2; ++i) {
      rows[i] = b_.CreateShuffleVector(rows[2 * i], rows[2 * i + 1], sources);
    }
    rows.resize(rows.size() / 2);
  }
  return rows[0];
}

Value* Memory::read_registers(const Access& access) {
  const std::vector<std::int64_t> elements = *constant_elements(access.index);
  const int group = shuffle_group_bytes / access.buffer->type.bytes();
  const bool is_column = !gpu_ && !access.buffer->type.is_bool() && group > 1 &&
                         std::ssize(elements) % group == 0 && elements[0] >= 0 &&
                         elements[1] - elements[0] >= group;
  Value* const value = is_column ? gather_column(access.buffer, elements)
                                 : gather_registers(access.buffer, elements);
  return b_.CreateSelect(access.predicate, value, llvm::Constant::getNullValue(value->getType()));
}

void Memory::write_registers(const Access& access, Value* value) {
  const std::vector<std::int64_t> elements = *constant_elements(access.index);
  // Lanes that name one element write it in turn, each under its own predicate.
  if (elements.size() > 1 && elements[0] == elements[1]) {
    const Expr element = elements[0];
    for (int lane = 0; lane < access.index->lanes; ++lane) {
      write_registers({access.buffer, element, lane_of(b_, access.predicate, lane)},
                      lane_of(b_, value, lane));
    }
    return;
  }
  for (const Register& r : registers_over(access.buffer, elements)) {
    std::vector<int> sources(r.lanes, -1);
    for (int lane = 0; lane < access.index->lanes; ++lane) {
      const std::int64_t position = elements[lane] - r.first;
      if (position >= 0 && position < r.lanes) sources[position] = lane;
    }
    Value* const old = load_slot(b_, r.slot, r.lanes);
    Value* predicate = access.predicate;
    if (predicate->getType()->isVectorTy()) {
      Value* const none = llvm::Constant::getNullValue(value_type(b_, boolean, r.lanes));
      predicate = blend(b_, none, predicate, sources);
    }
    store_slot(b_, r.slot, b_.CreateSelect(predicate, blend(b_, old, value, sources), old));
  }
}

Value* Memory::address(const ir::Buffer& buffer, const Expr& index, bool in_bounds) {
  const auto base = addresses_.find(buffer);
  if (base == addresses_.end()) {
    throw Error(fmt::format("buffer {} is used but never allocated", buffer->name));
  }
  llvm::Type* const element = memory_type(b_, buffer->type);
  const llvm::DataLayout& layout = b_.GetInsertBlock()->getDataLayout();
  const auto step = [&](Value* pointer, const Expr& by, bool inside) {
    Value* offset = evaluate_(by);
    const unsigned bits = layout.getIndexTypeSizeInBits(pointer->getType());
    offset =
        b_.CreateIntCast(offset, offset->getType()->getWithNewBitWidth(bits), by->type.is_signed());
    return inside ? b_.CreateInBoundsGEP(element, pointer, offset)
                  : b_.CreateGEP(element, pointer, offset);
  };
  // Unrolled accesses then share one address, and keep their distances in the instructions.
  if (index->op == Op::add && index->type.is_index() && index->args[1]->op == Op::constant) {
    return step(step(base->second, index->args[0], false), index->args[1], false);
  }
  return step(base->second, index, in_bounds);
}

Value* Memory::guarded(Value* predicate, const std::function<Value*()>& action) {
  if (predicate == b_.getTrue()) return action();
  llvm::BasicBlock* const before = b_.GetInsertBlock();
  auto* const inside = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
  auto* const after = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
  b_.CreateCondBr(predicate, inside, after);
  b_.SetInsertPoint(inside);
  Value* const value = action();
  b_.CreateBr(after);
  b_.SetInsertPoint(after);
  if (value->getType()->isVoidTy()) return value;
  llvm::PHINode* const merged = b_.CreatePHI(value->getType(), 2);
  merged->addIncoming(value, inside);
  merged->addIncoming(llvm::Constant::getNullValue(value->getType()), before);
  return merged;
}

Value* Memory::transfer_whole(const Access& access, Value* value) {
  Value* const pointer = address(access.buffer, access.first(), true);
  const int bytes = access.index->lanes * access.buffer->type.bytes();
  if (value != nullptr) {
    return guarded(access.predicate, [&] {
      llvm::StoreInst* const store = b_.CreateAlignedStore(value, pointer, access.alignment());
      // LLVM would break a misaligned streaming store into scalars.
      if (access.streaming && access.alignment() >= std::min(bytes, 16)) {
        auto* const one = llvm::ConstantAsMetadata::get(b_.getInt32(1));
        store->setMetadata(llvm::LLVMContext::MD_nontemporal,
                           llvm::MDNode::get(b_.getContext(), one));
      }
      return store;
    });
  }
  // Narrow elements leave the branch as whole words. Unpacking them inside it would make a GPU wait
  // for this load before it issues the next.
  llvm::Type* const type = memory_type(b_, access.buffer->type, access.index->lanes);
  const bool as_words = gpu_ && access.buffer->type.bytes() < 4 && bytes % 4 == 0;
  llvm::Type* const moved = as_words ? value_type(b_, u32, bytes / 4) : type;
  return b_.CreateBitCast(
      guarded(access.predicate,
              [&] { return b_.CreateAlignedLoad(moved, pointer, access.alignment()); }),
      type);
}

Value* Memory::spare_line() {
  if (spare_line_ != nullptr) return spare_line_;
  llvm::BasicBlock& entry = b_.GetInsertBlock()->getParent()->getEntryBlock();
  llvm::IRBuilder<> first(&entry, entry.begin());
  llvm::AllocaInst* const line = first.CreateAlloca(first.getInt8Ty(), first.getInt32(line_bytes));
  line->setAlignment(llvm::Align(line_bytes));
  first.CreateStore(first.getInt8(0), line, true);  // Makes its page present.
  return spare_line_ = line;
}

// Lanes that are masked off cannot fault, but if they lie in a page that is absent an x86 spends
// hundreds of cycles on each access to find that out. An access with no live lane may point
// anywhere, as in the other half of a concatenation. So each line that has none goes to the stack.
Value* Memory::transfer_lines(const Access& access, Value* start, Value* value) {
  const int lanes = access.index->lanes;
  const DType type = access.buffer->type;
  const llvm::Align alignment = std::min(access.alignment(), llvm::Align(line_bytes));
  Value* result = llvm::Constant::getNullValue(memory_type(b_, type, lanes));
  for (int first = 0, count = 0; first < lanes; first += count) {
    count = std::min(lanes - first, line_bytes / type.bytes());
    std::vector<int> own(count);
    std::iota(own.begin(), own.end(), first);
    Value* const mask = b_.CreateShuffleVector(access.predicate, own);
    Value* const is_live = b_.CreateIsNotNull(b_.CreateBitCast(mask, b_.getIntNTy(count)));
    Value* const pointer = b_.CreateSelect(
        is_live, b_.CreateConstGEP1_64(memory_type(b_, type), start, first), spare_line());
    if (value != nullptr) {
      b_.CreateMaskedStore(b_.CreateShuffleVector(value, own), pointer, alignment, mask);
      continue;
    }
    llvm::Type* const part = llvm::FixedVectorType::get(memory_type(b_, type), count);
    std::vector<int> sources(lanes, -1);
    std::iota(sources.begin() + first, sources.begin() + first + count, 0);
    Value* const zero = llvm::Constant::getNullValue(part);
    result = blend(b_, result, b_.CreateMaskedLoad(part, pointer, alignment, mask, zero), sources);
  }
  return result;
}

Value* Memory::transfer_masked(const Access& access, Value* value) {
  const int lanes = access.index->lanes;
  llvm::Type* const type = memory_type(b_, access.buffer->type, lanes);
  Value* const zero = llvm::Constant::getNullValue(type);
  Value* mask = access.predicate;
  if (!mask->getType()->isVectorTy()) mask = b_.CreateVectorSplat(lanes, mask);
  if (access.contiguous()) {
    Value* const pointer = address(access.buffer, access.first(), false);
    // On some processors a masked store costs as much as a dozen plain ones.
    if (const auto count = value != nullptr ? leading_lanes(mask, lanes) : std::nullopt) {
      std::vector<int> first(*count);
      std::iota(first.begin(), first.end(), 0);
      return b_.CreateAlignedStore(b_.CreateShuffleVector(value, first), pointer,
                                   access.alignment());
    }
    if (!llvm::isa<llvm::Constant>(mask) && access.buffer->scope != ir::Scope::local) {
      return transfer_lines(access, pointer, value);
    }
    if (value != nullptr) return b_.CreateMaskedStore(value, pointer, access.alignment(), mask);
    return b_.CreateMaskedLoad(type, pointer, access.alignment(), mask, zero);
  }
  Value* const pointers = address(access.buffer, access.index, false);
  const llvm::Align alignment = access.element_alignment();
  if (value != nullptr) return b_.CreateMaskedScatter(value, pointers, alignment, mask);
  return b_.CreateMaskedGather(type, pointers, alignment, mask, zero);
}

Value* Memory::transfer_lanes(const Access& access, Value* value) {
  llvm::Type* const element = memory_type(b_, access.buffer->type);
  const llvm::Align alignment = access.element_alignment();
  const bool ramp = access.index->op == Op::ramp;
  Value* const start =
      ramp ? address(access.buffer, access.first(), false) : address(access.buffer, 0, true);
  Value* const offset = evaluate_(cast(index_type, ramp ? access.index->args[1] : access.index));
  const auto one = [&](int lane) {
    Value* const pointer = b_.CreateGEP(
        element, start, ramp ? b_.CreateMul(offset, b_.getInt64(lane)) : lane_of(b_, offset, lane));
    return guarded(lane_of(b_, access.predicate, lane), [&]() -> Value* {
      if (value == nullptr) return b_.CreateAlignedLoad(element, pointer, alignment);
      return b_.CreateAlignedStore(lane_of(b_, value, lane), pointer, alignment);
    });
  };
  if (value == nullptr) return from_lanes(b_, access.index->lanes, one);
  for (int lane = 0; lane < access.index->lanes; ++lane) one(lane);
  return nullptr;
}

// The lanes pass through arrays on the stack, so the code is as short for any number of them.
Value* Memory::transfer_in_loop(const Access& access, Value* value) {
  const int lanes = access.index->lanes;
  llvm::Function* const function = b_.GetInsertBlock()->getParent();
  const auto spilled = [&](Value* vector) {
    llvm::BasicBlock& entry = function->getEntryBlock();
    llvm::AllocaInst* const array = Builder(&entry, entry.begin()).CreateAlloca(vector->getType());
    array->setAlignment(llvm::Align(shuffle_group_bytes));
    b_.CreateAlignedStore(vector, array, array->getAlign());
    return array;
  };
  llvm::Type* const element = memory_type(b_, access.buffer->type);
  llvm::Type* const type = memory_type(b_, access.buffer->type, lanes);
  const bool ramp = access.index->op == Op::ramp;
  Value* const start =
      ramp ? address(access.buffer, access.first(), false) : address(access.buffer, 0, true);
  Value* const offsets = ramp ? evaluate_(cast(index_type, access.index->args[1]))
                              : spilled(evaluate_(cast(index_type, access.index)));
  Value* taken = access.predicate;
  if (!taken->getType()->isVectorTy()) taken = b_.CreateVectorSplat(lanes, taken);
  Value* const mask = spilled(b_.CreateZExt(taken, memory_type(b_, boolean, lanes)));
  llvm::AllocaInst* const data =
      spilled(value != nullptr ? value : llvm::Constant::getNullValue(type));

  llvm::BasicBlock* const before = b_.GetInsertBlock();
  auto* const head = llvm::BasicBlock::Create(b_.getContext(), "", function);
  b_.CreateBr(head);
  b_.SetInsertPoint(head);
  llvm::PHINode* const lane = b_.CreatePHI(b_.getInt64Ty(), 2);
  const auto item = [&](llvm::Type* of, Value* array) {
    return b_.CreateLoad(of, b_.CreateGEP(of, array, lane));
  };
  const bool always = access.predicate == b_.getTrue();
  guarded(always ? b_.getTrue() : b_.CreateIsNotNull(item(b_.getInt8Ty(), mask)), [&] {
    Value* const offset = ramp ? b_.CreateMul(offsets, lane) : item(b_.getInt64Ty(), offsets);
    Value* const pointer = b_.CreateGEP(element, start, offset);
    if (value != nullptr) return b_.CreateStore(item(element, data), pointer);
    return b_.CreateStore(b_.CreateLoad(element, pointer), b_.CreateGEP(element, data, lane));
  });
  Value* const next = b_.CreateAdd(lane, b_.getInt64(1));
  lane->addIncoming(b_.getInt64(0), before);
  lane->addIncoming(next, b_.GetInsertBlock());
  auto* const after = llvm::BasicBlock::Create(b_.getContext(), "", function);
  b_.CreateCondBr(b_.CreateICmpULT(next, b_.getInt64(lanes)), head, after);
  b_.SetInsertPoint(after);
  return value != nullptr ? nullptr : b_.CreateAlignedLoad(type, data, data->getAlign());
}

// From two whole vectors: one starts at the first element, and the other ends at the last.
Value* Memory::load_alternate(const Access& access) {
  const int lanes = access.index->lanes;
  const auto vector_at = [&](const Expr& first) {
    return transfer_whole({access.buffer, ir::ramp(first, 1, lanes), access.predicate}, nullptr);
  };
  Value* const low = vector_at(access.first());
  Value* const high =
      vector_at(ir::make(Op::add, {access.first(), ir::constant(access.index->type, lanes - 1)}));
  std::vector<int> sources;
  for (int lane = 0; lane < lanes; ++lane) sources.push_back(2 * lane + (2 * lane < lanes ? 0 : 1));
  return b_.CreateShuffleVector(low, high, sources);
}

Value* Memory::transfer(const Access& access, Value* value) {
  const bool masked = access.predicate->getType()->isVectorTy();
  if (access.contiguous() && !masked) return transfer_whole(access, value);
  if (!gpu_ && !masked && value == nullptr && skips_alternate(access.index)) {
    return load_alternate(access);
  }
  // No CPU gathers or scatters narrow elements, and code for each lane is slow to compile.
  if (!gpu_ && !access.contiguous() && access.buffer->type.bytes() < 4 &&
      (masked || access.index->lanes > most_lanes_written_out)) {
    return transfer_in_loop(access, value);
  }
  // A GPU has no masked accesses, and a CPU takes evenly spaced lanes faster one by one.
  if (gpu_ || (access.index->op == Op::ramp && !masked)) return transfer_lanes(access, value);
  return transfer_masked(access, value);
}

Value* Memory::load(const ir::Node& load) {
  const Access access{load.buffer, load.args[0], evaluate_(unbroadcast(load.args[1])),
                      load.integer};
  if (registers_.contains(load.buffer)) return read_registers(access);
  Value* const value = transfer(access, nullptr);
  return load.type.is_bool() ? b_.CreateIsNotNull(value) : value;
}

Value* Memory::address_of(const ir::Node& node) {
  llvm::Type* const type = value_type(b_, node.type);
  const Expr& index = node.args[0];
  if (node.buffer->scope != ir::Scope::shared) {
    return b_.CreatePtrToInt(address(node.buffer, index, false), type);
  }
  // In 32 bits throughout, and with any constant last, where it can go into the instruction.
  Value* sum = b_.CreatePtrToInt(addresses_.at(node.buffer), type);
  const bool has_constant = index->op == Op::add && index->args[1]->op == Op::constant;
  for (const Expr& part : has_constant ? index->args : std::vector{index}) {
    const int shift = std::countr_zero<unsigned>(node.buffer->type.bytes());
    sum = b_.CreateAdd(sum, b_.CreateShl(b_.CreateTrunc(evaluate_(part), type), shift));
  }
  return sum;
}

void Memory::store(const ir::Store& store) {
  Value* value = evaluate_(store.value);
  const Access access{store.buffer, store.index, evaluate_(unbroadcast(store.predicate)),
                      store.alignment, store.streaming};
  if (registers_.contains(store.buffer)) return write_registers(access, value);
  if (store.buffer->type.is_bool()) {
    value = b_.CreateZExt(value, memory_type(b_, boolean, store.value->lanes));
  }
  transfer(access, value);
}

bool Memory::store_interleaved(const ir::Store& even, const ir::Store& odd) {
  const auto loads = [](const Expr& e) {
    return ir::contains(e, [](const Expr& part) { return part->op == Op::load; });
  };
  if (gpu_ || even.buffer != odd.buffer || even.buffer->scope != ir::Scope::global ||
      even.buffer->type.is_bool() || !skips_alternate(even.index) || !skips_alternate(odd.index) ||
      even.index->lanes != odd.index->lanes || !ir::equal(even.predicate, odd.predicate) ||
      loads(odd.value) || loads(odd.index) || loads(odd.predicate) ||
      !arith::proves(odd.index->args[0] == even.index->args[0] + 1, {})) {
    return false;
  }
  const int lanes = even.index->lanes;
  std::vector<int> sources;
  for (int lane = 0; lane < lanes; ++lane) sources.insert(sources.end(), {lane, lanes + lane});
  Value* const first = evaluate_(even.value);
  Value* const both = b_.CreateShuffleVector(first, evaluate_(odd.value), sources);
  Value* predicate = evaluate_(unbroadcast(even.predicate));
  if (predicate->getType()->isVectorTy()) {
    predicate = b_.CreateShuffleVector(predicate, predicate, sources);
  }
  transfer({even.buffer, ir::ramp(even.index->args[0], 1, 2 * lanes), predicate}, both);
  return true;
}

void Memory::prefetch(const ir::Prefetch& prefetch) {
  // A GPU hides latency with other warps, and not every one can express the hint.
  if (gpu_ || registers_.contains(prefetch.buffer)) return;
  Value* const pointer = lane_of(b_, address(prefetch.buffer, prefetch.index, false), 0);
  Value* const for_reading = b_.getInt32(0);
  Value* const into_every_level = b_.getInt32(3);
  Value* const as_data = b_.getInt32(1);
  b_.CreateIntrinsic(llvm::Intrinsic::prefetch, {pointer->getType()},
                     {pointer, for_reading, into_every_level, as_data});
}

llvm::Type* array_type(Builder& b, const ir::Buffer& buffer) {
  const auto size = buffer->size.defined() ? ir::as_integer(buffer->size) : std::nullopt;
  if (!size) throw Error(fmt::format("the size of buffer {} is not a constant", buffer->name));
  return llvm::ArrayType::get(memory_type(b, buffer->type), std::max<std::int64_t>(*size, 1));
}

}  // namespace warpfold::codegen
