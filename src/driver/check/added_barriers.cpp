#include "driver/check/added_barriers.h"

#include <fmt/core.h>

#include <set>
#include <utility>

#include "driver/jit.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "passes/pipeline.h"

namespace warpfold::driver {
namespace {

// Each barrier, as its kernel and the statement that follows it.
std::multiset<std::pair<std::string, std::string>> barriers_of(const ir::Program& program) {
  std::multiset<std::pair<std::string, std::string>> places;
  for (const ir::Function& function : program.functions) {
    bool follows_one = false;
    ir::walk(function.body, [&](const ir::Stmt& stmt) {
      if (follows_one) places.emplace(function.name, ir::to_text(stmt));
      follows_one = stmt.as<ir::Barrier>() != nullptr;
    });
  }
  return places;
}

}  // namespace

std::vector<std::string> added_barriers(ir::Program program, const Target& target) {
  const ir::IntrinsicRules rules = backend_of(target).rules(target.info());
  auto pass = passes::pipeline().begin();
  for (; pass->run != passes::place_barriers; ++pass) {
    program = passes::run_pass(*pass, std::move(program), target.info(), rules);
  }
  auto written = barriers_of(program);
  std::vector<std::string> notes;
  for (const auto& place : barriers_of(passes::run_pass(*pass, program, target.info(), rules))) {
    if (!written.extract(place).empty()) continue;
    notes.push_back(fmt::format(
        "in kernel {}, the compiler put a barrier before `{}`, as its threads could otherwise race "
        "in shared memory",
        place.first, place.second));
  }
  return notes;
}

}  // namespace warpfold::driver
