warpfold_add_sources(warpfold .)
warpfold_use_llvm_target(AMDGPU)

# LLD's own CMake package would link the shared LLVM, so its archives are named directly.
find_library(WARPFOLD_LLD_ELF liblldELF.a HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
find_library(WARPFOLD_LLD_COMMON liblldCommon.a HINTS ${LLVM_LIBRARY_DIR} REQUIRED)
target_link_libraries(warpfold PRIVATE ${WARPFOLD_LLD_ELF} ${WARPFOLD_LLD_COMMON} LLVMLTO LLVMDTLTO
                                       LLVMOption LLVMDebugInfoDWARF)

# The last place where ocml.bc is sought at run time.
set(system_libraries /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
if(WARPFOLD_OCML_ROOT)
  set(system_libraries ${WARPFOLD_OCML_ROOT})
endif()
set_source_files_properties(backend.cpp TARGET_DIRECTORY warpfold PROPERTIES COMPILE_DEFINITIONS
                            WARPFOLD_SYSTEM_LIBRARIES="${system_libraries}")
