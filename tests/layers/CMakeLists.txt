find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME layers_tests COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py)
