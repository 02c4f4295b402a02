if(WARPFOLD_WITH_NVPTX)
  warpfold_add_tests(ptx_tests warpfold)
endif()
