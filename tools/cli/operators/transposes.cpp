#include "warpfold/ops/transposes.h"

#include <algorithm>
#include <sstream>

#include "tools/cli/operators.h"

namespace warpfold::cli {
namespace {

Operator transpose(const Request& request) {
  const std::string given = request.settings.text("axes").value_or("");
  std::string spaced = given;
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream words(spaced + " end");
  std::vector<int> axes;
  for (int axis = 0; words >> axis;) axes.push_back(axis);
  std::string rest;
  words.clear();
  if (std::getline(words, rest); rest != "end") {
    throw InputError("axes must be integers joined by commas, not '" + given + "'");
  }
  return ops::transpose(request.shapes[0], request.type, axes, request.target);
}

Operator symmetrize(const Request& request) {
  return ops::symmetrize(request.shapes[0], request.type, request.target);
}

const Family family{{"transpose", transpose}, {"symmetrize", symmetrize}};

}  // namespace
}  // namespace warpfold::cli
