// From an operator to a kernel whose variants are built on first use.
#pragma once

#include <functional>
#include <memory>

#include "codegen/backend.h"
#include "warpfold/compile.h"

namespace warpfold::driver {

/// Throws Error, with a remedy, if the target's back end is not in this build.
const codegen::Backend& backend_of(const Target& target);

/// One variant's loops before any pass, for dense and aligned arguments.
ir::Program lower(const Operator& op, const Target& target, int variant = 0);

/// The pass pipeline with the target's rules, and if `confined` with passes::confine_accesses.
ir::Program run_passes(ir::Program program, const Target& target, bool verify,
                       bool confined = false);

/// Gives life to a program that has been through the passes: returns a module that runs on the
/// host, or fills in `code.binary` and returns null. `code.launches[i]` runs `functions[i]`, with
/// the arguments of its ir::Signature.
using Loader =
    std::function<std::unique_ptr<runtime::Module>(const ir::Program&, runtime::Code& code)>;

/// A kernel for arguments on `device`.
Kernel make_jit_kernel(const Operator& op, const Target& target, Device::Kind device, bool verify,
                       Loader loader);

}  // namespace warpfold::driver
