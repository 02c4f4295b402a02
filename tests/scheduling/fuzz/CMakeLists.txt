# The generator also serves tests/codegen/opencl.
add_library(fuzz_generator OBJECT problem.cpp schedules.cpp tiles.cpp)
target_link_libraries(fuzz_generator PRIVATE warpfold_internal)
target_compile_options(fuzz_generator PRIVATE -O0)

warpfold_add_tests(fuzz_tests warpfold fuzz_generator)
get_target_property(sources fuzz_tests SOURCES)
list(FILTER sources INCLUDE REGEX "_test.cpp$")
set_target_properties(fuzz_tests PROPERTIES SOURCES "${sources}")
