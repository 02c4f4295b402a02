# A plain program cannot load a library that was built with a sanitizer.
if(NOT WARPFOLD_SANITIZE)
  add_test(NAME install_tests COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run package ${PROJECT_BINARY_DIR})
endif()
