# What the cuda and nvptx back ends share. Whichever is built first adds this folder.
add_library(warpfold_nvidia OBJECT)
warpfold_add_sources(warpfold_nvidia .)
target_link_libraries(warpfold_nvidia PRIVATE warpfold_internal)
target_compile_definitions(warpfold_nvidia PRIVATE WARPFOLD_CUDA_ROOT="${lasting_cuda_root}")
target_link_libraries(warpfold PRIVATE warpfold_nvidia)
