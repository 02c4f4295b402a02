warpfold_add_tests(tools_tests warpfold)
add_dependencies(tools_tests warpfold_program)
target_compile_definitions(tools_tests PRIVATE WARPFOLD_PROGRAM="$<TARGET_FILE:warpfold_program>")
