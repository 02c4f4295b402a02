if(NOT TARGET warpfold_nvidia)
  add_subdirectory(../nvidia nvidia)
endif()

warpfold_add_sources(warpfold .)
warpfold_use_llvm_target(NVPTX)
