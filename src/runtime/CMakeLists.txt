# The runtime: all that running a plan needs, with no IR and no LLVM.
add_library(warpfold_runtime STATIC)
warpfold_add_sources(warpfold_runtime .)
target_link_libraries(warpfold_runtime PRIVATE warpfold_internal)
target_include_directories(warpfold_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include)
