// The library is a guest in its user's process.
#include <csignal>
#include <map>

#include "tests/support/environment.h"
#include "tests/support/on_targets.h"
#include "warpfold/compile.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::test {
namespace {

std::map<std::string, const void*> signal_handling() {
  std::map<std::string, const void*> state;
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    state["signal " + std::to_string(signal)] = reinterpret_cast<const void*>(action.sa_handler);
  }
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  state["the signal stack"] = stack.ss_sp;
  return state;
}

class Host : public OnTarget {};
WARPFOLD_ON_TARGETS(Host, true);

TEST_P(Host, KeepsItsSignalHandlersThroughACompile) {
  const Setting no_cache("WARPFOLD_CACHE_MB", "0");
  const auto changes = [&] {
    const auto before = signal_handling();
    emit(ops::softmax({4, 100}, f32, -1, target), target, Format::binary);
    std::string changed;
    for (const auto& [name, now] : signal_handling()) {
      if (now != before.at(name)) changed += name + "; ";
    }
    return changed;
  };
  expect_in_new_process(changes, testing::IsEmpty());
}

}  // namespace
}  // namespace warpfold::test
