warpfold_add_tests(tools_tests warpfold)
add_dependencies(tools_tests warpfold_program)
if(TARGET standin)
  add_dependencies(tools_tests standin)
  set(standin $<TARGET_FILE:standin>)
endif()
target_compile_definitions(tools_tests PRIVATE WARPFOLD_PROGRAM="$<TARGET_FILE:warpfold_program>"
                                               STANDIN="${standin}")

# The parts of the benchmarks and the GPU kit that need no peer.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME script_tests COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/script_test.py)
set_tests_properties(script_tests PROPERTIES ENVIRONMENT
                     PYTHONPATH=${PROJECT_SOURCE_DIR}/tools:${PROJECT_SOURCE_DIR}/tools/kit)
