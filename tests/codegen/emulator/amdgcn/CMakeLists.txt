if(NOT WARPFOLD_WITH_ROCM)
  return()
endif()

find_program(WARPFOLD_LLVM_MC llvm-mc HINTS ${LLVM_TOOLS_BINARY_DIR} /usr/lib/llvm-22/bin REQUIRED)
warpfold_add_tests(amdgcn_tests warpfold)
target_compile_definitions(amdgcn_tests PRIVATE WARPFOLD_LLVM_MC="${WARPFOLD_LLVM_MC}"
                           WARPFOLD_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/../data")
