// Hands IR text to one back end with its rules applied and no other pass, so that a test controls
// exactly what the code generator sees.
#pragma once

#include <algorithm>
#include <string>

#include "codegen/backend.h"
#include "ir/text.h"

namespace warpfold::codegen {

class BackendHarness {
 public:
  explicit BackendHarness(std::string_view kind, const std::string& arch = "",
                          std::optional<int> warp_size = {})
      : backend(std::ranges::find(registrations(), kind, &Registration::kind)->backend()),
        target(backend.describe(arch, warp_size)) {}

  ir::Program program(const std::string& text) const {
    ir::Program result = ir::parse_program("warpfold ir 1\n" + text);
    const ir::IntrinsicRules rules = backend.rules(target);
    for (ir::Function& function : result.functions) {
      function.body = ir::expand(
          ir::rewrite(function.body, rules.expression), [&](const ir::Stmt& stmt, ir::Block& out) {
            ir::append(out, stmt.as<ir::Barrier>() != nullptr ? rules.barrier : ir::Block{stmt});
          });
    }
    return result;
  }

  std::string emit(const std::string& text, Format format = Format::assembly) const {
    return backend.emit(program(text), target, format);
  }

  const Backend& backend;
  const ir::TargetInfo target;
};

inline int occurrences(std::string_view text, std::string_view piece) {
  int count = 0;
  for (auto at = text.find(piece); at != text.npos; at = text.find(piece, at + 1)) ++count;
  return count;
}

}  // namespace warpfold::codegen
