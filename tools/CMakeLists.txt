# The library through which the benchmarks call kernels.
add_library(warpfold_named_operators OBJECT cli/operators.cpp)
target_link_libraries(warpfold_named_operators PUBLIC warpfold warpfold_internal)

add_library(warpfold_bench MODULE bench/native.cpp)
target_link_libraries(warpfold_bench PRIVATE warpfold_named_operators)
