warpfold_add_tests(export_tests warpfold)

add_executable(export_host host/host.cpp)
target_link_libraries(export_host PRIVATE dlpack::dlpack ${CMAKE_DL_LIBS})
target_include_directories(export_host PRIVATE ${PROJECT_SOURCE_DIR}/include)
# In a sanitizer build the library calls the sanitizer's runtime, which is in the program.
set_target_properties(export_host PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(export_tests export_host)
target_compile_definitions(export_tests PRIVATE HOST="$<TARGET_FILE:export_host>")

# The manual's engine is built as a user builds it, for those of its GPUs that this build has.
set(gpus "")
if(WARPFOLD_WITH_CUDA)
  list(APPEND gpus cuda:sm_90)
endif()
if(WARPFOLD_WITH_ROCM)
  list(APPEND gpus rocm:gfx942 rocm:gfx1100)
endif()
if(gpus)
  set(gpus --driver $<TARGET_FILE:standin> --gpus ${gpus})
endif()
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME engine_tests
         COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/engine_test.py
                 --cmake ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR}
                 --compiler ${CMAKE_CXX_COMPILER} --sanitize=${WARPFOLD_SANITIZE} ${gpus})
set_tests_properties(engine_tests PROPERTIES ENVIRONMENT "${test_environment}")
