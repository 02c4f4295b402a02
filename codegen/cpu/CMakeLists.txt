warpfold_add_sources(warpfold .)
warpfold_use_llvm_target(${LLVM_NATIVE_ARCH})
