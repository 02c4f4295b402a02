#include "codegen/llvm/link.h"

#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>

#include <algorithm>
#include <array>

#include "codegen/llvm/start.h"
#include "warpfold/error.h"

namespace warpfold::codegen {
namespace {

namespace orc = llvm::orc;

// What LLVM may call. An "f" suffix marks the f32 form.
bool is_library_function(const orc::SymbolStringPtr& symbol) {
  constexpr std::array names{"ceil",   "cos",  "erf",  "exp",    "floor",     "fma",
                             "fmax",   "fmin", "log",  "pow",    "roundeven", "sin",
                             "sincos", "sqrt", "tanh", "memcpy", "memmove",   "memset"};
  return std::ranges::any_of(names, [&](const char* name) {
    llvm::StringRef rest = *symbol;
    return rest.consume_front(name) && (rest.empty() || rest == "f");
  });
}

void check(llvm::Error error) {
  if (error) throw Error("cannot load the kernel: " + llvm::toString(std::move(error)));
}

template <class T>
T checked(llvm::Expected<T> result) {
  check(result.takeError());
  return std::move(*result);
}

}  // namespace

LinkedObject link_object(const std::string& object, const std::vector<std::string>& symbols) {
  start_llvm(host_generator());
  const std::shared_ptr<orc::LLJIT> jit = checked(orc::LLJITBuilder()
                                                      .setLinkProcessSymbolsByDefault(false)
                                                      .setPlatformSetUp(orc::setUpInactivePlatform)
                                                      .create());
  // By default the cause of a failed lookup is printed.
  const auto cause = std::make_shared<std::string>();
  jit->getExecutionSession().setErrorReporter(
      [cause](llvm::Error error) { *cause += llvm::toString(std::move(error)); });
  jit->getMainJITDylib().addGenerator(
      checked(orc::DynamicLibrarySearchGenerator::Load("libm.so.6", '\0', is_library_function)));
  check(jit->addObjectFile(llvm::MemoryBuffer::getMemBufferCopy(object)));

  LinkedObject linked{.owner = jit};
  for (const std::string& symbol : symbols) {
    auto address = jit->lookup(symbol);
    if (!address && !cause->empty()) check(llvm::createStringError(*cause));
    linked.addresses.push_back(checked(std::move(address)).toPtr<void*>());
  }
  return linked;
}

}  // namespace warpfold::codegen
