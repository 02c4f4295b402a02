if(NOT WARPFOLD_WITH_ROCM)
  target_sources(warpfold PRIVATE absent.cpp)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /absent.cpp$)
target_sources(warpfold PRIVATE ${sources})
target_link_libraries(warpfold PRIVATE LLVMAMDGPUDisassembler LLVMMCDisassembler
                                       LLVMDebugInfoDWARF)
# These let the loops over lanes vectorise.
set_source_files_properties(${sources} TARGET_DIRECTORY warpfold PROPERTIES COMPILE_OPTIONS
                            "-ftree-vectorize;-fno-math-errno;-fno-trapping-math")
