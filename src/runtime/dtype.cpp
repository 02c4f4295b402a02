#include "warpfold/dtype.h"

#include "runtime/types.h"
#include "warpfold/error.h"

namespace warpfold {

std::string DType::name() const {
  const std::string width = std::to_string(bits);
  switch (kind) {
    case Kind::boolean: return "bool";
    case Kind::sint: return "i" + width;
    case Kind::uint: return "u" + width;
    case Kind::floating: return "f" + width;
    case Kind::bfloat: return "bf" + width;
    case Kind::complex: return "c" + width;
    case Kind::e4m3: return "f8e4m3";
    case Kind::e5m2: return "f8e5m2";
    case Kind::e4m3_fnuz: return "f8e4m3fnuz";
    case Kind::e5m2_fnuz: return "f8e5m2fnuz";
    case Kind::index: break;
  }
  return *this == index_type ? "index" : "index" + width;
}

DType DType::parse(std::string_view name) {
  std::string known;
  for (const DType type : runtime::data_types) {
    if (type.name() == name) return type;
    known += (known.empty() ? "" : ", ") + type.name();
  }
  if (name == "index") return index_type;
  throw InputError("unknown type '" + std::string(name) + "'; the types are " + known);
}

}  // namespace warpfold
