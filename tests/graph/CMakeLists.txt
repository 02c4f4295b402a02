warpfold_add_tests(graph_tests warpfold)
# model_test.cpp counts allocations with its own operator new, which TSan's would clash with.
if(WARPFOLD_SANITIZE STREQUAL thread)
  target_link_options(graph_tests PRIVATE -fno-sanitize-link-c++-runtime)
endif()
