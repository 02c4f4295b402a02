# A static library that the release exported, linked with today's runtime and nothing else.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()
set(samples ${CMAKE_CURRENT_SOURCE_DIR}/../samples)
warpfold_add_tests(stored_library_tests ${samples}/stored.a warpfold_runtime)
target_include_directories(stored_library_tests SYSTEM PRIVATE ${samples})

if(WARPFOLD_WITH_ROCM)
  add_dependencies(stored_library_tests standin)
  set_property(TEST stored_library_tests APPEND PROPERTY ENVIRONMENT
               LD_LIBRARY_PATH=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin)
endif()
