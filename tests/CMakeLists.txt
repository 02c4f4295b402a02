find_package(GTest REQUIRED)

# Tests see neither the user's kernel cache nor their tuning file.
set(test_environment WARPFOLD_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache WARPFOLD_TUNING=)

# One program from the .cpp files of the current folder, linked with the given libraries.
function(warpfold_add_tests name)
  add_executable(${name})
  warpfold_add_sources(${name} .)
  target_link_libraries(${name} PRIVATE ${ARGN} warpfold_internal GTest::gmock GTest::gtest_main)
  # Tests take longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${test_environment}")
endfunction()

# Each folder with a CMakeLists.txt is a test program, but for the project that tests/install builds.
file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
list(REMOVE_ITEM folders CMakeLists.txt install/project/CMakeLists.txt)
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
