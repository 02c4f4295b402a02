#include "ir/words.h"

namespace warpfold::ir {
namespace {

DType unsigned_like(DType type) { return type.bits == 8 ? u8 : u16; }

Expr element_of(const Expr& word, DType type, int position) {
  return bitcast(type, cast(unsigned_like(type), word >> (position * type.bits)));
}

}  // namespace

Expr written_out(const Expr& e) {
  if (e->op == Op::pack) {
    Expr word = broadcast(constant(u32, 0), e->lanes);
    for (int shift = 0; const Expr& part : e->args) {
      word = word | cast(u32, bitcast(unsigned_like(part->type), part)) << shift;
      shift += part->type.bits;
    }
    return word;
  }
  const auto [left, right] = e->type == f32 ? std::pair(bf16, bf16) : std::pair(u8, i8);
  Expr sum = e->args[0];
  for (int i = 0; i < u32.bits / left.bits; ++i) {
    sum = sum + cast(e->type, element_of(e->args[1], left, i)) *
                    cast(e->type, element_of(e->args[2], right, i));
  }
  return sum;
}

}  // namespace warpfold::ir
