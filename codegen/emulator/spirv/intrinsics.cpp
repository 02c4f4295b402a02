#include "codegen/emulator/spirv/intrinsics.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

/// The host would call a library for these, order zeros another way, or be slow to compile them.
template <class T>
void add_generic(Intrinsics& table, const std::string& type) {
  const auto add = [&](std::initializer_list<std::string> names, auto body) {
    for (const std::string& name : names) table["llvm." + name + "." + type] = function(body);
  };
  add({"maxnum", "maximumnum"}, [](T a, T b) { return extreme(a, b, true, false); });
  add({"minnum", "minimumnum"}, [](T a, T b) { return extreme(a, b, false, false); });
  add({"maximum"}, [](T a, T b) { return extreme(a, b, true, true); });
  add({"minimum"}, [](T a, T b) { return extreme(a, b, false, true); });
  add({"fma", "fmuladd"}, [](T a, T b, T c) { return std::fma(a, b, c); });
  add({"canonicalize"}, [](T x) { return x; });
  add({"fabs"}, [](T x) { return std::abs(x); });
  add({"copysign"}, [](T x, T sign) { return std::copysign(x, sign); });
  add({"floor"}, [](T x) { return std::floor(x); });
  add({"ceil"}, [](T x) { return std::ceil(x); });
  add({"trunc"}, [](T x) { return std::trunc(x); });
  add({"round"}, [](T x) { return std::round(x); });
  add({"rint", "nearbyint", "roundeven"}, [](T x) { return std::rint(x); });
  add({"exp"}, [](T x) { return std::exp(x); });
  add({"exp2"}, [](T x) { return std::exp2(x); });
  add({"log"}, [](T x) { return std::log(x); });
  add({"log2"}, [](T x) { return std::log2(x); });
  table["llvm.ldexp." + type + ".i32"] = function([](T x, int by) { return std::ldexp(x, by); });
}

Intrinsics all_intrinsics() {
  Intrinsics table = opencl_intrinsics();
  add_generic<float>(table, "f32");
  add_generic<double>(table, "f64");
  return table;
}

}  // namespace

const Intrinsic* find_intrinsic(std::string_view name) {
  static const Intrinsics table = all_intrinsics();
  const auto found = table.find(name);
  return found != table.end() ? &found->second : nullptr;
}

}  // namespace warpfold::codegen::emulator::spirv
