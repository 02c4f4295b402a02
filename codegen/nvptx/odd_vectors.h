#pragma once

namespace llvm {
class Module;
}

namespace warpfold::codegen::nvptx {

/// Splits each load of a vector whose length is not a power of two. LLVM would round an aligned one
/// up and read past the end of a tensor with nothing to say so. If it now joins the parts again, it
/// marks the bytes that count.
void split_odd_vector_loads(llvm::Module& module);

}  // namespace warpfold::codegen::nvptx
